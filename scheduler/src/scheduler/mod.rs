//! Joins the cluster, the jobs and the queue: a change to one of them is followed here into the others.

mod inputs;
mod outcomes;
mod pass;

use crate::cluster::{Allocation, Cluster};
use crate::job::{Job, Jobs, Warmth};
use crate::policy::{Policy, Reasons, Refusal};
use crate::queue::{Accounts, Queue};
use crate::types::{AllocationInfo, Effect, JobSettings, RunningAttempt};
use berth_model::{AllocationId, Charge, JobId, PointId, Progress, Reason, State, Stopping, WARMUP_POINT, Waiting};
use berth_spec::Plan;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

#[derive(Default)]
pub struct Scheduler {
    cluster: Cluster,
    jobs: Jobs,
    queue: Queue,
    accounts: Accounts,
    /// The jobs that have changed since the last decision.
    changed: BTreeSet<JobId>,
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
        self.steer_searches();
        // A point that starts may open others of its search.
        loop {
            self.end_finished_jobs();
            self.place_waiting_work();
            if !self.steer_searches() {
                break;
            }
        }
        self.stop_idle_servers();
        for id in std::mem::take(&mut self.changed) {
            if let Some(job) = self.jobs.get(id) {
                self.effects.push(Effect::JobChanged(id, job.progress()));
            }
        }
        std::mem::take(&mut self.effects)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub fn point_state(&self, id: PointId) -> Option<State> {
        let job = self.jobs.get(id.job)?;
        job.points().contains(&id.point).then(|| job.state(id.point))
    }

    pub fn pending_points(&self, id: JobId) -> u32 {
        self.jobs.get(id).map_or(0, |job| job.counts()[State::Pending])
    }

    /// Gives a member that holds its GPUs.
    pub fn allocation(&self, member: AllocationId) -> Option<AllocationInfo> {
        let (allocation, position) = self.cluster.member(member)?;
        Some(allocation.info(position, self.cluster.node(&allocation.sites[position].node)?))
    }

    pub fn allocations_on(&self, node: &str) -> Vec<AllocationInfo> {
        let Some(node) = self.cluster.node(node) else { return Vec::new() };
        let mut members = Vec::new();
        for allocation in self.cluster.allocations(&node.allocations) {
            let here = allocation.held().filter(|(_, site)| site.node == node.name);
            members.extend(here.map(|(position, _)| allocation.info(position, node)));
        }
        members
    }

    /// Gives the job that has reserved GPUs there, with their indexes.
    pub fn reservation_on(&self, node: &str) -> Option<(JobId, Vec<u32>)> {
        let node = self.cluster.node(node)?;
        node.reservation.map(|reserved| (reserved.job, node.indexes(reserved.usage.gpus)))
    }

    /// Gives the other job whose reservation waits for this allocation to end.
    pub fn awaited_by(&self, id: AllocationId) -> Option<JobId> {
        let allocation = self.cluster.allocation(id)?;
        self.cluster.nodes_of(allocation).find_map(|node| allocation.awaited_by(node))
    }

    /// It counts from 1, among the jobs that wait for room.
    pub fn queue_position(&self, id: JobId) -> Option<u32> {
        self.queue.position(self.jobs.get(id)?, |owner| self.accounts.share(owner, self.now))
    }

    /// Without a point, it answers for the job's first one that waits.
    pub fn why_waiting(&self, id: JobId, point: Option<u32>, known: &mut Reasons) -> Option<Waiting> {
        self.policy().why_waiting(self.jobs.get(id)?, point, known)
    }

    /// Gives the cause if no known node could ever run some of such a job's points.
    pub fn refusal(&self, plan: &Arc<Plan>, settings: JobSettings) -> Option<Refusal> {
        self.policy().refusal(&Job::new(JobId::default(), plan.clone(), settings, Progress::default()))
    }

    /// Tests run it after every decision.
    ///
    /// # Panics
    /// If the state contradicts itself.
    pub fn check_invariants(&self) {
        self.cluster.check_invariants();
        for node in self.cluster.nodes() {
            for allocation in self.cluster.allocations(&node.allocations) {
                assert!(self.jobs[allocation.point.job].allocations().contains(&allocation.id));
            }
        }
        for owner in self.accounts.owners() {
            let jobs = self.jobs.iter().filter(|job| job.owner() == owner);
            let held = jobs.flat_map(|job| self.cluster.allocations(job.allocations()));
            assert_eq!(held.map(|held| held.charge).sum::<Charge>(), self.accounts.held(owner));
        }
        for job in self.jobs.iter() {
            job.check_invariants();
            let held = self.cluster.allocations(job.allocations());
            let points = held.filter(|held| held.attempt.is_some() && !held.point.is_warmup());
            let mut running: Vec<u32> = points.map(|held| held.point.point).collect();
            running.sort_unstable();
            assert_eq!(running, Vec::from_iter(job.points().filter(|point| job.state(*point) == State::Running)));
        }
    }

