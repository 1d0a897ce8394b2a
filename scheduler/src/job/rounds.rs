//! `repeat` runs in rounds, so that a drift in the hardware falls on all settings alike.
//!
//! No point starts while one of an earlier round could, unless the two ask for different hardware.

use super::{Job, hardware};
use berth_spec::Plan;
use std::collections::{BTreeMap, BTreeSet};

/// Empty where the order of one lane is all there is to keep.
#[derive(Default)]
pub struct Rounds {
    lanes: Vec<LaneRound>,
    /// Each lane that has a point to start, by its hardware and that point's round.
    waiting: BTreeSet<(usize, u32, usize)>,
}

struct LaneRound {
    hardware: usize,
    round: Option<u32>,
}

impl Rounds {
    pub fn new(plan: &Plan) -> Rounds {
        // A search repeats only some points, whenever it has a doubt.
        if plan.spec.repeat == 1 || plan.lanes().len() == 1 || plan.search().is_some() {
            return Rounds::default();
        }
        let mut kinds = BTreeMap::new();
        let mut lanes = Vec::new();
        for lane in plan.lanes() {
            let next = kinds.len();
            lanes.push(LaneRound { hardware: *kinds.entry(hardware(&lane.request)).or_insert(next), round: None });
        }
        Rounds { lanes, waiting: BTreeSet::new() }
    }

    /// The round that the lane may take points from.
    fn open(&self, lane: usize) -> Option<u32> {
        let hardware = self.lanes.get(lane)?.hardware;
        self.waiting.range((hardware, 0, 0)..(hardware + 1, 0, 0)).next().map(|(_, round, _)| *round)
    }
}

impl Job {
    /// Says whether that has opened another round, which concerns the other lanes too.
    pub(super) fn update_round(&mut self, lane: usize) -> bool {
        if self.rounds.lanes.is_empty() {
            return false;
        }
        let before = self.rounds.open(lane);
        let next = self.first_try(lane).map(|point| self.plan.round(point));
        let LaneRound { hardware, round } = &mut self.rounds.lanes[lane];
        if let Some(old) = std::mem::replace(round, next) {
            self.rounds.waiting.remove(&(*hardware, old, lane));
        }
        self.rounds.waiting.extend(next.map(|round| (*hardware, round, lane)));
        self.rounds.open(lane) != before
    }

    pub fn waits_for_a_round(&self, point: u32) -> bool {
        let open = self.rounds.open(self.plan.lane_of(point));
        open.is_some_and(|open| open < self.plan.round(point)) && !self.is_retry(point)
    }
}
