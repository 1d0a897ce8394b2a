//! A member's energy over time. Only the controller learns which stretch of it the first member has measured.

use crate::gpu::{Gauge, Measured};
use berth_host::time_since_boot;
use berth_proto::v1::timing::Sample;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(125);
/// Past this many, every other one is dropped.
const MAX_SAMPLES: usize = 8192;
const MAX_MISSING: Duration = Duration::from_secs(1);

fn thin(samples: &mut Vec<Sample>) {
    let joined = |pair: &[Sample]| Sample {
        memory_mib: pair.iter().map(|sample| sample.memory_mib).max().unwrap_or_default(),
        ..pair[pair.len() - 1]
    };
    *samples = [samples[0]].into_iter().chain(samples[1..].chunks(2).map(joined)).collect();
}

/// Samples until `work` is done, and gives its result too.
pub async fn record<T>(gauge: &Gauge, work: impl Future<Output = T>) -> (T, Vec<Sample>) {
    let mut work = std::pin::pin!(work);
    let mut samples = Vec::new();
    let mut every = 1;
    let mut peak_mib = 0;
    let mut result = None;
    let mut tick = 0u64;
    loop {
        let now = time_since_boot();
        if let Some((energy_j, memory_mib)) = gauge.read(now) {
            peak_mib = memory_mib.max(peak_mib);
            if tick.is_multiple_of(every) || result.is_some() {
                let at_ms = now.saturating_sub(gauge.lag()).as_millis() as u64;
                samples.pop_if(|last: &mut Sample| last.at_ms == at_ms);
                samples.push(Sample { at_ms, energy_j, memory_mib: std::mem::take(&mut peak_mib) });
            }
        }
        if samples.len() > MAX_SAMPLES {
            thin(&mut samples);
            every *= 2;
        }
        if let Some(result) = result {
            return (result, samples);
        }
        result = tokio::time::timeout(INTERVAL, &mut work).await.ok();
        tick += 1;
    }
}

/// Power gives the samples their shape, and the energy that was measured over all of them their scale.
pub fn calibrate(samples: &mut Vec<Sample>, measured: &Measured) {
    let Some((first, last)) = samples.first().copied().zip(samples.last().copied()) else { return };
    let covered = Duration::from_millis(last.at_ms - first.at_ms);
    let share = covered.div_duration_f64(measured.length);
    let scale = measured.energy_j.map_or(1.0, |joules| joules * share / (last.energy_j - first.energy_j));
    if covered + MAX_MISSING < measured.length || !scale.is_finite() {
        return samples.clear();
    }
    for sample in samples {
        sample.energy_j = (sample.energy_j - first.energy_j) * scale;
    }
}
