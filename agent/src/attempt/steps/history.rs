//! Keeps a run's readings over time: what `ctl metrics` shows live, once a second.

use super::Attempt;
use super::window::Window;
use crate::host::directory::replace;
use crate::outputs;
use crate::supervisor::{Exit, Task};
use berth_host::time_since_boot;
use berth_proto::v1::{GpuReading, History, history::Sample};
use prost::Message;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLES: usize = 1000;
/// With four samples of each at most, thinning leaves no more than half.
const STRETCHES: u64 = 125;
/// A restarted agent goes on from the last copy, which is made after this many samples.
const SAVE_EVERY: u32 = 10;
/// It is in the run's directory, and has its times on the clock that counts from boot.
const FILE: &str = "history.pb";

fn highest(sample: &Sample, value: fn(&GpuReading) -> Option<f64>) -> f64 {
    sample.gpus.iter().filter_map(value).fold(0.0, f64::max)
}

fn watts(sample: &Sample) -> f64 {
    sample.gpus.iter().filter_map(|gpu| gpu.power_w).sum()
}

/// Keeps the samples of each stretch of time that have the most and the least power, the most memory and the most heat.
fn thin(samples: &mut Vec<Sample>) {
    let extremes: [fn(&Sample) -> f64; 4] = [
        watts,
        |sample| -watts(sample),
        |sample| highest(sample, |gpu| gpu.memory_used_mib.map(|mib| mib as f64)),
        |sample| highest(sample, |gpu| gpu.temperature_c.map(f64::from)),
    ];
    let first = samples[0].at_ms;
    // Each longer stretch is made of whole earlier ones, so none is ever left empty.
    let length = ((samples[samples.len() - 1].at_ms - first) / STRETCHES + 1).next_power_of_two();
    // The first stays, so that the stretches keep their places.
    let mut kept = BTreeSet::from([first]);
    for stretch in samples.chunk_by(|a, b| (a.at_ms - first) / length == (b.at_ms - first) / length) {
        let peaks = extremes.iter().filter_map(|value| stretch.iter().max_by(|a, b| value(a).total_cmp(&value(b))));
        kept.extend(peaks.map(|sample| sample.at_ms));
    }
    samples.retain(|sample| kept.contains(&sample.at_ms));
}

impl Attempt<'_> {
    fn add_sample(&self, history: &mut History) {
        let mut gpus = self.node.gpus.status().readings;
        gpus.retain(|gpu| self.start.gpu_ids.contains(&gpu.index));
        let so_far = self.node.state.lock().progress.get(&self.start.attempt_id()).map(|it| it.metrics.clone());
        let so_far = so_far.unwrap_or_default();
        let metrics = BTreeMap::from_iter((0..).zip(&so_far).filter_map(|(at, metric)| Some((at, metric.value?))));
        if metrics.is_empty() && (gpus.is_empty() || self.node.gpus.is_simulated()) {
            return;
        }
        if !so_far.is_empty() {
            history.metric_names = so_far.into_iter().map(|metric| metric.name).collect();
        }
        history.samples.push(Sample { at_ms: time_since_boot().as_millis() as u64, gpus, metrics });
        if history.samples.len() > MAX_SAMPLES {
            thin(&mut history.samples);
        }
    }

    /// Returns once the command has exited.
    pub(super) async fn record_history(&self, run: &Task) -> History {
        let file = run.directory().join(FILE);
        let mut history = std::fs::read(&file).ok().and_then(|bytes| History::decode(&*bytes).ok()).unwrap_or_default();
        run.command_started().await;
        let mut taken = 0;
        while tokio::time::timeout(INTERVAL, run.command_exited()).await.is_err() {
            self.add_sample(&mut history);
            taken += 1;
            if taken % SAVE_EVERY == 0 && !history.samples.is_empty() {
                let _ = replace(&file, &history.encode_to_vec());
            }
        }
        history
    }

    pub(super) fn note_history(&mut self, mut history: History, window: &Window, exit: &Exit) {
        let Some(length) = exit.duration.filter(|_| !history.samples.is_empty()) else { return };
        let began = exit.ended_at.saturating_sub(length);
        let since_start = |at: Duration| at.saturating_sub(began).min(length).as_millis() as u64;
        for sample in &mut history.samples {
            sample.at_ms = since_start(Duration::from_millis(sample.at_ms));
        }
        history.length_ms = length.as_millis() as u64;
        (history.window_from_ms, history.window_to_ms) =
            window.span().map(|it| (since_start(it.start), since_start(it.end))).unzip();
        self.report.has_history = true;
        outputs::ship_history(&self.node, self.start.attempt_id(), history.encode_to_vec());
    }
}

#[test]
fn a_week_of_samples_stays_small_keeps_its_peaks_and_covers_all_the_time() {
    let mut samples = Vec::new();
    for second in 0..7 * 86_400 {
        let power_w = Some(if second == 12_345 { 400.0 } else { 100.0 + (second % 7) as f64 });
        let memory_used_mib = Some(if second == 99 { 80_000 } else { 500 });
        let gpus = vec![GpuReading { power_w, memory_used_mib, ..Default::default() }];
        samples.push(Sample { at_ms: second * 1000, gpus, ..Default::default() });
        if samples.len() > MAX_SAMPLES {
            thin(&mut samples);
        }
    }
    assert!([99_000, 12_345_000].iter().all(|peak| samples.iter().any(|sample| sample.at_ms == *peak)));
    assert!(
        samples.len() <= MAX_SAMPLES && samples.windows(2).all(|pair| pair[1].at_ms - pair[0].at_ms < 5 * 3_600_000)
    );
}
