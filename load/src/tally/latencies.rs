//! Many times in little memory.

use hdrhistogram::Histogram;
use std::time::Duration;

const SIGNIFICANT_DIGITS: u8 = 4;
pub const PERCENTILES: [u32; 4] = [50, 90, 95, 99];

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub struct Latencies {
    microseconds: Histogram<u64>,
    sum: Duration,
}

impl Default for Latencies {
    fn default() -> Latencies {
        Latencies {
            microseconds: Histogram::new(SIGNIFICANT_DIGITS).expect("it takes up to five digits"),
            sum: Duration::ZERO,
        }
    }
}

impl Latencies {
    pub fn add(&mut self, time: Duration) {
        // It grows as needed, so there is no value that it refuses.
        let _ = self.microseconds.record(((time.as_nanos() + 500) / 1000) as u64);
        self.sum += time;
    }

    pub fn mean_ms(&self) -> Option<f64> {
        (!self.microseconds.is_empty()).then(|| milliseconds(self.sum) / self.microseconds.len() as f64)
    }

    /// It interpolates between the two nearest ranks, as NumPy does.
    pub fn percentile_ms(&self, percent: u32) -> Option<f64> {
        let count = self.microseconds.len();
        let rank = count.checked_sub(1)? as f64 * f64::from(percent) / 100.0;
        let at = |rank: f64| {
            let highest = self.microseconds.value_at_quantile((rank + 0.5) / count as f64);
            self.microseconds.median_equivalent(highest) as f64 / 1e3
        };
        Some(at(rank.floor()) + (at(rank.ceil()) - at(rank.floor())) * rank.fract())
    }
}

#[test]
fn percentiles_are_numpys() {
    let mut latencies = Latencies::default();
    assert_eq!((latencies.mean_ms(), latencies.percentile_ms(50)), (None, None));
    for ms in [40_000, 1, 20, 3] {
        latencies.add(Duration::from_millis(ms));
    }
    for (percent, expected) in [(50, 11.5), (90, 28_006.0), (99, 38_800.6)] {
        assert!((latencies.percentile_ms(percent).unwrap() / expected - 1.0).abs() < 1e-4);
    }
    assert_eq!(latencies.mean_ms(), Some(10_006.0));
}
