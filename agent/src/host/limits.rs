//! `cpus`, `memory` and the device filter, enforced by cgroups for an allocation's processes. Supervisors stay outside it.

use super::delegation::Subtree;
use crate::host::cgroup::{self, MOUNT, is_v2};
use crate::host::processes;
use berth_model::Enforced;
use berth_proto::v1::Limits;
use parking_lot::Mutex;
use std::collections::BTreeSet;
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
    devices: Option<PathBuf>,
    /// On cgroup v2, all three are this one, which has the name beside it.
    subtree: Option<(Mutex<Subtree>, String)>,
}

/// Gives `parent` if a cgroup can be made there, and set up so.
fn probed(parent: Option<PathBuf>, set_up: impl Fn(&Path) -> io::Result<()>) -> Option<PathBuf> {
    let probe = parent.as_ref()?.join(format!("berth-{}", berth_host::random_id().ok()?));
    fs::create_dir(&probe).ok()?;
    let works = set_up(&probe).is_ok();
    parent.filter(|_| fs::remove_dir(&probe).is_ok() && works)
}

/// All other devices stay open, such as InfiniBand's, FUSE and terminals.
fn deny_devices(cgroup: &Path, denied: &[(u32, u32)]) -> io::Result<()> {
    if is_v2(cgroup) {
        return berth_host::sys::bpf::deny_devices(&fs::File::open(cgroup)?, denied);
    }
    denied
        .iter()
        .try_for_each(|(major, minor)| fs::write(cgroup.join("devices.deny"), format!("c {major}:{minor} rwm")))
}

/// It makes none above, which may be systemd's to make.
fn make(cgroup: &Path) -> io::Result<()> {
    fs::create_dir(cgroup).or_else(|error| if cgroup.is_dir() { Ok(()) } else { Err(error) })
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
    /// In v1 its cgroups lie below the agent's own. `name` is the same for an agent and its successors.
    pub fn open(name: &str) -> Enforcer {
        let subtree = Subtree::claim(name);
        let parent = |controller: &str| match &subtree {
            Some(subtree) => (controller == "devices" || subtree.hands_on(controller)).then(|| subtree.path.clone()),
            None => cgroup::own_for(controller),
        };
        Enforcer {
            cpu: probed(parent("cpu"), |_| Ok(())),
            memory: probed(parent("memory"), |_| Ok(())),
            devices: probed(parent("devices"), |probe| deny_devices(probe, &[(0, 0)])),
            subtree: subtree.map(|subtree| (Mutex::new(subtree), name.to_owned())),
        }
    }

    /// Gives what an agent could enforce. On cgroup v2 it only reads, since claiming a subtree moves processes.
    pub fn survey() -> Vec<Enforced> {
        let mount = Path::new(MOUNT);
        if !is_v2(mount) {
            let enforcer = Enforcer::open("");
            return enforcer.enforced().chain(enforcer.has_device_filter().then_some(Enforced::Gpus)).collect();
        }
        let may_write = super::account::is_root() && rustix::fs::access(mount, rustix::fs::Access::WRITE_OK).is_ok();
        let listed = fs::read_to_string(mount.join("cgroup.controllers")).unwrap_or_default();
        let has = |controller| listed.split_whitespace().any(|name| name == controller);
        let all = [(Enforced::Cpus, has("cpu")), (Enforced::Memory, has("memory")), (Enforced::Gpus, true)];
        all.into_iter().filter(|(_, is_there)| *is_there && may_write).map(|(what, _)| what).collect()
    }

    /// Where supervisors make their cgroups, if not below the agent's own.
    pub fn subtree(&self) -> Option<PathBuf> {
        Some(self.subtree.as_ref()?.0.lock().path.clone())
    }

    pub fn has_device_filter(&self) -> bool {
        self.devices.is_some()
    }

    pub fn enforced(&self) -> impl Iterator<Item = Enforced> {
        [(Enforced::Cpus, self.cpu.is_some()), (Enforced::Memory, self.memory.is_some())]
            .into_iter()
            .filter(|(_, is)| *is)
            .map(|(name, _)| name)
    }

    fn wanted(&self, marker: &str, limits: &Limits, is_filtered: bool) -> [Option<PathBuf>; 3] {
        let all =
            [(&self.cpu, limits.millicpus > 0), (&self.memory, limits.memory_mib > 0), (&self.devices, is_filtered)];
        all.map(|(parent, is_set)| if is_set { Some(parent.as_ref()?.join(format!("berth-{marker}"))) } else { None })
    }

    /// The cgroups that [`Enforcer::apply`] makes, so that they can be written down first.
    pub fn cgroups(&self, marker: &str, limits: &Limits, is_filtered: bool) -> BTreeSet<PathBuf> {
        self.wanted(marker, limits, is_filtered).into_iter().flatten().collect()
    }

    /// `denied` are the character devices to filter out, if that is yet to be done.
    pub fn apply(&self, marker: &str, limits: &Limits, denied: Option<&[(u32, u32)]>) -> io::Result<()> {
        let [cpu, memory, devices] = self.wanted(marker, limits, denied.is_some());
        // An admin may have stopped the scope.
        if let Some((subtree, name)) = &self.subtree
            && !subtree.lock().path.exists()
            && let Some(claimed) = Subtree::claim(name)
        {
            *subtree.lock() = claimed;
        }
        cpu.iter().chain(&memory).chain(&devices).try_for_each(|cgroup| make(cgroup))?;
        cpu.map_or(Ok(()), |cgroup| limit_cpu(&cgroup, limits.millicpus))?;
        memory.map_or(Ok(()), |cgroup| limit_memory(&cgroup, limits.memory_mib))?;
        denied.map_or(Ok(()), |denied| deny_devices(&devices.ok_or(io::ErrorKind::Unsupported)?, denied))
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
        let enforcer =
            Enforcer { cpu: Some(root.path().into()), memory: Some(root.path().into()), ..Enforcer::default() };
        let cgroup = root.path().join("berth-1");
        fs::create_dir(&cgroup).unwrap();
        fs::write(cgroup.join("cgroup.controllers"), "cpu memory").unwrap();
        fs::write(cgroup.join("memory.events"), "oom 3\noom_kill 2\noom_group_kill 0\n").unwrap();
        let limits = Limits { millicpus: 1500, memory_mib: 2, ..Default::default() };
        enforcer.apply("1", &limits, None).unwrap();
        let written =
            ["cpu.max", "memory.max", "memory.swap.max"].map(|file| fs::read_to_string(cgroup.join(file)).unwrap());
        assert_eq!(written, ["150000 100000", "2097152", "0"]);
        assert_eq!(out_of_memory_kills(&Vec::from_iter(enforcer.cgroups("1", &limits, false))), 2);
    }
}
