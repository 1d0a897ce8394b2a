//! A live job's settings: changing them, and what they mean for its wait and its finish.

use super::jobs::Answer;
use super::{Leader, LiveJob};
use crate::api::store_failed;
use crate::auth::Role;
use crate::leader::convert;
use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_proto::v1;
use berth_scheduler::{AllocationId, AttemptId, Event, JobId, JobSettings, PointId};
use berth_spec::Plan;
use tonic::Status;

/// For a limit of which 0 is none.
fn exceeds(new: u64, limit: u64) -> bool {
    limit > 0 && (new == 0 || new > limit)
}

impl Leader {
    pub(super) fn settings(&self, record: &JobRecord, plan: &Plan) -> JobSettings {
        let mut settings = convert::settings(record, plan);
        settings.is_held |= self.is_orphan(record);
        settings
    }

    pub(super) fn apply_settings(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get(&id) {
            self.apply(Event::Update(id, self.settings(&job.record, &job.plan)));
        }
    }

    /// Why a user can't make this change, though the admin can.
    fn admins_only(&self, id: JobId, request: &v1::UpdateJobRequest) -> Option<String> {
        let LiveJob { record, plan, points, .. } = &*self.jobs[&id];
        let is_above = |new: Option<u64>, limit| new.is_some_and(|new| exceeds(new, limit));
        let lifted = if is_above(request.timeout_ms, record.timeout_ms_from_admin) {
            Some("timeout")
        } else if is_above(request.max_parallel.map(u64::from), record.max_parallel_from_admin.into()) {
            Some("`max_parallel`")
        } else if request.priority.zip(record.priority_from_admin).is_some_and(|(new, limit)| new > limit) {
            Some("priority")
        } else {
            None
        };
        if let Some(setting) = lifted {
            return Some(format!("the admin has set the {setting} of job {id}, so only the admin can raise it"));
        } else if request.held == Some(false) && record.is_held_by_admin {
            return Some(format!("the admin has held job {id}, so only the admin can release it"));
        }
        let rank = convert::settings(record, plan).rank;
        let gains_rank = plan.spec.preemptible && request.priority.is_some_and(|new| new.min(0) > rank);
        for (point, attempt) in self.running_attempts(id) {
            let planned = || Some(plan.point(point).ok()?.limits.timeout?.as_millis() as u64);
            let gains_time = is_above(request.timeout_ms, record.timeout_ms.or_else(planned).unwrap_or(0));
            if (gains_time || gains_rank) && points.get(&point).is_some_and(|record| record.fills_in) {
                return Some(format!(
                    "job {id} was let ahead of another because of its timeout or its low priority, so only the admin can raise that"
                ));
            } else if gains_time && let Some(other) = self.scheduler.awaited_by(AllocationId(attempt.allocation)) {
                return Some(format!(
                    "job {other} has reserved the GPUs of job {id}, so only the admin can extend its timeout"
                ));
            }
        }
        None
    }

    pub(super) fn update(&mut self, role: &Role, request: v1::UpdateJobRequest) -> Answer<v1::UpdateJobResponse> {
        let id = JobId(request.job);
        let Some(mut record) = self.jobs.get(&id).map(|job| job.record.clone()) else {
            return Err(Status::failed_precondition(format!("job {id} has ended, so there is nothing to change")));
        };
        role.check_owns(&record)?;
        if request.held == Some(false) && self.is_orphan(&record) {
            return Err(Status::failed_precondition(format!(
                "the user of job {id} has been removed, so it stays held"
            )));
        }
        if *role == Role::Admin {
            record.is_held_by_admin = request.held.unwrap_or(record.is_held_by_admin);
            record.priority_from_admin = request.priority.or(record.priority_from_admin);
            record.timeout_ms_from_admin = request.timeout_ms.unwrap_or(record.timeout_ms_from_admin);
            record.max_parallel_from_admin = request.max_parallel.unwrap_or(record.max_parallel_from_admin);
        } else if let Some(why) = self.admins_only(id, &request) {
            return Err(Status::permission_denied(why));
        }
        record.is_held = request.held.unwrap_or(record.is_held);
        record.priority = request.priority.or(record.priority);
        record.timeout_ms = request.timeout_ms.or(record.timeout_ms);
        record.max_parallel = request.max_parallel.or(record.max_parallel);
        self.jobs.entry(id).and_modify(|job| job.record = record);
        self.apply_settings(id);
        let running = self.running_attempts(id);
        for (point, attempt) in running.into_iter().filter(|_| request.timeout_ms.is_some()) {
            let order = self.start_order(PointId { job: id, point }, AttemptId(attempt.id)).map_err(store_failed)?;
            self.batch.orders.push((attempt.node.into(), order));
        }
        Ok(v1::UpdateJobResponse {})
    }

    pub(crate) fn add_outlook(&self, view: &mut v1::Job) {
        let (id, counts) = (JobId(view.id), view.points.unwrap_or_default());
        let Some(job) = self.jobs.get(&id) else { return };
        view.queue_position = self.scheduler.queue_position(id);
        // If the rest take as long as those so far, and as many run at once as now.
        let running = self.running_attempts(id);
        if let Some(mean_ms) = job
            .record
            .run_ms
            .checked_div(job.record.runs.into())
            .filter(|_| view.is_sweep && !running.is_empty() && !view.is_held)
        {
            // Points that have run for longer than that show that the mean is too low.
            let ages = running.iter().map(|(_, attempt)| self.now.unix_ms.saturating_sub(attempt.started_at_ms));
            let runs = u64::from(job.record.runs) + running.len() as u64;
            let mean_ms = mean_ms.max((job.record.run_ms + ages.sum::<u64>()) / runs);
            let left =
                running.iter().map(|(_, attempt)| (attempt.started_at_ms + mean_ms).saturating_sub(self.now.unix_ms));
            let work_ms = left.sum::<u64>() + mean_ms * u64::from(counts.pending);
            view.estimated_finish_at_ms = self.now.unix_ms + work_ms / running.len() as u64;
        }
    }

    pub(crate) fn priority(&self, id: JobId) -> Option<i32> {
        self.jobs.get(&id).map(|job| job.record.priority.unwrap_or(job.plan.spec.priority))
    }

    /// Up to `most` of those after the job `after`, each with its one point's record if that is in memory.
    pub(crate) fn live_jobs(&self, after: u64, most: usize) -> Vec<(JobRecord, Option<PointRecord>)> {
        let only_point = |job: &LiveJob| match job.record.points {
            _ if job.record.is_sweep => None,
            Some(counts) if counts.pending == 1 && job.points.is_empty() => {
                Some(PointRecord { state: v1::State::Pending.into(), ..Default::default() })
            }
            _ => job.points.get(&1).cloned(),
        };
        let later = self.jobs.range(JobId(after.saturating_add(1))..);
        later.take(most).map(|(_, job)| (job.record.clone(), only_point(job))).collect()
    }

    /// Each with whether it has begun.
    pub(crate) fn interactive_jobs(&self) -> Vec<(u64, bool)> {
        let shells = self.jobs.values().map(|job| &job.record).filter(|job| job.is_interactive);
        shells.map(|job| (job.id, job.started_at_ms > 0)).collect()
    }
}
