//! What all series together have shown about the shape of a curve. The search assumes nothing that it hasn't seen.

use crate::curve::{Curve, NOTHING, Reading, Scale, mean};

/// Until repeats show otherwise, a measurement is taken to vary by this share.
const USUAL_NOISE: f64 = 0.03;
/// That guess weighs as much as this many repeats.
const WEIGHT_OF_THE_GUESS: f64 = 1.0;
/// A reading vouches for others that are up to this much further outside, which is a factor of four.
const REACH: f64 = 1.386;
/// Even if no series has shown it, overload may have cost as much as the bound is exceeded by, up to a factor of √2.
const UNSEEN_FALL: f64 = 0.347;
/// After a fall of this size, which is a factor of four, a score says nothing about those below it.
const COLLAPSE: f64 = 1.386;
/// It is the same fall, where gains are shares.
const COLLAPSED_SHARE: f64 = 0.75;

/// How much worse `best` was outside the bounds than at a lower step of the same series.
struct Fall {
    excess: Option<f64>,
    size: f64,
}

pub struct Lessons {
    /// The most by which a step within was worse than a lower one.
    pub fall_within: f64,
    falls_outside: Vec<Fall>,
    collapse: f64,
    /// These two are medians, over the distance along the axis.
    pub excess_slope: f64,
    pub gain_slope: f64,
    /// It is at least that of a score in proportion to the axis, and absent unless both are amounts.
    steepest_gain: Option<f64>,
    /// These two are standard deviations of one run.
    pub excess_noise: f64,
    pub gain_noise: f64,
}

/// Gives those between all neighbouring readings, in ascending order.
fn slopes(curves: &[Curve<'_>], value: fn(&Reading) -> Option<f64>) -> Vec<f64> {
    let mut slopes = Vec::new();
    for curve in curves {
        slopes.extend(curve.readings.windows(2).filter_map(|pair| slope(curve, &pair[0], &pair[1], value)));
    }
    slopes.sort_by(f64::total_cmp);
    slopes
}

pub fn slope(curve: &Curve<'_>, a: &Reading, b: &Reading, value: fn(&Reading) -> Option<f64>) -> Option<f64> {
    let slope = (value(b)? - value(a)?) / (curve.distance(b.step) - curve.distance(a.step));
    slope.is_finite().then_some(slope)
}

/// Pools the deviations within each group of repeats.
fn noise(groups: impl Iterator<Item = Vec<f64>>) -> f64 {
    let mut squares = WEIGHT_OF_THE_GUESS * USUAL_NOISE.powi(2);
    let mut degrees = WEIGHT_OF_THE_GUESS;
    for values in groups {
        let Some(mean) = mean(values.iter().copied()) else { continue };
        squares += values.iter().map(|value| (value - mean).powi(2)).sum::<f64>();
        degrees += values.len() as f64 - 1.0;
    }
    (squares / degrees).sqrt()
}

impl Lessons {
    pub fn from(curves: &[Curve<'_>], scale: Scale) -> Lessons {
        let mut fall_within = 0.0;
        let mut falls_outside = Vec::new();
        for curve in curves {
            let mut best_below = None::<f64>;
            for reading in &curve.readings {
                let Some(gain) = reading.gain else { continue };
                match best_below.map(|best| (best - gain).max(0.0)) {
                    Some(size) if reading.is_within => fall_within = size.max(fall_within),
                    Some(size) => falls_outside.push(Fall { excess: reading.excess, size }),
                    None => {}
                }
                best_below = Some(best_below.map_or(gain, |best| best.max(gain)));
            }
        }
        let repeated = || curves.iter().flat_map(|curve| &curve.readings).filter(|reading| reading.runs.len() > 1);
        let excesses = |reading: &Reading| reading.runs.iter().filter_map(|run| run.finding.excess).collect();
        let gains =
            |reading: &Reading| reading.runs.iter().filter_map(|run| Some(scale.gain(run.finding.score?))).collect();
        let median = |slopes: &[f64]| slopes.get(slopes.len() / 2).copied().unwrap_or(1.0);
        let gain_slopes = slopes(curves, |reading| reading.gain);
        let are_amounts = scale.is_logarithmic() && curves.iter().all(Curve::has_amounts);
        Lessons {
            fall_within,
            steepest_gain: gain_slopes.last().filter(|_| are_amounts).map(|steepest| steepest.max(1.0)),
            falls_outside,
            collapse: if scale.is_logarithmic() { COLLAPSE } else { COLLAPSED_SHARE },
            excess_slope: median(&slopes(curves, |reading| reading.excess)),
            gain_slope: median(&gain_slopes),
            excess_noise: noise(repeated().map(excesses)),
            gain_noise: noise(repeated().filter(|reading| reading.is_within).map(gains)),
        }
    }

    /// Whether `best` mostly gets worse along the axis, as a latency does. No reading then bounds those below it.
    pub fn is_less_better(&self) -> bool {
        self.gain_slope < 0.0
    }

    /// Whether some series has lost most of its score while it was within.
    pub fn has_seen_a_collapse(&self) -> bool {
        self.fall_within >= self.collapse
    }

    /// Gives the most that a step below this reading, which is outside, can gain.
    ///
    /// Throughput holds up under overload, and goodput collapses. So there is a ceiling only as far outside as other
    /// readings have been compared with lower ones.
    pub fn ceiling_below(&self, outside: &Reading) -> Option<f64> {
        let excess = outside.excess.unwrap_or(f64::INFINITY);
        let excess_of = |fall: &Fall| fall.excess.unwrap_or(f64::INFINITY);
        let excesses = || self.falls_outside.iter().map(excess_of);
        let furthest = excesses().reduce(f64::max)?;
        let next = excesses().filter(|other| *other >= excess).fold(furthest, f64::min);
        let comparable = self.falls_outside.iter().filter(|fall| excess_of(fall) <= next);
        let fall = comparable.map(|fall| fall.size).fold(self.fall_within, f64::max);
        let gain = outside.gain.filter(|gain| *gain > NOTHING)?;
        (excess <= furthest + REACH && fall < self.collapse && !self.is_less_better())
            .then_some(gain + fall.max(excess.min(UNSEEN_FALL)))
    }

    /// Gives the most that the steps up to `last` can gain, given a reading below them.
    pub fn ceiling_above(&self, curve: &Curve<'_>, reading: &Reading, last: usize) -> Option<f64> {
        Some(reading.gain? + self.steepest_gain? * (curve.distance(last) - curve.distance(reading.step)))
    }
}
