//! What a search is given: the points to choose from, and what each run has shown.

use std::collections::BTreeMap;

/// Whether more of `best` is better, or less.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    Points(u32),
    GpuSeconds(f64),
}

/// One value of the axis.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The point that has it in the first round.
    pub point: u32,
    pub value: f64,
}

/// Points that differ only in the axis.
#[derive(Debug, Default)]
pub struct Series {
    pub steps: Vec<Step>,
    /// Series with the same number can use one server.
    pub server: Option<u32>,
    /// The most that any of its points takes.
    pub gpus: u32,
}

/// What one run has shown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Finding {
    pub is_within: bool,
    /// The logarithm of a measured value over its bound, for the bound that is worst off. It is negative within.
    pub excess: Option<f64>,
    /// The value of `best`.
    pub score: Option<f64>,
}

/// What a point has taken, in all its attempts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub gpu_seconds: f64,
    /// These two are of its last attempt. The second is what went before the run, such as a server's start.
    pub run_seconds: f64,
    pub start_seconds: f64,
}

/// Where a point lies in the grid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub series: u32,
    pub step: u32,
}

#[derive(Debug)]
pub struct Grid {
    pub(crate) series: Vec<Series>,
    /// One for each point of a round.
    places: Vec<Place>,
    /// How many series each shared server has.
    servers: BTreeMap<u32, u32>,
    pub(crate) rounds: u32,
    pub(crate) best: Option<Direction>,
    pub(crate) budget: Option<Budget>,
}

impl Grid {
    /// Together, the series must have each point of the first round once.
    pub fn new(mut series: Vec<Series>, rounds: u32, best: Option<Direction>, budget: Option<Budget>) -> Grid {
        let mut places = vec![Place::default(); series.iter().map(|one| one.steps.len()).sum()];
        for (one, number) in series.iter_mut().zip(0..) {
            one.steps.sort_by(|a, b| a.value.total_cmp(&b.value));
            for (step, position) in one.steps.iter().zip(0..) {
                places[step.point as usize - 1] = Place { series: number, step: position };
            }
        }
        let mut servers = BTreeMap::new();
        for server in series.iter().filter_map(|one| one.server) {
            *servers.entry(server).or_default() += 1;
        }
        Grid { series, places, servers, rounds, best, budget }
    }

    pub fn series(&self) -> &[Series] {
        &self.series
    }

    /// Gives the position of the point's series in [`Grid::series`].
    pub fn series_of(&self, point: u32) -> usize {
        self.place(point).series as usize
    }

    pub(crate) fn shares_its_server(&self, series: usize) -> bool {
        self.series[series].server.is_some_and(|server| self.servers[&server] > 1)
    }

    pub(crate) fn place(&self, point: u32) -> Place {
        self.places[(point as usize - 1) % self.places.len()]
    }

    /// Gives the step's point in each round.
    pub(crate) fn repeats(&self, step: Step) -> impl Iterator<Item = u32> {
        (0..self.rounds).map(move |round| step.point + round * self.places.len() as u32)
    }
}
