//! Removes a directory that a job has filled. `fs::remove_dir_all` recurses, so a deep tree would overflow the stack.

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;
use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

/// A job may have taken away its own right to write. Root needs no such right, and could be led astray by a link.
fn make_writable(parent: BorrowedFd<'_>, name: impl rustix::path::Arg) {
    if !crate::host::account::is_root() {
        let _ = rustix::fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty());
    }
}

fn open(parent: BorrowedFd<'_>, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

/// Removes its files and empty directories, and gives the names of the other directories.
fn empty_out(directory: &OwnedFd) -> Vec<CString> {
    let mut left = Vec::new();
    for entry in Dir::read_from(directory).into_iter().flatten().map_while(Result::ok) {
        let name = entry.file_name();
        if name != c"."
            && name != c".."
            && rustix::fs::unlinkat(directory, name, AtFlags::empty()) == Err(Errno::ISDIR)
            && rustix::fs::unlinkat(directory, name, AtFlags::REMOVEDIR).is_err()
        {
            make_writable(directory.as_fd(), name);
            left.push(name.to_owned());
        }
    }
    left
}

/// Removes all that it can, and follows no link. Each directory is moved to the top first, so none is ever deep.
pub fn remove_tree(directory: &Path) {
    if directory.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        make_writable(CWD, directory);
    }
    if let Ok(top) = open(CWD, directory) {
        let mut pending = empty_out(&top);
        let prefix = berth_host::random_id().unwrap_or_default();
        let mut moved = 0;
        while let Some(name) = pending.pop() {
            let Ok(next) = open(top.as_fd(), &name) else { continue };
            for below in empty_out(&next) {
                moved += 1;
                let new_name = CString::new(format!("{prefix}-{moved}")).unwrap_or_default();
                if rustix::fs::renameat(&next, &below, &top, &new_name).is_ok() {
                    pending.push(new_name);
                }
            }
            let _ = rustix::fs::unlinkat(&top, &name, AtFlags::REMOVEDIR);
        }
    }
    let _ = std::fs::remove_file(directory).or_else(|_| std::fs::remove_dir(directory));
}

#[test]
fn a_tree_of_any_depth_goes_and_what_its_links_lead_to_stays() {
    let root = tempfile::tempdir().unwrap();
    let [tree, kept] = ["tree", "kept"].map(|name| root.path().join(name));
    std::fs::create_dir_all(kept.join("inner")).unwrap();
    std::fs::create_dir(&tree).unwrap();
    let mut deepest = open(CWD, &tree).unwrap();
    for _ in 0..30_000 {
        rustix::fs::mkdirat(&deepest, "d", Mode::RWXU).unwrap();
        deepest = open(deepest.as_fd(), "d").unwrap();
    }
    rustix::fs::symlinkat(&kept, &deepest, "link").unwrap();
    rustix::fs::fchmod(deepest, Mode::RUSR | Mode::XUSR).unwrap();
    remove_tree(&tree);
    assert!(!tree.exists() && kept.join("inner").exists());
}
