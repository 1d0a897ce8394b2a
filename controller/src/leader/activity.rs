//! How busy a node's GPUs have been, by its heartbeats. A new leader begins afresh, and so stops nothing too early.

use berth_proto::v1::GpuReading;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

const STRETCH_S: u64 = 10;
const STRETCHES: u64 = 60;
const UNKNOWN: u8 = 255;
/// Nobody knows what a GPU did during a longer silence.
const LONGEST_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct GpuActivity {
    /// A GPU that doesn't tell its utilization has none.
    pub idle_for: Option<Duration>,
    /// The highest utilization in each stretch, the oldest first.
    pub recent_use: VecDeque<u8>,
}

#[derive(Default)]
pub struct NodeActivity {
    as_of: Duration,
    pub gpus: BTreeMap<u32, GpuActivity>,
}

impl NodeActivity {
    pub fn note(&mut self, readings: &[GpuReading], now: Duration) {
        let gap = now.saturating_sub(self.as_of);
        let begun = (now.as_secs() / STRETCH_S).saturating_sub(self.as_of.as_secs() / STRETCH_S).min(STRETCHES);
        self.as_of = now;
        self.gpus.retain(|index, _| readings.iter().any(|reading| reading.index == *index));
        for reading in readings {
            let gpu = self.gpus.entry(reading.index).or_default();
            gpu.idle_for = reading.utilization_pct.map(|percent| match gpu.idle_for {
                Some(so_far) if percent == 0 && gap <= LONGEST_GAP => so_far + gap,
                _ => Duration::ZERO,
            });
            gpu.recent_use.extend((0..if gpu.recent_use.is_empty() { 1 } else { begun }).map(|_| UNKNOWN));
            gpu.recent_use.drain(..gpu.recent_use.len().saturating_sub(STRETCHES as usize));
            if let Some((highest, percent)) = gpu.recent_use.back_mut().zip(reading.utilization_pct) {
                let percent = percent.min(100) as u8;
                *highest = if *highest == UNKNOWN { percent } else { percent.max(*highest) };
            }
        }
    }
}

#[test]
fn only_an_unbroken_run_of_zeros_counts_as_idle() {
    let mut node = NodeActivity::default();
    let mut idle_after = |seconds: std::ops::Range<u64>, utilization_pct| {
        for second in seconds {
            node.note(&[GpuReading { utilization_pct, ..Default::default() }], Duration::from_secs(second));
        }
        node.gpus[&0].idle_for.map(|idle| idle.as_secs())
    };
    assert_eq!(idle_after(100..110, Some(80)), Some(0));
    assert_eq!(idle_after(110..130, Some(0)), Some(20));
    assert_eq!(idle_after(150..153, Some(0)), Some(2));
    assert_eq!(idle_after(153..154, None), None);
    assert_eq!(node.gpus[&0].recent_use, [80, 0, 0, UNKNOWN, UNKNOWN, 0]);
}
