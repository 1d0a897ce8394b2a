//! What the leader does unasked: it stops jobs whose GPUs are idle, and notes the faults of nodes among the events.

use crate::leader::Leader;
use berth_model::{Action, Actor, Attempt, JobId, JobRecord, News, NodeName, Reason, Target};
use berth_scheduler::Input;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// An agent that restarts, or that looks for a new leader, is back within this.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Patrol {
    warned: BTreeSet<JobId>,
    absent_since: BTreeMap<NodeName, Duration>,
}

impl Leader {
    /// Gives how long all its GPUs have done nothing, if each of them can tell.
    pub(in crate::leader) fn idle_time(&self, attempt: &Attempt) -> Option<Duration> {
        let members = attempt.members.iter().filter(|member| member.end.is_none());
        let gpus = members.flat_map(|member| member.grants.iter().map(move |grant| (&member.node, grant.gpu)));
        let idle =
            gpus.map(|(node, gpu)| self.nodes.session(node).and(self.live.activity(node, gpu, |it| it.idle_for)?));
        Some(idle.min()??.min(Duration::from_millis(self.now.unix_ms.saturating_sub(attempt.started_at_ms))))
    }

    /// Gives the idle time and its limit, once half of that has passed.
    pub(in crate::leader) fn idleness(&self, job: &JobRecord, attempt: &Attempt) -> Option<(Duration, Duration)> {
        let limit = self.rules_for(job).idle_timeout?;
        self.idle_time(attempt).filter(|idle| *idle >= limit / 2).map(|idle| (idle, limit))
    }

    /// Cancels it, with the reason on each attempt that runs.
    pub(in crate::leader) fn intervene(&mut self, target: Target, reason: Reason) {
        let Some(job) = self.jobs.get(target.job) else { return };
        let running = job.running_attempts().into_iter().filter(|(point, _)| target.includes(*point));
        for (point, id) in Vec::from_iter(running.map(|(point, attempt)| (target.job.point(point), attempt.id))) {
            self.jobs.change_attempt(point, id, |attempt| attempt.reason = Some(reason.clone().into()));
        }
        self.apply(Input::Cancel(target.job, target.point));
        self.jobs.note_event(target.job, self.event(Actor::Controller, Action::Cancelled(target)));
    }

    pub(in crate::leader) fn patrol(&mut self) {
        if self.cluster.policy.is_some_and(|it| it.idle_timeout_ms > Some(0)) || self.users.has_any_idle_timeout() {
            self.watch_idle_gpus();
        }
        self.watch_faults();
    }

    fn watch_idle_gpus(&mut self) {
        let mut idlers = BTreeSet::new();
        let mut overdue = Vec::new();
        // An attempt that runs has a reason only while it is being stopped.
        for (job, attempt) in self.jobs.running().filter(|(_, attempt)| attempt.reason.is_none()) {
            let Some((idle, limit)) = self.idleness(job, attempt) else { continue };
            idlers.insert(job.id);
            if idle >= limit
                && self.patrol.warned.contains(&job.id)
                && let Some(point) = self.jobs.point_of_running(attempt.id)
            {
                overdue.push((if job.is_sweep && !point.is_warmup() { point.into() } else { job.id.into() }, limit));
            }
        }
        for id in &idlers - &self.patrol.warned {
            let to = self.jobs.get(id).and_then(|job| job.record.notify.as_ref()).map(|notify| notify.to.clone());
            let message = to.map(|to| Action::MessageDue { to, news: News::JobIdles(id) });
            for action in [Action::IdleWarned(id)].into_iter().chain(message) {
                self.jobs.note_event(id, self.event(Actor::Controller, action));
            }
        }
        self.patrol.warned = idlers;
        for (target, limit) in overdue {
            self.intervene(target, Reason::Idle { limit });
        }
    }

    fn watch_faults(&mut self) {
        let now = self.now.since_election;
        let mut earlier = std::mem::take(&mut self.patrol.absent_since);
        for name in Vec::from_iter(self.nodes.names().cloned()) {
            if self.nodes.session(&name).is_none() {
                let since = earlier.remove(&name).unwrap_or(now);
                self.patrol.absent_since.insert(name.clone(), since);
                if now - since < UNREACHABLE_AFTER {
                    continue;
                }
            }
            self.nodes.note_faults(&name, self.now.unix_ms);
        }
    }
}
