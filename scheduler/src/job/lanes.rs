//! Finds the next point of each lane, without a look at all that are behind it.

use super::Job;
use berth_model::State;
use std::collections::BTreeSet;

/// The points of a job that have the same request and the same server.
pub(super) struct Lane {
    pub pending: u32,
    /// No point before this index in the lane can start, except those in `behind` and `retries`.
    cursor: u32,
    behind: BTreeSet<u32>,
    /// They are kept apart, since the others may pass one that waits for another GPU.
    retries: BTreeSet<u32>,
}

impl Lane {
    pub fn new(pending: u32) -> Lane {
        Lane { pending, cursor: 0, behind: BTreeSet::new(), retries: BTreeSet::new() }
    }
}

/// The point with which a lane stands in the queue, if it does.
pub struct Front {
    pub lane: usize,
    pub point: Option<u32>,
}

impl Job {
    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    pub fn pending_in(&self, lane: usize) -> u32 {
        self.lanes[lane].pending
    }

    fn can_start(&self, point: u32) -> bool {
        self.state(point) == State::Pending && self.is_chosen(point) && self.waits_in_series(point).is_none()
    }

    /// Notes that a point which the cursor may have passed could start now.
    pub(super) fn offer(&mut self, point: u32) {
        let index = self.plan.lane_of(point);
        if self.is_retry(point) {
            self.lanes[index].retries.insert(point);
        } else if self.plan.lane_point(index, self.lanes[index].cursor).is_none_or(|at_cursor| point < at_cursor) {
            self.lanes[index].behind.insert(point);
        }
    }

    /// Gives the lane's first point that can start and is no retry, whatever its round.
    pub(super) fn first_try(&mut self, lane: usize) -> Option<u32> {
        while let Some(&point) = self.lanes[lane].behind.first() {
            if self.can_start(point) && !self.is_retry(point) {
                return Some(point);
            }
            self.lanes[lane].behind.pop_first();
        }
        while let Some(point) = self.plan.lane_point(lane, self.lanes[lane].cursor) {
            if self.can_start(point) && !self.is_retry(point) {
                return Some(point);
            }
            self.lanes[lane].cursor += 1;
        }
        None
    }

    /// Gives the lane's first retries and its first other point, as far as they can start, in order.
    pub fn foremost(&mut self, lane: usize, most_retries: usize) -> Vec<u32> {
        let mut points = Vec::new();
        let mut from = 0;
        while points.len() < most_retries
            && let Some(&point) = self.lanes[lane].retries.range(from..).next()
        {
            from = point + 1;
            if self.can_start(point) {
                points.push(point);
            } else {
                self.lanes[lane].retries.remove(&point);
            }
        }
        let first_try = self.first_try(lane);
        points.extend(first_try.filter(|point| !self.waits_for_a_round(*point)));
        points.sort_unstable();
        points
    }

    /// Gives the fronts of the `changed` lanes, or of all lanes if the job as a whole has changed.
    pub fn fronts(&mut self, mut changed: Vec<usize>, has_idle_server: bool) -> Vec<Front> {
        let has_room = !self.is_full() || has_idle_server;
        let is_open = self.waits_for.is_empty() && self.halt.is_none() && !self.settings.is_held && has_room;
        let was_open = std::mem::replace(&mut self.was_open, is_open);
        let all_lanes = 0..self.lanes.len();
        if was_open != is_open || (is_open && self.is_serial()) {
            changed = all_lanes.clone().collect();
        }
        let mut is_another_round = false;
        for lane in &changed {
            is_another_round |= self.update_round(*lane);
        }
        if is_another_round {
            changed = all_lanes.collect();
        }
        let mut fronts = Vec::new();
        for lane in changed {
            let point = if is_open { self.foremost(lane, 1).first().copied() } else { None };
            fronts.push(Front { lane, point });
        }
        // One at a time means strictly in order, so only the lane with the very first point may stand in the queue.
        if self.is_serial() {
            let first = fronts.iter().filter_map(|front| front.point).min();
            for later in fronts.iter_mut().filter(|front| front.point != first) {
                later.point = None;
            }
        }
        fronts
    }
}
