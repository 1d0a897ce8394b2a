//! The live jobs, with the records of their points and attempts. Every change goes through [`Jobs`], which notes it.

mod changes;
mod evidence;
mod job;
mod milestones;
pub mod orders;
mod rivals;
mod slurm;
mod verdict;

pub use job::{LiveJob, check_target};
pub use milestones::{JobName, Milestone, Reached};
pub use verdict::{Circumstances, Verdict};

use crate::shared_values::SharedValues;
use crate::storage::kv::Write;
use berth_model::{
    Action, Actor, Attempt, AttemptId, Event, JobId, JobRecord, PointId, PointRecord, Progress, Reason, State, TaskName,
};
use berth_proto::v1;
use berth_scheduler::PointStatus;
use berth_spec::Plan;
use bytes::Bytes;
use changes::JobChanges;
use rivals::Stakes;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

#[derive(Default)]
pub struct Jobs {
    live: BTreeMap<JobId, Box<LiveJob>>,
    running: HashMap<AttemptId, PointId>,
    stakes: Stakes,
    /// They go by blob name, so that a thousand jobs from one shell hold one copy.
    environments: SharedValues<String, v1::Environment>,
    /// What to write in order to delete a record.
    deletion: Option<Bytes>,
    changes: BTreeMap<JobId, JobChanges>,
    milestones: Vec<Milestone>,
}

impl Jobs {
    pub fn new(deletion: Option<Bytes>) -> Jobs {
        Jobs { deletion, ..Jobs::default() }
    }

    pub fn len(&self) -> usize {
        self.live.len()
    }

    pub fn get(&self, id: JobId) -> Option<&LiveJob> {
        self.live.get(&id).map(|job| &**job)
    }

    /// They come in the order of their ids.
    pub fn iter_from(&self, first: JobId) -> impl Iterator<Item = &LiveJob> {
        self.live.range(first..).map(|(_, job)| &**job)
    }

    pub fn records(&self) -> impl Iterator<Item = &JobRecord> {
        self.live.values().map(|job| &job.record)
    }

    pub fn known_environment(&self, name: &String) -> Option<Arc<v1::Environment>> {
        self.environments.get(name)
    }

    pub fn point_of_running(&self, id: AttemptId) -> Option<PointId> {
        self.running.get(&id).copied()
    }

    pub fn running(&self) -> impl Iterator<Item = (&JobRecord, &Attempt)> {
        self.running.iter().filter_map(|(id, point)| {
            let job = self.get(point.job)?;
            Some((&job.record, job.attempt(point.point, *id)?.1))
        })
    }

    /// Gives the attempt if it is running on this node. Any other report is a repeat, or another cluster's.
    pub fn running_on(&self, node: &str, id: AttemptId) -> Option<(PointId, &Attempt)> {
        let point = self.point_of_running(id)?;
        let (_, attempt) = self.get(point.job)?.attempt(point.point, id)?;
        attempt.members.on(node).map(|_| (point, attempt))
    }

    /// Takes on a job as it is stored, or is about to be.
    pub fn insert(
        &mut self,
        mut record: JobRecord,
        plan: Arc<Plan>,
        environment: Arc<v1::Environment>,
        points: Vec<(u32, PointRecord)>,
    ) {
        let id = record.id;
        record.final_state = None;
        let environment = self.environments.share(record.environment.clone(), || environment);
        let job = LiveJob { record, plan, environment, points: HashMap::from_iter(points) };
        for (point, attempt) in job.running_attempts() {
            self.running.insert(attempt.id, id.point(point));
            self.stakes.stake(&job, id.point(point), attempt.id);
        }
        self.live.insert(id, Box::new(job));
    }

    /// Has a job that was just inserted written whole, together with the answer to its submit.
    pub fn note_submit(&mut self, id: JobId, answer: Write, event: Event) {
        let changes = self.changes.entry(id).or_default();
        changes.answer = Some(answer);
        changes.events.push(event);
        changes.points.extend(self.live[&id].points.keys().map(|number| (*number, Default::default())));
    }

    /// Brings ended points back into memory, for a retry. Those that are there already are newer.
    pub fn recall_points(&mut self, id: JobId, stored: Vec<(u32, PointRecord)>) {
        let job = self.job_mut(id);
        for (number, point) in stored {
            job.points.entry(number).or_insert(point);
        }
    }

    /// The scheduler and the handlers speak only of live jobs, so the id can't miss.
    fn job_mut(&mut self, id: JobId) -> &mut LiveJob {
        self.live.get_mut(&id).expect("the id is that of a live job")
    }

    pub fn change_record(&mut self, id: JobId) -> &mut JobRecord {
        self.changes.entry(id).or_default();
        &mut self.job_mut(id).record
    }

    /// The event lands with the job's own record.
    pub fn note_event(&mut self, id: JobId, event: Event) {
        self.changes.entry(id).or_default().events.push(event);
    }

    /// Its attempts are changed through the methods for those.
    pub fn change_point(&mut self, point: PointId) -> &mut PointRecord {
        self.changes_of(point);
        self.job_mut(point.job).points.entry(point.point).or_default()
    }

