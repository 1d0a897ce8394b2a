//! The times of the members that have ended, all on one clock. They are in memory alone, since that clock is this leader's.

use berth_model::{Attempt, AttemptId};
use berth_proto::v1::Timing;
use berth_proto::v1::timing::{Sample, Window};
use std::collections::HashMap;

/// Sensors are too slow for less.
const SHORTEST_MS: u64 = 1000;
/// A window's ends may lie this far from a sample, and further still by a share of its length.
const DOUBT_MS: u64 = 500;
const DOUBT_SHARE: u64 = 50;

#[derive(Default)]
pub struct Timings(HashMap<AttemptId, Timing>);

/// What one member's GPUs did within a window.
pub struct Within {
    pub energy_j: Option<f64>,
    pub peak_memory_mib: Option<u64>,
}

impl Timings {
    /// `offset_ms` turns a time on the member's node into one on the common clock.
    pub fn insert(&mut self, member: AttemptId, mut timing: Timing, offset_ms: u64) {
        let of_window = timing.window.iter_mut().flat_map(|window| [&mut window.from_ms, &mut window.to_ms]);
        let of_samples = timing.samples.iter_mut().map(|sample| &mut sample.at_ms);
        for time in of_window.chain(of_samples).chain([&mut timing.ended_at_ms]) {
            *time = time.saturating_add(offset_ms);
        }
        self.0.insert(member, timing);
    }

    pub fn forget(&mut self, attempt: &Attempt) {
        for position in 0..attempt.members.len() {
            self.0.remove(&attempt.id.of_member(position));
        }
    }

    pub fn ended_at_ms(&self, attempt: &Attempt, position: usize) -> Option<u64> {
        Some(self.0.get(&attempt.id.of_member(position))?.ended_at_ms)
    }

    pub fn window(&self, attempt: &Attempt) -> Option<Window> {
        self.0.get(&attempt.id)?.window
    }

    /// A support must have been there for the whole window. A run counts for as long as it lasted.
    pub fn within_window(&self, attempt: &Attempt, position: usize) -> Option<Within> {
        let samples = &self.0.get(&attempt.id.of_member(position))?.samples;
        within(samples, self.window(attempt)?, attempt.members[position].is_support)
    }
}

fn within(samples: &[Sample], Window { from_ms, to_ms, .. }: Window, must_cover: bool) -> Option<Within> {
    let length_ms = to_ms.checked_sub(from_ms)?;
    let doubt_ms = DOUBT_MS + length_ms / DOUBT_SHARE;
    let (first, last) = (samples.first()?, samples.last()?);
    if must_cover && (first.at_ms > from_ms + doubt_ms || last.at_ms + doubt_ms < to_ms) {
        return None;
    }
    let energy_at = |at_ms: u64| {
        // Beyond a support's samples, which is only by a moment, the nearest power holds.
        let at_ms = if must_cover { at_ms } else { at_ms.clamp(first.at_ms, last.at_ms) };
        let next = samples.partition_point(|sample| sample.at_ms < at_ms).min(samples.len() - 1).max(1);
        let (before, after) = (samples[next - 1], samples.get(next)?);
        let gap_ms = after.at_ms.checked_sub(before.at_ms).filter(|gap| (1..=doubt_ms).contains(gap))?;
        let share = (at_ms as f64 - before.at_ms as f64) / gap_ms as f64;
        Some(before.energy_j + share * (after.energy_j - before.energy_j))
    };
    let touching = samples.windows(2).filter(|pair| pair[1].at_ms >= from_ms && pair[0].at_ms <= to_ms);
    Some(Within {
        energy_j: energy_at(to_ms)
            .zip(energy_at(from_ms))
            .map(|(to, from)| to - from)
            .filter(|_| length_ms >= SHORTEST_MS),
        peak_memory_mib: touching.map(|pair| pair[1].memory_mib).max(),
    })
}

#[test]
fn a_window_takes_its_own_part_of_the_samples_and_nothing_that_they_cannot_show() {
    // It draws 50 W for 10 s, and then 300 W for 10 s.
    let sample = |step: u64| Sample {
        at_ms: 5000 + step * 100,
        energy_j: (step.min(100) * 5 + step.saturating_sub(100) * 30) as f64,
        memory_mib: if step < 50 { 900 } else { 100 },
    };
    let samples = Vec::from_iter((0..=200).map(sample));
    let measure = |samples: &[Sample], from_ms, to_ms, must_cover| {
        let found = within(samples, Window { from_ms, to_ms, ..Default::default() }, must_cover)?;
        Some((found.energy_j?.round(), found.peak_memory_mib?))
    };
    assert_eq!(measure(&samples, 14_000, 17_050, true), Some((50.0 + 615.0, 100)));
    assert_eq!(measure(&samples, 24_000, 40_000, false), Some((300.0, 100)));
    assert_eq!(measure(&samples, 24_000, 40_000, true), None);
    assert_eq!(measure(&samples, 14_000, 14_500, true), None);
    assert_eq!(measure(&[samples[0], samples[200]], 14_000, 17_000, true), None);
}
