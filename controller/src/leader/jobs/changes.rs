//! Turns what has changed in the jobs into writes, in an order in which each leaves a valid store.
//!
//! A store may commit in parts. So a job's halt comes before the failure that caused it, every attempt's end before any
//! start on its GPUs, and a job's end after its last point.

use super::Jobs;
use crate::leader::commit::Change;
use crate::storage::kv::Write;
use crate::storage::points::{attempt_key, point_key};
use crate::storage::records::{ENDED, LIVE, job_key, put};
use berth_model::{Attempt, AttemptId, Event, JobId, JobRecord, PointId, PointRecord, State, WARMUP_POINT};
use berth_proto::stored::PointHead;
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct JobChanges {
    /// The answer to its submit.
    pub answer: Option<Write>,
    pub events: Vec<Event>,
    pub points: BTreeMap<u32, PointChanges>,
    /// These tell of its end.
    pub ending: Vec<Event>,
}

#[derive(Default)]
pub(super) struct PointChanges {
    /// The attempts that have changed or gone, or are no longer the last.
    pub changed: BTreeSet<AttemptId>,
    pub ended: AttemptEvents,
    pub begun: AttemptEvents,
}

/// It seldom holds more than one, for which a tree would allocate a kilobyte.
#[derive(Default)]
pub(super) struct AttemptEvents(Vec<(AttemptId, Event)>);

impl AttemptEvents {
    pub fn insert(&mut self, attempt: AttemptId, event: Event) {
        self.0.push((attempt, event));
    }

    fn position(&self, attempt: AttemptId) -> Option<usize> {
        self.0.iter().position(|(id, _)| *id == attempt)
    }

    fn remove(&mut self, attempt: AttemptId) -> Option<Event> {
        Some(self.0.remove(self.position(attempt)?).1)
    }
}

#[derive(Default)]
struct Phases {
    jobs: Vec<Change>,
    points: Vec<Change>,
    starts: Vec<Change>,
    endings: Vec<Change>,
}

impl Phases {
    fn add_point(&mut self, id: PointId, point: &PointRecord, changes: &mut PointChanges, deletion: &Option<Bytes>) {
        let head = |head: PointHead, events: Vec<Event>| Change::new(put(point_key(id), &head), events);
        let own_record = |attempt: &Attempt| put(attempt_key(id, attempt.id), attempt);
        let (earlier, begun) = point.attempts.split_at(point.attempts.len() - changes.begun.0.len());
        let has_ended_one = !changes.ended.0.is_empty();
        let is_last = |attempts: &[Attempt], id| attempts.last().is_some_and(|last| last.id == id);
        let declined = changes.changed.iter().copied().filter(|id| point.attempt(*id).is_none());
        let in_the_stored_head = declined.chain(earlier.last().map(|last| last.id)).max();
        for attempt in changes.changed.iter().copied() {
            match point.attempt(attempt) {
                // Its event goes with the write that takes it out of the store.
                None => {
                    let event = if Some(attempt) == in_the_stored_head { None } else { changes.ended.remove(attempt) };
                    self.points.push(Change::new((attempt_key(id, attempt), deletion.clone()), Vec::from_iter(event)));
                }
                Some(_) if is_last(&point.attempts, attempt) || changes.begun.position(attempt).is_some() => {}
                // Until the head is written, its copy of the attempt is the one that counts.
                Some((_, displaced)) if is_last(earlier, attempt) => {
                    self.points.push(vec![own_record(displaced)].into())
                }
                Some((_, changed)) => {
                    self.points.push(Change::new(own_record(changed), Vec::from_iter(changes.ended.remove(attempt))));
                }
            }
        }
        let ended = changes.ended.0.drain(..).map(|(_, event)| event).collect();
        let Some((last, others)) = begun.split_last() else {
            return self.points.push(head(PointHead::of(point, earlier), ended));
        };
        if has_ended_one {
            let mut in_between = PointHead::of(point, earlier);
            in_between.point.state = State::Pending;
            in_between.point.stopping = None;
            self.points.push(head(in_between, ended));
        }
        let mut began = |attempt: &Attempt| Vec::from_iter(changes.begun.remove(attempt.id));
        self.starts.extend(others.iter().map(|attempt| Change::new(own_record(attempt), began(attempt))));
        self.starts.push(head(PointHead::of(point, &point.attempts), began(last)));
    }
}

impl Jobs {
    pub(super) fn changes_of(&mut self, point: PointId) -> &mut PointChanges {
        self.changes.entry(point.job).or_default().points.entry(point.point).or_default()
    }