    pub fn set_status(&mut self, point: PointId, status: PointStatus, reason: Option<Reason>) {
        // A point without a record is pending anyway, which keeps the retry of a large sweep cheap.
        if status.state == State::Pending && !self.live[&point.job].points.contains_key(&point.point) {
            return;
        }
        let record = self.change_point(point);
        // A retry of other points repeats a halt's reason, which mustn't replace a point's own.
        if record.state != status.state {
            record.state = status.state;
            record.reason = reason.map(|reason| reason.to_string());
            record.stopping = None;
        }
        record.failures = status.failures;
        record.ends_series = status.ends_series;
    }

    pub fn end_job(&mut self, id: JobId, state: State, progress: Progress, now_ms: u64) {
        let job = self.job_mut(id);
        let only_point = if job.record.is_sweep { None } else { job.points.get(&1) };
        let last_end = only_point.and_then(|point| point.attempts.last()?.finished_at_ms);
        let record = self.change_record(id);
        record.progress = progress;
        record.final_state = Some(state);
        // A retry that found nothing to run leaves the time as it was.
        if record.finished_at_ms.is_none() {
            record.finished_at_ms = Some(last_end.unwrap_or(now_ms));
            let ended = Event { time_ms: now_ms, actor: Actor::Controller, action: Action::JobEnded(id, state) };
            self.changes.entry(id).or_default().ending.push(ended);
        }
        self.note_milestone(id, Reached::JobEnded(state));
    }

    pub fn begin_attempt(&mut self, point: PointId, attempt: Attempt, fills_in: bool) {
        let id = attempt.id;
        let time_ms = attempt.started_at_ms;
        self.change_record(point.job).started_at_ms.get_or_insert(time_ms);
        self.running.insert(id, point);
        let record = self.change_point(point);
        let displaced = record.attempts.last().map(|last| last.id);
        record.fills_in = fills_in;
        // Most points have one attempt, and a vector would make room for four.
        record.attempts.reserve_exact(1);
        record.attempts.push(attempt.clone());
        let changes = self.changes_of(point);
        changes.changed.extend(displaced);
        changes.begun.insert(id, Event { time_ms, actor: Actor::Controller, action: Action::AttemptBegan(point, id) });
        self.stakes.stake(&self.live[&point.job], point, id);
        for (point, rival) in self.stakes.rivals_brought_by(id) {
            if let Some(rival) = self.live[&point.job].new_rival(point.point, rival) {
                self.change_point(point).rivals.push(rival);
            }
        }
        self.note_milestone(point.job, Reached::Placed { point: point.point, attempt, is_first: displaced.is_none() });
    }

    pub fn change_attempt(&mut self, point: PointId, id: AttemptId, change: impl FnOnce(&mut Attempt)) {
        self.changes_of(point).changed.insert(id);
        if let Some(attempt) = self.change_point(point).attempts.iter_mut().rfind(|attempt| attempt.id == id) {
            change(attempt);
            attempt.bound();
        }
    }

    pub fn set_server_address(&mut self, point: PointId, id: AttemptId, node: &str, address: String) {
        self.change_attempt(point, id, |attempt| {
            if let Some(member) = attempt.members.on_mut(node) {
                member.task_mut(TaskName::Server).address = Some(address);
            }
        });
    }

    /// Works out what the report makes of a running attempt. The caller must record that with [`Jobs::end_attempt`].
    pub fn judge(
        &mut self,
        point: PointId,
        attempt: Attempt,
        report: v1::AttemptEnded,
        circumstances: Circumstances,
    ) -> Verdict {
        let had_stake = self.stakes.withdraw(attempt.id);
        let verdict = self.job_mut(point.job).judge(point, attempt, report, circumstances);
        // Warm-ups share one record.
        if had_stake && !(point.is_warmup() && self.stakes.has_any_for(point)) {
            self.change_point(point).rivals.clear();
        }
        verdict
    }

    /// An attempt that its node has declined leaves no record.
    pub fn end_attempt(&mut self, point: PointId, ended: Attempt, event: Event) {
        self.running.remove(&ended.id);
        self.changes_of(point).ended.insert(ended.id, event);
        if ended.state == State::Pending {
            return self.forget_attempt(point, ended.id);
        }
        self.change_attempt(point, ended.id, |attempt| attempt.clone_from(&ended));
        if !point.is_warmup() && !matches!(ended.state, State::Lost | State::Cancelled) {
            let record = self.change_record(point.job);
            record.run_ms += ended.finished_at_ms.map_or(0, |finished| finished - ended.started_at_ms);
            record.runs += 1;
        }
        self.note_milestone(point.job, Reached::AttemptEnded { point: point.point, attempt: ended });
    }

    fn forget_attempt(&mut self, point: PointId, id: AttemptId) {
        self.change_point(point).attempts.retain(|attempt| attempt.id != id);
        // A point's running attempt is its last. Only among warm-ups can one have a record of its own.
        if point.is_warmup() {
            self.changes_of(point).changed.insert(id);
        }
        let job = self.job_mut(point.job);
        let counts = job.record.progress.counts;
        if counts[State::Pending] + 1 >= counts.total() && job.points.values().all(|point| point.attempts.is_empty()) {
            job.record.started_at_ms = None;
        }
    }

    fn note_milestone(&mut self, job: JobId, reached: Reached) {
        self.milestones.push(Milestone::new(&self.live[&job].record, reached));
    }

    pub fn take_milestones(&mut self) -> Vec<Milestone> {
        std::mem::take(&mut self.milestones)
    }
}
