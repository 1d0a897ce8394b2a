//! One live job, and what its records mean for the scheduler and for its user.

use crate::error::{Answer, Error};
use berth_model::{
    AllocationId, Attempt, AttemptId, JobId, JobRecord, Limit, Member, Overrides, Owner, PointRecord, State, Stopping,
    Target, WARMUP_POINT,
};
use berth_proto::v1;
use berth_scheduler::{Input, JobEntry, JobSettings, Placement, PointStatus, RunningAttempt};
use berth_spec::Plan;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// Only [`super::Jobs`] hands one out to be changed.
pub struct LiveJob {
    pub record: JobRecord,
    pub plan: Arc<Plan>,
    pub(super) environment: Arc<v1::Environment>,
    /// These are the records that may still change. Those of ended points are only in the store.
    pub(super) points: HashMap<u32, PointRecord>,
}

pub fn check_target(job: &JobRecord, target: Target) -> Answer<()> {
    let total = job.progress.counts.total();
    match target.point {
        Some(WARMUP_POINT) if !job.has_warmup => Err(Error::NoWarmup(job.id)),
        Some(point) if point > total => Err(Error::NoSuchPoint { target, last: job.id.point(total) }),
        _ => Ok(()),
    }
}

/// Whether both are there, and the new value is above the limit.
fn exceeds<T: Ord>(new: Option<T>, limit: Option<T>) -> bool {
    new.zip(limit).is_some_and(|(new, limit)| new > limit)
}

impl LiveJob {
    /// A user's priority above 0 orders only their own jobs.
    pub fn settings_of(record: &JobRecord, plan: &Plan) -> JobSettings {
        let overrides = record.overrides;
        let priority = overrides.priority.unwrap_or(plan.spec.priority);
        let highest_rank = match record.owner {
            Owner::Admin => priority,
            Owner::User(_) => record.admins_overrides.priority.unwrap_or(0).max(0),
        };
        JobSettings {
            owner: record.owner.clone(),
            rank: priority.min(highest_rank),
            priority,
            is_held: overrides.holds(),
            max_parallel: overrides.max_parallel.map_or(plan.spec.max_parallel, Limit::most),
            timeout: overrides
                .timeout
                .or(record.default_timeout.filter(|_| !plan.spec.has_timeout()).map(Limit::AtMost)),
        }
    }

    pub fn settings(&self) -> JobSettings {
        LiveJob::settings_of(&self.record, &self.plan)
    }

    /// `planned` is what the job file says. Only an admin's change can exceed the user's maximum.
    pub fn timeout_of(&self, point: u32, planned: Option<Duration>) -> Option<Duration> {
        let record = &self.record;
        match record.overrides.timeout.filter(|_| point != WARMUP_POINT) {
            Some(changed) if record.admins_overrides.timeout.is_some() => changed.most(),
            changed => {
                changed.unwrap_or(planned.or(record.default_timeout).into()).min(record.max_timeout.into()).most()
            }
        }
    }

    pub fn timeout(&self, point: u32) -> Option<Duration> {
        let planned = self.plan.spec.has_timeout().then(|| self.plan.point(point).ok()?.limits.timeout);
        self.timeout_of(point, planned.flatten())
    }

    pub fn point(&self, number: u32) -> Option<&PointRecord> {
        self.points.get(&number)
    }

    /// Gives the attempt with its number within the point, from 1.
    pub fn attempt(&self, point: u32, id: AttemptId) -> Option<(u32, &Attempt)> {
        self.point(point)?.attempt(id)
    }

    /// Gives each with its point's number, in the order of the points.
    fn attempts(&self, is_wanted: impl Fn(&Attempt) -> bool) -> Vec<(u32, &Attempt)> {
        let all =
            self.points.iter().flat_map(|(number, point)| point.attempts.iter().map(|attempt| (*number, attempt)));
        let mut attempts = Vec::from_iter(all.filter(|(_, attempt)| is_wanted(attempt)));
        attempts.sort_by_key(|(point, attempt)| (*point, attempt.id));
        attempts
    }

    /// Gives each with its point's number, in the order of the points.
    pub fn running_attempts(&self) -> Vec<(u32, &Attempt)> {
        self.attempts(Attempt::is_running)
    }

    /// Gives the record of the one point of a job that isn't a sweep, if that is known without the store.
    pub fn only_point(&self) -> Option<PointRecord> {
        if self.record.is_sweep {
            None
        } else if self.record.progress.counts[State::Pending] == 1 && self.points.is_empty() {
            Some(PointRecord::default())
        } else {
            self.point(1).cloned()
        }
    }

