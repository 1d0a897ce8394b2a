//! The cluster's state and every decision about it, with no I/O, clock, threads or async.
//!
//! The caller feeds [`Event`]s to [`Scheduler::apply`], calls [`Scheduler::decide`] once for the batch, and carries
//! out the [`Effect`]s. It calls `decide` again at [`Scheduler::next_deadline`].

mod accounts;
mod allocation;
mod events;
mod explain;
mod fit;
mod gpu_set;
mod invariants;
mod job;
mod node;
mod outcome;
mod pass;
mod positions;
mod preemption;
mod queue;
mod retries;
mod rounds;
mod search;
mod servers;
mod suspects;
mod types;

pub use accounts::decayed;
pub use explain::{Reasons, Refusal};
pub use node::{Condition, GpuInfo, Link, NodeInfo};
pub use types::*;

use allocation::Allocation;
use job::Job;
use node::Node;
use queue::Queues;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Default)]
pub struct Scheduler {
    nodes: BTreeMap<NodeName, Node>,
    vacancies: search::Vacancies,
    /// Boxed, since a tree of large values is half empty.
    jobs: BTreeMap<JobId, Box<Job>>,
    allocations: BTreeMap<AllocationId, Allocation>,
    attempts: BTreeMap<AttemptId, AllocationId>,
    queues: Queues,
    accounts: BTreeMap<Owner, accounts::Account>,
    /// Live jobs that are `preemptible`.
    preemptible_jobs: usize,
    /// For each job, those that wait for it to end.
    dependents: BTreeMap<JobId, Vec<JobId>>,
    /// Allocations whose server has no point. The next decision gives each one, or releases it.
    idle: BTreeSet<AllocationId>,
    reserved_nodes: Vec<NodeName>,
    changed_jobs: BTreeSet<JobId>,
    effects: Vec<Effect>,
    next_attempt: u64,
    now: Duration,
    deadline: Option<Duration>,
}

impl Scheduler {
    /// Attempts are numbered from `first_attempt`, which must be above every id that an agent may remember.
    pub fn new(first_attempt: u64) -> Self {
        Self { next_attempt: first_attempt, ..Self::default() }
    }

    pub fn decide(&mut self, now: Duration) -> Vec<Effect> {
        self.now = now;
        self.end_finished_jobs();
        self.place_waiting_work(now);
        self.release_idle_servers();
        let changed = std::mem::take(&mut self.changed_jobs);
        let progress =
            changed.into_iter().filter_map(|id| Some(Effect::JobChanged(id, self.jobs.get(&id)?.progress())));
        self.effects.extend(progress);
        std::mem::take(&mut self.effects)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub fn point_state(&self, id: PointId) -> Option<State> {
        self.jobs.get(&id.job)?.states.get((id.point as usize).checked_sub(1)?).copied()
    }

    pub fn pending_points(&self, id: JobId) -> u32 {
        self.jobs.get(&id).map_or(0, |job| job.count(State::Pending))
    }

    pub fn holding(&self, id: AllocationId) -> Option<AllocationInfo> {
        Some(self.allocations.get(&id)?.holding(id))
    }

    /// What holds GPUs on a node.
    pub fn holdings(&self, node: &str) -> Vec<AllocationInfo> {
        let held = self.nodes.get(node).into_iter().flat_map(|node| &node.allocations);
        held.map(|id| self.allocations[id].holding(*id)).collect()
    }
}
