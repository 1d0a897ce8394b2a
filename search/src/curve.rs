//! What is known of one series: a reading for each step that has run, which sums up its repeats.

use crate::grid::{Direction, Finding, Series};
use std::ops::Range;

/// This stands for the logarithm of a score that isn't positive.
pub const NOTHING: f64 = -1000.0;

/// One run of a step.
#[derive(Clone, Copy)]
pub struct Run {
    pub point: u32,
    pub finding: Finding,
}

/// Turns scores into gains. A higher gain is better, and a difference of 0.05 is about 5%.
#[derive(Clone, Copy)]
pub struct Scale {
    sign: f64,
    /// If not all scores within are positive, gains are shares of this one. Otherwise they are logarithms.
    largest: Option<f64>,
}

impl Scale {
    pub fn new(direction: Option<Direction>, runs: impl Iterator<Item = Finding> + Clone) -> Scale {
        let scores = runs.filter(|run| run.is_within).filter_map(|run| run.score);
        let are_positive = scores.clone().all(|score| score > 0.0);
        Scale {
            sign: if direction == Some(Direction::Min) { -1.0 } else { 1.0 },
            largest: (!are_positive).then(|| scores.map(f64::abs).fold(f64::MIN_POSITIVE, f64::max)),
        }
    }

    pub fn is_logarithmic(self) -> bool {
        self.largest.is_none()
    }

    pub fn gain(self, score: f64) -> f64 {
        self.sign * self.largest.map_or_else(|| score.ln().max(NOTHING), |largest| score / largest)
    }
}

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0u32), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

pub struct Reading {
    pub step: usize,
    pub runs: Vec<Run>,
    /// Whether most of its runs were. A tie is outside, which is the safe side.
    pub is_within: bool,
    pub excess: Option<f64>,
    pub gain: Option<f64>,
}

impl Reading {
    pub fn new(step: usize, runs: Vec<Run>, scale: Scale) -> Reading {
        let findings = || runs.iter().map(|run| run.finding);
        Reading {
            step,
            is_within: 2 * findings().filter(|finding| finding.is_within).count() > runs.len(),
            excess: mean(findings().filter_map(|finding| finding.excess)),
            gain: mean(findings().filter_map(|finding| finding.score)).map(|score| scale.gain(score)),
            runs,
        }
    }

    pub fn is_split(&self) -> bool {
        self.runs.iter().any(|run| run.finding.is_within != self.is_within)
    }

    /// Gives the run that stands for it. That is the median of those within, so that no answer quotes the luckiest.
    pub fn typical_point(&self, scale: Scale) -> u32 {
        let gain = |run: &&Run| run.finding.score.map_or(f64::MIN, |score| scale.gain(score));
        let mut within = Vec::from_iter(self.runs.iter().filter(|run| run.finding.is_within));
        within.sort_by(|a, b| gain(a).total_cmp(&gain(b)));
        within.get(within.len().saturating_sub(1) / 2).map_or(self.runs[0].point, |run| run.point)
    }
}

pub struct Curve<'a> {
    pub series: &'a Series,
    /// They are in the order of their steps.
    pub readings: Vec<Reading>,
}

/// The steps between two neighbouring readings, none of which has run.
pub struct Gap<'a> {
    pub steps: Range<usize>,
    pub below: Option<&'a Reading>,
    pub above: Option<&'a Reading>,
}

impl Curve<'_> {
    /// Gives the gap that has `position` readings below it.
    pub fn gap(&self, position: usize) -> Gap<'_> {
        let below = position.checked_sub(1).map(|before| &self.readings[before]);
        let above = self.readings.get(position);
        let steps = below.map_or(0, |it| it.step + 1)..above.map_or(self.series.steps.len(), |it| it.step);
        Gap { steps, below, above }
    }

    /// Gives the gap in which the series crosses its bounds. A reading within counts for more than one outside below it.
    pub fn edge(&self) -> Gap<'_> {
        self.gap(self.readings.iter().rposition(|reading| reading.is_within).map_or(0, |last| last + 1))
    }

    /// Gives the position of the best reading within, with its gain. Of equals, that is the highest.
    pub fn peak(&self) -> Option<(usize, f64)> {
        let within = self.readings.iter().enumerate().filter(|(_, reading)| reading.is_within);
        within.filter_map(|(position, reading)| Some((position, reading.gain?))).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Whether its readings within are flat or fall, as they do past a peak. Nothing then bounds what lies below them.
    pub fn has_not_risen(&self) -> bool {
        const FLAT: f64 = 0.05;
        let mut within = self.readings.iter().filter(|reading| reading.is_within);
        let (Some(lowest), Some(highest), Some((_, peak))) = (within.next(), within.next_back(), self.peak()) else {
            return false;
        };
        lowest.gain.is_some_and(|gain| peak - gain <= FLAT * (self.distance(highest.step) - self.distance(lowest.step)))
    }

    /// Whether the values of its axis are all positive and finite.
    pub fn has_amounts(&self) -> bool {
        let steps = &self.series.steps;
        steps[0].value > 0.0 && steps[steps.len() - 1].value.is_finite()
    }

    /// Gives how far along the axis a step lies. Loads differ by factors, so that is a logarithm where it can be.
    pub fn distance(&self, step: usize) -> f64 {
        let steps = &self.series.steps;
        let last = steps.len() - 1;
        if steps[0].value <= 0.0 {
            (step as f64 + 1.0).ln()
        } else if steps[step].value.is_finite() {
            steps[step].value.ln()
        } else {
            steps[last.saturating_sub(1)].value.min(f64::MAX).ln() + 1.0
        }
    }

    /// Gives the last of the steps that lies no further than `distance`, or else the first.
    pub fn step_at(&self, steps: Range<usize>, distance: f64) -> usize {
        let Range { start: mut low, end: mut high } = steps;
        while high - low > 1 {
            let middle = (low + high) / 2;
            if self.distance(middle) <= distance + 1e-9 { low = middle } else { high = middle }
        }
        low
    }
}
