//! One node: what it has, and what is in use.

use super::fit::{Misfit, Need};
use super::gpu_set::{GpuSet, MAX_GPUS_PER_NODE, Topology, members, set_of};
use super::usage::Usage;
use crate::types::Closure;
use berth_model::{AllocationId, Charge, Condition, GpuInfo, Inventory, JobId, NodeName};
use berth_spec::Request;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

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
    /// For each GPU, the memory that others have there. A busy one takes shares only if it has a value.
    pub taken_mib: Vec<Option<u64>>,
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

    /// Gives what the cluster's shares may have together on the GPU at that position.
    pub fn room_for_shares(&self, position: usize) -> u64 {
        let shareable = self.info.gpus[position].shareable_mib.unwrap_or(0);
        match (&self.conditions[position], self.taken_mib.get(position).copied().flatten()) {
            (Condition::Free, None) => shareable,
            (Condition::Free | Condition::Busy(_), Some(taken)) => shareable.saturating_sub(taken),
            _ => 0,
        }
    }

    pub fn room_left(&self, position: usize, claimed: &Usage) -> u64 {
        self.room_for_shares(position).saturating_sub(claimed.mib_on(position))
    }

    /// Gives the GPUs that have room for the request beside what is `claimed`.
    pub fn open_to(&self, request: &Request, claimed: &Usage) -> GpuSet {
        match request.gpu_share_mib {
            None => self.usable & !claimed.gpus,
            Some(mib) => set_of((0..self.gpus().len()).filter(|position| self.room_left(*position, claimed) >= mib)),
        }
    }

    /// Whether it takes work, and a GPU that isn't free has room for a share.
    pub fn has_gaps(&self) -> bool {
        let in_use = self.select(|_| true) & (self.used.gpus | !self.usable);
        self.takes_work() && members(in_use).any(|position| self.room_left(position, &self.used) > 0)
    }

    /// An exclusive job keeps others from all of the node's GPUs, so it counts as that many.
    /// A share counts as its part of the largest of `gpus`.
    pub fn charge_for(&self, request: &Request, gpus: GpuSet) -> Charge {
        match request.gpu_share_mib {
            Some(mib) => {
                let cards = members(gpus).filter_map(|position| self.info.gpus[position].memory_mib);
                Charge::share(mib, cards.max().unwrap_or(mib))
            }
            None if request.exclusive => Charge::whole(self.gpus().len() as u32),
            None => Charge::whole(request.gpus),
        }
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
