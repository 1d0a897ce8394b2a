//! What follows when an attempt ends: a retry, a cutoff, a halt, the job's end.

use crate::Scheduler;
use crate::fit::When;
use crate::suspects::AT_ONCE;
use crate::types::*;
use berth_spec::{OnFailure, WARMUP_POINT};
use std::time::Duration;

const MAX_WASTED_WARMUPS: u32 = 3;

impl Scheduler {
    pub(crate) fn set_point(&mut self, id: PointId, state: State, reason: String) {
        let Some(job) = self.jobs.get_mut(&id.job).filter(|_| id.point != WARMUP_POINT) else {
            return self.touch(id.job);
        };
        let (state, reason) = match &job.halt {
            Some(halt) if state == State::Pending => (halt.state, halt.reason.clone()),
            _ => (state, reason),
        };
        job.set_state(id.point, state);
        self.effects.push(Effect::PointChanged(id, job.status(id.point), reason));
        let next = match state {
            State::Pending => Some(id.point),
            State::Running => None,
            _ => job.later_in_series(id.point).find(|later| job.state(*later) == State::Pending),
        };
        next.into_iter().for_each(|next| job.offer(next));
        let lanes: Vec<usize> = next.into_iter().chain([id.point]).map(|point| job.plan.lane_of(point)).collect();
        self.requeue(id.job, lanes);
    }

    pub(crate) fn attempt_ended(&mut self, end: AttemptEnd, now: Duration) {
        let Some(id) = self.attempts.remove(&end.attempt) else { return };
        let Some(allocation) = self.allocations.get_mut(&id) else { return };
        let Some(job) = self.jobs.get_mut(&allocation.point.job) else { return };
        allocation.attempt = None;
        let (point, was_stopped) = (allocation.point, allocation.stopping);
        let preempted_by = allocation.preempted_by;
        let warms_for = allocation.warms_for.map(|waiting| PointId { point: waiting, ..point });
        let follows_warmup = allocation.follows_warmup;
        let place = (allocation.node.clone(), allocation.gpus.clone());
        match allocation.server_group.filter(|_| end.outcome == Outcome::Succeeded) {
            Some(group) if warms_for.is_some() => job.servers.note_warmup(group, now.saturating_sub(allocation.since)),
            Some(group) => job.servers.note_run(group, now.saturating_sub(allocation.since)),
            None => {}
        }
        // A server that came up shows that the GPUs work, and a failure that `cutoff` catches is a finding.
        let failed_at_once = matches!(end.outcome, Outcome::Failed | Outcome::ServerDidNotStart { timed_out: false })
            && !(allocation.server_ready || was_stopped || end.cutoff.is_some())
            && now.saturating_sub(allocation.since) < AT_ONCE;
        let was_wary = job.suspects.shunned().next().is_some();
        if end.outcome == Outcome::Succeeded {
            job.suspects.note_success(&place.0, &place.1);
        } else if failed_at_once {
            job.suspects.note_quick_failure(&place.0, &place.1);
        }
        let changes_shape = was_wary != job.suspects.shunned().next().is_some();
        if point.point == WARMUP_POINT && warms_for.is_none() {
            // A warm-up that fails is a warning on the rows, not a reason to run nothing.
            match end.outcome {
                Outcome::Declined | Outcome::NodeLost | Outcome::Fenced | Outcome::Cancelled => {
                    job.warm.remove(&place.0)
                }
                _ => job.warm.insert(place.0.clone(), true),
            };
        }
        if changes_shape {
            self.requeue_all(point.job);
        }
        if !end.keeps_server {
            self.release(id);
        } else if !was_stopped {
            self.idle.insert(id);
        }
        match end.outcome {
            _ if let Some(waiting) = warms_for.filter(|_| !end.keeps_server && !was_stopped) => {
                self.warmup_lost_its_server(waiting, place, end)
            }
            _ if point.point == WARMUP_POINT => self.touch(point.job),
            Outcome::Succeeded => self.conclude(point, State::Succeeded, end),
            _ if preempted_by.is_some() && end.outcome != Outcome::Forgotten => {
                self.set_point(point, State::Pending, String::new())
            }
            _ if was_stopped => self.set_point(point, State::Cancelled, "cancelled".to_owned()),
            Outcome::Cancelled => self.set_point(point, State::Cancelled, end.reason),
            Outcome::Declined if follows_warmup => self.warmup_was_wasted(point, end),
            Outcome::Declined | Outcome::Fenced => self.set_point(point, State::Pending, String::new()),
            Outcome::NodeLost if self.jobs[&point.job].plan.spec.is_sweep => {
                self.set_point(point, State::Pending, String::new())
            }
            Outcome::Forgotten => self.conclude(point, State::Lost, end),
            Outcome::Refused => self.refused(point, place.0, end),
            Outcome::Contested => self.failed(point, State::Failed, (place.0, Vec::new()), end),
            Outcome::TimedOut => self.failed(point, State::TimedOut, place, end),
            Outcome::Lost | Outcome::NodeLost => self.failed(point, State::Lost, place, end),
            Outcome::Failed | Outcome::ServerDidNotStart { .. } => self.failed(point, State::Failed, place, end),
        }
    }

