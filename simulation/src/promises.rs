//! The promises, judged from what really happens on the nodes and in the store, not from what Berth believes.

use crate::clients::USER_CAP;
use crate::node::{CARD_MIB, Hardware, Node};
use crate::store::at_once;
use crate::task::{Task, TaskId};
use berth_controller::kv::Write;
use berth_controller::records::{self, ENDED, EVENTS, LIVE, Pages, REMOVALS};
use berth_controller::{Database, points};
use berth_model::{Action, AllocationId, Attempt, AttemptId, Event, JobId, JobRecord, Owner, State, WARMUP_POINT};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Default)]
pub struct Witness {
    /// Each job is named after its request's key.
    stored: BTreeMap<String, JobId>,
    of_the_user: BTreeSet<JobId>,
    ended: BTreeSet<String>,
    removed: BTreeSet<JobId>,
    acknowledged: BTreeSet<JobId>,
    launched: BTreeSet<TaskId>,
    /// These two have the true times.
    succeeded: BTreeMap<AttemptId, Duration>,
    deaths: BTreeMap<AllocationId, Duration>,
    /// How many members the points have, by the job's name.
    pub group_sizes: BTreeMap<String, u64>,
    prepared: BTreeSet<u64>,
    /// The members whose timeout has ended a warm-up, for all of its group.
    warmed: BTreeSet<AttemptId>,
}

impl Witness {
    pub fn jobs(&self) -> Vec<JobId> {
        self.acknowledged.iter().copied().collect()
    }

    pub fn check_writes(&mut self, writes: Vec<Write>) {
        for (key, value) in writes {
            if let Some(id) = key.strip_prefix(LIVE) {
                match value {
                    Some(value) => self.check_live_job(records::decode(&key, value).unwrap()),
                    None => assert!(self.ended.remove(id), "promise 1: job {id} has vanished"),
                }
            } else if let (Some(id), Some(_)) = (key.strip_prefix(ENDED), value) {
                self.ended.insert(id.to_owned());
            } else if let Some(id) = key.strip_prefix(REMOVALS) {
                self.removed.insert(JobId(id.parse().unwrap()));
            }
        }
    }

    fn check_live_job(&mut self, job: JobRecord) {
        let other = self.stored.iter().find(|(name, id)| (**name == job.name) != (**id == job.id));
        assert_eq!(other, None, "promise 1: {} is job {}, but was or replaces another", job.name, job.id);
        assert!(!self.removed.contains(&job.id), "job {} was removed, and is back", job.id);
        if job.owner != Owner::Admin {
            self.of_the_user.insert(job.id);
        }
        self.stored.insert(job.name, job.id);
    }

    pub fn check_acknowledgement(&mut self, key: &str, job: JobId) {
        assert_eq!(
            self.stored.get(key),
            Some(&job),
            "promise 1: {key} is acknowledged as a job that the store doesn't have"
        );
        self.acknowledged.insert(job);
    }

    pub fn check_removal(&self, job: JobId) {
        assert!(self.removed.contains(&job), "the removal of job {job} is acknowledged, and isn't in the store");
    }

    pub fn check_no_stranger(&self, hardware: &Hardware, gpus: &[u32], now: Duration) {
        assert!(gpus.iter().all(|gpu| hardware.strangers[*gpu as usize] <= now), "promise 2: a busy GPU was taken");
    }

    pub fn check_first_launch(&mut self, task: TaskId) {
        assert!(self.launched.insert(task), "promise 3: {task:?} is launched a second time");
    }

    pub fn note_success(&mut self, attempt: AttemptId, now: Duration) {
        self.succeeded.insert(attempt, now);
    }

    pub fn note_end_of_warmup(&mut self, member: AttemptId) {
        self.warmed.insert(member);
    }

    pub fn note_death(&mut self, server: AllocationId, now: Duration) {
        self.deaths.insert(server, now);
    }

    pub fn note_prepared(&mut self, member: u64) {
        self.prepared.insert(member);
    }

    pub fn check_all_are_prepared(&self, task: &Task) {
        let (name, _) = self.stored.iter().find(|(_, id)| **id == task.point.job).unwrap();
        let mut members = task.group..task.group + self.group_sizes[name];
        assert!(
            members.all(|it| self.prepared.contains(&it)),
            "a member of {} starts, though another can't",
            task.point
        );
    }

