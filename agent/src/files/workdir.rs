//! Keeps what a run makes or changes in its synced directory, which is about to be removed or used by the next point.
//!
//! A change is told by the inode's change time, which no program can set and a rename moves too. Renaming a directory
//! doesn't touch its files, so directories are told by their path and inode.

use crate::host::directory::{read_json, write_json};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use walkdir::{DirEntry, WalkDir};

/// Longer than the coarsest file system's clock takes to move.
const TICK_TIMEOUT: Duration = Duration::from_secs(3);
const RESERVE_BYTES: u64 = 64 << 20;
/// The synced copy's neighbours in the allocation's scratch directory.
const WORKDIR: &str = "workdir";
const SCRATCH: &str = "scratch";
const STAMP: &str = ".berth-stamp";
const CLOCK: &str = ".berth-clock";

/// What counts as unchanged. With the default, nothing does.
#[derive(Default, Serialize, Deserialize)]
struct Stamp {
    since: (i64, i64),
    directories: HashSet<(String, u64)>,
}

pub fn within(scratch: &Path) -> PathBuf {
    scratch.join(WORKDIR)
}

/// A synced job's `$BERTH_SCRATCH`. It isn't `..`, where programs often save checkpoints.
pub fn scratch_within(scratch: &Path) -> PathBuf {
    scratch.join(SCRATCH)
}

/// For a scratch directory that has to stay.
pub fn left_behind(scratch: &Path) -> String {
    format!("what it wrote in its synced directory stays in {}", within(scratch).display())
}

fn changed_at(found: &Metadata) -> (i64, i64) {
    (found.ctime(), found.ctime_nsec())
}

fn identity(directory: &Path, found: &Metadata) -> (String, u64) {
    (directory.to_string_lossy().into_owned(), found.ino())
}