    /// No point runs on a cold server, so the one that this was started for bears the failure.
    fn warmup_lost_its_server(&mut self, point: PointId, place: (NodeName, Vec<u32>), end: AttemptEnd) {
        self.touch(point.job);
        if self.point_state(point) != Some(State::Pending) {
            return;
        }
        match end.outcome {
            Outcome::Refused => self.refused(point, place.0, end),
            Outcome::ServerDidNotStart { .. } => self.failed(point, State::Failed, place, end),
            Outcome::Failed | Outcome::TimedOut | Outcome::Lost => {
                let reason = format!("not run, since the warm-up of its server failed: {}", end.reason);
                self.failed(point, State::Failed, place, AttemptEnd { reason, cutoff: None, ..end });
            }
            Outcome::Succeeded => self.warmup_was_wasted(point, end),
            _ => {}
        }
    }

    fn warmup_was_wasted(&mut self, point: PointId, end: AttemptEnd) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        let retry_state = job.retry_state.entry(point.point).or_default();
        retry_state.wasted_warmups += 1;
        if retry_state.wasted_warmups < MAX_WASTED_WARMUPS {
            return self.set_point(point, State::Pending, String::new());
        }
        let reason =
            format!("not run, since its server was gone after its warm-up, {MAX_WASTED_WARMUPS} times in a row");
        self.conclude(point, State::Failed, AttemptEnd { reason, cutoff: None, ..end });
    }

    fn refused(&mut self, point: PointId, node: NodeName, end: AttemptEnd) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        let need = job.need(job.request_of(point.point));
        let warmup = job.warmup_need(job.plan.lane_of(point.point));
        let retries = job.plan.point(point.point).map_or(0, |point| point.limits.retries);
        let retry_state = job.retry_state.entry(point.point).or_default();
        retry_state.refused_by.insert(node);
        let mut others =
            self.nodes.values().filter(|node| node.reachable && !retry_state.refused_by.contains(&node.name));
        if others.any(|node| warmup.iter().chain([&need]).all(|need| node.fit(need, When::Ever).is_ok())) {
            self.set_point(point, State::Pending, String::new());
        } else if retry_state.failures < retries && job.halt.is_none() {
            retry_state.pause(self.now);
            retry_state.failures += 1;
            self.set_point(point, State::Pending, String::new());
        } else {
            self.conclude(point, State::Failed, AttemptEnd { cutoff: None, ..end });
        }
    }

    fn failed(&mut self, point: PointId, state: State, place: (NodeName, Vec<u32>), end: AttemptEnd) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        let retries = job.plan.point(point.point).map_or(0, |point| point.limits.retries);
        if retries > 0 && job.halt.is_none() {
            let retry_state = job.retry_state.entry(point.point).or_default();
            retry_state.failures += 1;
            retry_state.failed_on.push(place.clone());
            if retry_state.failures <= retries {
                return self.set_point(point, State::Pending, String::new());
            }
        }
        let (outcome, reason, is_caught) = (end.outcome.clone(), end.reason.clone(), end.cutoff.is_some());
        self.conclude(point, state, end);
        if let (Outcome::ServerDidNotStart { timed_out }, false) = (outcome, is_caught) {
            self.server_did_not_start(point, place, timed_out, &reason);
        }
    }

    fn conclude(&mut self, point: PointId, state: State, end: AttemptEnd) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        job.retry_state.remove(&point.point);
        let stops = state.is_failure() && end.cutoff.is_none() && job.plan.spec.on_failure == OnFailure::Stop;
        job.series_ends.extend(end.cutoff.is_some().then_some(point.point));
        self.set_point(point, state, end.reason);
        if let Some(why) = end.cutoff {
            self.skip_rest_of_series(point, &format!(": {why}"));
        }
        if stops {
            self.halt(
                point.job,
                State::Skipped,
                format!("point {}.{} failed, and `on_failure` is `stop`", point.job, point.point),
            );
        }
    }

    pub(crate) fn skip_rest_of_series(&mut self, point: PointId, detail: &str) {
        let job = &self.jobs[&point.job];
        for later in
            job.later_in_series(point.point).filter(|later| job.state(*later) == State::Pending).collect::<Vec<_>>()
        {
            let reason = format!("cut off at {}.{}{detail}", point.job, point.point);
            self.set_point(PointId { point: later, ..point }, State::Skipped, reason);
        }
    }

    /// Ends every point that hasn't started, without an effect for each.
    pub(crate) fn halt(&mut self, id: JobId, state: State, reason: String) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        // An earlier halt stands, since the points without a record are read through it.
        let state = job.halt.get_or_insert(Halt { state, reason }).state;
        for point in job.points() {
            if job.state(point) == State::Pending {
                job.set_state(point, state);
            }
        }
        self.requeue_all(id);
        let unneeded = self.jobs[&id].allocations.iter().filter(|id| self.allocations[id].point.point == WARMUP_POINT);
        unneeded.copied().collect::<Vec<_>>().into_iter().for_each(|id| self.stop(id));
    }

    pub(crate) fn end_finished_jobs(&mut self) {
        let mut candidates: Vec<JobId> = self.changed_jobs.iter().copied().collect();
        while let Some(id) = candidates.pop() {
            let Some(job) = self.jobs.get(&id) else { continue };
            if job.count(State::Pending) + job.count(State::Running) == 0 {
                // Warm-ups on further nodes have nothing left to warm up for.
                job.allocations.clone().into_iter().for_each(|id| self.stop(id));
            }
            if !self.jobs[&id].is_finished() {
                continue;
            }
            let Some(job) = self.jobs.remove(&id) else { continue };
            self.preemptible_jobs -= usize::from(job.plan.spec.preemptible);
            let state = job.final_state();
            self.effects.push(Effect::JobEnded(id, state, job.progress()));
            for dependent in self.dependents.remove(&id).unwrap_or_default() {
                let Some(waiting) = self.jobs.get_mut(&dependent) else { continue };
                if waiting.waits_for.remove(&id) && state != State::Succeeded && waiting.plan.spec.after.contains(&id.0)
                {
                    self.skip_for_dependency(dependent, id);
                }
                self.touch(dependent);
                candidates.push(dependent);
            }
        }
    }

    pub(crate) fn skip_for_dependency(&mut self, id: JobId, dependency: JobId) {
        self.halt(id, State::Skipped, format!("job {dependency}, which it comes after, didn't succeed"));
    }
}
