//! One attempt: take the GPUs, apply the settings, get a server ready, run, measure, and put the settings back.

use super::allocation::{Allocation, cancelled};
use super::environment::Setting;
use super::holding::Holding;
use super::verdict::{Failure, judge};
use super::{git, metric_files, readiness};
use crate::Node;
use crate::gpu::{Measured, Meter};
use crate::ledger::Stop;
use crate::supervisor::{End, Exit, Launch, LogReader, Task, time_since_boot};
use berth_proto::v1::{self, LogId, attempt_ended::Outcome, metric_source, report};
use berth_spec::units::show_duration;
use berth_spec::{MetricScanner, Span, WARMUP_POINT, compile_metric_regex};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A client often notices that its server has died before the server's supervisor does.
const SERVER_DEATH_PATIENCE: Duration = Duration::from_millis(200);

pub struct Attempt<'a> {
    allocation: &'a mut Allocation,
    node: Arc<Node>,
    start: v1::Start,
    work: v1::Work,
    limits: v1::Limits,
    report: v1::AttemptEnded,
}

type Step<T = ()> = Result<T, Failure>;

impl<'a> Attempt<'a> {
    pub fn new(allocation: &'a mut Allocation, start: v1::Start) -> Self {
        let report = v1::AttemptEnded { attempt: start.attempt, allocation: start.allocation, ..Default::default() };
        let (work, limits) = (start.work.clone().unwrap_or_default(), start.limits.unwrap_or_default());
        Attempt { node: allocation.node.clone(), allocation, start, work, limits, report }
    }

    pub async fn run(mut self) -> v1::AttemptEnded {
        let Failure { outcome, reason, exit_code } = match self.steps().await {
            Ok(()) => Failure { outcome: Outcome::Succeeded, reason: String::new(), exit_code: Some(0) },
            Err(failure) => failure,
        };
        let mut keeps_server = self.report.keeps_server && *self.allocation.stop.borrow() == Stop::No;
        if keeps_server {
            let unrestored = self.node.gpus.restore_settings(&self.node.directory.settings(self.allocation.id)).await;
            // The next point would take this one's limit for the earlier one.
            keeps_server = unrestored.is_empty();
            self.report.warnings.extend(unrestored);
        }
        if outcome == Outcome::Declined {
            let _ = std::fs::remove_dir(&self.report.output_dir);
        }
        v1::AttemptEnded { outcome: outcome.into(), reason, exit_code, keeps_server, ..self.report }
    }

    fn timeout(&self) -> Option<Duration> {
        self.limits.timeout_ms.map(Duration::from_millis)
    }

    async fn unless_cancelled<T>(&self, step: impl Future<Output = Step<T>>) -> Step<T> {
        tokio::select! {
            biased;
            () = cancelled(self.allocation.stop.clone()) => Err(Failure::cancelled()),
            result = step => result,
        }
    }

    /// Waits for all of a task's processes to be gone, and stops them if the attempt is cancelled.
    async fn see_through(&self, task: &Task) -> Exit {
        if self.unless_cancelled(async { Ok(task.exit().await) }).await.is_err() {
            task.stop();
        }
        task.exit().await
    }

    async fn launch(&self, launch: Launch) -> Step {
        if *self.allocation.stop.borrow() == Stop::Now {
            return Err(Failure::cancelled());
        }
        self.node.supervisors.launch(&launch).await.map_err(|error| Failure::io("start it", error))
    }

