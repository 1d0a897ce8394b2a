//! What follows when an attempt ends: a retry, a cutoff, a halt, the job's end.

use super::Scheduler;
use crate::cluster::Allocation;
use crate::job::{AT_ONCE, Job, Warmth};
use crate::types::{AttemptEnd, Effect};
use berth_model::{Halt, JobId, Outcome, PointId, Reason, Site, State, Stopping};
use berth_spec::OnFailure;

const MAX_WASTED_WARMUPS: u32 = 3;

impl Scheduler {
    pub(super) fn attempt_ended(&mut self, end: AttemptEnd) {
        let Some(allocation) = self.cluster.end_attempt(end.attempt, end.keeps_server).cloned() else { return };
        self.learn_from(&allocation, &end);
        if !end.keeps_server || allocation.held().next().is_none() {
            self.release(allocation.id);
        }
        let site = allocation.sites[end.blamed].clone();
        let is_intact = end.keeps_server && allocation.released.is_empty();
        let Allocation { point, warms_for, stopping, follows_warmup, .. } = allocation;
        if let Some(waiting) = warms_for
            && !is_intact
            && stopping.is_none()
        {
            return self.warmup_lost_its_server(point.job.point(waiting), site, end);
        } else if point.is_warmup() {
            return self.touch(point.job);
        }
        let is_preempted = matches!(stopping, Some(Stopping::PreemptedBy(_)));
        match end.outcome {
            Outcome::Succeeded => self.conclude(point, State::Succeeded, end),
            outcome if is_preempted && outcome != Outcome::Forgotten => self.queue_again(point),
            Outcome::Cancelled => {
                self.set_point(point, State::Cancelled, Some(end.reason.map_or(Reason::Cancelled, Reason::Stated)))
            }
            _ if stopping.is_some() => self.set_point(point, State::Cancelled, Some(Reason::Cancelled)),
            Outcome::Declined if follows_warmup => self.warmup_was_wasted(point),
            Outcome::Declined | Outcome::Fenced => self.queue_again(point),
            Outcome::NodeLost if self.jobs[point.job].plan().spec.is_sweep => self.queue_again(point),
            Outcome::Forgotten => self.conclude(point, State::Lost, end),
            Outcome::Refused => self.refused(point, site, end),
            Outcome::Contested => self.failed(point, Site { gpus: Vec::new(), ..site }, end),
            Outcome::Failed
            | Outcome::TimedOut
            | Outcome::Lost
            | Outcome::NodeLost
            | Outcome::ServerExitedEarly
            | Outcome::ServerNeverReady => self.failed(point, site, end),
        }
    }

    /// Notes what the attempt has shown of its server, its GPUs and the warmth of its node.
    fn learn_from(&mut self, allocation: &Allocation, end: &AttemptEnd) {
        let job = &mut self.jobs[allocation.point.job];
        let took = self.now.saturating_sub(allocation.since);
        // A server that came up shows that the GPUs work, and a failure that `cutoff` or a search catches is a finding.
        let failed_at_once = matches!(end.outcome, Outcome::Failed | Outcome::ServerExitedEarly)
            && !(allocation.is_server_ready
                || allocation.stopping.is_some()
                || end.cutoff.is_some()
                || job.is_search())
            && took < AT_ONCE;
        let was_wary = job.suspects.has_shunned();
        if end.outcome == Outcome::Succeeded {
            allocation.sites.iter().for_each(|site| job.suspects.note_success(site));
            match allocation.server_group {
                Some(group) if allocation.warms_for.is_some() => job.servers.note_warmup(group, took),
                Some(group) => job.servers.note_run(group, took),
                None => {}
            }
        } else if failed_at_once {
            job.suspects.note_quick_failure(&allocation.sites[end.blamed]);
        }
        if allocation.point.is_warmup() && allocation.warms_for.is_none() {
            // A warm-up that fails is a warning on the rows, not a reason to run nothing.
            let warmth = match end.outcome {
                Outcome::Declined | Outcome::NodeLost | Outcome::Fenced | Outcome::Cancelled => Warmth::Cold,
                _ => Warmth::Warm,
            };
            allocation.sites.iter().for_each(|site| job.set_warmth(&site.node, warmth));
        }
        if was_wary != job.suspects.has_shunned() {
            self.requeue_all(allocation.point.job);
        }
    }

    fn queue_again(&mut self, point: PointId) {
        self.set_point(point, State::Pending, None);
    }

    /// No point runs on a cold server, so the one that this was started for bears the failure.
    fn warmup_lost_its_server(&mut self, point: PointId, site: Site, end: AttemptEnd) {
        self.touch(point.job);
        if !self.jobs[point.job].is_pending(point.point) {
            return;
        }
        match end.outcome {
            Outcome::Refused => self.refused(point, site, end),
            Outcome::ServerExitedEarly | Outcome::ServerNeverReady => self.failed(point, site, end),
            Outcome::Failed | Outcome::TimedOut | Outcome::Lost => {
                let reason = Some(Reason::ServerWarmupFailed(end.reason.unwrap_or_default()).into());
                self.failed(point, site, AttemptEnd { outcome: Outcome::Failed, reason, cutoff: None, ..end });
            }
            Outcome::Succeeded => self.warmup_was_wasted(point),
            _ => {}
        }
    }

