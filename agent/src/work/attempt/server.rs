//! Gets an attempt's server ready: a new one, or the one that the last point used.

use super::{Attempt, Step};
use crate::supervisor::{Launch, StopCause, Task};
use crate::work::environment::{Runnable, Setting};
use crate::work::readiness;
use crate::work::verdict::{Failure, judge};
use berth_proto::v1::{self, LogId, attempt_ended::Outcome};
use berth_spec::units::show_duration;
use std::time::Duration;

impl Attempt<'_> {
    pub(super) async fn start_server(&mut self, server: &v1::Server, setting: &Setting) -> Step<Task> {
        if self.allocation.server.is_none() {
            let (command, directory) =
                (server.run.clone().unwrap_or_default(), self.node.directory.task(LogId::server(self.allocation.id)));
            let launch =
                self.unless_cancelled(setting.launch(Runnable::new(&command, &server.image), directory)).await?;
            let timeout = self.timeout().filter(|_| self.work.run.is_none());
            self.launch(
                Launch { timeout, settings: Some(self.node.directory.settings(self.allocation.id)), ..launch },
                setting,
            )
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
    pub(super) async fn reuse_server(&self, server: &v1::Server, setting: &Setting) -> Step<Task> {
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
            let launch = self
                .unless_cancelled(setting.launch(Runnable::new(command, &self.work.image), directory.clone()))
                .await?;
            self.launch(Launch { timeout, ..launch }, setting).await?;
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