    async fn steps(&mut self) -> Step {
        let (node, is_first) = (self.node.clone(), self.start.attempt == self.start.allocation);
        self.allocation.attach_server();
        let inherited_run = self.allocation.attach_run(self.start.attempt);
        let holding = match self.allocation.holding.take() {
            Some(holding) => holding,
            None if !is_first => return Err(Failure::declined()),
            None => {
                Holding::acquire(
                    &node,
                    &self.start,
                    &self.unless_cancelled(Holding::await_free(&node, &self.start.gpu_ids)).await?,
                )
                .await?
            }
        };
        let holding = self.allocation.holding.insert(holding);
        let setting = Setting::new(&node, &self.start, holding, &self.allocation.owner.marker)?;
        self.report.output_dir = setting.output_dir.to_string_lossy().into_owned();
        if let Some(run) = inherited_run {
            return self.finish_run(run, None, &setting).await;
        }
        if holding.record.boot_id != node.directory.boot_id {
            return Err(Failure::rebooted());
        }
        let gpus = holding.gpus(&node);
        if gpus.len() != self.start.gpu_ids.len() && self.allocation.server.is_none() {
            return Err(Failure::declined());
        }
        holding.note_attempt(&node, &self.start)?;
        std::fs::create_dir_all(&setting.output_dir)
            .map_err(|error| Failure::io("make its output directory", error))?;

        let settings = node.directory.settings(self.allocation.id);
        // An earlier agent may have got part of the way.
        if !node.gpus.restore_settings(&settings).await.is_empty() {
            return Err(Failure::declined());
        }
        let applied =
            node.gpus.apply_settings(&gpus, &settings, self.work.power_limit_mw, self.work.gpu_clock_mhz).await;
        applied.map_err(|reason| Failure::new(Outcome::Refused, reason))?;
        if let Some(server) = self.work.server.clone() {
            let task = if is_first {
                self.start_server(&server, &setting).await?
            } else {
                self.reuse_server(&server, &setting).await?
            };
            let address =
                setting.port().map(|port| format!("{}:{port}", rustix::system::uname().nodename().to_string_lossy()));
            node.ledger.send(report::Kind::ServerReady(v1::ServerReady {
                attempt: self.start.attempt,
                address: address.unwrap_or_default(),
            }));
            if self.work.run.is_none() {
                let exit = self.see_through(&task).await;
                return judge(&task, &exit, self.timeout()).map_err(|failure| match failure.outcome {
                    Outcome::Failed => Failure {
                        exit_code: failure.exit_code,
                        ..Failure::of_helper(Outcome::Failed, "the server died", &task, &exit)
                    },
                    _ => failure,
                });
            }
        }
        let meter = Meter::start(&node.gpus, &gpus, &self.allocation.owner).await;
        let launch = setting
            .launch(&self.work.run.clone().unwrap_or_default(), node.directory.task(LogId::run(self.start.attempt)));
        self.launch(Launch { timeout: self.timeout(), settings: Some(settings), ..launch }).await?;
        let run = self
            .allocation
            .attach_run(self.start.attempt)
            .ok_or_else(|| Failure::new(Outcome::Lost, "its task directory has gone"))?;
        self.finish_run(run, Some(meter), &setting).await
    }

    async fn start_server(&mut self, server: &v1::Server, setting: &Setting) -> Step<Task> {
        if self.allocation.server.is_none() {
            let launch = setting.launch(
                &server.run.clone().unwrap_or_default(),
                self.node.directory.task(LogId::server(self.allocation.id)),
            );
            let timeout = self.timeout().filter(|_| self.work.run.is_none());
            self.launch(Launch { timeout, settings: Some(self.node.directory.settings(self.allocation.id)), ..launch })
                .await?;
            self.allocation.attach_server();
        }
        let task =
            self.allocation.server.clone().ok_or_else(|| Failure::new(Outcome::Lost, "its task directory has gone"))?;
        // A service that was ready before the agent restarted may have ended well since.
        let was_ready = self.node.directory.task(LogId::server(self.allocation.id)).join("ready");
        if self.work.run.is_some() || !was_ready.exists() {
            self.await_ready(server, &task, setting).await?;
            let _ = std::fs::write(was_ready, "");
        }
        Ok(task)
    }

    async fn await_ready(&self, server: &v1::Server, task: &Task, setting: &Setting) -> Step {
        let patience = Duration::from_millis(self.limits.ready_timeout_ms);
        let probe = readiness::Probe::new(server, setting)?;
        self.unless_cancelled(async {
            tokio::select! {
                biased;
                () = task.command_exited() => {
                    let exit = task.exit().await;
                    match exit.stopped {
                        Some(_) => judge(task, &exit, self.timeout()),
                        None => Err(Failure::of_helper(Outcome::ServerExitedEarly, "the server exited before it was ready", task, &exit)),
                    }
                }
                () = probe.until_ready(task) => Ok(()),
                () = tokio::time::sleep(patience) => {
                    let what = format!("the server wasn't ready after {} ({probe})", show_duration(patience));
                    Err(Failure::with_last_lines(Outcome::ServerNeverReady, &what, task))
                }
            }
        })
        .await
    }

