//! What users ask for: to submit, cancel, retry, change and remove jobs.

use crate::auth::Role;
use crate::error::{Answer, Error};
use crate::leader::commit::Change;
use crate::leader::jobs::check_target;
use crate::leader::{Leader, NewJob, Reply, Retry};
use crate::storage::Generation;
use crate::storage::recall::Recalled;
use crate::storage::records::{CLUSTER, ENDED, REMOVALS, job_key, put};
use berth_model::{Action, Actor, JobId, JobRecord, Limit, Overrides, State, Target, WARMUP_POINT};
use berth_proto::store::v1::{RemovalRecord, RequestRecord};
use berth_proto::v1::{self, submit_response};
use berth_scheduler::{Input, Refusal};
use berth_spec::Plan;
use std::collections::BTreeMap;
use std::sync::Arc;

type Earlier = BTreeMap<JobId, Recalled>;

fn refused(Refusal { field, message, hint, lacks_any_gpu }: Refusal) -> v1::SubmitResponse {
    let refusal =
        submit_response::Refusal { field: field.unwrap_or_default().to_owned(), message, hint, lacks_any_gpu };
    v1::SubmitResponse { refusal: Some(refusal), ..Default::default() }
}

impl Leader {
    fn record_of(&self, id: JobId, recalled: Option<&Recalled>) -> Option<JobRecord> {
        self.jobs.get(id).map(|job| job.record.clone()).or_else(|| recalled?.record())
    }

    fn failed_dependency(&self, plan: &Plan, earlier: &Earlier) -> Option<JobId> {
        let has_failed = |other: &JobId| {
            let state = self.record_of(*other, earlier.get(other)).and_then(|job| job.final_state);
            state.is_some_and(|state| state != State::Succeeded)
        };
        plan.spec.after.iter().copied().map(JobId).find(has_failed)
    }

    fn missing_dependency(&self, plan: &Plan, earlier: &Earlier) -> Option<Refusal> {
        for (field, others) in [("after", &plan.spec.after), ("after_any", &plan.spec.after_any)] {
            for other in others.iter().copied().map(JobId) {
                if self.record_of(other, earlier.get(&other)).is_none() {
                    let message = format!("there is no job {other} to wait for");
                    return Some(Refusal::new(Some(field), message, "`ctl jobs --all` lists the jobs"));
                }
            }
        }
        None
    }

    pub(in crate::leader) async fn submit(&mut self, job: NewJob) -> Answer<v1::SubmitResponse> {
        let NewJob { mut key, mut record, plan, role, .. } = job;
        // One user's key must never answer another's submit.
        if let Some(user) = record.owner.user() {
            key = format!("{user}/{key}");
        }
        if let Some(RequestRecord { job, count, .. }) = self.earlier_answer(&key).await? {
            return Ok(v1::SubmitResponse { job: job.unwrap_or(0), reused_points: count, ..Default::default() });
        }
        if job.generation != Generation::of(&self.cluster) {
            return Err(Error::GenerationPassed);
        } else if let Some((old, _)) = job.reused_from.filter(|(_, old)| old.record().is_none()) {
            return Err(Error::NoSuchJob(old));
        }
        if let Role::User { name, first_job, .. } = &role {
            let user = self.users.get(name).filter(|user| user.first_job == first_job.0).ok_or(Error::Revoked)?;
            record.unix_account = user.unix_account.clone();
        }
        let id = JobId(self.cluster.next_job);
        record.id = id;
        record.submitted_at_ms = self.now.unix_ms;
        self.rules_for(&record).impose_on(&mut record);
        if let Some(refusal) = self.missing_dependency(&plan, &job.earlier).or_else(|| self.breach(&record, &plan)) {
            return Ok(refused(refusal));
        } else if !job.allow_unplaceable
            && let Some(refusal) = self.scheduler.refusal(&plan, self.settings(&record, &plan))
        {
            return Ok(refused(refusal));
        }

        let failed_dependency = self.failed_dependency(&plan, &job.earlier);
        let reused_points = job.reused.len() as u32;
        let answer = RequestRecord { job: Some(id.0), count: reused_points, made_at_ms: self.now.unix_ms };
        let submitted = self.event(Actor::Person(role.owner()), Action::Submitted(id));
        self.cluster.next_job += 1;
        self.batch.first.extend(job.blobs.into_iter().map(Change::from));
        self.jobs.insert(record, plan, Arc::new(job.environment), job.reused);
        self.jobs.note_submit(id, self.requests.note_submit(key, answer), submitted);
        self.schedule(id, failed_dependency);
        Ok(v1::SubmitResponse { job: id.0, reused_points, ..Default::default() })
    }

    pub(in crate::leader) fn cancel(&mut self, role: &Role, target: Target) -> Answer<v1::CancelResponse> {
        let Some(job) = self.jobs.get(target.job) else { return Ok(v1::CancelResponse { had_ended: true }) };
        role.check_owns(&job.record)?;
        check_target(&job.record, target)?;
        let has_ended = |point| self.scheduler.point_state(target.job.point(point)).is_none_or(State::has_ended);
        let had_ended = target.point.is_some_and(has_ended);
        if !had_ended {
            self.apply(Input::Cancel(target.job, target.point));
            self.jobs.note_event(target.job, self.event(Actor::Person(role.owner()), Action::Cancelled(target)));
        }
        Ok(v1::CancelResponse { had_ended })
    }

