//! Gets an attempt's server ready: a new one, or the one that the last point used.

use super::{Attempt, Step};
use crate::attempt::environment::{Runnable, TaskEnv};
use crate::attempt::failure::{Failure, judge};
use crate::attempt::readiness::{Probe, Readiness};
use crate::supervisor::{Launch, StopCause, Task};
use berth_proto::v1::{self, LogId, attempt_ended::Outcome};
use berth_spec::units::show_duration;
use futures_util::FutureExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The container of an earlier point's server may take this long to give up its port.
const VACATING: Duration = Duration::from_secs(10);
const PORT_POLL: Duration = Duration::from_millis(100);

impl Attempt<'_> {
    pub(super) async fn start_server(&mut self, server: &v1::Server, env: &TaskEnv) -> Step<Task> {
        let probe = Probe::new(server, env)?;
        if self.allocation.server.is_none() {
            if let Some(port) = probe.local_port().filter(|port| !env.has_port(*port)) {
                self.await_fixed_port(port).await?;
                self.unless_cancelled(await_vacant(&probe, port)).await?;
            }
            let (command, directory) =
                (server.run.clone().unwrap_or_default(), self.node.directory.task(LogId::server(self.allocation.id)));
            let launch = self.unless_cancelled(env.launch(Runnable::new(&command, &server.image), directory)).await?;
            let timeout = self.timeout().filter(|_| self.work.run.is_none());
            self.launch(
                Launch { timeout, settings: Some(self.node.directory.settings(self.allocation.id)), ..launch },
                env,
            )
            .await?;
            self.allocation.attach_server();
        }
        let task =
            self.allocation.server.clone().ok_or_else(|| Failure::new(Outcome::Lost, "its task directory has gone"))?;
        // A service that was ready before the agent restarted may have ended well since.
        let was_ready = self.node.directory.task(LogId::server(self.allocation.id)).join("ready");
        if self.work.run.is_some() || !was_ready.exists() {
            let readiness = self.await_ready(&probe, &task).await?;
            if readiness == Readiness::Assumed {
                let warning = "the server's port was open, but it never answered `GET /health`: give it a `ready`";
                self.report.warnings.push(warning.to_owned());
                let _ = std::fs::write(self.silence_file(), "");
            }
            let _ = std::fs::write(was_ready, "");
        }
        Ok(task)
    }

    /// It is there if the server doesn't answer, which needn't be waited for again.
    fn silence_file(&self) -> PathBuf {
        self.node.directory.task(LogId::server(self.allocation.id)).join("silent")
    }

    /// Servers on one port take turns, or a point's requests would go to another's server.
    async fn await_fixed_port(&mut self, port: u16) -> Step {
        let deadline = Instant::now() + Duration::from_millis(self.limits.ready_timeout_ms);
        let taken = format!("another job's server has port {port}; with `$BERTH_PORT` they would run side by side");
        while let Some(resources) = &mut self.allocation.resources
            && !resources.claim_fixed_port(&self.node, self.allocation.id, port)
        {
            if Instant::now() > deadline {
                return Err(Failure::new(Outcome::Failed, taken));
            }
            self.node.state.note(self.start.attempt, |progress| progress.delay = taken.clone());
            self.unless_cancelled(tokio::time::sleep(PORT_POLL).map(Ok)).await?;
        }
        self.node.state.note(self.start.attempt, |progress| progress.delay.clear());
        Ok(())
    }

    async fn await_ready(&self, probe: &Probe, task: &Task) -> Step<Readiness> {
        let limit = Duration::from_millis(self.limits.ready_timeout_ms);
        self.unless_cancelled(async {
            tokio::select! {
                biased;
                () = task.command_exited() => {
                    let exit = task.exit().await;
                    match exit.stopped {
                        Some(_) => judge(task, &exit, self.timeout()).map(|()| Readiness::Shown),
                        None => Err(Failure::of_helper(Outcome::ServerExitedEarly, "the server exited before it was ready", task, &exit)),
                    }
                }
                readiness = probe.until_ready(task, limit) => Ok(readiness),
                () = tokio::time::sleep(limit) => {
                    let what = format!("the server wasn't ready after {} ({probe})", show_duration(limit));
                    Err(Failure::with_last_lines(Outcome::ServerNeverReady, &what, task))
                }
            }
        })
        .await
    }

    /// A server that has gone since the last point is no fault of this one, which is declined and gets a new server.
    pub(super) async fn reuse_server(&self, server: &v1::Server, env: &TaskEnv) -> Step<Task> {
        let task = self.allocation.server.clone().filter(|task| !task.has_exited()).ok_or_else(Failure::declined)?;
        if !matches!(server.ready, Some(v1::server::Ready::ReadyRegex(_))) && !self.silence_file().exists() {
            let ready = self.await_ready(&Probe::new(server, env)?, &task).await;
            ready
                .map_err(|failure| if failure.outcome == Outcome::Cancelled { failure } else { Failure::declined() })?;
        }
        let Some(command) = &server.reset else { return Ok(task) };
        let directory = self.node.directory.reset_task(self.start.attempt);
        if !directory.exists() {
            let timeout = Some(Duration::from_millis(self.limits.ready_timeout_ms));
            let launch =
                self.unless_cancelled(env.launch(Runnable::new(command, &self.work.image), directory.clone())).await?;
            self.launch(Launch { timeout, ..launch }, env).await?;
        }
        let reset = self.allocation.attach(&directory).ok_or_else(Failure::declined)?;
        let exit = self.allocation.see_through(&reset).await;
        let result = match judge(&reset, &exit, None) {
            Ok(()) => Ok(task),
            Err(failure) if failure.outcome == Outcome::Cancelled => Err(failure),
            Err(_) if task.has_exited() || exit.stopped == Some(StopCause::Evicted) => Err(Failure::declined()),
            Err(_) => Err(Failure::of_helper(Outcome::Failed, "the server's `reset` failed", &reset, &exit)),
        };
        let _ = std::fs::remove_dir_all(directory);
        result
    }
}

/// A server that was left running would be measured in place of this one, which fails to bind only once it has loaded.
async fn await_vacant(probe: &Probe, port: u16) -> Step {
    let deadline = Instant::now() + VACATING;
    while probe.succeeds_already().await {
        if Instant::now() > deadline {
            let cause = format!("another program answers on port {port}, before the server has started");
            return Err(Failure::new(Outcome::Refused, format!("{cause}: stop it, or use `$BERTH_PORT`")));
        }
        tokio::time::sleep(PORT_POLL).await;
    }
    Ok(())
}