    fn policy(&self) -> Policy<'_> {
        Policy { cluster: &self.cluster, jobs: &self.jobs, queue: &self.queue, accounts: &self.accounts, now: self.now }
    }

    /// Brings the tickets of these lanes up to date, and those of all lanes if the job as a whole has changed.
    fn requeue(&mut self, id: JobId, lanes: Vec<usize>) {
        self.changed.insert(id);
        let job = &mut self.jobs[id];
        let has_idle_server = job.is_full() && !job.allocations().is_disjoint(self.cluster.idle());
        for front in job.fronts(lanes, has_idle_server) {
            self.queue.set(job, front.lane, front.point, self.now);
        }
    }

    fn requeue_all(&mut self, id: JobId) {
        let lanes = 0..self.jobs[id].lane_count();
        // Its priority may have changed, and its position is kept under the old one until its last lane has left.
        for lane in lanes.clone() {
            self.queue.set(&self.jobs[id], lane, None, self.now);
        }
        self.requeue(id, lanes.collect());
    }

    fn touch(&mut self, id: JobId) {
        self.requeue(id, Vec::new());
    }

    /// A warm-up has no state of its own.
    fn set_point(&mut self, id: PointId, state: State, reason: Option<Reason>) {
        if id.is_warmup() {
            return self.touch(id.job);
        }
        let change = self.jobs[id.job].set_point(id.point, state, reason);
        self.effects.push(change.effect);
        self.requeue(id.job, change.lanes);
    }

    fn occupy(&mut self, id: JobId, RunningAttempt { point, placement, age }: RunningAttempt) {
        let job = &mut self.jobs[id];
        let stands_for = placement.warms_for.unwrap_or(point);
        if stands_for == WARMUP_POINT {
            placement.sites.iter().for_each(|site| job.set_warmth(&site.node, Warmth::Warming));
        }
        job.add_allocation(placement.allocation);
        let allocation = Allocation {
            attempt: Some(placement.attempt),
            warms_for: placement.warms_for,
            server_group: job.plan().server_group(stands_for),
            is_service: job.plan().spec.is_service(),
            earlier_age: age,
            ..Allocation::new(
                placement.allocation,
                id.point(point),
                placement.sites,
                job.request_of(stands_for),
                self.now,
            )
        };
        if let Some(charge) = self.cluster.occupy(allocation) {
            self.accounts.hold(job.owner(), charge, self.now);
            self.accounts.charge(job.owner(), age.as_secs_f64() * charge.gpus(), self.now);
        }
    }

    fn stop(&mut self, id: AllocationId, why: Stopping) {
        let members = self.cluster.stop(id, why).into_iter().flat_map(Allocation::held);
        self.effects.extend(members.map(|(position, site)| Effect::Stop(site.node.clone(), id.of_member(position))));
    }

    /// Stops for good those of the job's allocations that `is_chosen` picks.
    fn stop_allocations(&mut self, job: JobId, is_chosen: impl Fn(&Allocation) -> bool) {
        let all = self.cluster.allocations(self.jobs[job].allocations());
        for id in Vec::from_iter(all.filter(|held| is_chosen(held)).map(|held| held.id)) {
            self.stop(id, Stopping::ForGood);
        }
    }

    fn stop_idle_servers(&mut self) {
        let idle = self.cluster.allocations(self.cluster.idle());
        for (id, job) in Vec::from_iter(idle.map(|server| (server.id, server.point.job))) {
            self.stop(id, Stopping::ForGood);
            self.touch(job);
        }
    }

    fn release_member(&mut self, member: AllocationId) {
        let Some((allocation, position)) = self.cluster.member(member) else { return };
        let Allocation { id, point, .. } = *allocation;
        if allocation.sites.len() > 1 {
            let freed = self.cluster.release_member(id, position);
            self.accounts.give_back(self.jobs[point.job].owner(), freed, self.now);
        }
        if self.cluster.allocation(id).is_some_and(|it| it.sites.len() == 1 || it.held().next().is_none()) {
            self.release(id);
        }
    }

    fn release(&mut self, id: AllocationId) {
        if let Some(allocation) = self.cluster.release(id) {
            let job = &mut self.jobs[allocation.point.job];
            job.remove_allocation(id);
            self.accounts.give_back(job.owner(), allocation.charge, self.now);
            self.touch(allocation.point.job);
        }
    }
}
