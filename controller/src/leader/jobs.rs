//! What clients ask for: submit, cancel, retry and remove. Each reads all that it needs before it changes anything.

use super::Leader;
use crate::access::Role;
use crate::service::{check_target, no_such_job, store_failed};
use crate::store::Unit;
use crate::{convert, records};
use berth_proto::store::v1::{JobRecord, PointRecord, RequestRecord};
use berth_proto::v1::{self, State, submit_response::Refusal};
use berth_scheduler::{Event, JobId, PointId};
use berth_spec::Plan;
use std::sync::Arc;
use tonic::Status;

pub(super) type Answer<T> = Result<T, Status>;

/// A submit, checked and encrypted before it reaches the leader's task.
pub struct NewJob {
    pub key: String,
    pub record: JobRecord,
    pub plan: Arc<Plan>,
    pub environment: v1::Environment,
    pub blobs: Vec<Unit>,
    pub reused: Vec<(u32, PointRecord)>,
    pub allow_unplaceable: bool,
}

fn refuse(field: &str, message: String, hint: String) -> Answer<v1::SubmitResponse> {
    Ok(v1::SubmitResponse { refusal: Some(Refusal { field: field.to_owned(), message, hint }), ..Default::default() })
}

impl Leader {
    async fn find_job(&self, id: u64) -> Answer<Option<JobRecord>> {
        match self.jobs.get(&JobId(id)) {
            Some(job) => Ok(Some(job.record.clone())),
            None => records::get_job(&self.storage.archive, id).await.map_err(store_failed),
        }
    }

    pub(super) async fn earlier_answer(&self, key: &str) -> Answer<Option<RequestRecord>> {
        let submitted = self.batch.submits.values().find(|(other, _)| other == key).map(|(_, record)| record);
        match submitted.or(self.batch.answers.get(key)) {
            Some(record) => Ok(Some(*record)),
            None => records::get(&self.storage.archive, &records::request_key(key)).await.map_err(store_failed),
        }
    }

    pub(super) fn note_answer(&mut self, key: String, job: u64, points: u32) {
        self.batch.answers.insert(key, RequestRecord { job, points, made_at_ms: self.now.unix_ms });
    }

    async fn failed_dependency(&self, plan: &Plan) -> Answer<Option<JobId>> {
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
        // So that one user's key can never answer another's submit.
        let key = if record.owner.is_empty() { key } else { format!("{}/{key}", record.owner) };
        if let Some(RequestRecord { job, points, .. }) = self.earlier_answer(&key).await? {
            return Ok(v1::SubmitResponse { job, reused_points: points, ..Default::default() });
        }
        if !record.owner.is_empty() {
            let user = self
                .users
                .get(record.owner.as_str())
                .ok_or_else(|| Status::unauthenticated("this token has been revoked"))?;
            record.unix_account = user.unix_account.clone();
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
        if let Some(refusal) =
            (!allow_unplaceable).then(|| self.scheduler.refusal(&plan, &convert::settings(&record, &plan))).flatten()
        {
            return refuse(refusal.field, refusal.message, refusal.hint);
        }
        let failed_dependency = self.failed_dependency(&plan).await?;
        let id = JobId(self.cluster.next_job);
        self.cluster.next_job += 1;
        (record.id, record.submitted_at_ms) = (id.0, self.now.unix_ms);
        let reused_points = reused.len() as u32;
        self.batch.first.extend(blobs);
        self.batch
            .submits
            .insert(id, (key, RequestRecord { job: id.0, points: reused_points, made_at_ms: self.now.unix_ms }));
        self.batch.jobs.insert(id, reused.iter().map(|(number, _)| *number).collect());
        self.add_job(record, plan, Arc::new(environment), reused, failed_dependency);
        Ok(v1::SubmitResponse { job: id.0, reused_points, ..Default::default() })
    }

    pub(super) async fn find_target(&self, role: &Role, target: v1::Target) -> Answer<JobRecord> {
        let record = self.find_job(target.job).await?.ok_or_else(|| no_such_job(target.job))?;
        role.check_owns(&record)?;
        check_target(&record, target).map(|()| record)
    }

    pub(super) async fn cancel(&mut self, role: &Role, target: v1::Target) -> Answer<v1::CancelResponse> {
        self.find_target(role, target).await?;
        let id = JobId(target.job);
        let had_ended = match target.point {
            None => !self.jobs.contains_key(&id),
            Some(point) => self.scheduler.point_state(PointId { job: id, point }).is_none_or(|state| state.has_ended()),
        };
        if !had_ended {
            self.apply(Event::Cancel(id, target.point));
        }
        Ok(v1::CancelResponse { had_ended })
    }

    pub(super) async fn retry(&mut self, role: &Role, target: v1::Target, key: String) -> Answer<v1::RetryResponse> {
        if let Some(RequestRecord { points, .. }) = self.earlier_answer(&key).await? {
            return Ok(v1::RetryResponse { points });
        }
        let (id, record) = (JobId(target.job), self.find_target(role, target).await?);
        let (plan, environment, stored) = self.read_job(&record).await.map_err(store_failed)?;
        // A deposed leader may have read its successor's job, which would clash with its own ids.
        self.term.confirm().await.map_err(store_failed)?;
        if let Some(other) = self.failed_dependency(&plan).await? {
            return Err(Status::failed_precondition(format!(
                "job {id} comes after job {other}, which hasn't succeeded: retry that first"
            )));
        }
        let finished_at_ms = record.finished_at_ms;
        if self.jobs.contains_key(&id) {
            self.jobs.entry(id).and_modify(|job| {
                stored.into_iter().for_each(|(number, point)| _ = job.points.entry(number).or_insert(point))
            });
        } else {
            self.add_job(record, plan, environment, stored, None);
        }
        // A wrong account may be why it failed.
        if let Some(job) = self.jobs.get_mut(&id)
            && let Some(user) = self.users.get(job.record.owner.as_str())
        {
            job.record.unix_account = user.unix_account.clone();
        }
        let before = self.scheduler.pending_points(id);
        self.apply(Event::Retry(id, target.point));
        self.recall_failures(id);
        let points = self.scheduler.pending_points(id) - before;
        if points == 0 {
            self.jobs.entry(id).and_modify(|job| job.record.finished_at_ms = finished_at_ms);
        }
        self.note_answer(key, id.0, points);
        Ok(v1::RetryResponse { points })
    }

    pub(super) async fn remove_jobs(&mut self, role: &Role, jobs: Vec<u64>, key: String) -> Answer<Vec<v1::Attempt>> {
        if self.earlier_answer(&key).await?.is_some() {
            return Ok(Vec::new());
        }
        let archive = &self.storage.archive;
        let deletion = archive.deletion().await.map_err(store_failed)?;
        let (mut keys, mut attempts) = (Vec::new(), Vec::new());
        for job in jobs {
            self.find_target(role, v1::Target { job, point: None }).await?;
            if self.jobs.contains_key(&JobId(job)) {
                return Err(Status::failed_precondition(format!("job {job} hasn't ended: `ctl cancel {job}` first")));
            }
            // The job goes first, so that none is ever seen without its results.
            keys.push(records::job_key(records::ENDED, job));
            for (number, point) in records::get_points(archive, job).await.map_err(store_failed)? {
                keys.push(records::point_key(job, number));
                attempts.extend(point.attempts);
            }
        }
        self.batch.first.extend(keys.into_iter().map(|key| vec![(key, deletion.clone())]));
        self.note_answer(key, 0, 0);
        Ok(attempts)
    }
}
