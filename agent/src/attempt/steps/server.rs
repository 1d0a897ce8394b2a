//! The steps that get an attempt's server ready: a new one, or the one that the last point used.

use super::{Attempt, QUOTED_LINES, Tried, present};
use crate::attempt::environment::Runnable;
use crate::attempt::machine::Seen;
use crate::attempt::readiness::{Probe, Readiness};
use crate::failure::Failure;
use crate::runtime::Prepared;
use berth_model::text::show_duration;
use berth_model::{LogId, Outcome, TaskName};
use berth_proto::v1::{self, report};
use futures_util::FutureExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The container of an earlier point's server may take this long to give up its port.
const VACATING: Duration = Duration::from_secs(10);
const PORT_POLL: Duration = Duration::from_millis(100);
/// A server's supervisor gets this long to notice a death that has failed the client.
const SERVER_DEATH_TIMEOUT: Duration = Duration::from_millis(200);
/// This file in the server's directory says that it has been ready.
const READY: &str = "ready";
/// This one says that it doesn't answer, which needn't be waited for again.
const SILENT: &str = "silent";

impl Attempt<'_> {
    pub(super) fn server_directory(&self) -> PathBuf {
        self.node.directory.task(LogId::Server(self.allocation.id))
    }

    fn ready_timeout(&self) -> Duration {
        Duration::from_millis(self.limits.ready_timeout_ms)
    }

    pub(super) fn probe(&self) -> Tried<Probe> {
        Probe::new(present(self.work.server.as_ref())?, &*self.servers_env()?)
    }

    pub(super) async fn prepare_server(&mut self) -> Tried<Prepared> {
        let (env, staged) = (self.servers_env()?, self.staged.take());
        let server = present(self.work.server.as_ref())?;
        let runnable = Runnable::new(TaskName::Server, present(server.run.as_ref())?, server.image.as_deref());
        self.unless_cancelled(env.prepare_anew(staged, runnable, self.server_directory())).await
    }

    pub(super) async fn launch_server(&mut self) -> Tried {
        let env = self.env()?;
        // What a point's own server writes is that point's too.
        self.list_metric_files(&env).await;
        let probe = self.probe()?;
        if let Some(port) = probe.local_port().filter(|port| !env.has_port(*port)) {
            self.await_fixed_port(port).await?;
            self.unless_cancelled(await_vacant(&probe, port)).await?;
        }
        let mut task = self.prepare_server().await?;
        if self.work.run.is_none() {
            task.launch.timeout = self.timeout();
        }
        task.launch.settings = Some(self.node.directory.settings(self.allocation.id));
        self.launch(task, &env).await?;
        self.allocation.attach_server();
        Ok(())
    }

    /// Servers on one port take turns, or a point's requests would go to another's server.
    async fn await_fixed_port(&mut self, port: u16) -> Tried {
        let deadline = Instant::now() + self.ready_timeout();
        let taken = format!("another job's server has port {port}; with `$BERTH_PORT` they would run side by side");
        while let Some(resources) = &mut self.allocation.resources
            && !resources.claim_fixed_port(&self.node, self.allocation.id, port)
        {
            if Instant::now() > deadline {
                return Err(Failure::new(Outcome::Failed, taken));
            }
            self.node.state.note(self.start.attempt_id(), |progress| progress.delay = taken.clone());
            self.unless_cancelled(tokio::time::sleep(PORT_POLL).map(Ok)).await?;
        }
        self.node.state.note(self.start.attempt_id(), |progress| progress.delay.clear());
        Ok(())
    }

    /// Gives `None` if the server's command has exited first.
    async fn await_ready(&self) -> Tried<Option<Readiness>> {
        let task = present(self.allocation.server.as_ref())?;
        let probe = self.probe()?;
        let limit = self.ready_timeout();
        self.unless_cancelled(async {
            tokio::select! {
                biased;
                () = task.command_exited() => Ok(None),
                readiness = probe.until_ready(task, limit) => Ok(Some(readiness)),
                () = tokio::time::sleep(limit) => {
                    let what = format!("the server wasn't ready after {} ({probe})", show_duration(limit));
                    Err(Failure::with_last_lines(Outcome::ServerNeverReady, &what, &task.last_lines(QUOTED_LINES)))
                }
            }
        })
        .await
    }

    pub(super) async fn server_ended(&self) -> Tried<Seen> {
        let server = present(self.allocation.server.as_ref())?;
        Ok(Seen::Ended(self.end_of(server, server.exit().await)))
    }

    pub(super) async fn await_first_readiness(&mut self) -> Tried<Seen> {
        let directory = self.server_directory();
        // A service that was ready before the agent restarted may have ended well since.
        if self.work.run.is_none() && directory.join(READY).exists() {
            return Ok(Seen::Done);
        }
        match self.await_ready().await? {
            None => return self.server_ended().await,
            Some(Readiness::Shown) => {}
            Some(Readiness::Assumed) => {
                self.warn([
                    "the server's port was open, but it never answered `GET /health`: give it a `ready`".to_owned()
                ]);
                let _ = std::fs::write(directory.join(SILENT), "");
            }
        }
        let _ = std::fs::write(directory.join(READY), "");
        Ok(Seen::Done)
    }

    pub(super) async fn recheck_server(&self) -> Tried<Seen> {
        let ready = &present(self.work.server.as_ref())?.ready;
        let can_be_asked =
            !matches!(ready, Some(v1::server::Ready::ReadyRegex(_))) && !self.server_directory().join(SILENT).exists();
        if present(self.allocation.server.as_ref())?.has_exited()
            || (can_be_asked && self.await_ready().await?.is_none())
        {
            return self.server_ended().await;
        }
        Ok(Seen::Done)
    }

    pub(super) async fn reset_server(&self) -> Tried<Seen> {
        let env = self.servers_env()?;
        let directory = self.node.directory.reset_task(self.start.attempt_id());
        if !directory.exists() {
            let command = present(self.work.server.as_ref().and_then(|server| server.reset.as_ref()))?;
            let runnable = Runnable::new(TaskName::Reset, command, self.work.image.as_deref());
            let mut task = self.unless_cancelled(env.prepare(runnable, directory.clone())).await?;
            task.launch.timeout = Some(self.ready_timeout());
            self.launch(task, &env).await?;
        }
        let task = self.allocation.attach(&directory).ok_or_else(Failure::declined)?;
        let reset = self.end_of(&task, self.allocation.see_through(&task).await);
        let _ = std::fs::remove_dir_all(directory);
        Ok(Seen::ResetEnded { reset, has_server_ended: present(self.allocation.server.as_ref())?.has_exited() })
    }

    pub(super) fn announce_server(&self) -> Tried {
        let host = berth_host::host_name();
        let address = self.env()?.port().map_or(host.clone(), |port| format!("{host}:{port}"));
        self.node.state.send(report::Kind::ServerReady(v1::ServerReady { attempt: self.start.attempt, address }));
        Ok(())
    }

    pub(super) async fn look_at_server(&self, is_patient: bool) -> Tried<Seen> {
        let server = present(self.allocation.server.as_ref())?;
        if is_patient {
            let _ = tokio::time::timeout(SERVER_DEATH_TIMEOUT, server.command_exited()).await;
        }
        if server.has_exited() { self.server_ended().await } else { Ok(Seen::Done) }
    }
}

/// A server that was left running would be measured in place of this one, which fails to bind only once it has loaded.
async fn await_vacant(probe: &Probe, port: u16) -> Tried {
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
