//! GPUs and nodes on which one job's points fail at once. Such a place is always free, so it would eat the sweep.
//!
//! The points themselves may be at fault, so a suspect gets one more try now and then, and a success clears it.

use crate::Scheduler;
use crate::fit::{Need, When};
use crate::job::Job;
use crate::node::Node;
use crate::types::{NodeName, Place, State};
use std::collections::BTreeMap;
use std::time::Duration;

/// Long enough for Python to import PyTorch and find that CUDA doesn't work.
pub(crate) const AT_ONCE: Duration = Duration::from_secs(30);
const GPU_STRIKES: u32 = 3;
/// More than one bad GPU earns by itself.
const NODE_STRIKES: u32 = 5;
/// Successes elsewhere until a suspect's next try. Each try that fails multiplies the wait by this.
const SUCCESSES_BETWEEN_TRIES: u32 = 8;

#[derive(Default)]
pub(crate) struct Suspects(BTreeMap<Place, Record>);

#[derive(Default)]
struct Record {
    /// Quick failures in a row.
    strikes: u32,
    successes_until_next_try: u32,
}

fn limit(place: &Place) -> u32 {
    if place.gpu.is_some() { GPU_STRIKES } else { NODE_STRIKES }
}

pub(crate) fn places(node: &NodeName, gpus: &[u32]) -> impl Iterator<Item = Place> {
    gpus.iter().copied().map(Some).chain([None]).map(|gpu| Place { node: node.clone(), gpu })
}

impl Suspects {
    pub fn new(stored: Vec<Place>) -> Suspects {
        let record =
            |place: &Place| Record { strikes: limit(place), successes_until_next_try: SUCCESSES_BETWEEN_TRIES };
        Suspects(stored.iter().map(|place| (place.clone(), record(place))).collect())
    }

    pub fn to_store(&self) -> Vec<Place> {
        self.0.iter().filter(|(place, record)| record.strikes >= limit(place)).map(|(place, _)| place.clone()).collect()
    }

    pub fn shunned(&self) -> impl Iterator<Item = &Place> {
        self.0.iter().filter(|(_, record)| record.successes_until_next_try > 0).map(|(place, _)| place)
    }

    pub fn note_quick_failure(&mut self, node: &NodeName, gpus: &[u32]) {
        for place in places(node, gpus) {
            let (limit, record) = (limit(&place), self.0.entry(place).or_default());
            if record.successes_until_next_try == 0 {
                record.strikes += 1;
                let failed_tries = record.strikes.checked_sub(limit);
                record.successes_until_next_try =
                    failed_tries.map_or(0, |tries| SUCCESSES_BETWEEN_TRIES.saturating_pow(tries + 1));
            }
        }
    }

    pub fn note_success(&mut self, node: &NodeName, gpus: &[u32]) {
        let mut points_were_at_fault = false;
        for place in places(node, gpus) {
            // A node's first strikes may all be those of one other GPU.
            let blamed_this = |record: Record| place.gpu.is_some() || gpus.is_empty() || record.strikes >= NODE_STRIKES;
            points_were_at_fault |= self.0.remove(&place).is_some_and(blamed_this);
        }
        for Record { successes_until_next_try: wait, .. } in self.0.values_mut() {
            *wait = if points_were_at_fault { 0 } else { wait.saturating_sub(1) };
        }
    }
}

impl Scheduler {
    /// Keeps `need` off the job's suspects if there is room elsewhere, or if it is worth waiting for some.
    pub(crate) fn shunning_suspects(&self, job: &Job, need: Need, allowed: impl Fn(&Node) -> bool) -> Need {
        if job.suspects.shunned().next().is_none() {
            return need;
        }
        let wary = Need { shunned: job.suspects.shunned().chain(&need.shunned).cloned().collect(), ..need.clone() };
        let fits = |when| self.nodes.values().any(|node| allowed(node) && node.fit(&wary, when).is_ok());
        let mut held = job.allocations.iter().map(|id| &self.allocations[id]);
        let works_elsewhere = job.count(State::Succeeded) > 0
            || held.any(|held| places(&held.node, &held.gpus).all(|place| !wary.shunned.contains(&place)));
        if fits(When::Now(job.id)) || (works_elsewhere && fits(When::Eventually)) { wary } else { need }
    }
}
