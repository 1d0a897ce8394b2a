//! One node: what it has, and what is in use.

use crate::fit::Need;
use crate::gpu_set::{GpuSet, MAX_GPUS_PER_NODE, Topology, members, set_of};
use crate::types::{AllocationId, JobId, NodeName};
use berth_spec::Request;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How two GPUs are joined, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    Fast,
    Switch,
    Numa,
    System,
}

#[derive(Clone, Debug, Default)]
pub struct GpuInfo {
    pub index: u32,
    pub model: String,
    pub memory_mib: Option<u64>,
    pub power_range_mw: Option<(u32, u32)>,
    pub clock_range_mhz: Option<(u32, u32)>,
    /// Whether the agent has the right to change its settings.
    pub controllable: bool,
}

#[derive(Clone, Debug, Default)]
pub struct NodeInfo {
    pub labels: BTreeMap<String, String>,
    pub millicpus: u64,
    pub memory_mib: u64,
    /// Allocations at once, which bounds jobs that reserve nothing.
    pub slots: u64,
    pub gpus: Vec<GpuInfo>,
    pub links: Vec<Vec<Link>>,
    /// Why the inventory may lack GPUs or facts about them. Such a node is no ground for refusing a job.
    pub problem: Option<String>,
}

/// A GPU as its agent sees it, Berth's own jobs aside.
#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Free,
    Busy(String),
    Unknown(String),
    Unhealthy(String),
    Drained,
}

/// A sum of claims on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub gpus: GpuSet,
    pub millicpus: u64,
    pub memory_mib: u64,
    pub slots: u64,
    pub exclusive: bool,
}

impl Usage {
    pub fn of(request: &Request, gpus: GpuSet) -> Usage {
        let Request { millicpus, memory_mib, exclusive, .. } = *request;
        Usage { gpus, millicpus: millicpus.into(), memory_mib, slots: 1, exclusive }
    }

    pub fn competes_with(self, other: Usage) -> bool {
        let both_want_more =
            (self.millicpus > 0 && other.millicpus > 0) || (self.memory_mib > 0 && other.memory_mib > 0);
        self.gpus & other.gpus != 0 || self.exclusive || other.exclusive || both_want_more
    }

    pub fn plus(self, other: Usage) -> Usage {
        Usage {
            gpus: self.gpus | other.gpus,
            millicpus: self.millicpus + other.millicpus,
            memory_mib: self.memory_mib.saturating_add(other.memory_mib),
            slots: self.slots + other.slots,
            exclusive: self.exclusive || other.exclusive,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reservation {
    pub job: JobId,
    pub usage: Usage,
    /// Work that is sure to end within this may use it meanwhile.
    pub slack: Duration,
    /// So may preemptible work of a lower rank than this, unless the job is preempting already.
    pub lent_below: Option<i32>,
}

#[derive(Debug, Default)]
pub(crate) struct Node {
    pub name: NodeName,
    pub info: NodeInfo,
    pub topology: Topology,
    pub reachable: bool,
    /// Why it takes no new work.
    pub closed: Option<String>,
    pub conditions: Vec<Condition>,
    /// The GPUs whose condition is free.
    pub usable: GpuSet,
    pub allocations: BTreeSet<AllocationId>,
    pub used: Usage,
    /// The part of `used` that has no end in sight.
    pub used_by_services: Usage,
    pub reservation: Option<Reservation>,
}

impl Node {
    pub fn set_info(&mut self, mut info: NodeInfo) {
        info.gpus.truncate(MAX_GPUS_PER_NODE);
        self.topology = Topology::new(info.gpus.len(), &info.links);
        self.info = info;
        self.set_conditions(Vec::new());
        self.reachable = false;
    }

    pub fn set_conditions(&mut self, mut conditions: Vec<Condition>) {
        conditions.resize(self.info.gpus.len(), Condition::Unknown("not reported yet".to_owned()));
        self.usable = set_of((0..conditions.len()).filter(|position| conditions[*position] == Condition::Free));
        self.conditions = conditions;
        self.reachable = true;
    }

    pub fn takes_work(&self) -> bool {
        self.reachable && self.closed.is_none()
    }

    /// How many GPUs are free, if it takes work.
    pub fn vacancy(&self) -> Option<u32> {
        self.takes_work().then(|| (self.usable & !self.used.gpus).count_ones())
    }

    pub fn select(&self, keep: impl Fn(&GpuInfo) -> bool) -> GpuSet {
        set_of(self.info.gpus.iter().enumerate().filter(|(_, gpu)| keep(gpu)).map(|(position, _)| position))
    }

    pub fn with_indexes(&self, indexes: &[u32]) -> GpuSet {
        self.select(|gpu| indexes.contains(&gpu.index))
    }

    pub fn indexes(&self, set: GpuSet) -> Vec<u32> {
        let mut indexes: Vec<u32> = members(set).map(|position| self.info.gpus[position].index).collect();
        indexes.sort_unstable();
        indexes
    }

    /// `A100`, or `A100 + H100` for a mixed set.
    pub fn model_of(&self, set: GpuSet) -> String {
        let models: BTreeSet<&str> = members(set).map(|position| self.info.gpus[position].model.as_str()).collect();
        models.into_iter().collect::<Vec<_>>().join(" + ")
    }

    /// What is reserved here against `job`. A sweep's later points may pass its own blocked one.
    pub fn reserved_against(&self, job: JobId, need: &Need) -> Option<(JobId, Usage)> {
        let lets_in = |reserved: &Reservation| {
            let is_lent = need.preemptible_at.zip(reserved.lent_below).is_some_and(|(rank, holder)| rank < holder);
            reserved.job == job || is_lent || need.lasts.is_some_and(|lasts| lasts <= reserved.slack)
        };
        self.reservation.filter(|reserved| !lets_in(reserved)).map(|reserved| (reserved.job, reserved.usage))
    }
}
