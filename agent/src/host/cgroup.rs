//! A cgroup around a supervisor and its task, from which no process escapes even if the supervisor is killed.

use procfs::ProcessCGroup;
use std::fs;
use std::path::{Path, PathBuf};

/// Gives this process's cgroup in a hierarchy, without the first slash.
fn own_in(is_wanted: impl Fn(&ProcessCGroup) -> bool) -> Option<PathBuf> {
    let all = procfs::process::Process::myself().ok()?.cgroups().ok()?;
    Some(all.into_iter().find(is_wanted)?.pathname.strip_prefix('/')?.into())
}

pub const MOUNT: &str = "/sys/fs/cgroup";
/// In a cgroup v2 that hands on controllers, no process may be. Those that would be go to this child of it.
pub const LEAF: &str = "berth-rest";

pub fn is_v2(cgroup: &Path) -> bool {
    cgroup.join("cgroup.controllers").exists()
}

/// In the v1 hierarchy of that controller.
pub fn own_for(controller: &str) -> Option<PathBuf> {
    let own = own_in(|cgroup| cgroup.controllers.iter().any(|name| name == controller))?;
    Some(Path::new(MOUNT).join(controller).join(own))
}

/// The bytes that this process's cgroups allow it, which in a container may be far fewer than the machine has.
pub fn memory_limit() -> u64 {
    let cgroups = own_for("memory").into_iter().chain(own_cgroup());
    let limits = |cgroup: PathBuf| {
        let files =
            cgroup.ancestors().flat_map(|above| ["memory.max", "memory.limit_in_bytes"].map(|it| above.join(it)));
        files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
    };
    cgroups.filter_map(limits).min().unwrap_or(u64::MAX)
}

/// In the v2 hierarchy.
pub fn own_cgroup() -> Option<PathBuf> {
    let own = own_in(|cgroup| cgroup.hierarchy == 0)?;
    let mounts = [MOUNT, "/sys/fs/cgroup/unified"].map(|mount| Path::new(mount).join(&own));
    mounts.into_iter().find(|path| is_v2(path))
}

/// Moves this process into a new cgroup below `parent` or its own, where the machine allows it.
pub fn enter(parent: Option<PathBuf>) -> Option<PathBuf> {
    let path = parent.or_else(own_cgroup)?.join(format!("berth-{}", berth_host::random_id().ok()?));
    fs::create_dir(&path).ok()?;
    fs::write(path.join("cgroup.procs"), "0").inspect_err(|_| _ = fs::remove_dir(&path)).ok().map(|()| path)
}

pub fn leave(path: &Path) {
    let _ = fs::write(path.with_file_name(LEAF).join("cgroup.procs"), "0")
        .or_else(|_| fs::write(path.with_file_name("cgroup.procs"), "0"));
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
