//! What a search is told of a point. It comes from the point's record alone, so every leader tells it the same.

use super::LiveJob;
use super::orders::metrics_by_name;
use berth_model::{PointRecord, WARMUP_POINT};
use berth_scheduler::Input;
use berth_search::Cost;
use berth_spec::BUILT_IN_METRICS;

impl LiveJob {
    /// Gives `None` unless the job is a search, and an attempt of the point has ended.
    pub fn evidence(&self, number: u32) -> Option<Input> {
        let PointRecord { attempts, .. } = self.point(number).filter(|_| self.record.is_search)?;
        let ended = || attempts.iter().filter_map(|attempt| Some((attempt, attempt.finished_at_ms?)));
        let (last, finished_at_ms) = ended().next_back()?;
        let metrics = metrics_by_name(last.metrics.iter().cloned());
        let seconds = finished_at_ms.saturating_sub(last.started_at_ms) as f64 / 1e3;
        let [duration_s, ..] = BUILT_IN_METRICS;
        // All of a warm-up is part of what a server's start costs.
        let run_seconds = if number == WARMUP_POINT { None } else { metrics.get(duration_s).copied().flatten() };
        let run_seconds = run_seconds.unwrap_or(0.0).min(seconds);
        let gpu_seconds = ended().map(|(attempt, at)| attempt.gpu_seconds(at)).sum();
        let cost = Cost { gpu_seconds, run_seconds, start_seconds: seconds - run_seconds };
        let finding = self.plan.spec.finding(&self.plan.params(number), &metrics)?;
        Some(Input::Measured(self.record.id.point(number), finding, last.reused_from.is_none().then_some(cost)))
    }
}
