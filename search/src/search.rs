//! One job's search: what has become of its points, which of them are open, and its answer.

use crate::choice::{Stage, Standings, Wish};
use crate::curve::{Curve, Reading, Run, Scale, mean};
use crate::grid::{Budget, Cost, Finding, Grid, Place};
use berth_model::{Answer, State, WARMUP_POINT};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub struct Search {
    grid: Arc<Grid>,
    /// A point that isn't here is pending.
    states: BTreeMap<u32, State>,
    findings: BTreeMap<u32, Finding>,
    /// The warm-ups' are here too, and those of reused points aren't.
    costs: BTreeMap<u32, Cost>,
    /// These run whatever the results and the budget say.
    demanded: BTreeSet<u32>,
}

/// A point that a series asks for.
struct Request {
    series: usize,
    point: u32,
    stage: Stage,
}

fn has_result(state: State) -> bool {
    matches!(state, State::Succeeded | State::Failed | State::TimedOut)
}

impl Search {
    pub fn new(grid: Arc<Grid>) -> Search {
        Search {
            grid,
            states: BTreeMap::new(),
            findings: BTreeMap::new(),
            costs: BTreeMap::new(),
            demanded: BTreeSet::new(),
        }
    }

    pub fn demand(&mut self, point: u32) {
        self.demanded.insert(point);
    }

    /// Gives those that have yet to end.
    pub fn demanded(&self) -> &BTreeSet<u32> {
        &self.demanded
    }

    pub fn set_state(&mut self, point: u32, state: State) {
        if state.has_ended() {
            self.demanded.remove(&point);
        }
        if state == State::Pending {
            self.states.remove(&point);
        } else {
            self.states.insert(point, state);
        }
    }

    /// The finding counts only while the point's state is `succeeded`. A point that has failed is outside.
    pub fn note(&mut self, point: u32, finding: Finding, cost: Option<Cost>) {
        self.findings.insert(point, finding);
        self.costs.extend(cost.map(|cost| (point, cost)));
    }

