//! Directories as tar archives.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use walkdir::WalkDir;

/// What each entry adds to an archive, so that empty files count too.
const ENTRY_BYTES: u64 = 1024;

pub fn fits_within(directory: &Path, bytes: u64) -> bool {
    let mut sizes =
        WalkDir::new(directory).into_iter().flatten().map(|entry| entry.metadata().map_or(0, |file| file.len()));
    sizes.try_fold(bytes, |room, size| room.checked_sub(size.saturating_add(ENTRY_BYTES))).is_some()
}

/// Files, directories and links, as a tar archive. No link is followed, and what can't be opened is left out.
pub fn pack(directory: &Path, out: impl Write) -> io::Result<()> {
    use rustix::fs::{Mode, OFlags};
    let mut archive = tar::Builder::new(out);
    for entry in WalkDir::new(directory).follow_root_links(false).min_depth(1).sort_by_file_name().into_iter().flatten()
    {
        let (Ok(metadata), Ok(name)) = (entry.metadata(), entry.path().strip_prefix(directory)) else { continue };
        let mut header = tar::Header::new_gnu();
        header.set_metadata(&metadata);
        let open =
            || rustix::fs::open(entry.path(), OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        if metadata.is_dir() {
            archive.append_data(&mut header, name, io::empty())?;
        } else if let Ok(target) = fs::read_link(entry.path()) {
            archive.append_link(&mut header, name, target)?;
        } else if let Some(file) = metadata.is_file().then(open).and_then(Result::ok) {
            // A shared server may still be writing, and the header's size must hold.
            archive.append_data(&mut header, name, File::from(file).chain(io::repeat(0)).take(metadata.len()))?;
        }
    }
    archive.into_inner()?.flush()
}

/// Writes nothing outside `directory`, whatever names and links the archive has, and drops set-user-id bits.
pub fn unpack(archive: impl Read, directory: &Path) -> io::Result<()> {
    tar::Archive::new(io::BufReader::new(archive)).unpack(directory).map_err(|error| {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        io::Error::new(error.kind(), berth_spec::units::joined(causes, ": "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use tar::EntryType::{Link, Regular, Symlink};

    #[test]
    fn no_archive_writes_outside_its_directory() {
        let root = tempfile::tempdir().unwrap();
        let (outside, victim) = (root.path().to_str().unwrap(), root.path().join("victim"));
        fs::write(&victim, "kept").unwrap();
        let attacks = [
            vec![(Regular, "../victim", "")],
            vec![(Regular, victim.to_str().unwrap(), "")],
            vec![(Symlink, "out", outside), (Regular, "out/victim", ""), (Regular, "out/new", "")],
            vec![(Symlink, "file", "../victim"), (Regular, "file", "")],
            vec![(Link, "file", "../victim"), (Regular, "file", "")],
        ];
        for entries in attacks {
            let mut archive = tar::Builder::new(Vec::new());
            for (kind, name, target) in &entries {
                let (mut header, contents) = (tar::Header::new_old(), if *kind == Regular { "evil" } else { "" });
                header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
                header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
                header.set_entry_type(*kind);
                header.set_size(contents.len() as u64);
                header.set_mode(0o644);
                header.set_cksum();
                archive.append(&header, contents.as_bytes()).unwrap();
            }
            let _ = unpack(&*archive.into_inner().unwrap(), &root.path().join("inside"));
            fs::remove_dir_all(root.path().join("inside")).unwrap();
            assert_eq!(
                (fs::read_to_string(&victim).unwrap(), fs::read_dir(&root).unwrap().count()),
                ("kept".into(), 1),
                "{entries:?}"
            );
        }
    }
}
