//! The live jobs, with the records of their points and attempts. Every change goes through [`Jobs`], which notes it.

mod cause;
mod changes;
mod evidence;
mod group;
mod job;
mod milestones;
pub mod orders;
mod rivals;
mod slurm;
mod sums;
mod timings;
mod verdict;

pub use group::Group;
pub use job::{LiveJob, check_target};
pub use milestones::{JobName, Milestone, Reached};
pub use verdict::{Circumstances, Verdict};

use crate::shared_values::SharedValues;
use crate::storage::kv::Write;
use berth_model::{
    Action, Actor, AllocationId, Attempt, AttemptId, Endpoint, Event, JobId, JobRecord, Member, PointId, PointRecord,
    Progress, Reason, State, Stopping, TaskName,
};
use berth_proto::v1;
use berth_scheduler::PointStatus;
use berth_spec::Plan;
use bytes::Bytes;
use changes::JobChanges;
use rivals::Stakes;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use timings::Timings;

pub struct RunningMember<'a> {
    pub point: PointId,
    pub group: Group<'a>,
    pub position: usize,
}

impl<'a> RunningMember<'a> {
    pub fn member(&self) -> &'a Member {
        &self.group.attempt.members[self.position]
    }
}

#[derive(Default)]
pub struct Jobs {
    live: BTreeMap<JobId, Box<LiveJob>>,
    running: BTreeMap<AttemptId, PointId>,
    /// These are the groups with a member that is yet to be prepared.
    gathering: BTreeSet<AttemptId>,
    timings: Timings,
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
    pub fn within(&self, ids: std::ops::Range<u64>) -> impl DoubleEndedIterator<Item = &LiveJob> {
        self.live.range(JobId(ids.start)..JobId(ids.end)).map(|(_, job)| &**job)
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

    /// Gives the running attempt of which that is a member, whether or not the member has ended.
    pub fn member(&self, member: AttemptId) -> Option<RunningMember<'_>> {
        let (id, point) = self.running.range(..=member).next_back()?;
        let job = self.get(point.job)?;
        let attempt = job.attempt(point.point, *id)?.1;
        Some(RunningMember { point: *point, group: job.group(attempt), position: attempt.position_of(member)? })
    }

    /// Gives the member if it is running on this node. Any other report is a repeat, or another cluster's.
    pub fn running_on(&self, node: &str, member: AttemptId) -> Option<RunningMember<'_>> {
        self.member(member).filter(|it| *it.member().node == *node && it.member().end.is_none())
    }

    /// Gives the members that are yet to end, of the groups in which nothing can have started.
    pub fn gathering(&self) -> impl Iterator<Item = (AllocationId, &Member)> {
        let attempts = self.gathering.iter().filter_map(|id| Some(self.member(*id)?.group.attempt));
        let members = attempts
            .flat_map(|it| it.members.iter().enumerate().map(|(at, member)| (it.allocation.of_member(at), member)));
        members.filter(|(_, member)| member.end.is_none())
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
            if attempt.members.is_group() && !job.group(attempt).has_met() {
                self.gathering.insert(attempt.id);
            }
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

    /// A new leader is told the progress of every job, and mustn't write them all again.
    pub fn set_progress(&mut self, id: JobId, progress: Progress) {
        if self.live[&id].record.progress != progress {
            self.change_record(id).progress = progress;
        }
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
            let ending = record.ending(state, now_ms);
            self.changes.entry(id).or_default().ending.extend(ending);
        }
        self.note_milestone(id, Reached::JobEnded(state));
    }

    pub fn begin_attempt(&mut self, point: PointId, attempt: Attempt, fills_in: bool) {
        let id = attempt.id;
        let time_ms = attempt.started_at_ms;
        self.change_record(point.job).started_at_ms.get_or_insert(time_ms);
        self.running.insert(id, point);
        if attempt.members.is_group() {
            self.gathering.insert(id);
        }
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

    pub fn set_server_address(&mut self, point: PointId, id: AttemptId, position: usize, address: String) {
        self.change_attempt(point, id, |it| it.members[position].task_mut(TaskName::Server).address = Some(address));
    }

    /// Only the last is worth a write, since agents say it again to a new leader.
    pub fn set_endpoint(&mut self, point: PointId, id: AttemptId, position: usize, endpoint: Endpoint) {
        let attempts = self.job_mut(point.job).points.get_mut(&point.point).map(|record| &mut record.attempts);
        let Some(attempt) = attempts.into_iter().flatten().rfind(|attempt| attempt.id == id) else { return };
        attempt.members[position].endpoint = Some(endpoint.into());
        if attempt.members.iter().all(|member| member.endpoint.is_some()) {
            self.gathering.remove(&id);
            self.change_attempt(point, id, |_| {});
        }
    }

    /// `offset_ms` turns a time on the member's node into one on this controller's clock.
    pub fn note_timing(&mut self, member: AttemptId, timing: v1::Timing, offset_ms: u64) {
        self.timings.insert(member, timing, offset_ms);
    }

    /// Notes in the attempt how a member has ended, and says whether the job must go serial. The caller records the attempt.
    pub fn take_report(
        &mut self,
        point: PointId,
        attempt: &mut Attempt,
        report: v1::AttemptEnded,
        known: Circumstances,
    ) -> bool {
        self.job_mut(point.job).take_report(point, attempt, report, known)
    }

    /// It is for an attempt whose members have all ended. The caller must record the verdict with [`Jobs::end_attempt`].
    pub fn judge(&mut self, point: PointId, attempt: Attempt, stopping: Option<Stopping>) -> Verdict {
        let had_stake = self.stakes.withdraw(attempt.id);
        let verdict = self.live[&point.job].judge(point, attempt, &self.timings, stopping);
        self.timings.forget(&verdict.attempt);
        // Warm-ups share one record.
        if had_stake && !(point.is_warmup() && self.stakes.has_any_for(point)) {
            self.change_point(point).rivals.clear();
        }
        verdict
    }

    /// An attempt that its node has declined leaves no record.
    pub fn end_attempt(&mut self, point: PointId, ended: Attempt, event: Event) {
        self.running.remove(&ended.id);
        self.gathering.remove(&ended.id);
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
