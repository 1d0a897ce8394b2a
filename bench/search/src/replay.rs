//! Runs a search on a table of measurements, one point at a time, as one node would.

use berth_model::{Answer, State};
use berth_search::{Cost, Direction, Finding, Grid, Search, Series, Step};
use std::sync::Arc;

#[derive(Clone, Copy)]
pub struct Measurement {
    pub load: f64,
    /// The worst of its latencies, each over its bound.
    pub strain: f64,
    pub score: f64,
    pub seconds: f64,
}

#[derive(Clone)]
pub struct Layout {
    pub server: u32,
    pub gpus: u32,
    /// They are in the order of their loads.
    pub measurements: Vec<Measurement>,
}

#[derive(Clone)]
pub struct Task {
    pub layouts: Vec<Layout>,
    pub direction: Direction,
    pub start_seconds: f64,
}

impl Task {
    pub fn measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.layouts.iter().flat_map(|layout| &layout.measurements)
    }

    pub fn best(&self) -> Option<f64> {
        let scores = self.measurements().filter(|it| it.strain <= 1.0).map(|it| it.score);
        scores.reduce(if self.direction == Direction::Max { f64::max } else { f64::min })
    }

    /// Gives the share by which the answer's true score falls short of the best. One that is truly outside has all of it.
    pub fn shortfall(&self, answer: &Answer) -> f64 {
        let all = Vec::from_iter(self.measurements());
        let found = answer.points.first().map(|point| all[(*point as usize - 1) % all.len()]);
        match (found.filter(|found| found.strain <= 1.0), self.best()) {
            (Some(found), Some(best)) => (found.score / best - 1.0).abs(),
            (None, None) if found.is_none() => 0.0,
            _ => 1.0,
        }
    }

    /// `noise` gives a factor for each value that is measured.
    pub fn search(&self, rounds: u32, mut noise: impl FnMut() -> f64) -> Answer {
        let mut points = Vec::new();
        let mut series = Vec::new();
        for layout in &self.layouts {
            let mut steps = Vec::new();
            for measurement in &layout.measurements {
                points.push((layout, measurement));
                steps.push(Step { point: points.len() as u32, value: measurement.load });
            }
            series.push(Series { steps, server: Some(layout.server), gpus: layout.gpus });
        }
        let mut search = Search::new(Arc::new(Grid::new(series, rounds, Some(self.direction), None)));
        let of = |point: u32| points[(point as usize - 1) % points.len()];
        let mut server = None;
        loop {
            let open = search.open();
            // The scheduler keeps a server for as long as it has a point to run.
            let next = open.iter().find(|point| Some(of(**point).0.server) == server).or(open.first());
            let Some(&point) = next else { return search.answer() };
            let (layout, measurement) = of(point);
            let is_started = server.replace(layout.server) == Some(layout.server);
            let start_seconds = if is_started { 0.0 } else { self.start_seconds };
            let gpu_seconds = (start_seconds + measurement.seconds) * f64::from(layout.gpus);
            let strain = measurement.strain * noise();
            let finding = Finding {
                is_within: strain <= 1.0,
                excess: Some(strain.ln()),
                score: Some(measurement.score * noise()),
            };
            search.note(point, finding, Some(Cost { gpu_seconds, run_seconds: measurement.seconds, start_seconds }));
            search.set_state(point, State::Succeeded);
        }
    }

    /// Gives the runs that it takes to bisect each layout for its last point within.
    pub fn bisection_runs(&self) -> u32 {
        let mut runs = 0;
        for layout in &self.layouts {
            let mut unknown = 0..layout.measurements.len();
            while !unknown.is_empty() {
                let middle = (unknown.start + unknown.end - 1) / 2;
                runs += 1;
                if layout.measurements[middle].strain <= 1.0 {
                    unknown.start = middle + 1
                } else {
                    unknown.end = middle
                }
            }
        }
        runs
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
