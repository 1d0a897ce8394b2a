//! One node: what it has, and what is in use.

use super::fit::{Misfit, Need};
use super::gpu_set::{GpuSet, MAX_GPUS_PER_NODE, Topology, members, set_of};
use crate::types::Closure;
use berth_model::{AllocationId, Condition, GpuInfo, Inventory, JobId, NodeName};
use berth_spec::Request;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

/// A sum of claims on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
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

    /// `part` must be one of those that were added up.
    pub fn minus(self, part: Usage) -> Usage {
        Usage {
            gpus: self.gpus & !part.gpus,
            millicpus: self.millicpus - part.millicpus,
            memory_mib: self.memory_mib.saturating_sub(part.memory_mib),
            slots: self.slots - part.slots,
            exclusive: self.exclusive && !part.exclusive,
        }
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
pub struct Reservation {
    pub job: JobId,
    pub usage: Usage,
    /// Work that is sure to end within this may use it meanwhile.
    pub slack: Duration,
    /// So may preemptible work of a lower rank than this, unless the job is preempting already.
    pub lent_below: Option<i32>,
}

#[derive(Debug, Default)]
pub struct Node {
    pub name: NodeName,
    pub info: Arc<Inventory>,
    pub topology: Topology,
    pub is_reachable: bool,
    pub closed: Option<Closure>,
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
    /// A set has no room for more GPUs than these.
    pub fn gpus(&self) -> &[GpuInfo] {
        &self.info.gpus[..self.info.gpus.len().min(MAX_GPUS_PER_NODE)]
    }

    pub(super) fn set_inventory(&mut self, inventory: Arc<Inventory>) {
        self.info = inventory;
        self.topology = Topology::new(self.gpus());
        self.set_conditions(Vec::new());
        self.is_reachable = false;
    }

    pub(super) fn set_conditions(&mut self, mut conditions: Vec<Condition>) {
        conditions.resize(self.gpus().len(), Condition::Unknown("not reported yet".to_owned()));
        self.usable = set_of((0..conditions.len()).filter(|position| conditions[*position] == Condition::Free));
        self.conditions = conditions;
        self.is_reachable = true;
    }

    pub fn takes_work(&self) -> bool {
        self.is_reachable && self.closed.is_none()
    }

    /// How many GPUs are free, if it takes work.
    pub fn vacancy(&self) -> Option<u32> {
        self.takes_work().then(|| self.free_gpus())
    }

    pub fn free_gpus(&self) -> u32 {
        (self.usable & !self.used.gpus).count_ones()
    }

    /// An exclusive job keeps others from all of the node's GPUs, so it counts as that many.
    pub fn charge_for(&self, request: &Request) -> u32 {
        if request.exclusive { request.gpus.max(self.gpus().len() as u32) } else { request.gpus }
    }

    /// Whether the misfit may be only for GPUs that its agent can't read.
    pub fn may_hide_a_fit(&self, misfit: Misfit) -> bool {
        self.info.problem.is_some() && misfit >= Misfit::GpuCount && misfit.is_permanent()
    }

    pub fn select(&self, keep: impl Fn(&GpuInfo) -> bool) -> GpuSet {
        set_of(self.gpus().iter().enumerate().filter(|(_, gpu)| keep(gpu)).map(|(position, _)| position))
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
    pub fn reserved_against(&self, job: JobId, need: &Need) -> Option<Reservation> {
        let lets_in = |reserved: &Reservation| {
            let is_lent = need.preemptible_at.zip(reserved.lent_below).is_some_and(|(rank, holder)| rank < holder);
            reserved.job == job || is_lent || need.lasts.is_some_and(|lasts| lasts <= reserved.slack)
        };
        self.reservation.filter(|reserved| !lets_in(reserved))
    }
}
