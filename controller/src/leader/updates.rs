//! A live job's settings: changing them, and what they mean for its wait and its finish.

use super::jobs::Answer;
use super::{Leader, LiveJob};
use crate::access::Role;
use crate::convert;
use crate::service::store_failed;
use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_proto::v1;
use berth_scheduler::{AttemptId, Event, JobId, PointId};
use tonic::Status;

impl Leader {
    pub(super) async fn update(&mut self, role: &Role, request: v1::UpdateJobRequest) -> Answer<v1::UpdateJobResponse> {
        let (id, mut record) =
            (JobId(request.job), self.find_target(role, v1::Target { job: request.job, point: None }).await?);
        let Some(plan) = self.jobs.get(&id).map(|job| job.plan.clone()) else {
            return Err(Status::failed_precondition(format!("job {id} has ended, so there is nothing to change")));
        };
        let running = self.running_attempts(id);
        let job = &self.jobs[&id];
        let gains = |point: &u32| {
            let timeout_ms =
                record.timeout_ms.or_else(|| Some(plan.point(*point).ok()?.limits.timeout?.as_millis() as u64));
            let rank = convert::settings(&record, &plan).rank;
            request.timeout_ms.zip(timeout_ms).is_some_and(|(new, old)| old > 0 && (new == 0 || new > old))
                || (plan.spec.preemptible && request.priority.is_some_and(|new| new.min(0) > rank))
        };
        let mut filling_in = running
            .iter()
            .map(|(point, _)| point)
            .filter(|point| job.points.get(point).is_some_and(|record| record.fills_in));
        if *role != Role::Admin && filling_in.any(gains) {
            return Err(Status::permission_denied(format!(
                "job {id} was let ahead of another because of its timeout or its low priority, so only the admin can raise that"
            )));
        }
        if request.held == Some(false) && record.is_held_by_admin && *role != Role::Admin {
            return Err(Status::permission_denied(format!(
                "the admin has held job {id}, so only the admin can release it"
            )));
        }
        record.is_held_by_admin = request.held.filter(|_| *role == Role::Admin).unwrap_or(record.is_held_by_admin);
        record.is_held = request.held.unwrap_or(record.is_held);
        record.priority = request.priority.or(record.priority);
        record.priority_from_admin = request.priority.filter(|_| *role == Role::Admin).or(record.priority_from_admin);
        record.timeout_ms = request.timeout_ms.or(record.timeout_ms);
        record.max_parallel = request.max_parallel.or(record.max_parallel);
        self.apply(Event::Update(id, convert::settings(&record, &plan)));
        self.jobs.entry(id).and_modify(|job| job.record = record);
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

    pub(crate) fn interactive_jobs(&self) -> Vec<u64> {
        self.jobs.values().filter(|job| job.record.is_interactive).map(|job| job.record.id).collect()
    }

    pub(crate) fn snapshots_in_use(&self) -> Vec<String> {
        self.jobs.values().filter(|job| job.plan.spec.sync).map(|job| job.record.snapshot.clone()).collect()
    }
}