    fn warmup_was_wasted(&mut self, point: PointId) {
        match self.jobs[point.job].note_wasted_warmup(point.point) {
            ..MAX_WASTED_WARMUPS => self.queue_again(point),
            times => self.end_point(point, State::Failed, Some(Reason::ServerGoneAfterWarmups { times }), None),
        }
    }

    fn refused(&mut self, point: PointId, site: Site, end: AttemptEnd) {
        self.jobs[point.job].note_refusal(point.point, site.node);
        let has_node_left = self.policy().has_node_left(&self.jobs[point.job], point.point);
        if has_node_left || self.jobs[point.job].pause(point.point, self.now) {
            self.queue_again(point);
        } else {
            self.conclude(point, State::Failed, AttemptEnd { cutoff: None, ..end });
        }
    }

    fn failed(&mut self, point: PointId, site: Site, end: AttemptEnd) {
        if self.jobs[point.job].note_failure(point.point, &site) {
            return self.queue_again(point);
        }
        self.conclude(point, end.outcome.state(), end.clone());
        if matches!(end.outcome, Outcome::ServerExitedEarly | Outcome::ServerNeverReady) && end.cutoff.is_none() {
            self.server_did_not_start(point, site, end);
        }
    }

    /// Fails the waiting points whose server is started in the same way, once it is clear that it can't start.
    fn server_did_not_start(&mut self, point: PointId, site: Site, end: AttemptEnd) {
        let timed_out = end.outcome == Outcome::ServerNeverReady;
        let looks_hopeless = self.jobs[point.job].note_failed_start(point.point, site, timed_out);
        let job = &self.jobs[point.job];
        if looks_hopeless && self.policy().gives_up_on_server(job, point.point, timed_out) {
            let reason = Reason::ServerDidNotStartFor { point, cause: end.reason.unwrap_or_default().summary };
            // To a search, a failure would say that the point is outside its bounds.
            let state = if job.is_search() { State::Skipped } else { State::Failed };
            for other in job.pending_with_server_of(point.point) {
                self.set_point(point.job.point(other), state, Some(reason.clone()));
            }
        }
    }

    fn conclude(&mut self, point: PointId, state: State, end: AttemptEnd) {
        self.end_point(point, state, end.reason.map(Reason::Stated), end.cutoff);
    }

    fn end_point(&mut self, point: PointId, state: State, reason: Option<Reason>, cutoff: Option<String>) {
        self.jobs[point.job].conclude(point.point, cutoff.is_some());
        self.set_point(point, state, reason);
        if cutoff.is_some() {
            self.skip_rest_of_series(point, cutoff);
        } else if state.is_failure() && self.jobs[point.job].plan().spec.on_failure == OnFailure::Stop {
            self.halt(point.job, Halt { state: State::Skipped, reason: Reason::StoppedOnFailure { of: point } });
        }
    }

    pub(super) fn skip_rest_of_series(&mut self, at: PointId, why: Option<String>) {
        let job = &self.jobs[at.job];
        for later in Vec::from_iter(job.later_in_series(at.point).filter(|later| job.is_pending(*later))) {
            self.set_point(at.job.point(later), State::Skipped, Some(Reason::CutOff { at, why: why.clone() }));
        }
    }

    /// Brings a search's open points up to date, and ends it once it has none. Says whether that has changed anything.
    pub(super) fn steer(&mut self, id: JobId) -> bool {
        let Some(course) = self.jobs.get_mut(id).and_then(Job::steer) else { return false };
        let has_changed = course.is_over || !course.lanes.is_empty();
        if course.is_over {
            self.halt(id, Halt { state: State::Skipped, reason: Reason::NotChosen });
        } else {
            self.requeue(id, course.lanes);
        }
        has_changed
    }

    pub(super) fn steer_searches(&mut self) -> bool {
        let searches = self.changed.iter().copied().filter(|id| self.jobs.get(*id).is_some_and(Job::is_search));
        let mut has_changed = false;
        for id in Vec::from_iter(searches) {
            has_changed |= self.steer(id);
        }
        has_changed
    }

    /// Ends every point that hasn't started, without an effect for each.
    pub(super) fn halt(&mut self, id: JobId, halt: Halt) {
        self.jobs[id].stop_pending(halt);
        self.requeue_all(id);
        self.stop_allocations(id, |held| held.point.is_warmup());
    }

    pub(super) fn skip_for_dependency(&mut self, id: JobId, dependency: JobId) {
        self.halt(id, Halt { state: State::Skipped, reason: Reason::DependencyFailed { job: dependency } });
    }

    pub(super) fn end_finished_jobs(&mut self) {
        let mut candidates: Vec<JobId> = self.changed.iter().copied().collect();
        while let Some(id) = candidates.pop() {
            if self.jobs.get(id).is_none_or(|job| job.counts().unfinished() > 0) {
                continue;
            }
            // Warm-ups on further nodes have nothing left to warm up for.
            self.stop_allocations(id, |_| true);
            if self.jobs[id].is_finished()
                && let Some((job, dependents)) = self.jobs.remove(id)
            {
                let state = job.final_state();
                self.effects.push(Effect::JobEnded(id, state, job.progress()));
                for dependent in dependents {
                    if dependent.needs_success && state != State::Succeeded {
                        self.skip_for_dependency(dependent.id, id);
                    }
                    self.touch(dependent.id);
                    candidates.push(dependent.id);
                }
            }
        }
    }
}
