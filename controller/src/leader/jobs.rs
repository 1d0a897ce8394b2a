//! What clients ask for: submit, cancel and retry. The outer error ends the term; the inner one is the answer.

use super::Leader;
use crate::records;
use crate::service::{check_target, no_such_job};
use crate::store::Unit;
use anyhow::Result;
use berth_proto::store::v1::{JobRecord, PointRecord, RequestRecord};
use berth_proto::v1::{self, State, submit_response::Refusal};
use berth_scheduler::{Event, JobId, PointId};
use berth_spec::Plan;
use std::sync::Arc;
use tonic::Status;

type Answer<T> = Result<Result<T, Status>>;

/// A submit, checked and encrypted before it reaches the leader's task.
pub(crate) struct NewJob {
    pub key: String,
    pub record: JobRecord,
    pub plan: Arc<Plan>,
    pub environment: v1::Environment,
    pub blobs: Vec<Unit>,
    pub reused: Vec<(u32, PointRecord)>,
    pub allow_unplaceable: bool,
}

fn refuse(field: &str, message: String, hint: String) -> Answer<v1::SubmitResponse> {
    Ok(Ok(v1::SubmitResponse {
        refusal: Some(Refusal { field: field.to_owned(), message, hint }),
        ..Default::default()
    }))
}

impl Leader {
    async fn find_job(&self, id: u64) -> Result<Option<JobRecord>> {
        match self.jobs.get(&JobId(id)) {
            Some(job) => Ok(Some(job.record.clone())),
            None => records::get_job(&*self.shared.store, id).await,
        }
    }

    async fn earlier_answer(&self, key: &str) -> Result<Option<RequestRecord>> {
        let submitted = self.batch.submits.values().find(|(other, _)| other == key).map(|(_, record)| record);
        match submitted.or(self.batch.retries.get(key)) {
            Some(record) => Ok(Some(*record)),
            None => records::get(&*self.shared.store, &records::request_key(key)).await,
        }
    }

    async fn failed_dependency(&self, plan: &Plan) -> Result<Option<JobId>> {
        for other in &plan.spec.after {
            let state = self.find_job(*other).await?.map(|record| record.final_state());
            if state.is_some_and(|state| state.has_ended() && state != State::Succeeded) {
                return Ok(Some(JobId(*other)));
            }
        }
        Ok(None)
    }

    pub(super) async fn submit(&mut self, job: NewJob) -> Answer<v1::SubmitResponse> {
        let NewJob { key, mut record, plan, environment, blobs, reused, allow_unplaceable } = job;
        if let Some(RequestRecord { job, points }) = self.earlier_answer(&key).await? {
            return Ok(Ok(v1::SubmitResponse { job, reused_points: points, refusal: None }));
        }
        for (field, others) in [("after", &plan.spec.after), ("after_any", &plan.spec.after_any)] {
            for other in others {
                if self.find_job(*other).await?.is_none() {
                    return refuse(
                        field,
                        format!("there is no job {other} to wait for"),
                        "`ctl jobs --all` lists the jobs".to_owned(),
                    );
                }
            }
        }
        if let Some(refusal) = (!allow_unplaceable).then(|| self.scheduler.refusal(&plan)).flatten() {
            return refuse(refusal.field, refusal.message, refusal.hint);
        }
        let id = JobId(self.cluster.next_job);
        self.cluster.next_job += 1;
        (record.id, record.submitted_at_ms) = (id.0, berth_proto::unix_time_ms());
        let reused_points = reused.len() as u32;
        self.batch.blobs.extend(blobs);
        self.batch.submits.insert(id, (key, RequestRecord { job: id.0, points: reused_points }));
        self.batch.jobs.insert(id, reused.iter().map(|(number, _)| *number).collect());
        let failed_dependency = self.failed_dependency(&plan).await?;
        self.add_job(record, plan, Arc::new(environment), reused, failed_dependency);
        Ok(Ok(v1::SubmitResponse { job: id.0, reused_points, refusal: None }))
    }

    async fn find_target(&self, target: v1::Target) -> Answer<JobRecord> {
        let record = self.find_job(target.job).await?.ok_or_else(|| no_such_job(target.job));
        Ok(record.and_then(|record| check_target(&record, target).map(|()| record)))
    }

    pub(super) async fn cancel(&mut self, target: v1::Target) -> Answer<v1::CancelResponse> {
        let id = JobId(target.job);
        let had_ended = match target.point {
            None => !self.jobs.contains_key(&id),
            Some(point) => self.scheduler.point_state(PointId { job: id, point }).is_none_or(|state| state.has_ended()),
        };
        if had_ended {
            return Ok(self.find_target(target).await?.map(|_| v1::CancelResponse { had_ended }));
        }
        self.apply(Event::Cancel(id, target.point));
        Ok(Ok(v1::CancelResponse { had_ended }))
    }

    pub(super) async fn retry(&mut self, target: v1::Target, key: String) -> Answer<v1::RetryResponse> {
        if let Some(RequestRecord { points, .. }) = self.earlier_answer(&key).await? {
            return Ok(Ok(v1::RetryResponse { points }));
        }
        let record = match self.find_target(target).await? {
            Ok(record) => record,
            Err(status) => return Ok(Err(status)),
        };
        let id = JobId(target.job);
        if let Some(other) = self.failed_dependency(&*self.shared.plan(&record.definition).await?).await? {
            return Ok(Err(Status::failed_precondition(format!(
                "job {id} comes after job {other}, which hasn't succeeded: retry that first"
            ))));
        }
        let finished_at_ms = record.finished_at_ms;
        if self.jobs.contains_key(&id) {
            let stored = self.stored_points(id).await?;
            self.jobs.entry(id).and_modify(|job| {
                stored.into_iter().for_each(|(number, point)| _ = job.points.entry(number).or_insert(point))
            });
        } else {
            self.load_job(record).await?;
        }
        let before = self.scheduler.pending_points(id);
        self.apply(Event::Retry(id, target.point));
        let points = self.scheduler.pending_points(id) - before;
        if points == 0 {
            self.jobs.entry(id).and_modify(|job| job.record.finished_at_ms = finished_at_ms);
        }
        self.batch.retries.insert(key, RequestRecord { job: id.0, points });
        Ok(Ok(v1::RetryResponse { points }))
    }
}
