//! What each series needs next, if anything.
//!
//! A series is left once no gap in it can hold a point that beats the best so far. That takes `best` to have one peak along
//! the axis, give or take the falls that have been seen.

use crate::curve::{Curve, Gap, Reading, Scale};
use crate::lessons::Lessons;
use crate::probe;

/// A difference counts as real beyond this many of its standard errors.
const SURE: f64 = 2.0;
/// A curve that has fallen this far from its peak isn't expected to recover.
const PAST_THE_PEAK: f64 = 0.25;
/// A peak that has moved down by one step this many times is sought by bisection.
const STEPS_DOWN: usize = 3;

/// Later stages wait for earlier ones, since a better leader may make them needless.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Nothing bounds what the series may gain.
    Explore,
    /// The series has left its bounds or has turned, and its best point lies in a gap.
    Refine,
    /// The step is wanted only for as long as the answer stays as it is.
    Confirm,
}

#[derive(Clone, Copy)]
pub struct Wish {
    pub stage: Stage,
    pub step: usize,
}

impl Stage {
    fn at(self, step: usize) -> Wish {
        Wish { stage: self, step }
    }
}

/// The best reading within of all series.
#[derive(Clone, Copy)]
pub struct Leader {
    pub series: usize,
    pub position: usize,
    gain: f64,
}

pub struct Standings<'a> {
    pub curves: Vec<Curve<'a>>,
    pub leader: Option<Leader>,
    pub scale: Scale,
    lessons: Lessons,
    rounds: usize,
}

