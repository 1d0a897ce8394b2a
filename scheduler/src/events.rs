//! Applies events: jobs that come and are changed, and nodes that come and go.

use crate::Scheduler;
use crate::job::Job;
use crate::node::Node;
use crate::types::*;
use std::time::Duration;

impl Scheduler {
    /// Events about what the scheduler doesn't know, such as a report that comes twice, change nothing.
    pub fn apply(&mut self, event: Event, now: Duration) {
        self.now = now;
        match event {
            Event::Add(entry) => self.add(*entry, now),
            Event::Cancel(job, point) => self.cancel(job, point),
            Event::Retry(job, point) => self.retry(job, point),
            Event::Update(id, settings) => {
                self.jobs.entry(id).and_modify(|job| (job.settings, job.was_updated) = (settings, true));
                self.requeue_all(id);
            }
            Event::FailedOn(point, node, gpus) => self.note_failure(point, (node, gpus)),
            Event::Preempted(allocation, by) => self.stop_for(allocation, by),
            Event::Cap(owner, most) => self.account(&owner).max_gpus = most,
            Event::Used(owner, gpu_seconds) => self.account(&owner).charge(gpu_seconds),
            Event::Inventory(name, info) => {
                self.nodes.entry(name.clone()).or_insert_with(|| Node { name: name.clone(), ..Node::default() });
                self.change_node(&name, |node| node.set_info(info));
                self.vacancies.note_links(&self.nodes[&name]);
                self.recount(&name);
            }
            Event::Conditions(name, conditions) => self.change_node(&name, |node| node.set_conditions(conditions)),
            Event::Unreachable(name) => self.change_node(&name, |node| node.reachable = false),
            Event::Closed(name, why) => self.change_node(&name, |node| node.closed = why),
            Event::RemoveNode(name) => self.remove_node(&name),
            Event::ServerReady(allocation) => self.server_ready(allocation, now),
            Event::AttemptEnded(end) => self.attempt_ended(end, now),
            Event::Released(allocation) => self.release(allocation),
        }
    }

    fn note_failure(&mut self, point: PointId, place: (NodeName, Vec<u32>)) {
        if self.point_state(point).is_some_and(|state| !state.has_ended())
            && let Some(job) = self.jobs.get_mut(&point.job)
        {
            let failed_on = &mut job.retry_state.entry(point.point).or_default().failed_on;
            failed_on.retain(|known| *known != place);
            failed_on.push(place);
        }
    }

    fn remove_node(&mut self, name: &NodeName) {
        if self.nodes.get(name).is_some_and(|node| node.allocations.is_empty()) {
            self.change_node(name, |node| node.reachable = false);
            self.nodes.remove(name);
            self.jobs.values_mut().for_each(|job| _ = job.warm.remove(name));
        }
    }

    fn add(&mut self, entry: JobEntry, now: Duration) {
        let id = entry.id;
        let mut job = Job::new(id, entry.plan, entry.settings, entry.progress);
        self.preemptible_jobs += usize::from(job.plan.spec.preemptible);
        for (point, status) in entry.points {
            if job.points().contains(&point) {
                job.set_state(point, status.state);
                job.series_ends.extend(status.ends_series.then_some(point));
                if status.failures > 0 && !status.state.has_ended() {
                    job.retry_state.entry(point).or_default().failures = status.failures;
                    job.offer(point);
                }
            }
        }
        job.warm = entry.warmed_nodes.into_iter().map(|node| (node, true)).collect();
        let (halt, series_ends) = (job.halt.clone(), job.series_ends.clone());
        self.jobs.insert(id, Box::new(job));
        self.wait_for_dependencies(id);
        for (point, placement, age) in entry.running {
            self.next_attempt = self.next_attempt.max(placement.attempt.0 + 1);
            self.occupy(PointId { job: id, point }, &placement, now, age);
        }
        // Reused points may end a series, and a store that commits in parts may have lost the skips.
        series_ends.into_iter().for_each(|point| self.skip_rest_of_series(PointId { job: id, point }, ""));
        match (halt, entry.failed_dependency) {
            (Some(Halt { state: State::Cancelled, .. }), _) => self.cancel(id, None),
            (Some(Halt { state, reason }), _) => self.halt(id, state, reason),
            (None, Some(dependency)) => self.skip_for_dependency(id, dependency),
            (None, None) => self.requeue_all(id),
        }
    }

    fn wait_for_dependencies(&mut self, id: JobId) {
        let spec = &self.jobs[&id].plan.spec;
        // Only an earlier job can be waited for, which rules out cycles.
        let named = spec.after.iter().chain(&spec.after_any).map(|other| JobId(*other)).filter(|other| *other < id);
        let live: Vec<JobId> = named.filter(|other| self.jobs.contains_key(other)).collect();
        live.iter().for_each(|other| self.dependents.entry(*other).or_default().push(id));
        self.jobs.entry(id).and_modify(|job| job.waits_for = live.into_iter().collect());
    }

    fn cancel(&mut self, id: JobId, point: Option<u32>) {
        let Some(job) = self.jobs.get(&id) else { return };
        let is_target = |allocation: &&AllocationId| {
            let allocation = &self.allocations[allocation];
            point.is_none_or(|point| allocation.point.point == point && allocation.attempt.is_some())
        };
        job.allocations.iter().filter(is_target).copied().collect::<Vec<_>>().into_iter().for_each(|id| self.stop(id));
        match point.map(|point| PointId { job: id, point }) {
            None => self.halt(id, State::Cancelled, "cancelled".to_owned()),
            Some(point) if self.point_state(point) == Some(State::Pending) => {
                self.set_point(point, State::Cancelled, "cancelled".to_owned());
            }
            Some(_) => {}
        }
    }

    fn retry(&mut self, id: JobId, only: Option<u32>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let kept_ends = job.series_ends.iter().filter(|end| only.is_none() && job.state(**end) == State::Succeeded);
        let cut_off: std::collections::BTreeSet<u32> = kept_ends.flat_map(|end| job.later_in_series(*end)).collect();
        let is_chosen = |point: u32, state: State| {
            let stays_cut_off = state == State::Skipped && cut_off.contains(&point);
            only.is_none_or(|only| only == point) && state.has_ended() && state != State::Succeeded && !stays_cut_off
        };
        if !job.points().any(|point| is_chosen(point, job.state(point))) {
            return self.touch(id);
        }
        let halt = job.halt.take();
        job.servers = Default::default();
        // GPUs have cooled since the job ended, so it warms up again.
        job.warm.retain(|_, done| !*done || !job.allocations.is_empty());
        for point in job.points() {
            let Some(job) = self.jobs.get_mut(&id) else { return };
            let state = job.state(point);
            if is_chosen(point, state) {
                job.retry_state.remove(&point);
                job.series_ends.remove(&point);
                self.set_point(PointId { job: id, point }, State::Pending, String::new());
            } else if let Some(halt) = halt.as_ref().filter(|halt| halt.state == state) {
                // The halt no longer speaks for it.
                self.effects.push(Effect::PointChanged(
                    PointId { job: id, point },
                    job.status(point),
                    halt.reason.clone(),
                ));
            }
        }
        self.wait_for_dependencies(id);
        self.requeue_all(id);
    }
}