    /// Once they are committed, the caller must call [`Jobs::settle`].
    pub fn changes_to_commit(&mut self) -> Vec<Change> {
        let mut phases = Phases::default();
        for (id, changes) in &mut self.changes {
            let job = &self.live[id];
            let writes = [put(job_key(LIVE, *id), &job.record)].into_iter().chain(changes.answer.take()).collect();
            phases.jobs.push(Change { writes, events: std::mem::take(&mut changes.events) });
            for (number, changed) in &mut changes.points {
                phases.add_point(id.point(*number), &job.points[number], changed, &self.deletion);
            }
            if job.record.has_ended() {
                let writes = vec![put(job_key(ENDED, *id), &job.record), (job_key(LIVE, *id), None)];
                phases.endings.push(Change { writes, events: std::mem::take(&mut changes.ending) });
            }
        }
        [phases.jobs, phases.points, phases.starts, phases.endings].into_iter().flatten().collect()
    }

    /// Shows `publish` each job that was written, with its points that were. Then it forgets what can't change again.
    pub fn settle(&mut self, mut publish: impl FnMut(&JobRecord, &[(u32, &PointRecord)])) {
        for (id, changes) in std::mem::take(&mut self.changes) {
            let job = self.job_mut(id);
            for number in changes.points.keys() {
                job.points.entry(*number).and_modify(PointRecord::abridge);
            }
            publish(&job.record, &Vec::from_iter(changes.points.keys().map(|number| (*number, &job.points[number]))));
            job.points.retain(|number, point| *number == WARMUP_POINT || !point.state.has_ended());
            self.forget_if_ended(id);
        }
    }

    fn forget_if_ended(&mut self, id: JobId) {
        if self.live[&id].record.has_ended() {
            self.live.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use berth_model::{Action, Actor, AllocationId, Member, Members};

    fn attempt(id: u64) -> Attempt {
        Attempt::begin(AttemptId(id), AllocationId(id), Members::one(Member::default()), 0)
    }

    fn with_a_job() -> Jobs {
        let mut jobs = Jobs::default();
        let plan = berth_spec::Plan::from_json(r#"{"run": "x"}"#).unwrap();
        jobs.insert(JobRecord { id: JobId(1), ..JobRecord::default() }, plan.into(), Default::default(), Vec::new());
        jobs
    }

    fn end(jobs: &mut Jobs, point: PointId, id: u64, state: State) {
        let event = Event { time_ms: 0, actor: Actor::Controller, action: Action::Updated(point.job) };
        jobs.end_attempt(point, Attempt { state, ..attempt(id) }, event);
    }

    /// Gives each key without its zeros, with `-` for a deletion and a `!` for each event.
    fn commit(jobs: &mut Jobs) -> String {
        let show = |Change { writes, events }: Change| {
            let sign = if writes[0].1.is_some() { "" } else { "-" };
            let parts =
                writes[0].0.split('/').map(|part| part.parse().map_or(part.to_owned(), |it: u64| it.to_string()));
            format!("{sign}{}{}", berth_model::text::joined(parts, "/"), "!".repeat(events.len()))
        };
        let shown = berth_model::text::joined(jobs.changes_to_commit().into_iter().map(show), " ");
        jobs.settle(|_, _| {});
        shown
    }

    #[test]
    fn progress_is_written_only_if_it_has_changed() {
        let mut jobs = with_a_job();
        let mut progress = jobs.get(JobId(1)).unwrap().record.progress.clone();
        jobs.set_progress(JobId(1), progress.clone());
        assert_eq!(commit(&mut jobs), "");
        progress.counts[State::Pending] += 1;
        jobs.set_progress(JobId(1), progress);
        assert_eq!(commit(&mut jobs), "live/1");
    }

    #[test]
    fn a_retry_writes_only_the_attempt_before_it_and_that_ones_end_lands_first() {
        let mut jobs = with_a_job();
        let point = JobId(1).point(1);
        jobs.begin_attempt(point, attempt(1), false);
        assert_eq!(commit(&mut jobs), "live/1 points/1/1!");
        for id in 1..4 {
            end(&mut jobs, point, id, State::Failed);
            jobs.begin_attempt(point, attempt(id + 1), false);
            assert_eq!(commit(&mut jobs), format!("live/1 points/1/1/{id} points/1/1! points/1/1!"));
        }
    }

    #[test]
    fn warm_ups_that_run_side_by_side_end_and_are_declined_each_in_its_own_record() {
        let mut jobs = with_a_job();
        let point = JobId(1).point(WARMUP_POINT);
        for id in 1..4 {
            jobs.begin_attempt(point, attempt(id), false);
        }
        assert_eq!(commit(&mut jobs), "live/1 points/1/0/1! points/1/0/2! points/1/0!");
        end(&mut jobs, point, 1, State::Succeeded);
        assert_eq!(commit(&mut jobs), "live/1 points/1/0/1! points/1/0");
        end(&mut jobs, point, 2, State::Pending);
        assert_eq!(commit(&mut jobs), "live/1 -points/1/0/2! points/1/0");
        end(&mut jobs, point, 3, State::Pending);
        assert_eq!(commit(&mut jobs), "live/1 -points/1/0/3 points/1/0!");
    }
}
