//! Keeps what a run makes or changes in its synced directory, which is about to be removed or used by the next point.
//!
//! A change is told by the inode's change time, which no program can set and a rename moves too.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use walkdir::{DirEntry, WalkDir};

/// Longer than the coarsest file system's clock takes to move.
const TICK_PATIENCE: Duration = Duration::from_secs(3);
const RESERVE_BYTES: u64 = 64 << 20;

pub fn within(scratch: &Path) -> PathBuf {
    scratch.join("workdir")
}

fn stamp_file(scratch: &Path) -> PathBuf {
    scratch.join(".workdir-stamp")
}

fn changed_at(found: &Metadata) -> (i64, i64) {
    (found.ctime(), found.ctime_nsec())
}

/// Afterwards, all that is there counts as unchanged, and all that is touched as changed.
pub fn stamp(scratch: &Path) -> io::Result<()> {
    let file = stamp_file(scratch);
    let touch =
        || fs::write(&file, "Berth keeps what has changed since this file did.\n").and_then(|()| file.metadata());
    let first = changed_at(&touch()?);
    let began = Instant::now();
    while changed_at(&touch()?) == first && began.elapsed() < TICK_PATIENCE {
        std::thread::sleep(Duration::from_micros(500));
    }
    Ok(())
}

/// Python's, and those that say so themselves, as virtual environments and build directories do.
fn is_cache(entry: &DirEntry) -> bool {
    entry.depth() > 0
        && entry.file_type().is_dir()
        && (entry.file_name() == "__pycache__" || entry.path().join("CACHEDIR.TAG").exists())
}

fn transfer(from: &Path, found: &Metadata, to: &Path, may_move: bool) -> io::Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    if may_move && fs::rename(from, to).is_ok() {
        return Ok(());
    }
    let _ = fs::remove_file(to);
    if found.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(from)?, to);
    }
    check_room(to.parent().unwrap_or(to), found.len())?;
    fs::copy(from, to).map(drop).inspect_err(|_| _ = fs::remove_file(to))
}

/// A node whose disk is full starts nothing more, so a copy leaves some of it free.
fn check_room(directory: &Path, bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(directory)?;
    let reserve = RESERVE_BYTES.min(disk.f_blocks * disk.f_frsize / 4);
    if disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < reserve.saturating_add(bytes) {
        return Err(rustix::io::Errno::NOSPC.into());
    }
    Ok(())
}

/// Puts the changes under `workdir` in the output directory, or under `workdir-2` if that is taken. After an error,
/// some are only in the synced directory. With `is_last`, files may be moved.
pub fn keep_changes(scratch: &Path, output_dir: &Path, is_last: bool) -> io::Result<()> {
    let workdir = within(scratch);
    if !workdir.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    // Without the stamp, anything may have changed.
    let since = stamp_file(scratch).metadata().map_or((0, 0), |found| changed_at(&found));
    // A later agent goes on filling this.
    let staged = output_dir.join(".workdir-partial");
    let mut result = Ok(());
    for entry in WalkDir::new(&workdir).into_iter().filter_entry(|entry| !is_cache(entry)) {
        let keep = || {
            let entry = entry?;
            let found = entry.metadata()?;
            let name = entry.path().strip_prefix(&workdir).unwrap_or(entry.path());
            if (found.is_file() || found.is_symlink()) && changed_at(&found) >= since {
                let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", name.display()));
                transfer(entry.path(), &found, &staged.join(name), is_last).map_err(named)?;
            }
            io::Result::Ok(())
        };
        // A shared server may be deleting its temporary files.
        result =
            result.and(keep().or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }));
    }
    if staged.exists() {
        let names = ["workdir".to_owned()].into_iter().chain((2..).map(|number: u32| format!("workdir-{number}")));
        let free = names.map(|name| output_dir.join(name)).find(|path| path.symlink_metadata().is_err());
        fs::rename(staged, free.unwrap_or_default())?;
    }
    result?;
    if is_last { Ok(()) } else { stamp(scratch) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_made_changed_or_renamed_at_once_is_kept_and_nothing_else() {
        for _ in 0..20 {
            let root = tempfile::tempdir().unwrap();
            let (workdir, outputs) = (within(root.path()), root.path().join("outputs"));
            for folder in [workdir.join("__pycache__"), workdir.join("deep"), outputs.join("workdir")] {
                fs::create_dir_all(folder).unwrap();
            }
            for name in ["same", "edited", "old"] {
                fs::write(workdir.join(name), "before").unwrap();
            }
            stamp(root.path()).unwrap();
            fs::rename(workdir.join("old"), workdir.join("renamed")).unwrap();
            for name in ["edited", "deep/new", "__pycache__/a.pyc"] {
                fs::write(workdir.join(name), "after!").unwrap();
            }
            keep_changes(root.path(), &outputs, false).unwrap();
            keep_changes(root.path(), &outputs, true).unwrap();
            let files =
                WalkDir::new(&outputs).sort_by_file_name().into_iter().flatten().filter(|entry| entry.path().is_file());
            let names =
                Vec::from_iter(files.map(|file| file.path().strip_prefix(&outputs).unwrap().display().to_string()));
            assert_eq!(names, ["workdir-2/deep/new", "workdir-2/edited", "workdir-2/renamed"]);
        }
    }
}
