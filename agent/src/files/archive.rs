//! Directories as tar archives.

use berth_model::text::show_mebibytes;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// What each entry adds to an archive, so that empty files count too.
const ENTRY_BYTES: u64 = 1024;
const MOST_NAMED: usize = 10;

/// What an archive of a directory would hold.
#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    pub bytes: u64,
    /// The first few, each with its cause, and then how many more there are.
    pub left_out: Vec<String>,
}

enum Content {
    Directory,
    Link(PathBuf),
    File(File),
}

/// Lets the smallest entries in first, so that one large file doesn't keep out the rest.
struct Budget {
    /// All entries of a lower cost fit.
    threshold: u64,
    /// What those leave for the entries of just that cost.
    spare: u64,
}

fn walk(directory: &Path) -> WalkDir {
    WalkDir::new(directory).follow_root_links(false).min_depth(1)
}

fn cost(entry: &Metadata) -> u64 {
    if entry.is_file() { entry.len().saturating_add(ENTRY_BYTES) } else { ENTRY_BYTES }
}

impl Budget {
    fn new(directory: &Path, cap: u64) -> Budget {
        let mut counts = BTreeMap::<u64, u64>::new();
        for entry in walk(directory).into_iter().flatten().filter_map(|entry| entry.metadata().ok()) {
            *counts.entry(cost(&entry)).or_default() += 1;
        }
        let mut spare = cap;
        for (cost, count) in counts {
            match spare.checked_sub(cost.saturating_mul(count)) {
                Some(left) => spare = left,
                None => return Budget { threshold: cost, spare },
            }
        }
        Budget { threshold: u64::MAX, spare }
    }

    fn admits(&mut self, cost: u64) -> bool {
        if cost == self.threshold && cost <= self.spare {
            self.spare -= cost;
            return true;
        }
        cost < self.threshold
    }
}

/// `None` for what has no contents to keep, such as a socket.
fn open(path: &Path, found: &Metadata) -> io::Result<Option<Content>> {
    Ok(if found.is_dir() {
        Some(Content::Directory)
    } else if found.is_symlink() {
        Some(Content::Link(fs::read_link(path)?))
    } else if found.is_file() {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Some(Content::File(rustix::fs::open(path, flags, Mode::empty())?.into()))
    } else {
        None
    })
}

/// Hands on each entry that can be read and fits within `cap`. No link is followed.
fn visit(
    directory: &Path,
    cap: u64,
    mut take: impl FnMut(&Path, &Metadata, Content) -> io::Result<()>,
) -> io::Result<Survey> {
    let mut budget = Budget::new(directory, cap);
    let mut survey = Survey::default();
    let mut unnamed = 0;
    let mut leave_out = |path: &Path, cause: String| {
        if survey.left_out.len() < MOST_NAMED {
            survey.left_out.push(format!("{} {cause}", path.strip_prefix(directory).unwrap_or(path).display()));
        } else {
            unnamed += 1;
        }
    };
    for entry in walk(directory).sort_by_file_name() {
        let (found, path) = match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok(found) => found,
            Err(error) => {
                let cause = error.io_error().map(ToString::to_string).unwrap_or_default();
                leave_out(error.path().unwrap_or(directory), format!("can't be read: {cause}"));
                continue;
            }
        };
        match open(&path, &found) {
            Ok(None) => {}
            Err(error) => leave_out(&path, format!("can't be read: {error}")),
            Ok(Some(content)) if budget.admits(cost(&found)) => {
                survey.bytes += cost(&found);
                take(path.strip_prefix(directory).unwrap_or(&path), &found, content)?;
            }
            Ok(Some(_)) => leave_out(&path, format!("is over the `--output-cap` of {}", show_mebibytes(cap >> 20))),
        }
    }
    if unnamed > 0 {
        survey.left_out.push(format!("and {unnamed} more"));
    }
    Ok(survey)
}

pub fn survey(directory: &Path, cap: u64) -> io::Result<Survey> {
    visit(directory, cap, |_, _, _| Ok(()))
}

/// Files, directories and links, as a tar archive. It ends with a comment that names what
/// [`survey`] leaves out, and has the `notes`, since it may be made after the attempt's report.
pub fn pack(directory: &Path, cap: u64, notes: Vec<String>, out: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    let Survey { mut left_out, .. } = visit(directory, cap, |name, found, content| {
        let mut header = tar::Header::new_gnu();
        header.set_metadata(found);
        match content {
            Content::Directory => archive.append_data(&mut header, name, io::empty()),
            Content::Link(target) => archive.append_link(&mut header, name, target),
            // A shared server may still be writing, and the header's size must hold.
            Content::File(file) => archive.append_data(&mut header, name, file.chain(io::repeat(0)).take(found.len())),
        }
    })?;
    left_out.extend(notes);
    if !left_out.is_empty() {
        let record = pax_comment(&left_out.join("; ").replace('\n', " "));
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::XGlobalHeader);
        header.set_size(record.len() as u64);
        archive.append_data(&mut header, "pax_global_header", record.as_bytes())?;
    }
    archive.into_inner()?.flush()
}

/// A record starts with its own length, those digits included.
fn pax_comment(text: &str) -> String {
    let rest = format!(" comment={text}\n");
    let digits = (rest.len() + rest.len().to_string().len()).to_string().len();
    format!("{}{rest}", rest.len() + digits)
}

/// Writes nothing outside `directory`, whatever names and links the archive has, and drops set-user-id bits.
pub fn unpack(archive: impl Read, directory: &Path) -> io::Result<()> {
    tar::Archive::new(io::BufReader::new(archive)).unpack(directory).map_err(|error| {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        io::Error::new(error.kind(), berth_model::text::joined(causes, ": "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use tar::EntryType::{Link, Regular, Symlink};

    #[test]
    fn the_smallest_files_go_first_and_the_rest_are_named() {
        let root = tempfile::tempdir().unwrap();
        for (name, kib) in [("a-large", 900), ("b-same", 400), ("c-same", 400), ("d-same", 400), ("e-small", 1)] {
            File::create(root.path().join(name)).unwrap().set_len(kib << 10).unwrap();
        }
        let left_out = survey(root.path(), 1 << 20).unwrap().left_out;
        assert_eq!(left_out, ["a-large", "d-same"].map(|name| format!("{name} is over the `--output-cap` of 1 MiB")));
        let mut packed = Vec::new();
        pack(root.path(), 1 << 20, Vec::new(), &mut packed).unwrap();
        let mut archive = tar::Archive::new(&packed[..]);
        let names = archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
        assert_eq!(Vec::from_iter(names), ["b-same", "c-same", "e-small", "pax_global_header"]);
    }

    #[test]
    fn no_archive_writes_outside_its_directory() {
        let root = tempfile::tempdir().unwrap();
        let outside = root.path().to_str().unwrap();
        let victim = root.path().join("victim");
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
                let mut header = tar::Header::new_old();
                let contents = if *kind == Regular { "evil" } else { "" };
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
