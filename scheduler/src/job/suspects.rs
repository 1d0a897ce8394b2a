//! GPUs and nodes on which one job's points fail at once. Such a place is always free, so it would eat the sweep.
//!
//! The points themselves may be at fault, so a suspect gets one more try now and then, and a success clears it.

use berth_model::{Place, Site};
use std::collections::BTreeMap;
use std::time::Duration;

/// Long enough for Python to import PyTorch and find that CUDA doesn't work.
pub const AT_ONCE: Duration = Duration::from_secs(30);
const GPU_STRIKES: u32 = 3;
/// More than one bad GPU earns by itself.
const NODE_STRIKES: u32 = 5;
/// Successes elsewhere until a suspect's next try. Each try that fails multiplies the wait by this.
const SUCCESSES_BETWEEN_TRIES: u32 = 8;

#[derive(Default)]
pub struct Suspects(BTreeMap<Place, Record>);

#[derive(Default)]
struct Record {
    /// Quick failures in a row.
    strikes: u32,
    successes_until_next_try: u32,
}

fn limit(place: &Place) -> u32 {
    if place.gpu.is_some() { GPU_STRIKES } else { NODE_STRIKES }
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

    pub fn has_shunned(&self) -> bool {
        self.shunned().next().is_some()
    }

    pub fn note_quick_failure(&mut self, site: &Site) {
        for place in site.places() {
            let limit = limit(&place);
            let record = self.0.entry(place).or_default();
            if record.successes_until_next_try == 0 {
                record.strikes += 1;
                let failed_tries = record.strikes.checked_sub(limit);
                record.successes_until_next_try =
                    failed_tries.map_or(0, |tries| SUCCESSES_BETWEEN_TRIES.saturating_pow(tries + 1));
            }
        }
    }

    pub fn note_success(&mut self, site: &Site) {
        let mut points_were_at_fault = false;
        for place in site.places() {
            // A node's first strikes may all be those of one other GPU.
            let blamed_this =
                |record: Record| place.gpu.is_some() || site.gpus.is_empty() || record.strikes >= NODE_STRIKES;
            points_were_at_fault |= self.0.remove(&place).is_some_and(blamed_this);
        }
        for Record { successes_until_next_try: wait, .. } in self.0.values_mut() {
            *wait = if points_were_at_fault { 0 } else { wait.saturating_sub(1) };
        }
    }
}
