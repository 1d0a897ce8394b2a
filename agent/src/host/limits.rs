//! `cpus` and `memory`, enforced by one cgroup for an allocation's processes. Supervisors stay outside it.

use crate::host::cgroup;
use crate::host::processes;
use berth_model::Enforced;
use berth_proto::v1::Limits;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

const PERIOD_US: u64 = 100_000;

/// Where this agent may make cgroups with each controller.
#[derive(Default)]
pub struct Enforcer {
    cpu: Option<PathBuf>,
    memory: Option<PathBuf>,
}

fn is_v2(cgroup: &Path) -> bool {
    cgroup.join("cgroup.controllers").exists()
}

/// In v1, below the agent's own. In v2 a cgroup with processes can't have limits below it, so beside the system's.
fn parent_for(controller: &str) -> Option<PathBuf> {
    let mount = Path::new("/sys/fs/cgroup");
    let parent = if is_v2(mount) {
        let enable = |cgroup: &Path| fs::write(cgroup.join("cgroup.subtree_control"), format!("+{controller}"));
        let parent = mount.join("berth");
        enable(mount).and_then(|()| fs::create_dir_all(&parent)).and_then(|()| enable(&parent)).ok().map(|()| parent)?
    } else {
        let own = super::cgroup::own_in(|cgroup| cgroup.controllers.iter().any(|name| name == controller))?;
        mount.join(controller).join(own)
    };
    let probe = parent.join(format!("berth-{}", berth_host::random_id().ok()?));
    fs::create_dir(&probe).and_then(|()| fs::remove_dir(&probe)).ok().map(|()| parent)
}

fn limit_cpu(cgroup: &Path, millicpus: u32) -> io::Result<()> {
    let quota = (u64::from(millicpus) * PERIOD_US / 1000).max(1000);
    if is_v2(cgroup) {
        fs::write(cgroup.join("cpu.max"), format!("{quota} {PERIOD_US}"))
    } else {
        fs::write(cgroup.join("cpu.cfs_quota_us"), quota.to_string())
    }
}

/// Without swap, which would turn a limit into a slow run with wrong figures.
fn limit_memory(cgroup: &Path, mib: u64) -> io::Result<()> {
    let (limit, swap) =
        if is_v2(cgroup) { ("memory.max", "memory.swap.max") } else { ("memory.limit_in_bytes", "memory.swappiness") };
    let _ = fs::write(cgroup.join(swap), "0");
    fs::write(cgroup.join(limit), (mib << 20).to_string())
}

impl Enforcer {
    pub fn find() -> Enforcer {
        Enforcer { cpu: parent_for("cpu"), memory: parent_for("memory") }
    }

    pub fn enforced(&self) -> impl Iterator<Item = Enforced> {
        [(Enforced::Cpus, self.cpu.is_some()), (Enforced::Memory, self.memory.is_some())]
            .into_iter()
            .filter(|(_, is)| *is)
            .map(|(name, _)| name)
    }

    fn wanted(&self, marker: &str, limits: &Limits) -> [Option<PathBuf>; 2] {
        let both = [(&self.cpu, limits.millicpus > 0), (&self.memory, limits.memory_mib > 0)];
        both.map(|(parent, is_set)| if is_set { Some(parent.as_ref()?.join(format!("berth-{marker}"))) } else { None })
    }

    /// The cgroups that [`Enforcer::apply`] makes, so that they can be written down first.
    pub fn cgroups(&self, marker: &str, limits: &Limits) -> Vec<PathBuf> {
        let mut all: Vec<PathBuf> = self.wanted(marker, limits).into_iter().flatten().collect();
        all.dedup();
        all
    }

    pub fn apply(&self, marker: &str, limits: &Limits) -> io::Result<()> {
        let [cpu, memory] = self.wanted(marker, limits);
        cpu.iter().chain(&memory).try_for_each(fs::create_dir_all)?;
        cpu.map_or(Ok(()), |cgroup| limit_cpu(&cgroup, limits.millicpus))?;
        memory.map_or(Ok(()), |cgroup| limit_memory(&cgroup, limits.memory_mib))
    }
}

/// A cgroup's files and /proc/vmstat have the same line for it.
pub fn out_of_memory_kills_in(file: impl AsRef<Path>) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

pub fn out_of_memory_kills(cgroups: &[PathBuf]) -> u64 {
    let files = cgroups.iter().flat_map(|cgroup| ["memory.events", "memory.oom_control"].map(|file| cgroup.join(file)));
    files.filter_map(out_of_memory_kills_in).sum()
}

/// Only a supervisor that was killed can have left a process there.
pub async fn remove(cgroup: &Path) {
    while let left @ [_, ..] = &cgroup::members(cgroup)[..] {
        processes::signal(left, rustix::process::Signal::KILL);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    cgroup::remove(cgroup);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_cgroup_v2_both_limits_go_into_one_cgroup() {
        let root = tempfile::tempdir().unwrap();
        let enforcer = Enforcer { cpu: Some(root.path().into()), memory: Some(root.path().into()) };
        let cgroup = root.path().join("berth-1");
        fs::create_dir(&cgroup).unwrap();
        fs::write(cgroup.join("cgroup.controllers"), "cpu memory").unwrap();
        fs::write(cgroup.join("memory.events"), "oom 3\noom_kill 2\noom_group_kill 0\n").unwrap();
        let limits = Limits { millicpus: 1500, memory_mib: 2, ..Default::default() };
        enforcer.apply("1", &limits).unwrap();
        let written =
            ["cpu.max", "memory.max", "memory.swap.max"].map(|file| fs::read_to_string(cgroup.join(file)).unwrap());
        assert_eq!(written, ["150000 100000", "2097152", "0"]);
        assert_eq!(out_of_memory_kills(&enforcer.cgroups("1", &limits)), 2);
    }
}