    /// Gives what the scheduler must be told in order to take the job on.
    pub fn inputs(&self, settings: JobSettings, failed_dependency: Option<JobId>, now_ms: u64) -> Vec<Input> {
        let id = self.record.id;
        let mut points = Vec::from_iter(self.points.iter().map(|(number, point)| (*number, point)));
        points.sort_by_key(|(number, _)| *number);
        let status = |point: &PointRecord| PointStatus {
            state: point.state,
            failures: point.failures,
            ends_series: point.ends_series,
        };
        let running = |(point, attempt): (u32, &Attempt)| RunningAttempt {
            point,
            placement: Placement {
                attempt: attempt.id,
                allocation: attempt.allocation,
                sites: attempt.members.iter().map(Member::site).collect(),
                warms_for: attempt.warms_for,
            },
            age: Duration::from_millis(now_ms.saturating_sub(attempt.started_at_ms)),
        };
        let warmups = self.point(WARMUP_POINT).into_iter().flat_map(|point| &point.attempts);
        let has_warmed = |warmup: &&Attempt| {
            warmup.warms_for.is_none() && !matches!(warmup.state, State::Running | State::Cancelled | State::Lost)
        };
        let mut inputs = vec![Input::Add(Box::new(JobEntry {
            id,
            plan: self.plan.clone(),
            settings,
            progress: self.record.progress.clone(),
            points: points.iter().map(|(number, point)| (*number, status(point))).collect(),
            running: self.running_attempts().into_iter().map(running).collect(),
            warmed_nodes: warmups
                .filter(has_warmed)
                .flat_map(|it| it.members.iter())
                .map(|it| it.node.clone())
                .collect(),
            failed_dependency,
        }))];
        for (_, attempt) in self.running_attempts() {
            let ends = attempt.members.iter().enumerate().filter_map(|(at, member)| Some((at, member.end.as_ref()?)));
            let released = ends.filter(|(_, end)| !end.keeps_server);
            inputs.extend(released.map(|(position, _)| Input::Released(attempt.allocation.of_member(position))));
        }
        inputs.extend(points.iter().filter_map(|(number, _)| self.evidence(*number)));
        for (number, point) in points.into_iter().filter(|(number, _)| *number != WARMUP_POINT) {
            match (point.stopping, point.attempts.last()) {
                (Some(Stopping::ForGood), _) => inputs.push(Input::Cancel(id, Some(number))),
                (Some(Stopping::PreemptedBy(by)), Some(last)) => inputs.push(Input::Preempted(last.allocation, by)),
                _ => {}
            }
        }
        inputs.extend(self.failures());
        inputs
    }

    /// Tells the scheduler on which GPUs the job's points have failed, so that their next attempts go elsewhere.
    pub fn failures(&self) -> Vec<Input> {
        // One that never started says nothing about its GPUs.
        let failed = self.attempts(|it| matches!(it.state, State::Failed | State::TimedOut) && it.exit_code.is_some());
        let input = |(point, attempt): (u32, &Attempt)| {
            Input::FailedOn(self.record.id.point(point), attempt.members[attempt.blamed].site())
        };
        failed.into_iter().map(input).collect()
    }

    /// Fails if only the admin may make this change. `awaited_by` gives the job that has reserved an allocation's GPUs.
    pub fn check_users_update(&self, new: Overrides, awaited_by: impl Fn(AllocationId) -> Option<JobId>) -> Answer<()> {
        let job = self.record.id;
        let admins = self.record.admins_overrides;
        if exceeds(new.timeout, admins.timeout) {
            return Err(Error::SetByAdmin { job, setting: "timeout" });
        } else if exceeds(new.max_parallel, admins.max_parallel) {
            return Err(Error::SetByAdmin { job, setting: "`max_parallel`" });
        } else if exceeds(new.priority, admins.priority) {
            return Err(Error::SetByAdmin { job, setting: "priority" });
        } else if new.is_held == Some(false) && admins.holds() {
            return Err(Error::HeldByAdmin(job));
        }
        let gains_rank =
            self.plan.spec.preemptible && new.priority.is_some_and(|new| new.min(0) > self.settings().rank);
        for (point, attempt) in self.running_attempts() {
            let gains_time = exceeds(new.timeout, Some(self.timeout(point).into()));
            if (gains_time || gains_rank) && self.point(point).is_some_and(|record| record.fills_in) {
                return Err(Error::FillsIn(job));
            } else if gains_time && let Some(by) = awaited_by(attempt.allocation) {
                return Err(Error::Awaited { job, by });
            }
        }
        Ok(())
    }

    /// It supposes that the rest take as long as those so far, and that as many run at once as now.
    pub fn estimated_finish_ms(&self, now_ms: u64) -> Option<u64> {
        let JobRecord { run_ms, runs, is_sweep, overrides, .. } = self.record;
        let starts = Vec::from_iter(self.running_attempts().iter().map(|(_, attempt)| attempt.started_at_ms));
        if runs == 0 || !is_sweep || self.record.is_search || starts.is_empty() || overrides.holds() {
            return None;
        }
        let running = starts.len() as u64;
        // Points that have run for longer than the mean show that it is too low.
        let ages_ms: u64 = starts.iter().map(|start| now_ms.saturating_sub(*start)).sum();
        let mean_ms = (run_ms / u64::from(runs)).max((run_ms + ages_ms) / (u64::from(runs) + running));
        let left_ms: u64 = starts.iter().map(|start| (start + mean_ms).saturating_sub(now_ms)).sum();
        let pending = u64::from(self.record.progress.counts[State::Pending]);
        Some(now_ms + (left_ms + mean_ms * pending) / running)
    }
}

#[test]
fn a_user_can_lower_what_the_admin_has_set_and_not_lift_it() {
    let hours = |hours: u64| Limit::AtMost(Duration::from_secs(hours * 3600));
    let admins_overrides = Overrides { timeout: Some(hours(2)), ..Overrides::default() };
    let job = LiveJob {
        record: JobRecord { admins_overrides, ..JobRecord::default() },
        plan: Plan::from_json(r#"{"run": "x"}"#).unwrap().into(),
        environment: Arc::default(),
        points: HashMap::new(),
    };
    let may_set =
        |limit| job.check_users_update(Overrides { timeout: Some(limit), ..Overrides::default() }, |_| None).is_ok();
    assert_eq!([hours(1), hours(2), hours(3), Limit::Unlimited].map(may_set), [true, true, false, false]);
}
