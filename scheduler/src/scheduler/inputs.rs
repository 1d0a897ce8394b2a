//! Applies inputs: jobs that come and are changed, and nodes that come and go.

use super::Scheduler;
use crate::job::{Job, Warmth};
use crate::types::{Input, JobEntry};
use berth_model::{Halt, JobId, Reason, State, Stopping};
use std::time::Duration;

impl Scheduler {
    /// Inputs about what the scheduler doesn't know, such as a report that comes twice, change nothing.
    pub fn apply(&mut self, input: Input, now: Duration) {
        self.now = now;
        match input {
            Input::Cancel(id, _) | Input::Retry(id, _) | Input::Update(id, _) if self.jobs.get(id).is_none() => {}
            Input::Add(entry) => self.add(*entry),
            Input::Cancel(id, None) => self.cancel_job(id),
            Input::Cancel(id, Some(point)) => self.cancel_point(id, point),
            Input::Retry(id, only) => _ = self.retry(id, only, now),
            Input::Update(id, settings) => {
                self.jobs[id].update(settings);
                self.requeue_all(id);
            }
            Input::FailedOn(point, site) => {
                if let Some(job) = self.jobs.get_mut(point.job) {
                    job.recall_failure(point.point, site);
                }
            }
            Input::Measured(point, finding, cost) => {
                if let Some(job) = self.jobs.get_mut(point.job) {
                    job.note_measurement(point.point, finding, cost);
                }
            }
            Input::Preempted(allocation, by) => self.stop(allocation, Stopping::PreemptedBy(by)),
            Input::Cap(owner, most) => self.accounts.set_cap(&owner, most, now),
            Input::Used(owner, gpu_seconds) => self.accounts.charge(&owner, gpu_seconds, now),
            Input::Inventory(name, inventory) => self.cluster.set_inventory(&name, inventory),
            Input::Conditions(name, conditions) => self.cluster.set_conditions(&name, conditions),
            Input::Taken(name, taken_mib) => self.cluster.set_taken(&name, taken_mib),
            Input::Unreachable(name) => self.cluster.set_unreachable(&name),
            Input::Closed(name, closure) => self.cluster.set_closed(&name, closure),
            Input::RemoveNode(name) => {
                if self.cluster.remove_node(&name) {
                    self.jobs.forget_node(&name);
                }
            }
            Input::ServerReady(id) => {
                if let Some((allocation, load)) = self.cluster.note_server_ready(id, now) {
                    self.jobs[allocation.point.job].note_server_ready(allocation.stands_for(), load);
                }
            }
            Input::AttemptEnded(end) => self.attempt_ended(end),
            Input::Released(member) => self.release_member(member),
        }
    }

    fn add(&mut self, entry: JobEntry) {
        let id = entry.id;
        let mut job = Job::new(id, entry.plan, entry.settings, entry.progress);
        for (point, status) in entry.points {
            job.restore(point, status);
        }
        for node in &entry.warmed_nodes {
            job.set_warmth(node, Warmth::Warm);
        }
        self.jobs.insert(job);
        for running in entry.running {
            self.next_attempt =
                self.next_attempt.max(running.placement.attempt.of_member(running.placement.sites.len()).0);
            self.occupy(id, running);
        }
        // Reused points may end a series, and a store that commits in parts may have lost the skips.
        for point in Vec::from_iter(self.jobs[id].series_ends()) {
            self.skip_rest_of_series(id.point(point), None);
        }
        match (self.jobs[id].halt().cloned(), entry.failed_dependency) {
            (Some(halt), _) if halt.state == State::Cancelled => self.cancel_job(id),
            (Some(halt), _) => self.halt(id, halt),
            (None, Some(dependency)) => self.skip_for_dependency(id, dependency),
            (None, None) => self.requeue_all(id),
        }
    }

    fn cancel_job(&mut self, id: JobId) {
        self.stop_allocations(id, |_| true);
        self.halt(id, Halt { state: State::Cancelled, reason: Reason::Cancelled });
    }

    fn cancel_point(&mut self, id: JobId, point: u32) {
        self.stop_allocations(id, |held| held.point.point == point && held.attempt.is_some());
        if self.jobs[id].is_pending(point) {
            self.set_point(id.point(point), State::Cancelled, Some(Reason::Cancelled));
        }
    }

    /// Does what [`Input::Retry`] does for a live job, and gives how many points it has queued.
    pub fn retry(&mut self, id: JobId, only: Option<u32>, now: Duration) -> u32 {
        self.now = now;
        let was_halted = self.jobs[id].halt().is_some();
        let Some(retry) = self.jobs[id].begin_retry(only) else {
            self.touch(id);
            return 0;
        };
        self.effects.extend(retry.effects);
        for point in &retry.points {
            self.set_point(id.point(*point), State::Pending, None);
        }
        self.jobs.wait_for_dependencies(id);
        self.requeue_all(id);
        self.steer(id);
        match &self.jobs[id] {
            job if !job.is_search() => retry.points.len() as u32,
            job if was_halted => job.open_points(),
            _ => retry.demanded,
        }
    }
}
