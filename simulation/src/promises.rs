//! The promises, judged from what really happens on the machines and in the store, not from what Berth believes.

use crate::machine::{Hardware, Machine};
use crate::store::at_once;
use berth_controller::Database;
use berth_controller::kv::Write;
use berth_controller::records::{self, ENDED, LIVE};
use berth_proto::store::v1::JobRecord;
use berth_proto::v1::State;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Default)]
pub struct Witness {
    /// Each job is named after its request's key.
    stored: BTreeMap<String, u64>,
    ended: BTreeSet<String>,
    acknowledged: BTreeSet<u64>,
    launched: BTreeSet<u64>,
    succeeded: BTreeSet<u64>,
}

impl Witness {
    pub fn jobs(&self) -> Vec<u64> {
        self.acknowledged.iter().copied().collect()
    }

    pub fn check_writes(&mut self, writes: Vec<Write>) {
        for (key, value) in writes {
            match (key.strip_prefix(LIVE), value) {
                (Some(_), Some(value)) => {
                    let job: JobRecord = records::decode(&key, value).unwrap();
                    let other = self.stored.iter().find(|(name, id)| (**name == job.name) != (**id == job.id));
                    assert_eq!(other, None, "promise 1: {} is job {}, but was or replaces another", job.name, job.id);
                    self.stored.insert(job.name, job.id);
                }
                (Some(id), None) => assert!(self.ended.remove(id), "promise 1: job {id} has vanished"),
                (None, Some(_)) => self.ended.extend(key.strip_prefix(ENDED).map(str::to_owned)),
                (None, None) => {}
            }
        }
    }

    pub fn check_acknowledgement(&mut self, key: &str, job: u64) {
        assert_eq!(
            self.stored.get(key),
            Some(&job),
            "promise 1: {key} is acknowledged as a job that the store doesn't have"
        );
        self.acknowledged.insert(job);
    }

    pub fn check_no_stranger(&self, hardware: &Hardware, gpus: &[u32], now: Duration) {
        assert!(gpus.iter().all(|gpu| hardware.strangers[*gpu as usize] <= now), "promise 2: a busy GPU was taken");
    }

    pub fn check_first_launch(&mut self, attempt: u64) {
        assert!(self.launched.insert(attempt), "promise 3: attempt {attempt} is run a second time");
    }

    pub fn note_success(&mut self, attempt: u64) {
        self.succeeded.insert(attempt);
    }

    pub fn check_tasks(&self, machines: &[Machine]) {
        let mut points = BTreeSet::new();
        for Hardware { name, tasks, .. } in machines.iter().map(|machine| &machine.hardware) {
            let mut holders = BTreeMap::new();
            for task in tasks.values().filter(|task| task.exit.is_none()) {
                for gpu in &task.gpus {
                    let holder = *holders.entry(gpu).or_insert(task.allocation);
                    assert_eq!(holder, task.allocation, "promise 2: GPU {gpu} of {name} has two jobs");
                }
                // Each node has its own warm-up, which is point 0.
                if let Some((job, point @ 1..)) = task.point {
                    assert!(points.insert((job, point)), "promise 3: point {job}.{point} runs twice at once");
                }
            }
        }
    }

    pub fn check_the_end(&self, db: &Database) {
        for id in &self.acknowledged {
            let job = at_once(records::get_job(db, *id)).unwrap().expect("promise 1: a job is lost");
            let points = at_once(records::get_points(db, *id)).unwrap();
            let attempts = || points.iter().flat_map(|(_, point)| &point.attempts);
            assert!(
                job.final_state().has_ended() && attempts().all(|attempt| attempt.state().has_ended()),
                "job {id} hasn't ended"
            );
            let mut successes = attempts().filter(|attempt| attempt.state() == State::Succeeded);
            assert!(successes.all(|attempt| self.succeeded.contains(&attempt.id)), "job {id} has a made-up success");
            let recorded =
                points.iter().filter(|(number, point)| *number > 0 && point.state() == State::Succeeded).count();
            assert_eq!(recorded as u32, job.points.unwrap().succeeded, "job {id} has lost results");
        }
    }
}