    /// A server that has gone since the last point is no fault of this one, which is declined and gets a new server.
    async fn reuse_server(&self, server: &v1::Server, setting: &Setting) -> Step<Task> {
        let task = self.allocation.server.clone().filter(|task| !task.has_exited()).ok_or_else(Failure::declined)?;
        if !matches!(server.ready, Some(v1::server::Ready::ReadyRegex(_))) {
            let ready = self.await_ready(server, &task, setting).await;
            ready
                .map_err(|failure| if failure.outcome == Outcome::Cancelled { failure } else { Failure::declined() })?;
        }
        let Some(command) = &server.reset else { return Ok(task) };
        let directory = self.node.directory.reset_task(self.start.attempt);
        if !directory.exists() {
            let timeout = Some(Duration::from_millis(self.limits.ready_timeout_ms));
            self.launch(Launch { timeout, ..setting.launch(command, directory.clone()) }).await?;
        }
        let reset = Task::attach(&directory).ok_or_else(Failure::declined)?;
        let exit = self.see_through(&reset).await;
        let result = match judge(&reset, &exit, None) {
            Ok(()) => Ok(task),
            Err(failure) if failure.outcome == Outcome::Cancelled => Err(failure),
            Err(_) if task.has_exited() => Err(Failure::declined()),
            Err(_) => Err(Failure::of_helper(Outcome::Failed, "the server's `reset` failed", &reset, &exit)),
        };
        let _ = std::fs::remove_dir_all(directory);
        result
    }

    async fn finish_run(&mut self, run: Task, meter: Option<Meter>, setting: &Setting) -> Step {
        let workdir = setting.workdir.clone();
        let commit = tokio::task::spawn_blocking(move || git::head_commit(&workdir));
        let server = self.allocation.server.clone();
        let server_exited = async || match &server {
            Some(server) => server.command_exited().await,
            None => std::future::pending().await,
        };
        let measure = async {
            tokio::select! {
                biased;
                () = run.command_exited() => {}
                () = server_exited() => run.stop(),
            }
            run.command_exited().await;
            meter.map(Meter::finish)
        };
        let (measured, exit, scanner) = tokio::join!(measure, self.see_through(&run), self.scan(&run));
        let mut result = judge(&run, &exit, self.timeout());
        let outcome = result.as_ref().map_or_else(|failure| failure.outcome, |()| Outcome::Succeeded);
        if let Some(server) = &server {
            if outcome == Outcome::Failed {
                let _ = tokio::time::timeout(SERVER_DEATH_PATIENCE, server_exited()).await;
            }
            // Without a meter the agent was away, and a server that died after a good run spoiled nothing.
            let was_in_time = measured.is_none() && outcome == Outcome::Succeeded;
            if server.has_exited() && !was_in_time && *self.allocation.stop.borrow() != Stop::Now {
                result = Err(Failure::of_helper(
                    Outcome::Failed,
                    "the server died during the run",
                    server,
                    &server.exit().await,
                ));
            }
            // After a timeout it may still be working on the requests of the client that was stopped.
            let is_clean = matches!(outcome, Outcome::Succeeded | Outcome::Failed)
                || (outcome == Outcome::TimedOut && self.start.point == WARMUP_POINT);
            self.report.keeps_server =
                is_clean && !server.has_exited() && self.work.server.as_ref().is_some_and(|server| server.shared);
        }
        self.report.log_bytes = run.log_bytes();
        self.report.age_ms = time_since_boot().saturating_sub(exit.ended_at).as_millis() as u64;
        if !matches!(exit.end, End::NotStarted { .. }) {
            self.note_metrics(&scanner, setting, &exit).await;
            self.note_measurements(measured, &exit, commit.await.ok().flatten());
        }
        result
    }

    /// Follows the log for the metrics that are regexes, and keeps the heartbeat's copy of them fresh.
    async fn scan(&self, run: &Task) -> MetricScanner {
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
            self.node.ledger.lock().metrics.insert(self.start.attempt, so_far.collect());
        }
        scanner.finish();
        scanner
    }

    async fn note_metrics(&mut self, scanner: &MetricScanner, setting: &Setting, exit: &Exit) {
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
                workdir: setting.workdir.clone(),
                run_began: SystemTime::now() - age,
            };
            let (more, warnings) = tokio::task::spawn_blocking(move || place.read(&files)).await.unwrap_or_default();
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

    fn note_measurements(&mut self, measured: Option<Measured>, exit: &Exit, git_commit: Option<String>) {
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
