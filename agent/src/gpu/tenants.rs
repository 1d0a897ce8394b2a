//! The allocations on this node, and whose each process on a GPU is.

use super::Gpus;
use super::device::{GpuProcess, MPS_SERVER};
use crate::host::processes::{self, MARKER, Process};
use berth_model::{AllocationId, JobId};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use tokio::sync::watch;

/// These hold a GPU without using it.
const RESIDENTS: [&str; 7] =
    ["Xorg", "Xwayland", "gnome-shell", "gnome-remote-desktop-daemon", "kwin_wayland", MPS_SERVER, "nv-hostengine"];
const MAX_WARNINGS: usize = 16;

/// What the looks at the GPUs have found out about an allocation.
#[derive(Default)]
pub struct Notices {
    pub warnings: Vec<String>,
    /// What it held when it was first seen to be over its share.
    pub overrun_mib: Option<u64>,
}

struct Tenant {
    job: JobId,
    marker: String,
    notices: watch::Sender<Notices>,
}

#[derive(Default)]
pub struct Tenants {
    all: Mutex<BTreeMap<AllocationId, Tenant>>,
    /// A supervisor serves one task after another, so its latest entry counts.
    supervisors: Mutex<Vec<Weak<Supervision>>>,
}

/// For as long as this is kept, the supervisor's descendants are the allocation's.
pub struct Supervision(u32, AllocationId);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Whose {
    Tenant(AllocationId),
    Resident,
    Unknown,
}

impl Tenants {
    pub fn add(&self, allocation: AllocationId, job: JobId, marker: String) -> watch::Sender<Notices> {
        let notices = watch::Sender::default();
        self.all.lock().insert(allocation, Tenant { job, marker, notices: notices.clone() });
        notices
    }

    pub(super) fn remove(&self, allocation: AllocationId) {
        self.all.lock().remove(&allocation);
    }

    pub fn supervise(&self, supervisor: u32, allocation: AllocationId) -> Arc<Supervision> {
        let supervision = Arc::new(Supervision(supervisor, allocation));
        let mut supervisors = self.supervisors.lock();
        supervisors.retain(|entry| entry.strong_count() > 0);
        supervisors.push(Arc::downgrade(&supervision));
        supervision
    }

    pub(super) fn job_of(&self, allocation: AllocationId) -> Option<JobId> {
        Some(self.all.lock().get(&allocation)?.job)
    }

    /// A process can change its variables and not its ancestors, so the marker counts only for one with no supervisor,
    /// as in a container, and there the first process's does.
    fn owner_of(&self, pid: u32) -> Option<AllocationId> {
        let lineage = Vec::from_iter(processes::lineage(pid));
        let supervisors = Vec::from_iter(self.supervisors.lock().iter().rev().filter_map(Weak::upgrade));
        let supervised = supervisors.iter().find(|it| lineage.iter().any(|process| process.pid == it.0));
        let marked = |process: &Process| {
            let marker = process.variable(MARKER)?;
            self.all.lock().iter().find(|(_, tenant)| *tenant.marker == marker).map(|(id, _)| *id)
        };
        supervised.map(|it| it.1).or_else(|| lineage.iter().rev().find_map(marked))
    }

    fn notify(&self, allocation: AllocationId, change: impl FnOnce(&mut Notices) -> bool) {
        if let Some(tenant) = self.all.lock().get(&allocation) {
            tenant.notices.send_if_modified(change);
        }
    }

    pub(super) fn warn(&self, allocation: AllocationId, warning: &String) {
        self.notify(allocation, |Notices { warnings, .. }| {
            let is_news = !warnings.contains(warning) && warnings.len() < MAX_WARNINGS;
            warnings.extend(is_news.then(|| warning.clone()));
            is_news
        });
    }

    pub(super) fn note_overrun(&self, allocation: AllocationId, mib: u64) {
        self.notify(allocation, |notices| *notices.overrun_mib.get_or_insert(mib) == mib);
    }
}

impl Gpus {
    pub(super) fn whose(&self, process: &GpuProcess) -> Whose {
        let mut names = RESIDENTS.into_iter().chain(self.config.ignored_processes.iter().map(String::as_str));
        let is_named = Process::find(process.pid).is_some_and(|found| names.any(|name| found.is_named(name)));
        let is_a_window = process.draws && process.memory_mib.is_none_or(|mib| mib < self.config.busy_threshold_mib);
        match self.tenants.owner_of(process.pid) {
            Some(allocation) => Whose::Tenant(allocation),
            None if is_named || is_a_window => Whose::Resident,
            None => Whose::Unknown,
        }
    }
}
