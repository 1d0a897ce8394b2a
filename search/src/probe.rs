//! Where in a gap to run next. A poor guess here costs runs, and never changes the answer.

use crate::curve::{Curve, Gap, Reading};
use crate::lessons::{Lessons, slope};

/// A series with this many readings is bisected, which bounds the runs that guesses can waste.
const GUESSES: usize = 4;
/// No guess goes further from a reading than this, which is a factor of four.
const LONGEST_JUMP: f64 = 1.387;
/// A curve that looks flatter is taken to rise this much.
const LEAST_SLOPE: f64 = 0.05;

/// Gives the distance at which `value` is expected to reach `level`, on a straight line through the nearest readings.
fn crossing(
    curve: &Curve<'_>,
    gap: &Gap<'_>,
    value: fn(&Reading) -> Option<f64>,
    usual_slope: f64,
    level: f64,
) -> Option<f64> {
    let known = Vec::from_iter(curve.readings.iter().filter(|reading| value(reading).is_some()));
    let below = known.partition_point(|reading| reading.step < gap.steps.start);
    let first = below.saturating_sub(1).min(known.len().saturating_sub(2));
    let own_slope = known.get(first..first + 2).and_then(|pair| slope(curve, pair[0], pair[1], value));
    let anchor = known.get(below.saturating_sub(1))?;
    Some(curve.distance(anchor.step) + (level - value(anchor)?) / own_slope.unwrap_or(usual_slope).max(LEAST_SLOPE))
}

pub fn middle(gap: &Gap<'_>) -> usize {
    (gap.steps.start + gap.steps.end) / 2
}

/// `likely_edge` is a value of the axis that was just outside in another series.
pub fn first(curve: &Curve<'_>, likely_edge: Option<f64>) -> usize {
    let steps = &curve.series.steps;
    match likely_edge {
        Some(value) => steps.partition_point(|step| step.value <= value).saturating_sub(1),
        None => curve.step_at(0..steps.len(), (curve.distance(0) + curve.distance(steps.len() - 1)) / 2.0),
    }
}

/// For the gap in which the series crosses its bounds. `to_beat` is the best gain within of all series.
pub fn at_the_edge(curve: &Curve<'_>, gap: &Gap<'_>, lessons: &Lessons, to_beat: Option<f64>) -> usize {
    let has_both_ends = gap.below.zip(gap.above).is_some_and(|(a, b)| a.excess.is_some() && b.excess.is_some());
    let is_open_ended = gap.below.is_none() || gap.above.is_none();
    let edge = crossing(curve, gap, |reading| reading.excess, lessons.excess_slope, 0.0);
    let Some(mut aim) = edge.filter(|_| curve.readings.len() < GUESSES && (has_both_ends || is_open_ended)) else {
        return middle(gap);
    };
    // A step that is outside and still doesn't win settles the whole series.
    if let Some(wins) = to_beat.and_then(|gain| crossing(curve, gap, |reading| reading.gain, lessons.gain_slope, gain))
        && wins > aim
    {
        let last_within = curve.step_at(gap.steps.clone(), aim);
        let first_outside = (last_within + usize::from(curve.distance(last_within) <= aim)).min(gap.steps.end - 1);
        aim = curve.distance(first_outside).max((aim + wins.min(aim + LONGEST_JUMP)) / 2.0);
    }
    match (gap.below, gap.above) {
        (Some(below), None) => aim = aim.min(curve.distance(below.step) + LONGEST_JUMP),
        (None, Some(above)) => aim = aim.max(curve.distance(above.step) - 2.0 * LONGEST_JUMP),
        _ => {}
    }
    curve.step_at(gap.steps.clone(), aim)
}