    fn standings(&self) -> Standings<'_> {
        let mut runs = BTreeMap::<Place, Vec<Run>>::new();
        for (&point, &state) in self.states.iter().filter(|(_, state)| has_result(**state)) {
            let finding = self.findings.get(&point).filter(|_| state == State::Succeeded).copied().unwrap_or_default();
            runs.entry(self.grid.place(point)).or_default().push(Run { point, finding });
        }
        let scale = Scale::new(self.grid.best, runs.values().flatten().map(|run| run.finding));
        let mut curves = Vec::from_iter(self.grid.series.iter().map(|series| Curve { series, readings: Vec::new() }));
        for (place, runs) in runs {
            curves[place.series as usize].readings.push(Reading::new(place.step as usize, runs, scale));
        }
        Standings::new(curves, scale, self.grid.rounds)
    }

    /// Gives the points that are running, or are sure to.
    fn under_way(&self) -> impl Iterator<Item = u32> {
        let running = self.states.iter().filter(|(_, state)| **state == State::Running).map(|(point, _)| *point);
        running.chain(self.demanded_and_pending())
    }

    fn demanded_and_pending(&self) -> impl Iterator<Item = u32> {
        self.demanded.iter().copied().filter(|point| !self.states.contains_key(point))
    }

    /// Gives a pending point for the wish. In place of a step that was cancelled, that is the nearest in the same gap.
    fn point_for(&self, curve: &Curve<'_>, wish: Wish) -> Option<u32> {
        let pending =
            |step: usize| self.grid.repeats(curve.series.steps[step]).find(|it| !self.states.contains_key(it));
        let step = wish.step;
        match curve.readings.binary_search_by_key(&step, |reading| reading.step) {
            Ok(_) => pending(step),
            Err(position) => {
                let gap = curve.gap(position).steps;
                (gap.start..=step).rev().chain(step + 1..gap.end).find_map(pending)
            }
        }
    }

    fn run_seconds(&self) -> impl Iterator<Item = f64> {
        self.costs.iter().filter(|(point, _)| **point != WARMUP_POINT).map(|(_, cost)| cost.run_seconds)
    }

    /// Whether to start a server again takes longer than the runs that would be wasted on a leader who is then beaten.
    fn is_a_start_dear(&self) -> bool {
        let run = mean(self.run_seconds()).unwrap_or(0.0);
        self.costs.values().any(|cost| cost.start_seconds > run * f64::from(self.grid.rounds))
    }

    /// Gives what the series that aren't running ask for. A later stage begins once no series is at an earlier one.
    fn requests(&self) -> Vec<Request> {
        let standings = self.standings();
        let busy = BTreeSet::from_iter(self.under_way().map(|point| self.grid.series_of(point)));
        let mut requests = Vec::new();
        for (series, curve) in standings.curves.iter().enumerate().filter(|(series, _)| !busy.contains(series)) {
            // The next series on the same server begins where this one's edge is found to be.
            let stage = |wish: Wish| match wish.stage {
                Stage::Refine if self.grid.shares_its_server(series) => Stage::Explore,
                stage => stage,
            };
            let request = |wish| Some(Request { series, point: self.point_for(curve, wish)?, stage: stage(wish) });
            requests.extend(standings.wishes(series).into_iter().find_map(request));
        }
        // Without a goal, no series bears on another.
        if self.grid.best.is_none() {
            return requests;
        }
        let server = |series: usize| self.grid.series[series].server;
        let current = requests.iter().map(|request| request.stage).min();
        let mut by_server = BTreeMap::from_iter(busy.into_iter().map(|series| (server(series), Stage::Explore)));
        for request in &requests {
            let stage = by_server.entry(server(request.series)).or_insert(request.stage);
            *stage = request.stage.min(*stage);
        }
        let is_dear = self.is_a_start_dear();
        requests.retain(|request| {
            let server = server(request.series);
            let keeps_its_server = is_dear && server.is_some() && by_server[&server] == request.stage;
            Some(request.stage) == current || keeps_its_server
        });
        requests
    }

    fn runs(&self) -> u32 {
        self.states.iter().filter(|(point, state)| has_result(**state) && self.costs.contains_key(point)).count() as u32
    }

    fn gpu_seconds(&self) -> f64 {
        self.costs.values().map(|cost| cost.gpu_seconds).sum()
    }

    /// Keeps the requests that the budget allows. Each is expected to take as long as the longest so far.
    fn within_budget(&self, mut requests: Vec<Request>) -> Vec<Request> {
        let running = self.under_way().count();
        let longest_start = self.costs.values().map(|cost| cost.start_seconds).reduce(f64::max);
        let seconds = longest_start.zip(self.run_seconds().reduce(f64::max));
        match (self.grid.budget, seconds) {
            (None, _) => {}
            (Some(Budget::Points(most)), _) => {
                requests.truncate((most.saturating_sub(self.runs()) as usize).saturating_sub(running))
            }
            (Some(Budget::GpuSeconds(_)), None) => requests.truncate(usize::from(running == 0)),
            (Some(Budget::GpuSeconds(most)), Some((start, run))) => {
                let expected = |series: usize| (start + run) * f64::from(self.grid.series[series].gpus);
                let promised: f64 = self.under_way().map(|point| expected(self.grid.series_of(point))).sum();
                let mut left = most - self.gpu_seconds() - promised;
                requests.retain(|request| {
                    let fits = expected(request.series) <= left;
                    left -= if fits { expected(request.series) } else { 0.0 };
                    fits
                });
            }
        }
        requests
    }

    /// Gives the points that may start now. If there is none and none is running, the search is over.
    pub fn open(&self) -> BTreeSet<u32> {
        self.within_budget(self.requests())
            .into_iter()
            .map(|request| request.point)
            .chain(self.demanded_and_pending())
            .collect()
    }

    pub fn answer(&self) -> Answer {
        let standings = self.standings();
        let chosen = match self.grid.best {
            Some(_) => Vec::from_iter(standings.leader.map(|leader| standings.reading_of(leader))),
            None => standings.curves.iter().filter_map(|curve| curve.edge().below).collect(),
        };
        let mut open = Vec::new();
        for (series, curve) in standings.curves.iter().enumerate() {
            let point = |wish: Wish| self.point_for(curve, wish).unwrap_or(curve.series.steps[wish.step].point);
            open.extend(standings.wishes(series).into_iter().map(point).next());
        }
        let requests = self.requests();
        Answer {
            points: chosen.into_iter().map(|reading| reading.typical_point(standings.scale)).collect(),
            runs: self.runs(),
            gpu_seconds: self.gpu_seconds(),
            open,
            is_over_budget: !requests.is_empty() && self.within_budget(requests).is_empty(),
        }
    }
}