    /// Every run must have succeeded, and no server that supported the first may have died before its end.
    fn is_true_success(&self, attempt: &Attempt) -> bool {
        if self.warmed.range(attempt.id..attempt.id.of_member(attempt.members.len())).next().is_some() {
            return true;
        }
        let Some(ended_at) = self.succeeded.get(&attempt.id) else { return false };
        attempt.members.iter().enumerate().all(|(position, member)| {
            let death = self.deaths.get(&attempt.allocation.of_member(position));
            if member.is_support {
                death.is_none_or(|at| *at + Duration::from_millis(101) >= *ended_at)
            } else {
                self.succeeded.contains_key(&attempt.id.of_member(position))
            }
        })
    }

    pub fn check_tasks(&self, nodes: &[Node]) {
        let mut points = BTreeMap::new();
        let mut users_mib = 0;
        for Hardware { name, tasks, .. } in nodes.iter().map(|node| &node.hardware) {
            let mut holders = BTreeMap::new();
            for (id, task) in tasks.iter().filter(|(_, task)| task.exit.is_none()) {
                let mib = task.share_mib.unwrap_or(CARD_MIB);
                for gpu in &task.gpus {
                    let holders: &mut BTreeMap<_, _> = holders.entry(gpu).or_default();
                    holders.insert(task.allocation, mib);
                    assert!(holders.values().sum::<u64>() <= CARD_MIB, "promise 2: GPU {gpu} of {name} is given twice");
                }
                if let TaskId::Run(_) = id {
                    // Each node has its own warm-up.
                    let is_alone =
                        task.point.is_warmup() || *points.entry(task.point).or_insert(task.group) == task.group;
                    assert!(is_alone, "promise 3: point {} runs twice at once", task.point);
                    if self.of_the_user.contains(&task.point.job) {
                        users_mib += task.gpus.len() as u64 * mib;
                    }
                }
            }
        }
        let users_gpus = users_mib.div_ceil(CARD_MIB);
        assert!(users_gpus <= USER_CAP.into(), "the user runs on {users_gpus} GPUs, which is more than the cap");
    }

    pub fn check_the_end(&self, db: &Database) {
        for id in &self.acknowledged {
            let job = at_once(records::get_job(db, *id)).unwrap();
            if self.removed.contains(id) {
                assert_eq!(job, None, "job {id} was removed, and is still there");
                continue;
            }
            let job = job.expect("promise 1: a job is lost");
            let points = at_once(points::get_points(db, *id)).unwrap();
            let attempts = || points.iter().flat_map(|(_, point)| &point.attempts);
            assert!(job.has_ended() && attempts().all(|attempt| attempt.state.has_ended()), "job {id} hasn't ended");
            let mut successes = attempts().filter(|attempt| attempt.state == State::Succeeded);
            assert!(successes.all(|attempt| self.is_true_success(attempt)), "job {id} has a made-up success");
            let recorded =
                points.iter().filter(|(number, point)| *number != WARMUP_POINT && point.state == State::Succeeded);
            assert_eq!(recorded.count() as u32, job.progress.counts[State::Succeeded], "job {id} has lost results");
        }
        self.check_events(db);
    }

    /// The log tells of each submit, each start and each end exactly once.
    fn check_events(&self, db: &Database) {
        let mut submitted = BTreeSet::new();
        let mut removed = BTreeSet::new();
        let mut begun = BTreeSet::new();
        let mut ended = BTreeSet::new();
        let mut pages = Pages::new(db, EVENTS, 0);
        while let Some(page) = at_once(pages.next::<Vec<Event>>()).unwrap() {
            for event in page.into_iter().flat_map(|(_, events)| events) {
                let is_in_order = match event.action {
                    Action::Submitted(job) => submitted.insert(job),
                    Action::AttemptBegan(point, attempt) => submitted.contains(&point.job) && begun.insert(attempt),
                    Action::AttemptEnded { attempt, .. } => begun.contains(&attempt) && ended.insert(attempt),
                    Action::Removed(job) => {
                        removed.insert(job);
                        submitted.contains(&job)
                    }
                    _ => true,
                };
                assert!(is_in_order, "the log has this twice, or too early: {event:?}");
            }
        }
        assert_eq!(submitted, self.stored.values().copied().collect(), "the log lacks a submit");
        assert_eq!(removed, self.removed, "the log lacks a removal");
        assert_eq!(begun, ended, "the log lacks the end of an attempt");
        for task in &self.launched {
            if let TaskId::Run(attempt) = task {
                // The log names a group by its first member, and only groups of two have a second run.
                let is_second = self.prepared.contains(&attempt.0) && begun.contains(&AttemptId(attempt.0 - 1));
                assert!(begun.contains(attempt) || is_second, "the log lacks {task:?}");
            }
        }
    }
}
