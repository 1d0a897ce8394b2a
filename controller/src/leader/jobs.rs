//! What clients ask for: submit, cancel and retry. Each reads all that it needs before it changes anything.

use super::Leader;
use super::attempts::is_full;
use crate::api::{check_target, no_such_job, nothing_done, store_failed};
use crate::auth::Role;
use crate::storage::kv::Unit;
use crate::storage::recall::{Recalled, WholeJob};
use crate::storage::{Generation, records};
use berth_proto::store::v1::{JobRecord, PointRecord, RequestRecord};
use berth_proto::v1::{self, State, submit_response::Refusal};
use berth_scheduler::{Event, JobId, PointId};
use berth_spec::{Plan, WARMUP_POINT};
use std::collections::BTreeMap;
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
    pub role: Role,
    /// That of its blobs and its snapshot.
    pub generation: Generation,
    /// The jobs that it comes after.
    pub earlier: BTreeMap<u64, Recalled>,
    /// The job whose logs and outputs `reused` shares.
    pub reused_from: Option<(u64, Recalled)>,
}

pub struct Retry {
    pub role: Role,
    pub target: v1::Target,
    pub key: String,
    pub job: WholeJob,
    /// The jobs that it comes after.
    pub earlier: BTreeMap<u64, Recalled>,
}

fn refuse(field: &str, message: String, hint: String) -> Answer<v1::SubmitResponse> {
    Ok(v1::SubmitResponse { refusal: Some(Refusal { field: field.to_owned(), message, hint }), ..Default::default() })
}

impl Leader {
    /// `None` if there is no such job.
    fn final_state(&self, id: u64, recalled: &BTreeMap<u64, Recalled>) -> Option<State> {
        match self.jobs.get(&JobId(id)) {
            Some(job) => Some(job.record.final_state()),
            None => Some(recalled.get(&id)?.record()?.final_state()),
        }
    }

    pub(super) async fn earlier_answer(&self, key: &str) -> Answer<Option<RequestRecord>> {
        let submitted = self.batch.submits.values().find(|(other, _)| other == key).map(|(_, record)| record);
        match submitted.or(self.batch.answers.get(key)) {
            Some(record) => Ok(Some(*record)),
            None => records::get(&self.storage.db, &records::request_key(key)).await.map_err(store_failed),
        }
    }

    pub(super) fn note_answer(&mut self, key: String, job: u64, points: u32) {
        self.batch.answers.insert(key, RequestRecord { job, points, made_at_ms: self.now.unix_ms });
    }

    fn failed_dependency(&self, plan: &Plan, earlier: &BTreeMap<u64, Recalled>) -> Option<JobId> {
        let has_failed = |other: &u64| {
            self.final_state(*other, earlier).is_some_and(|state| state.has_ended() && state != State::Succeeded)
        };
        plan.spec.after.iter().copied().find(has_failed).map(JobId)
    }

    pub(super) async fn submit(&mut self, job: NewJob) -> Answer<v1::SubmitResponse> {
        let NewJob {
            key,
            mut record,
            plan,
            environment,
            blobs,
            reused,
            allow_unplaceable,
            role,
            generation,
            earlier,
            reused_from,
        } = job;
        // So that one user's key can never answer another's submit.
        let key = if record.owner.is_empty() { key } else { format!("{}/{key}", record.owner) };
        if let Some(RequestRecord { job, points, .. }) = self.earlier_answer(&key).await? {
            return Ok(v1::SubmitResponse { job, reused_points: points, ..Default::default() });
        }
        if generation != Generation::of(&self.cluster) {
            return Err(nothing_done(
                "the data of removed jobs was deleted during the submit, and it may have shared some",
            ));
        } else if let Some((old, _)) = reused_from.filter(|(_, old)| old.record().is_none()) {
            return Err(no_such_job(old));
        }
        record.id = self.cluster.next_job;
        if role != Role::Admin {
            let user = self.users.get(role.owner()).filter(|user| user.first_job == role.first_job());
            record.unix_account =
                user.ok_or_else(|| Status::unauthenticated("this token has been revoked"))?.unix_account.clone();
        }
        for (field, others) in [("after", &plan.spec.after), ("after_any", &plan.spec.after_any)] {
            for other in others {
                if self.final_state(*other, &earlier).is_none() {
                    return refuse(
                        field,
                        format!("there is no job {other} to wait for"),
                        "`ctl jobs --all` lists the jobs".to_owned(),
                    );
                }
            }
        }
        if let Some(refusal) =
            (!allow_unplaceable).then(|| self.scheduler.refusal(&plan, &self.settings(&record, &plan))).flatten()
        {
            return refuse(refusal.field, refusal.message, refusal.hint);
        }
        let failed_dependency = self.failed_dependency(&plan, &earlier);
        let id = JobId(record.id);
        self.cluster.next_job += 1;
        record.submitted_at_ms = self.now.unix_ms;
        let reused_points = reused.len() as u32;
        self.batch.first.extend(blobs);
        self.batch
            .submits
            .insert(id, (key, RequestRecord { job: id.0, points: reused_points, made_at_ms: self.now.unix_ms }));
        self.batch.jobs.insert(id, reused.iter().map(|(number, _)| *number).collect());
        self.add_job(record, plan, Arc::new(environment), reused, failed_dependency);
        Ok(v1::SubmitResponse { job: id.0, reused_points, ..Default::default() })
    }

    pub(super) fn cancel(&mut self, role: &Role, target: v1::Target) -> Answer<v1::CancelResponse> {
        let id = JobId(target.job);
        if let Some(job) = self.jobs.get(&id) {
            role.check_owns(&job.record)?;
            check_target(&job.record, target)?;
        }
        let had_ended = match target.point {
            None => !self.jobs.contains_key(&id),
            Some(point) => self.scheduler.point_state(PointId { job: id, point }).is_none_or(|state| state.has_ended()),
        };
        if !had_ended {
            self.apply(Event::Cancel(id, target.point));
        }
        Ok(v1::CancelResponse { had_ended })
    }

    pub(super) async fn retry(&mut self, retry: Retry) -> Answer<v1::RetryResponse> {
        let Retry { role, target, key, mut job, earlier } = retry;
        if let Some(RequestRecord { points, .. }) = self.earlier_answer(&key).await? {
            return Ok(v1::RetryResponse { points });
        }
        let id = JobId(target.job);
        let record = self.jobs.get(&id).map(|job| job.record.clone()).or_else(|| job.recalled.record());
        let record = record.ok_or_else(|| no_such_job(target.job))?;
        role.check_owns(&record)?;
        check_target(&record, target)?;
        // A deposed leader may have read its successor's job, which would clash with its own ids.
        self.term.confirm().await.map_err(store_failed)?;
        let stored = job.take_points();
        let WholeJob { plan, environment, .. } = job;
        let is_chosen = |number: u32| number != WARMUP_POINT && target.point.is_none_or(|only| only == number);
        let full = stored
            .iter()
            .find(|(number, point)| is_chosen(*number) && point.state() != State::Succeeded && is_full(point));
        let obstacle = if let Some(other) = self.failed_dependency(&plan, &earlier) {
            Some(format!("job {id} comes after job {other}, which hasn't succeeded: retry that first"))
        } else if self.is_orphan(&record) {
            Some(format!("the user of job {id} has been removed, so it can't run again"))
        } else {
            full.map(|(number, point)| {
                format!("point {id}.{number} has had the limit of {} attempts: submit it anew", point.attempts.len())
            })
        };
        if let Some(obstacle) = obstacle {
            return Err(Status::failed_precondition(obstacle));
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
}
