//! Which of a job's points are open. `cutoff` and `search` decide that, in a crate of their own.

use super::Job;
use berth_model::{Answer, State};
use berth_search::{Cost, Cutoff, Finding, Search};
use berth_spec::Plan;
use std::collections::BTreeSet;

/// The job's record has the points that are demanded, and must stay small.
const MAX_DEMANDED: usize = 1000;

pub(super) enum Guide {
    Everything,
    Cutoff(Cutoff),
    Search(Box<Searching>),
}

pub(super) struct Searching {
    search: Search,
    open: BTreeSet<u32>,
    /// Whether something has happened since `open` was worked out.
    is_stale: bool,
}

/// What a search has come to after its latest results.
pub struct Course {
    /// The lanes whose first point may now be another.
    pub lanes: Vec<usize>,
    pub is_over: bool,
}

impl Guide {
    pub fn new(plan: &Plan, demanded: &[u32]) -> Guide {
        match (plan.search(), plan.cutoff()) {
            (Some(grid), _) => {
                let mut search = Search::new(grid.clone());
                for point in demanded {
                    search.demand(*point);
                }
                Guide::Search(Box::new(Searching { search, open: BTreeSet::new(), is_stale: true }))
            }
            (None, Some(links)) => Guide::Cutoff(Cutoff::new(links.clone())),
            (None, None) => Guide::Everything,
        }
    }

    pub fn cutoff(&self) -> Option<&Cutoff> {
        if let Guide::Cutoff(cutoff) = self { Some(cutoff) } else { None }
    }

    fn search(&self) -> Option<&Searching> {
        if let Guide::Search(searching) = self { Some(searching) } else { None }
    }

    fn tell_search(&mut self, tell: impl FnOnce(&mut Search)) {
        if let Guide::Search(searching) = self {
            tell(&mut searching.search);
            searching.is_stale = true;
        }
    }

    /// It isn't told of the points that only a halt has ended, so its answer can say what was still open.
    pub fn note_state(&mut self, point: u32, state: State) {
        self.tell_search(|search| search.set_state(point, state));
    }

    pub fn set_series_end(&mut self, point: u32, is_an_end: bool) {
        if let Guide::Cutoff(cutoff) = self {
            cutoff.set_end(point, is_an_end);
        }
    }

    pub fn demanded(&self) -> Vec<u32> {
        self.search().map_or(Vec::new(), |searching| searching.search.demanded().iter().copied().collect())
    }
}

impl Job {
    pub fn is_search(&self) -> bool {
        self.guide.search().is_some()
    }

    /// Gives the points for which `cutoff` held.
    pub fn series_ends(&self) -> impl Iterator<Item = u32> {
        self.guide.cutoff().into_iter().flat_map(|cutoff| cutoff.ends().iter().copied())
    }

    /// Gives the pending or running point that this one must wait for in its `cutoff` series.
    pub fn waits_in_series(&self, point: u32) -> Option<u32> {
        self.guide.cutoff()?.waits_for(point, |other| self.state(other))
    }

    pub fn later_in_series(&self, point: u32) -> impl Iterator<Item = u32> {
        self.guide.cutoff().into_iter().flat_map(move |cutoff| cutoff.later(point))
    }

    /// Whether no search holds the point back.
    pub fn is_chosen(&self, point: u32) -> bool {
        self.guide.search().is_none_or(|searching| searching.open.contains(&point))
    }

    pub fn note_measurement(&mut self, point: u32, finding: Finding, cost: Option<Cost>) {
        self.guide.tell_search(|search| search.note(point, finding, cost));
    }

    /// Makes a search run the point, unless it has too many such already. Says whether it will.
    pub(super) fn demand(&mut self, point: u32) -> bool {
        let has_room = self.guide.search().is_some_and(|searching| searching.search.demanded().len() < MAX_DEMANDED);
        if has_room {
            self.guide.tell_search(|search| search.demand(point));
        }
        has_room
    }

    /// Gives how many points of these lanes are expected to run. A search takes a few for each that is open.
    pub fn expected_in(&self, lanes: impl Iterator<Item = usize>) -> u32 {
        const RUNS_OF_AN_OPEN_SERIES: u32 = 2;
        match self.guide.search() {
            None => lanes.map(|lane| self.pending_in(lane)).sum(),
            Some(searching) => {
                let lanes = BTreeSet::from_iter(lanes);
                let open = searching.open.iter().filter(|point| lanes.contains(&self.plan.lane_of(**point)));
                open.count() as u32 * RUNS_OF_AN_OPEN_SERIES
            }
        }
    }

    pub fn open_points(&self) -> u32 {
        self.guide.search().map_or(0, |searching| searching.open.len() as u32)
    }

    /// Asks the search anew, if the job is one and something has happened.
    pub fn steer(&mut self) -> Option<Course> {
        let Guide::Search(searching) = &mut self.guide else { return None };
        if self.halt.is_some() || !std::mem::take(&mut searching.is_stale) {
            return None;
        }
        let open = searching.search.open();
        let before = std::mem::replace(&mut searching.open, open.clone());
        for point in open.difference(&before) {
            self.offer(*point);
        }
        Some(Course {
            lanes: open.symmetric_difference(&before).map(|point| self.plan.lane_of(*point)).collect(),
            is_over: open.is_empty() && self.counts[State::Running] == 0,
        })
    }

    pub(super) fn answer(&self) -> Option<Answer> {
        Some(self.guide.search().filter(|_| self.counts.unfinished() == 0)?.search.answer())
    }
}
