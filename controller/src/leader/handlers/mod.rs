//! What each command does. A handler reads all that it needs before it changes anything.

mod admin;
mod agents;
mod clients;
mod effects;
mod members;
mod patrol;
mod rules;

pub(super) use patrol::Patrol;

use super::Leader;
use super::jobs::LiveJob;
use crate::error::Answer;
use berth_model::{Action, Actor, AllocationId, Attempt, Event, JobId, JobRecord};
use berth_proto::store::v1::RequestRecord;
use berth_scheduler::{Input, JobSettings};
use berth_spec::Plan;

impl Leader {
    fn event(&self, actor: Actor, action: Action) -> Event {
        Event { time_ms: self.now.unix_ms, actor, action }
    }

    async fn earlier_answer(&self, key: &str) -> Answer<Option<RequestRecord>> {
        Ok(self.requests.earlier_answer(&self.storage.db, key).await?)
    }

    fn note_answer(&mut self, key: String, job: Option<JobId>, count: u32) {
        self.requests.note(key, RequestRecord { job: job.map(|job| job.0), count, made_at_ms: self.now.unix_ms });
    }

    pub(super) fn apply_all(&mut self, inputs: Vec<Input>) {
        for input in inputs {
            self.apply(input);
        }
    }

    /// The jobs of a user who has been removed are held.
    fn settings(&self, record: &JobRecord, plan: &Plan) -> JobSettings {
        let mut settings = LiveJob::settings_of(record, plan);
        settings.is_held |= self.users.is_orphan(record);
        settings
    }

    fn apply_settings(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get(id) {
            self.apply(Input::Update(id, self.settings(&job.record, &job.plan)));
        }
    }

    /// Tells the scheduler of a job that has just been inserted.
    pub(super) fn schedule(&mut self, id: JobId, failed_dependency: Option<JobId>) {
        let Some(job) = self.jobs.get(id) else { return };
        let inputs = job.inputs(self.settings(&job.record, &job.plan), failed_dependency, self.now.unix_ms);
        // An earlier leader may have renewed their leases just before this one took over.
        let members =
            |attempt: &Attempt| Vec::from_iter((0..attempt.members.len()).map(|at| attempt.allocation.of_member(at)));
        for allocation in Vec::from_iter(job.running_attempts().iter().flat_map(|(_, attempt)| members(attempt))) {
            self.extend_lease(id, allocation);
        }
        self.apply_all(inputs);
    }

    /// Gives the allocation a whole period from now, if its job has `requeue_after`.
    fn extend_lease(&mut self, job: JobId, allocation: AllocationId) {
        if let Some(period) = self.jobs.get(job).and_then(|job| job.plan.spec.requeue_after) {
            self.leases.extend(allocation, period, self.now.since_election);
        }
    }
}