/// A change time that is later than every change so far, and no later than any to come.
fn next_tick(scratch: &Path) -> io::Result<(i64, i64)> {
    let file = scratch.join(CLOCK);
    let touch = || fs::write(&file, "tick").and_then(|()| file.metadata()).map(|found| changed_at(&found));
    let first = touch()?;
    let began = Instant::now();
    loop {
        let now = touch()?;
        if now != first || began.elapsed() > TICK_TIMEOUT {
            return Ok(now);
        }
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// All that is below `scratch`, less Berth's own and the caches.
fn walk(scratch: &Path) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
    let is_berths =
        |entry: &DirEntry| entry.depth() == 1 && [SCRATCH, STAMP, CLOCK].iter().any(|name| entry.file_name() == *name);
    WalkDir::new(scratch).into_iter().filter_entry(move |entry| !is_berths(entry) && !is_cache(entry))
}

/// Afterwards, all that is there counts as unchanged, and all that is touched as changed. Nothing may be writing.
pub fn stamp(scratch: &Path) -> io::Result<()> {
    fs::create_dir_all(scratch_within(scratch))?;
    let mut stamp = Stamp { since: next_tick(scratch)?, ..Stamp::default() };
    for entry in walk(scratch).flatten().filter(|entry| entry.file_type().is_dir()) {
        stamp.directories.insert(identity(entry.path(), &entry.metadata()?));
    }
    write_json(&scratch.join(STAMP), &stamp)
}

/// Python's, and those that say so themselves, as virtual environments and build directories do.
fn is_cache(entry: &DirEntry) -> bool {
    entry.depth() > 0
        && (entry.depth() > 1 || entry.file_name() != WORKDIR)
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

/// Gives a folder of the output directory its name, or that name with a number if it is taken.
fn publish(staged: &Path, name: &str) -> io::Result<()> {
    if !staged.exists() {
        return Ok(());
    }
    let names = [name.to_owned()].into_iter().chain((2..).map(|number: u32| format!("{name}-{number}")));
    let free = names.map(|name| staged.with_file_name(name)).find(|path| path.symlink_metadata().is_err());
    fs::rename(staged, free.unwrap_or_default())
}

/// Puts the changes under `workdir` in the output directory, and what was written to `..` under `above-workdir`. After
/// an error, some are only in the synced directory. With `is_last`, files may be moved.
pub fn keep_changes(scratch: &Path, output_dir: &Path, is_last: bool) -> io::Result<()> {
    if !scratch.exists() {
        return Ok(());
    }
    let earlier: Stamp = read_json(&scratch.join(STAMP)).unwrap_or_default();
    // It is taken first, since a shared server may write during the walk.
    let mut next = Stamp { since: if is_last { earlier.since } else { next_tick(scratch)? }, ..Stamp::default() };
    let workdir = within(scratch);
    // A later agent goes on filling these.
    let staged = output_dir.join(".workdir-partial");
    let staged_above = output_dir.join(".above-workdir-partial");
    // For each directory on the way to an entry, whether it is where it was.
    let mut is_known = Vec::new();
    let mut keep = |entry: DirEntry| {
        let found = entry.metadata()?;
        is_known.truncate(entry.depth());
        if found.is_dir() {
            is_known.push(earlier.directories.contains(&identity(entry.path(), &found)));
            next.directories.insert(identity(entry.path(), &found));
            return Ok(());
        }
        let has_changed = changed_at(&found) >= earlier.since || is_known.get(entry.depth() - 1) != Some(&true);
        if !has_changed || !(found.is_file() || found.is_symlink()) {
            return Ok(());
        }
        let (name, folder) = match entry.path().strip_prefix(&workdir) {
            Ok(name) if entry.depth() > 1 => (name, &staged),
            _ => (entry.path().strip_prefix(scratch).unwrap_or(entry.path()), &staged_above),
        };
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", name.display()));
        transfer(entry.path(), &found, &folder.join(name), is_last).map_err(named)
    };
    let mut result = Ok(());
    for entry in walk(scratch) {
        match entry.map_err(io::Error::from).and_then(&mut keep) {
            // A shared server may be deleting its temporary files.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            kept => result = result.and(kept),
        }
    }
    publish(&staged, WORKDIR)?;
    publish(&staged_above, "above-workdir")?;
    result?;
    if is_last {
        return Ok(());
    }
    fs::create_dir_all(scratch_within(scratch))?;
    write_json(&scratch.join(STAMP), &next)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files_under(directory: &Path) -> Vec<String> {
        let entries = WalkDir::new(directory).sort_by_file_name().into_iter().flatten();
        let files = entries.filter(|entry| entry.path().is_file());
        files.map(|file| file.path().strip_prefix(directory).unwrap().display().to_string()).collect()
    }

    fn write(path: PathBuf) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "text").unwrap();
    }

    #[test]
    fn what_is_made_changed_or_moved_at_once_is_kept_and_nothing_else() {
        for _ in 0..20 {
            let root = tempfile::tempdir().unwrap();
            let [scratch, outputs, elsewhere] = ["s", "outputs", "elsewhere"].map(|name| root.path().join(name));
            let workdir = within(&scratch);
            fs::create_dir_all(outputs.join("workdir")).unwrap();
            write(elsewhere.join("inner/ckpt"));
            for name in ["same", "edited", "old", "deep/same"] {
                write(workdir.join(name));
            }
            stamp(&scratch).unwrap();
            fs::rename(workdir.join("old"), workdir.join("renamed")).unwrap();
            fs::rename(elsewhere, workdir.join("moved")).unwrap();
            for name in ["edited", "deep/new", "__pycache__/a.pyc", "../ckpt/model", "../scratch/temporary"] {
                write(workdir.join(name));
            }
            keep_changes(&scratch, &outputs, false).unwrap();
            keep_changes(&scratch, &outputs, true).unwrap();
            assert_eq!(
                files_under(&outputs).join(" "),
                "above-workdir/ckpt/model workdir-2/deep/new workdir-2/edited workdir-2/moved/inner/ckpt workdir-2/renamed"
            );
        }
    }

    #[test]
    fn what_is_written_while_changes_are_kept_goes_with_the_next_point() {
        let root = tempfile::tempdir().unwrap();
        let scratch = root.path().join("s");
        fs::create_dir_all(within(&scratch)).unwrap();
        stamp(&scratch).unwrap();
        let outputs = |point: u32| root.path().join(format!("outputs/{point}"));
        std::thread::scope(|scope| {
            let server = scope.spawn(|| (0..500).for_each(|n| write(within(&scratch).join(n.to_string()))));
            for point in (1..).take_while(|_| !server.is_finished()) {
                keep_changes(&scratch, &outputs(point), false).unwrap();
            }
        });
        keep_changes(&scratch, &outputs(0), true).unwrap();
        let kept = files_under(&root.path().join("outputs"));
        assert_eq!(HashSet::<&str>::from_iter(kept.iter().filter_map(|name| name.rsplit('/').next())).len(), 500);
    }
}
