//! A cgroup around a supervisor and its task, from which no process escapes even if the supervisor is killed.

use procfs::ProcessCGroup;
use std::fs;
use std::path::{Path, PathBuf};

/// Gives this process's cgroup in a hierarchy, without the first slash.
pub fn own_in(is_wanted: impl Fn(&ProcessCGroup) -> bool) -> Option<PathBuf> {
    let all = procfs::process::Process::myself().ok()?.cgroups().ok()?;
    Some(all.into_iter().find(is_wanted)?.pathname.strip_prefix('/')?.into())
}

fn own_cgroup() -> Option<PathBuf> {
    let own = own_in(|cgroup| cgroup.hierarchy == 0)?;
    let mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(|mount| Path::new(mount).join(&own));
    mounts.into_iter().find(|path| path.join("cgroup.controllers").exists())
}

/// Moves this process into a new cgroup, where the machine allows it.
pub fn enter() -> Option<PathBuf> {
    let path = own_cgroup()?.join(format!("berth-{}", berth_host::random_id().ok()?));
    fs::create_dir(&path).ok()?;
    fs::write(path.join("cgroup.procs"), "0").inspect_err(|_| _ = fs::remove_dir(&path)).ok().map(|()| path)
}

pub fn leave(path: &Path) {
    let _ = fs::write(path.with_file_name("cgroup.procs"), "0");
    remove(path);
}

fn children(path: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir())
}

pub fn members(path: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|pid| pid.parse().ok()).chain(children(path).flat_map(|child| members(&child))).collect()
}

pub fn remove(path: &Path) {
    if fs::remove_dir(path).is_err() {
        for child in children(path) {
            remove(&child);
        }
        let _ = fs::remove_dir(path);
    }
}