    pub(in crate::leader) async fn retry(&mut self, retry: Retry) -> Answer<v1::RetryResponse> {
        let Retry { role, target, key, mut job, earlier } = retry;
        if let Some(answer) = self.earlier_answer(&key).await? {
            return Ok(v1::RetryResponse { points: answer.count });
        }
        let id = target.job;
        let record = self.record_of(id, Some(&job.recalled)).ok_or(Error::NoSuchJob(id))?;
        role.check_owns(&record)?;
        check_target(&record, target)?;
        // A deposed leader may have read its successor's job, which would clash with its own ids.
        self.term.confirm().await?;
        if let Some(dependency) = self.failed_dependency(&job.plan, &earlier) {
            return Err(Error::DependencyFailed { job: id, dependency });
        } else if self.users.is_orphan(&record) {
            return Err(Error::OrphanRetried(id));
        }
        let stored = job.take_points();
        for (number, point) in &stored {
            if *number != WARMUP_POINT && target.includes(*number) && point.state != State::Succeeded && point.is_full()
            {
                return Err(Error::TooManyAttempts { point: id.point(*number), attempts: point.attempts.len() });
            }
        }

        // A wrong account may be why it failed.
        let unix_account = self.users.user_of(&record).and_then(|user| user.unix_account.clone());
        let rules = self.rules_for(&record);
        if self.jobs.get(id).is_some() {
            self.jobs.recall_points(id, stored);
        } else {
            self.jobs.insert(record, job.plan, job.environment, stored);
            self.schedule(id, None);
        }
        self.jobs.change_record(id).unix_account = unix_account;
        rules.impose_on(self.jobs.change_record(id));
        self.apply_settings(id);
        let points = self.scheduler.retry(id, target.point, self.now.since_election);
        self.apply_all(self.jobs.get(id).map(|job| job.failures()).unwrap_or_default());

        if points > 0 {
            self.jobs.change_record(id).finished_at_ms = None;
            self.jobs.note_event(id, self.event(Actor::Person(role.owner()), Action::Retried(target)));
        }
        self.note_answer(key, Some(id), points);
        Ok(v1::RetryResponse { points })
    }

    pub(in crate::leader) fn update(&mut self, role: &Role, id: JobId, new: Overrides) -> Answer<()> {
        let job = self.jobs.get(id).ok_or(Error::JobHasEnded(id))?;
        role.check_owns(&job.record)?;
        let rules = self.rules_for(&job.record);
        if new.is_held == Some(false) && self.users.is_orphan(&job.record) {
            return Err(Error::OrphanReleased(id));
        } else if !role.is_admin() {
            // A user may come down from what an admin has granted.
            if let Some(most) = rules.max_timeout
                && new.timeout > Some(Limit::AtMost(most))
                && job.record.admins_overrides.timeout.is_none()
            {
                return Err(Error::OverTheLimit { job: id, most });
            }
            job.check_users_update(new, |allocation| self.scheduler.awaited_by(allocation))?;
        }
        let running =
            Vec::from_iter(job.running_attempts().iter().map(|(point, attempt)| (id.point(*point), attempt.id)));
        let record = self.jobs.change_record(id);
        record.overrides.apply(new);
        if new.timeout.is_some() {
            record.max_timeout = rules.max_timeout;
        }
        if role.is_admin() {
            record.admins_overrides.apply(new);
        }
        self.jobs.note_event(id, self.event(Actor::Person(role.owner()), Action::Updated(id)));
        self.apply_settings(id);
        // An order that comes again gives its attempt the new timeout.
        if new.timeout.is_some() {
            for (point, attempt) in running {
                self.order_start(point, attempt, None)?;
            }
        }
        Ok(())
    }

    /// One commit ends the jobs' existence, and notes what housekeeping must delete.
    pub(in crate::leader) async fn remove_jobs(
        &mut self,
        role: &Role,
        jobs: Vec<JobRecord>,
        key: String,
        reply: Reply<()>,
    ) -> anyhow::Result<()> {
        if let Some(live) = jobs.iter().find(|job| self.jobs.get(job.id).is_some()) {
            self.batch.reply(reply, Err(Error::JobIsLive(live.id)));
            return Ok(());
        }
        let deletion = self.storage.db.deletion().await?;
        for job in &jobs {
            let removal = RemovalRecord {
                definition: job.definition.clone(),
                environment: job.environment.clone(),
                snapshot: job.snapshot.clone(),
            };
            let writes = vec![(job_key(ENDED, job.id), deletion.clone()), put(job_key(REMOVALS, job.id), &removal)];
            let events = vec![self.event(Actor::Person(role.owner()), Action::Removed(job.id))];
            self.batch.first.push(Change { writes, events });
        }
        self.note_answer(key, None, 0);
        self.batch.reply(reply, Ok(()));
        // Later commands mustn't find these jobs.
        self.finish_batch().await?;
        for job in jobs {
            self.storage.note_change(job.id, |changes| changes.is_removed = true);
        }
        Ok(())
    }

    /// From here on, no new job can use a blob that is stored already.
    pub(in crate::leader) fn next_generation(&mut self, of_snapshots: bool) {
        self.cluster.blob_generation += 1;
        self.cluster.snapshot_generation += u64::from(of_snapshots);
        self.storage.generation.send_replace(Generation::of(&self.cluster));
        self.batch.first.push(vec![put(CLUSTER.to_owned(), &self.cluster)].into());
    }
}
