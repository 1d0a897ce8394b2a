//! Reads the process table.

use procfs::FromRead;
use procfs::process::{Stat, StatFlags};
use rustix::process::{Pid, Signal};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;

/// In the environment of all of an allocation's processes, with a value that is unique to it.
pub const MARKER: &str = "BERTH_ALLOCATION";
/// The kernel's fixed number for the first PID namespace, in which GPU drivers count.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
const HOST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

pub struct Process {
    pub pid: u32,
    pub name: String,
    pub parent: u32,
    group: i32,
    is_zombie: bool,
    /// By a signal or a tracer.
    pub is_stopped: bool,
    /// It has begun to exit, which comes before the closing of its files.
    pub is_exiting: bool,
    /// In ticks since boot. It tells a process from a later one with the same id.
    pub started_at: u64,
}

impl Process {
    pub fn find(pid: u32) -> Option<Process> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        Some(Process {
            pid,
            parent: stat.ppid as u32,
            group: stat.pgrp,
            is_zombie: stat.state == 'Z',
            is_stopped: matches!(stat.state, 'T' | 't'),
            is_exiting: stat.flags & StatFlags::PF_EXITING.bits() != 0,
            started_at: stat.starttime,
            name: stat.comm,
        })
    }

    fn open(&self) -> procfs::ProcResult<procfs::process::Process> {
        procfs::process::Process::new(self.pid as i32)
    }

    /// The kernel cuts names to 15 bytes.
    pub fn is_named(&self, name: &str) -> bool {
        self.name.as_bytes() == &name.as_bytes()[..name.len().min(15)]
    }

    /// If so, the kernel ends all others in its PID namespace before it is gone itself.
    pub fn is_first_in_its_namespace(&self) -> bool {
        let ids = self.open().and_then(|process| process.status()).ok().and_then(|status| status.nspid);
        ids.is_some_and(|ids| ids.last() == Some(&1))
    }

    pub fn variable(&self, name: &str) -> Option<OsString> {
        self.open().and_then(|process| process.environ()).ok()?.remove(OsStr::new(name))
    }

    pub fn has_variable(&self, name: &str, value: &str) -> bool {
        self.variable(name).is_some_and(|found| found == value)
    }
}

/// The process, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = Process> {
    std::iter::successors(Process::find(pid), |process| Process::find(process.parent)).take(256)
}

fn all() -> impl Iterator<Item = Process> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| Process::find(entry.ok()?.file_name().to_str()?.parse().ok()?))
}

/// The processes that `is_root` chooses, and all that descend from them.
pub fn trees(is_root: impl Fn(&Process) -> bool) -> Vec<u32> {
    let mut found = Vec::new();
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for process in all() {
        if is_root(&process) {
            found.push(process.pid)
        } else {
            children.entry(process.parent).or_default().push(process.pid)
        }
    }
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

pub fn is_alive(pid: u32) -> bool {
    Process::find(pid).is_some_and(|process| !process.is_zombie)
}

pub fn signal(pids: &[u32], signal: Signal) {
    for pid in pids.iter().filter_map(|pid| Pid::from_raw(*pid as i32)) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// Also reaches a child that is being forked just now. The processes must be in sessions that their job began.
pub fn signal_groups(pids: &[u32], signal: Signal) {
    let groups: std::collections::BTreeSet<i32> =
        pids.iter().filter_map(|pid| Some(Process::find(*pid)?.group)).collect();
    for group in groups.into_iter().filter(|group| *group > 1).filter_map(Pid::from_raw) {
        let _ = rustix::process::kill_process_group(group, signal);
    }
}

pub fn sees_host_pids() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == HOST_PID_NAMESPACE)
}

pub fn is_in_the_hosts_user_namespace() -> bool {
    // A kernel without user namespaces has no such file.
    !fs::metadata("/proc/self/ns/user").is_ok_and(|namespace| namespace.ino() != HOST_USER_NAMESPACE)
}

/// Whether a container engine started the process, in another container than this one.
pub fn is_in_a_container(pid: u32) -> bool {
    let is_runtime = |process: &Process| process.name.starts_with("containerd-shim") || process.name == "conmon";
    let runtime_of = |pid| lineage(pid).find(is_runtime).map(|runtime| runtime.pid);
    runtime_of(pid).is_some_and(|runtime| Some(runtime) != runtime_of(std::process::id()))
}
