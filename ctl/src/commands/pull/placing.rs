//! Holds an archive of outputs against a directory, and unpacks it there entry by entry.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::path::{Component, Path, PathBuf};
use tar::{Archive, Entry};

const CHUNK_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Comparison {
    /// What is there already, as it is in the archive.
    pub present: BTreeSet<PathBuf>,
    pub differing: BTreeSet<PathBuf>,
}

fn open(mut file: &File) -> io::Result<Archive<BufReader<&File>>> {
    file.rewind()?;
    Ok(Archive::new(BufReader::new(file)))
}

fn is_comment(entry: &Entry<'_, impl Read>) -> bool {
    entry.header().entry_type().is_pax_global_extensions()
}

/// What the node says that it has left out.
pub fn left_out(archive: &File) -> io::Result<Option<String>> {
    for entry in open(archive)?.entries_with_seek()? {
        let mut entry = entry?;
        if is_comment(&entry)
            && let Some(record) = entry.pax_extensions()?.and_then(|mut records| records.next())
        {
            return Ok(Some(String::from_utf8_lossy(record?.value_bytes()).into_owned()));
        }
    }
    Ok(None)
}

/// All but the directories.
pub fn files_in(archive: &File) -> io::Result<BTreeSet<PathBuf>> {
    let mut names = BTreeSet::new();
    for entry in open(archive)?.entries()? {
        let entry = entry?;
        if !entry.header().entry_type().is_dir() && !is_comment(&entry) {
            names.insert(entry.path()?.into_owned());
        }
    }
    Ok(names)
}

/// Whether it has a file or a link of that name, and the way there passes through no link and never leads out.
pub fn holds(directory: &Path, name: &Path) -> bool {
    let is_directory = |name: &Path| directory.join(name).symlink_metadata().map(|found| found.is_dir()).ok();
    let mut above = name.ancestors().skip(1).filter(|above| !above.as_os_str().is_empty());
    name.components().all(|part| matches!(part, Component::Normal(_)))
        && above.all(|above| is_directory(above) == Some(true))
        && is_directory(name) == Some(false)
}

fn has_the_same_bytes(mut one: impl Read, mut other: impl Read) -> io::Result<bool> {
    loop {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        one.by_ref().take(CHUNK_BYTES).read_to_end(&mut ours)?;
        other.by_ref().take(CHUNK_BYTES).read_to_end(&mut theirs)?;
        if ours != theirs || ours.is_empty() {
            return Ok(ours == theirs);
        }
    }
}

fn is_the_same(entry: &mut Entry<'_, impl Read>, path: &Path, found: &fs::Metadata) -> io::Result<bool> {
    let kind = entry.header().entry_type();
    if kind.is_dir() {
        Ok(found.is_dir())
    } else if kind.is_symlink() {
        Ok(found.is_symlink() && entry.link_name()?.as_deref() == Some(&fs::read_link(path)?))
    } else {
        Ok(found.is_file() && found.len() == entry.size() && has_the_same_bytes(File::open(path)?, entry)?)
    }
}

pub fn compare(archive: &File, directory: &Path) -> io::Result<Comparison> {
    let mut comparison = Comparison::default();
    for entry in open(archive)?.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let path = directory.join(&name);
        let (Ok(found), false) = (path.symlink_metadata(), is_comment(&entry)) else { continue };
        if is_the_same(&mut entry, &path, &found).unwrap_or(false) {
            comparison.present.insert(name);
        } else {
            comparison.differing.insert(name);
        }
    }
    Ok(comparison)
}

/// Gives a line for each entry that can't be written. It writes nothing outside `directory`, and drops set-user-id bits.
pub fn unpack(archive: &File, directory: &Path, present: &BTreeSet<PathBuf>) -> io::Result<Vec<String>> {
    let mut failures = Vec::new();
    let mut place = |entry: &mut Entry<'_, _>| -> io::Result<()> {
        let name = entry.path()?.into_owned();
        if !present.contains(&name)
            && let Err(error) = entry.unpack_in(directory)
        {
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
            failures.push(format!("can't write {}: {}", name.display(), cause.unwrap_or(&error)));
        }
        Ok(())
    };
    let mut archive = open(archive)?;
    let mut directories = Vec::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_dir() {
            directories.push(entry);
        } else if !is_comment(&entry) {
            place(&mut entry)?;
        }
    }
    // They come last, and the deepest first, since one may be read-only.
    for entry in directories.iter_mut().rev() {
        place(entry)?;
    }
    Ok(failures)
}