impl<'a> Standings<'a> {
    pub fn new(curves: Vec<Curve<'a>>, scale: Scale, rounds: u32) -> Standings<'a> {
        let mut leader = None::<Leader>;
        for (series, curve) in curves.iter().enumerate() {
            if let Some((position, gain)) = curve.peak()
                && leader.is_none_or(|leader| gain > leader.gain)
            {
                leader = Some(Leader { series, position, gain });
            }
        }
        Standings { lessons: Lessons::from(&curves, scale), curves, leader, scale, rounds: rounds as usize }
    }

    pub fn reading_of(&self, leader: Leader) -> &Reading {
        &self.curves[leader.series].readings[leader.position]
    }

    /// Gives the series' wishes, the most pressing first.
    pub fn wishes(&self, series: usize) -> Vec<Wish> {
        let curve = &self.curves[series];
        if curve.readings.is_empty() {
            return vec![Stage::Explore.at(probe::first(curve, self.likely_edge(series)))];
        }
        let mut wishes = Vec::new();
        let edge = curve.edge();
        if !edge.steps.is_empty() && self.may_win_at_the_edge(curve, &edge) {
            let to_beat = self.leader.map(|leader| leader.gain);
            let stage = if edge.above.is_some() { Stage::Refine } else { Stage::Explore };
            wishes.push(stage.at(probe::at_the_edge(curve, &edge, &self.lessons, to_beat)));
        }
        if let Some(leader) = self.leader {
            wishes.extend(self.beside_the_peak(series, leader));
        }
        wishes.extend(self.repeats(series, &edge));
        wishes
    }

    /// Gives the value at which the likest series so far has left its bounds, since one run outside can settle a series.
    fn likely_edge(&self, series: usize) -> Option<f64> {
        let server = self.curves[series].series.server;
        let earlier = || self.curves[..series].iter().rev().filter(|curve| !curve.readings.is_empty());
        let sibling = earlier().find(|curve| server.is_some() && curve.series.server == server);
        let model = sibling.or(self.leader.map(|leader| &self.curves[leader.series])).or_else(|| earlier().next())?;
        let edge = model.edge();
        let step = match (edge.below, edge.above) {
            (Some(_), Some(_)) => probe::middle(&edge),
            (_, Some(only)) | (Some(only), _) => only.step,
            (None, None) => return None,
        };
        Some(model.series.steps[step].value)
    }

    /// Gives what noise may hide in a comparison with the leader. Without repeats, nothing could be done about it.
    fn doubt(&self, reading: &Reading, leader: Leader) -> f64 {
        let shares = [reading, self.reading_of(leader)].map(|reading| 1.0 / reading.runs.len() as f64);
        if self.rounds == 1 { 0.0 } else { SURE * self.lessons.gain_noise * (shares[0] + shares[1]).sqrt() }
    }

    fn may_win_at_the_edge(&self, curve: &Curve<'_>, edge: &Gap<'_>) -> bool {
        let Some(leader) = self.leader else { return true };
        let last_within = edge.below.and_then(|reading| reading.gain);
        if let Some((position, peak)) = curve.peak()
            && last_within.is_some_and(|last| last < peak - PAST_THE_PEAK)
            && curve.readings[position].step + 1 < edge.steps.start
        {
            return false;
        }
        if let Some(below) = edge.below
            && let Some(ceiling) = self.lessons.ceiling_above(curve, below, edge.steps.end - 1)
            && ceiling + self.doubt(below, leader) < leader.gain
        {
            return false;
        }
        let Some(outside) = edge.above else { return true };
        let ceiling = self.lessons.ceiling_below(outside);
        ceiling.is_none_or(|ceiling| ceiling + self.doubt(outside, leader) / 2.0 > leader.gain)
    }

    /// A curve that turns before it meets its bounds has its best point on one side of its best reading.
    fn beside_the_peak(&self, series: usize, leader: Leader) -> Vec<Wish> {
        let curve = &self.curves[series];
        let Some((position, peak)) = curve.peak() else { return Vec::new() };
        let (lower, upper) = (curve.gap(position), curve.gap(position + 1));
        let still_rises = upper.above.and_then(|next| next.gain).is_some_and(|next| next > peak);
        let may_win = self.lessons.is_less_better()
            || self.lessons.has_seen_a_collapse()
            || peak + self.lessons.fall_within > leader.gain;
        let mut wishes = Vec::new();

        if may_win && !upper.steps.is_empty() && upper.above.is_some_and(|next| next.is_within) {
            let is_first_step = curve.readings[position].step == 0;
            wishes.push(Stage::Refine.at(if is_first_step { upper.steps.start } else { probe::middle(&upper) }));
        }
        if curve.has_not_risen() && !curve.gap(0).steps.is_empty() {
            wishes.push(Stage::Refine.at(probe::middle(&curve.gap(0))));
        }
        if !lower.steps.is_empty() && !still_rises {
            let later = &curve.readings[position + 1..];
            let has_fallen = later.iter().any(|later| later.is_within && later.gain < Some(peak - PAST_THE_PEAK));
            if may_win && (has_fallen || later.len() >= STEPS_DOWN) {
                // The wider gap is the likelier to hold the peak.
                let place = if lower.steps.len() > upper.steps.len() { 0 } else { wishes.len() };
                wishes.insert(place, Stage::Refine.at(if lower.below.is_none() { 0 } else { probe::middle(&lower) }));
            } else if may_win {
                wishes.push(Stage::Refine.at(lower.steps.end - 1));
            } else if leader.series == series {
                wishes.push(Stage::Confirm.at(lower.steps.end - 1));
            }
        }
        wishes
    }

    fn is_a_close_verdict(&self, reading: &Reading) -> bool {
        let error = self.lessons.excess_noise / (reading.runs.len() as f64).sqrt();
        reading.is_split() || reading.excess.is_some_and(|excess| excess.abs() < SURE * error)
    }

    fn repeats(&self, series: usize, edge: &Gap<'_>) -> Vec<Wish> {
        let curve = &self.curves[series];
        let is_the = |end: Option<&Reading>, reading: &Reading| end.is_some_and(|end| end.step == reading.step);
        let mut wishes = Vec::new();
        for reading in curve.readings.iter().filter(|reading| reading.runs.len() < self.rounds) {
            let decides = is_the(edge.above, reading) && self.is_a_close_verdict(reading);
            let is_wanted = match self.leader {
                Some(leader) => {
                    let may_win = reading.gain.is_some_and(|gain| gain + self.doubt(reading, leader) >= leader.gain);
                    may_win && (reading.is_within || decides)
                }
                None => decides || is_the(edge.below, reading),
            };
            if is_wanted {
                wishes.push(Stage::Confirm.at(reading.step));
            }
        }
        wishes
    }
}
