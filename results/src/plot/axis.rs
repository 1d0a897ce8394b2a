//! An axis: its range, its ticks and their labels.

use super::Estimate;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use std::ops::Range;

/// The share of its length that stays free at each end, so that no marker lies on the frame.
const MARGIN: f64 = 0.04;
const TICKS: usize = 8;
/// A parameter with no more values than this has a tick at each.
const OWN_TICKS: usize = 10;

#[derive(Clone, PartialEq)]
pub enum Scale {
    Linear,
    Log,
    /// A value is a position among these.
    Categories(Vec<String>),
}

#[derive(Clone)]
pub struct Axis {
    pub title: String,
    pub scale: Scale,
    range: Range<f64>,
    pub ticks: Vec<f64>,
}

fn distinct(places: &[Estimate]) -> Vec<f64> {
    let mut values = Vec::from_iter(places.iter().map(|place| place.value));
    values.sort_by(f64::total_cmp);
    values.dedup();
    values
}

fn narrowest_gap(values: impl Iterator<Item = f64>) -> f64 {
    let values = Vec::from_iter(values);
    values.windows(2).map(|pair| pair[1] - pair[0]).fold(f64::INFINITY, f64::min)
        / (values[values.len() - 1] - values[0])
}

/// Whether each value is the same multiple of the one before, as in 1, 2, 4 and 8.
pub fn suits_a_log_scale(places: &[Estimate]) -> bool {
    let values = distinct(places);
    values.len() > 3
        && values[0] > 0.0
        && narrowest_gap(values.iter().map(|it| it.ln())) * (values.len() - 1) as f64 > 0.9
        && values[values.len() - 1] >= 8.0 * values[0]
}

fn log_ticks(range: &Range<f64>) -> Vec<f64> {
    let decades = range.start.log10().floor() as i32..=range.end.log10().ceil() as i32;
    let factors = if range.end / range.start > 1000.0 { &[1.0][..] } else { &[1.0, 2.0, 5.0] };
    let ticks = decades.flat_map(|decade| factors.iter().map(move |factor| factor * 10f64.powi(decade)));
    let ticks = Vec::from_iter(ticks.filter(|tick| range.contains(tick)));
    ticks.iter().copied().step_by(ticks.len().div_ceil(2 * TICKS).max(1)).collect()
}

impl Axis {
    /// A metric's linear axis starts at 0, so that a small difference doesn't look large.
    pub fn new(title: String, scale: Scale, places: &[Estimate], is_a_metric: bool) -> Axis {
        let ends = places.iter().flat_map(|it| [-1.0, 0.0, 1.0].map(|side| it.value + side * it.error.unwrap_or(0.0)));
        let mut ends = Vec::from_iter(ends.filter(|end| end.is_finite() && (scale != Scale::Log || *end > 0.0)));
        ends.extend((is_a_metric && scale == Scale::Linear).then_some(0.0));
        let (low, high) = ends.iter().fold((f64::MAX, f64::MIN), |(low, high), end| (end.min(low), end.max(high)));
        let range = match scale {
            Scale::Categories(_) => low - 0.5..high + 0.5,
            Scale::Log => {
                let margin = if low == high { 2.0 } else { (high / low).powf(MARGIN) };
                low / margin..high * margin
            }
            Scale::Linear => {
                let margin = if low == high { low.abs().max(1.0) / 2.0 } else { high * MARGIN - low * MARGIN };
                (if low == 0.0 && is_a_metric { 0.0 } else { low - margin })..high + margin
            }
        };
        let range = range.start.max(-1e300)..range.end.min(1e300);
        let mut axis = Axis { title, scale, range, ticks: distinct(places) };
        let are_apart = narrowest_gap(axis.ticks.iter().map(|tick| axis.share(*tick))) * 1.5 * OWN_TICKS as f64 >= 1.0;
        let has_own_ticks = !is_a_metric && axis.ticks.len() <= OWN_TICKS && are_apart;
        match axis.scale {
            Scale::Categories(_) => {}
            _ if has_own_ticks => {}
            Scale::Log if log_ticks(&axis.range).len() > 2 => axis.ticks = log_ticks(&axis.range),
            _ => axis.ticks = RangedCoordf64::from(axis.range.clone()).key_points(TICKS + 2),
        }
        axis
    }

    /// Gives how far along the axis a value lies, from 0 to 1.
    fn share(&self, value: f64) -> f64 {
        let Range { start, end } = self.range;
        let value = value.max(start).min(end);
        if self.scale == Scale::Log {
            (value / start).ln() / (end / start).ln()
        } else {
            (value - start) / (end - start)
        }
    }

    pub fn label(&self, value: f64) -> String {
        // Ticks are computed, so the last of their digits are noise.
        let rounded: f64 = format!("{value:.9e}").parse().unwrap_or(value);
        match &self.scale {
            Scale::Categories(names) => names.get(value.round() as usize).cloned().unwrap_or_default(),
            _ if rounded != 0.0 && !(1e-4..1e7).contains(&rounded.abs()) => format!("{rounded:e}"),
            _ => (rounded + 0.0).to_string(),
        }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        first + (f64::from(last - first) * self.share(*value)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        self.label(*value)
    }
}
