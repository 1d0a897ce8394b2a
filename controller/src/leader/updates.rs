//! A live job's settings: changing them, and what they mean for its wait and its finish.

use super::Leader;
use super::jobs::Answer;
use crate::access::Role;
use crate::convert;
use crate::service::store_failed;
use berth_proto::v1;
use berth_scheduler::{AllocationId, AttemptId, Event, JobId, PointId};
use tonic::Status;

impl Leader {
    pub(super) async fn update(&mut self, role: &Role, request: v1::UpdateJobRequest) -> Answer<v1::UpdateJobResponse> {
        let (id, mut record) =
            (JobId(request.job), self.find_target(role, v1::Target { job: request.job, point: None }).await?);
        let Some(plan) = self.jobs.get(&id).map(|job| job.plan.clone()) else {
            return Err(Status::failed_precondition(format!("job {id} has ended, so there is nothing to change")));
        };
        let running = self.running_attempts(id);
        if let Some(timeout_ms) = request.timeout_ms.filter(|_| *role != Role::Admin) {
            let present =
                |point| record.timeout_ms.or(Some(plan.point(point).ok()?.limits.timeout?.as_millis() as u64));
            let delays = |(point, attempt): &(u32, v1::Attempt)| {
                let fills_in =
                    self.scheduler.holding(AllocationId(attempt.allocation)).is_some_and(|held| held.fills_in);
                fills_in && (timeout_ms == 0 || Some(timeout_ms) > present(*point))
            };
            if running.iter().any(delays) {
                return Err(Status::permission_denied(format!(
                    "job {id} was let ahead of another because of its timeout, so only the admin can raise that"
                )));
            }
        }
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
            let left =
                running.iter().map(|(_, attempt)| (attempt.started_at_ms + mean_ms).saturating_sub(self.now.unix_ms));
            let work_ms = left.sum::<u64>() + mean_ms * u64::from(counts.pending);
            view.estimated_finish_at_ms = self.now.unix_ms + work_ms / running.len() as u64;
        }
    }

    pub(crate) fn priority(&self, id: JobId) -> Option<i32> {
        self.jobs.get(&id).map(|job| job.record.priority.unwrap_or(job.plan.spec.priority))
    }

    pub(crate) fn interactive_jobs(&self) -> Vec<u64> {
        self.jobs.values().filter(|job| job.record.is_interactive).map(|job| job.record.id).collect()
    }

    pub(crate) fn snapshots_in_use(&self) -> Vec<String> {
        self.jobs.values().filter(|job| job.plan.spec.sync).map(|job| job.record.snapshot.clone()).collect()
    }
}
