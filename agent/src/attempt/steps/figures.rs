//! Puts a run's metrics and telemetry in its report.

use super::Attempt;
use super::samples;
use super::window::Window;
use crate::attempt::environment::TaskEnv;
use crate::files::file_op::FileOp;
use crate::files::metric_files::{self, Findings, Search, SharedFile, Wanted};
use crate::gpu::{Conditions, Measured};
use crate::supervisor::{Exit, LogReader, Task};
use berth_metric_files::{Finding, Source, without_value};
use berth_proto::v1::{self, metric_source};
use berth_spec::load::J_PER_TOKEN;
use berth_spec::{BUILT_IN_METRICS, MAX_PATH_BYTES, MEASURED_S, MetricRegex, MetricScanner};
use std::time::Duration;

/// The driver takes the nearest clock that the card has, and they lie this far apart.
const CLOCK_STEP_MHZ: u32 = 15;

impl Attempt<'_> {
    /// Follows the log for the metrics that are regexes, and keeps the heartbeat's copy of them fresh.
    pub(super) async fn scan(&self, run: &Task) -> MetricScanner {
        let patterns = self.start.metrics.iter().filter_map(|source| match &source.kind {
            Some(metric_source::Kind::Regex(pattern)) => Some((source.name.as_str(), pattern.as_str())),
            _ => None,
        });
        let regexes = MetricRegex::compile_all(patterns).inspect_err(|error| tracing::warn!("{error}"));
        let mut scanner = MetricScanner::new(regexes.unwrap_or_default());
        let mut log = LogReader::new(run, 0);
        while !scanner.is_empty()
            && let Ok(Some(output)) = log.next().await
        {
            let scan = move || {
                scanner.feed(&output);
                scanner
            };
            scanner = tokio::task::spawn_blocking(scan).await.unwrap_or_else(|_| MetricScanner::new([]));
            let so_far = scanner
                .values()
                .map(|(name, found)| v1::Metric { name: name.to_owned(), value: found.ok().map(|found| found.value) });
            self.node.state.note(self.start.attempt_id(), |progress| progress.metrics = so_far.collect());
        }
        scanner.finish();
        scanner
    }

    /// Also gives the metrics whose patterns can't be expanded.
    pub(super) fn file_search(&self, env: &TaskEnv) -> (Search, Vec<Finding>) {
        let mut wanted = Vec::new();
        let mut failed = Vec::new();
        for v1::MetricSource { name, kind } in &self.start.metrics {
            let Some(metric_source::Kind::File(file)) = kind else { continue };
            match (env.expand_with(&file.glob, glob::Pattern::escape), env.expand(&file.key)) {
                (Ok(glob), Ok(key)) if glob.len().max(key.len()) > MAX_PATH_BYTES => {
                    failed.push(without_value(name, "its `file` or `key` expands past the limit of 4 KiB"))
                }
                (Ok(glob), Ok(key)) => wanted.push(Wanted {
                    outside: env.pattern_on_the_node(&glob),
                    source: Source { name: name.clone(), glob, key },
                    own: file.own.iter().map(|own| (own.glob.clone(), own.of_any_point.clone())).collect(),
                }),
                (Err(cause), _) | (_, Err(cause)) => failed.push(without_value(name, &cause)),
            }
        }
        let reserved = BUILT_IN_METRICS.into_iter().chain(self.work.measure.as_ref().map(|_| MEASURED_S));
        let reserved = reserved.map(str::to_owned).collect();
        (
            Search {
                output_dir: env.output_dir.clone(),
                scratch: env.scratch.clone(),
                wanted,
                reserved,
                is_load: self.work.is_load(),
            },
            failed,
        )
    }

    async fn read_files(&self, env: &TaskEnv) -> Findings {
        let (search, failed) = self.file_search(env);
        let mut findings = Findings::default();
        if search.is_load
            || !search.wanted.is_empty()
            || env.output_dir.join(metric_files::AUTOMATIC).symlink_metadata().is_ok()
        {
            match FileOp::ReadMetrics.ask_about(&(search, &self.baseline.files), env.account.clone()).await {
                Ok(found) => findings = found,
                Err(error) => findings.warnings.push(format!("can't read its metric files: {error}")),
            }
        }
        findings.declared.extend(failed);
        findings
    }

    pub(super) async fn note_metrics(&mut self, scanner: &MetricScanner, env: &TaskEnv) {
        let Findings { mut declared, automatic, warnings, shared, load } = self.read_files(env).await;
        self.load = load;
        let report = &mut self.report;
        report.warnings.extend(warnings.into_iter().map(|warning| env.mask(warning).into()));
        declared.extend(scanner.values().map(|(name, value)| (name.to_owned(), value)));
        declared.sort_by_cached_key(|(name, _)| self.start.metrics.iter().position(|source| source.name == *name));
        for (name, found) in declared {
            let value = found.as_ref().ok().map(|quantity| quantity.value);
            match found {
                Ok(quantity) if quantity.unit.is_empty() => {}
                Ok(quantity) => _ = report.units.insert(name.clone(), quantity.unit),
                Err(warning) => {
                    report.warnings.push(v1::Warning { text: env.mask(warning), metric: Some(name.clone()) })
                }
            }
            report.metrics.push(v1::Metric { name, value });
        }
        // What the job file declares wins over a number of the same name in `metrics.json`.
        for (name, value) in automatic {
            if self.start.metrics.iter().all(|source| source.name != name) {
                report.metrics.push(v1::Metric { name: env.mask(name), value });
            }
        }
        // An agent that isn't root runs all users' jobs under one account.
        let has_own_account = env.account.is_some() || rustix::process::geteuid().is_root();
        for SharedFile { path, metrics, is_named, is_private } in shared {
            let shown_name = env.mask(path.rsplit('/').next().unwrap_or_default().to_owned());
            let is_private = is_private && has_own_account;
            report.shared_files.push(v1::SharedFile { path, metrics, is_named, shown_name, is_private });
        }
    }

    pub(super) fn has_sensors(&self) -> bool {
        !self.node.gpus.is_simulated() && !self.start.gpu_ids.is_empty()
    }

    pub(super) fn note_measurements(&mut self, window: &Window, run: &Task, exit: &Exit) {
        let has_sensors = self.has_sensors();
        let report = &mut self.report;
        report.warnings.extend(exit.warnings.iter().cloned().chain(self.baseline.warnings.drain(..)).map(Into::into));
        let measured = match window.conclude(run, exit, self.node.config.log_cap_bytes) {
            Ok(measured) => Some(measured),
            Err(warning) => {
                // A load that didn't begin has its own reason, and one on no sensors has nothing to miss.
                let is_missed = if self.work.is_load() {
                    has_sensors && self.load.as_ref().is_some_and(|load| load.window.is_some())
                } else {
                    has_sensors || self.work.measure.is_some()
                };
                if is_missed {
                    report.warnings.push(warning.into());
                }
                None
            }
        };
        if let Some(measured) = &measured {
            let span = window.span().unwrap_or(exit.ended_at.saturating_sub(measured.length)..exit.ended_at);
            self.timing.window = Some(v1::timing::Window {
                from_ms: span.start.as_millis() as u64,
                to_ms: span.end.as_millis() as u64,
                output_tokens_per_s: self.load.as_ref().and_then(|load| load.window.as_ref()?.output_tokens_per_s),
            });
        }
        self.note_measured(exit.duration, measured, window.conditions());
    }

    pub(super) fn note_measured(
        &mut self,
        duration: Option<Duration>,
        measured: Option<Measured>,
        conditions: Conditions,
    ) {
        let report = &mut self.report;
        report.warnings.extend(conditions.warnings.into_iter().map(Into::into));
        let seconds = measured.as_ref().map(|measured| measured.length.as_secs_f64());
        let measured = measured.unwrap_or_default();
        samples::calibrate(&mut self.timing.samples, &measured);
        let rounded = |value: Option<f64>, scale: f64| value.map(|value| (value * scale).round() / scale);
        let watts = measured.energy_j.zip(seconds).map(|(joules, seconds)| joules / seconds);
        let values = [
            rounded(duration.map(|duration| duration.as_secs_f64()), 1e6),
            rounded(measured.energy_j, 1e3),
            rounded(watts, 1e3),
            measured.peak_memory_mib.map(|mib| mib as f64),
        ];
        let of_the_window = self.work.measure.as_ref().map(|_| (MEASURED_S, rounded(seconds, 1e6)));
        let built_in = BUILT_IN_METRICS.into_iter().zip(values).chain(of_the_window);
        report.metrics.extend(built_in.map(|(name, value)| v1::Metric { name: name.to_owned(), value }));
        report.run_energy_j = match self.work.measure {
            Some(_) => conditions.energy_j.or(measured.energy_j),
            None => measured.energy_j.or(conditions.energy_j),
        };
        report.warnings.extend(measured.warnings.into_iter().map(Into::into));
        if let Some((asked, enforced)) =
            self.work.power_limit_mw.map(|limit| f64::from(limit) / 1e3).zip(conditions.power_limit_w)
            && (asked - enforced).abs() >= 1.0
        {
            report.warnings.push(format!("the power limit in force was {enforced} W, not {asked} W").into());
        }
        if let Some(asked) = self.work.gpu_clock_mhz {
            let is_off = |clock: u32| clock.abs_diff(asked) > CLOCK_STEP_MHZ;
            for (gpu, least, most) in measured.busy_clocks_mhz.into_iter().filter(|it| is_off(it.1) || is_off(it.2)) {
                let found = if least == most { least.to_string() } else { format!("{least} to {most}") };
                report.warnings.push(format!("GPU {gpu} worked at {found} MHz, not {asked} MHz").into());
            }
        }
        report.telemetry = Some(v1::Telemetry {
            driver: self.node.gpus.driver(),
            simulated: self.node.gpus.is_simulated(),
            power_limit_w: conditions.power_limit_w,
            peak_temperature_c: measured.peak_temperature_c.map(f64::from),
            mean_clock_mhz: rounded(measured.mean_clock_mhz, 10.0),
            git_commit: self.baseline.git_commit.clone().unwrap_or_default(),
        });
        self.note_load(watts);
        if let Some(resources) = &mut self.allocation.resources {
            resources.pids.extend(&conditions.own_pids);
        }
    }

    /// `watts` is the mean over the load's window. Rates don't mind that the agent saw its ends a moment late.
    fn note_load(&mut self, watts: Option<f64>) {
        let Some(summary) = &self.load else { return };
        let report = &mut self.report;
        report.metrics.extend(summary.metrics.iter().cloned().map(|(name, value)| v1::Metric { name, value }));
        report.warnings.extend(summary.warnings.iter().cloned().map(Into::into));
        // Another's server doesn't run on this job's GPUs.
        let Some(window) = summary.window.as_ref().filter(|_| self.work.server.is_some()) else { return };
        if let Some(watts) = watts {
            let value = window.output_tokens_per_s.map(|rate| watts / rate).filter(|joules| joules.is_finite());
            report.metrics.push(v1::Metric { name: J_PER_TOKEN.to_owned(), value });
        } else if self.start.membership.is_none() || self.node.gpus.is_simulated() {
            return;
        }
        if !window.is_steady {
            let warning = "the load was never steady, so `j_per_token` includes its ramp and its drain";
            report.warnings.push(warning.to_owned().into());
        }
    }
}
