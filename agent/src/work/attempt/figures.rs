//! Puts a run's metrics and telemetry in its report.

use super::Attempt;
use crate::errand::Errand;
use crate::gpu::Measured;
use crate::supervisor::{Exit, LogReader, Task, time_since_boot};
use crate::work::environment::Setting;
use crate::work::metric_files;
use berth_proto::v1::{self, metric_source};
use berth_spec::{MetricScanner, Span, compile_metric_regex};
use std::path::Path;
use std::time::SystemTime;

impl Attempt<'_> {
    /// Follows the log for the metrics that are regexes, and keeps the heartbeat's copy of them fresh.
    pub(super) async fn scan(&self, run: &Task) -> MetricScanner {
        let regex = |source: &v1::MetricSource| match &source.kind {
            Some(metric_source::Kind::Regex(pattern)) => {
                Some((source.name.clone(), compile_metric_regex(pattern, Span::default()).ok()?))
            }
            _ => None,
        };
        let (mut scanner, mut log) =
            (MetricScanner::new(self.start.metrics.iter().filter_map(regex)), LogReader::new(run, 0));
        while !scanner.is_empty()
            && let Ok(Some(output)) = log.next().await
        {
            let scan = move || {
                scanner.feed(&output);
                scanner
            };
            scanner = tokio::task::spawn_blocking(scan).await.unwrap_or_else(|_| MetricScanner::new([]));
            let so_far = scanner.values().map(|(name, value)| v1::Metric { name: name.to_owned(), value: value.ok() });
            self.node.books.note(self.start.attempt, |progress| progress.metrics = so_far.collect());
        }
        scanner.finish();
        scanner
    }

    pub(super) async fn note_metrics(&mut self, scanner: &MetricScanner, setting: &Setting, exit: &Exit) {
        let mut values: Vec<_> = scanner.values().map(|(name, value)| (name.to_owned(), value)).collect();
        let mut files = Vec::new();
        for source in &self.start.metrics {
            if let Some(metric_source::Kind::File(file)) = &source.kind {
                match setting
                    .expand_with(&file.glob, glob::Pattern::escape)
                    .and_then(|glob| Ok((glob, setting.expand(&file.key)?)))
                {
                    Ok((glob, key)) => files.push(metric_files::Source { name: source.name.clone(), glob, key }),
                    Err(cause) => values.push((source.name.clone(), Err(format!("metric `{}`: {cause}", source.name)))),
                }
            }
        }
        if !files.is_empty() || Path::new(&setting.output_dir).join(metric_files::AUTOMATIC).symlink_metadata().is_ok()
        {
            let age = time_since_boot().saturating_sub(exit.ended_at) + exit.duration.unwrap_or_default();
            let place = metric_files::Place {
                output_dir: setting.output_dir.clone(),
                workdir: setting.workdir.clone().into(),
                run_began: SystemTime::now() - age,
            };
            let (more, warnings) = Errand::ReadMetrics(place, files)
                .ask::<(metric_files::Values, Vec<String>)>(setting.account.clone())
                .await
                .unwrap_or_else(|error| (Vec::new(), vec![format!("can't read its metric files: {error}")]));
            values.extend(more);
            self.report.warnings.extend(warnings.into_iter().map(|warning| setting.mask(warning)));
        }
        for (name, value) in values {
            // What the job file declares wins over a number of the same name in `metrics.json`.
            if self.report.metrics.iter().all(|metric| metric.name != name) {
                let warn =
                    |warning: String| self.report.warnings.extend((!warning.is_empty()).then(|| setting.mask(warning)));
                let value = value.map_err(warn).ok();
                self.report.metrics.push(v1::Metric { name: setting.mask(name), value });
            }
        }
    }

    pub(super) fn note_measurements(&mut self, measured: Option<Measured>, exit: &Exit, git_commit: Option<String>) {
        if measured.is_none() && !self.node.gpus.is_simulated() && !self.start.gpu_ids.is_empty() {
            self.report
                .warnings
                .push("the agent restarted during the run, so energy and peaks weren't measured".to_owned());
        }
        let measured = measured.unwrap_or_default();
        let seconds = exit.duration.map(|duration| duration.as_secs_f64());
        let rounded = |value: Option<f64>, scale: f64| value.map(|value| (value * scale).round() / scale);
        let values = [
            rounded(seconds, 1e6),
            rounded(measured.mean_watts.zip(seconds).map(|(watts, seconds)| watts * seconds), 1e3),
            rounded(measured.mean_watts, 1e3),
            measured.peak_memory_mib.map(|mib| mib as f64),
        ];
        let built_in = berth_spec::BUILT_IN_METRICS.into_iter().zip(values);
        self.report.metrics.extend(built_in.map(|(name, value)| v1::Metric { name: name.to_owned(), value }));
        self.report.warnings.extend(exit.warnings.iter().cloned().chain(measured.warnings));
        if let Some((asked, enforced)) =
            self.work.power_limit_mw.map(|limit| f64::from(limit) / 1e3).zip(measured.power_limit_w)
            && (asked - enforced).abs() >= 1.0
        {
            self.report.warnings.push(format!("the power limit in force was {enforced} W, not {asked} W"));
        }
        self.report.telemetry = Some(v1::Telemetry {
            driver: self.node.gpus.driver(),
            power_limit_w: measured.power_limit_w,
            peak_temperature_c: measured.peak_temperature_c.map(f64::from),
            mean_clock_mhz: rounded(measured.mean_clock_mhz, 10.0),
            git_commit: git_commit.unwrap_or_default(),
        });
        self.allocation.holding.iter_mut().for_each(|holding| holding.pids.extend(&measured.own_pids));
    }
}
