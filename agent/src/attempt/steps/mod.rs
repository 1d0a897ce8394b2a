//! One attempt: take the GPUs, apply the settings, get a server ready, run, measure, and put the settings back.

mod baseline;
mod blame;
mod figures;
mod preparation;
mod server;
mod window;

use super::allocation::{Allocation, cancelled};
use super::environment::{Runnable, TaskEnv};
use super::failure::{Failure, judge};
use super::resources::NodeResources;
use super::sessions;
use super::shell::{self, User, Users};
use crate::Node;
use crate::control::ledger::Stop;
use crate::gpu::{Gpu, Meter};
use crate::supervisor::fence::{Fence, Phase};
use crate::supervisor::{End, Exit, Launch, Task, time_since_boot};
use baseline::Baseline;
use berth_proto::v1::{self, LogId, attempt_ended::Outcome, report};
use berth_spec::WARMUP_POINT;
use std::sync::Arc;
use std::time::Duration;
use tracing::{Instrument, info_span};
use window::Window;

/// A client often notices that its server has died before the server's supervisor does.
const SERVER_DEATH_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Attempt<'a> {
    allocation: &'a mut Allocation,
    node: Arc<Node>,
    start: v1::Start,
    work: v1::Work,
    limits: v1::Limits,
    report: v1::AttemptEnded,
    /// Those in the allocation's cgroup before this attempt.
    earlier_oom_kills: u64,
    baseline: Baseline,
}

type Step<T = ()> = Result<T, Failure>;

impl<'a> Attempt<'a> {
    pub fn new(allocation: &'a mut Allocation, start: v1::Start) -> Self {
        let report = v1::AttemptEnded { attempt: start.attempt, allocation: start.allocation, ..Default::default() };
        let (work, limits) = (start.work.clone().unwrap_or_default(), start.limits.unwrap_or_default());
        let node = allocation.node.clone();
        Attempt { node, allocation, start, work, limits, report, earlier_oom_kills: 0, baseline: Baseline::default() }
    }

    pub async fn run(mut self) -> v1::AttemptEnded {
        let Failure { outcome, reason, exit_code } = match self.steps().await {
            Ok(()) => Failure { outcome: Outcome::Succeeded, reason: String::new(), exit_code: Some(0) },
            Err(failure) => self.blame_kubernetes(failure).await,
        };
        match outcome {
            Outcome::Succeeded | Outcome::Declined => tracing::debug!("ended: {outcome:?}"),
            _ => tracing::info!("ended: {outcome:?}"),
        }
        sessions::close_sessions(&self.node, self.start.attempt).await;
        let reason = self.blame_memory(outcome, reason);
        let mut keeps_server = self.report.keeps_server && *self.allocation.stop.borrow() == Stop::No;
        if keeps_server {
            let unrestored = self.allocation.restore_settings().await;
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
        let (attempt, changed) = *self.allocation.timeout.borrow();
        if attempt == self.start.attempt { changed } else { self.limits.timeout_ms.map(Duration::from_millis) }
    }

    /// For the task that the timeout is for, which `ctl update` may change, or may have while no agent was there.
    async fn see_through(&self, task: &Task) -> Exit {
        let retime = async {
            let mut changes = self.allocation.timeout.clone();
            loop {
                task.retime(self.timeout());
                if changes.changed().await.is_err() {
                    std::future::pending::<()>().await;
                }
            }
        };
        tokio::select! {
            exit = self.allocation.see_through(task) => exit,
            never = retime => never,
        }
    }

    async fn unless_cancelled<T>(&self, step: impl Future<Output = Step<T>>) -> Step<T> {
        tokio::select! {
            biased;
            () = cancelled(self.allocation.stop.clone()) => Err(Failure::cancelled()),
            result = step => result,
        }
    }

    /// With `requeue_after`, it waits for a lease that leaves a task time to run.
    async fn await_lease(&self, env: &TaskEnv) -> Step<Option<Fence>> {
        let mut lease = self.allocation.lease.clone();
        let leaves_time =
            |until: &Duration| env.fence(*until).is_none_or(|fence| fence.phase(time_since_boot()) == Phase::Run);
        let renewed = async { lease.wait_for(leaves_time).await.map(|until| *until).map_err(|_| Failure::fenced()) };
        Ok(env.fence(self.unless_cancelled(renewed).await?))
    }

    async fn launch(&self, launch: Launch, env: &TaskEnv) -> Step {
        let launch = Launch { fence: self.await_lease(env).await?, ..launch };
        self.node.supervisors.launch(&launch).await.map_err(|error| Failure::io("start it", error))
    }

    async fn steps(&mut self) -> Step {
        let (node, is_first) = (self.node.clone(), self.start.attempt == self.start.allocation);
        self.load_baseline();
        self.allocation.attach_server();
        let inherited_run = self.allocation.attach_run(self.start.attempt);
        let resources = match self.allocation.resources.take() {
            Some(resources) => resources,
            None if !is_first => return Err(Failure::declined()),
            None => {
                NodeResources::acquire(
                    &node,
                    &self.start,
                    &self.unless_cancelled(NodeResources::await_free(&node, &self.start.gpu_ids)).await?,
                )
                .await?
            }
        };
        let resources = self.allocation.resources.insert(resources);
        resources.recover_gpus(&node, &self.start);
        let account = match preparation::account(&self.start).await {
            // What runs already must be seen to its end, with no more rights than it has.
            Err(_) if inherited_run.is_some() && resources.record.account.is_some() => resources.record.account.clone(),
            account => account?,
        };
        resources.record.account = account.clone();
        let env = Arc::new(TaskEnv::new(&node, &self.start, resources, &self.allocation.owner.marker, account)?);
        self.report.output_dir = env.output_dir.to_string_lossy().into_owned();
        if !self.start.snapshot.is_empty() && resources.record.scratch.is_absolute() {
            resources.record.output_dir = Some(env.output_dir.clone());
        }
        if let Some(run) = inherited_run {
            let gpus = resources.gpus(&node);
            let users = sessions::open_sessions(&node, env.clone(), self.allocation.lease.clone());
            if self.start.interactive {
                tokio::spawn(shell::adopt(run.clone(), users, self.allocation.stop.clone()));
            }
            let window = self.window(&gpus).inherited();
            return self.finish_run(run, window, &env).instrument(info_span!("run")).await;
        }
        if resources.record.boot_id != node.directory.boot_id {
            return Err(Failure::rebooted());
        }
        let gpus = resources.gpus(&node);
        let is_new = self.allocation.server.is_none();
        if is_new && (gpus.len() != self.start.gpu_ids.len() || node.directory.obstacle().is_some()) {
            return Err(Failure::declined());
        }
        resources.note_attempt(&node, &self.start, env.cgroups())?;
        // A server that an earlier agent started for this attempt has been admitted already.
        if let Some(pods) = node.pods.as_ref().filter(|_| is_new || !is_first) {
            self.unless_cancelled(pods.admit(!gpus.is_empty())).await?;
        }
        self.prepare(&env, is_new).await?;
        let mut users = sessions::open_sessions(&node, env.clone(), self.allocation.lease.clone());

        let settings = node.directory.settings(self.allocation.id);
        // An earlier agent may have got part of the way.
        if !self.allocation.restore_settings().await.is_empty() {
            return Err(Failure::declined());
        }
        let applied =
            node.gpus.apply_settings(&gpus, &settings, self.work.power_limit_mw, self.work.gpu_clock_mhz).await;
        applied.map_err(|reason| Failure::new(Outcome::Refused, reason))?;
        if let Some(server) = self.work.server.clone() {
            let task = if is_first {
                // What a point's own server writes is that point's too.
                self.list_metric_files(&env).await;
                self.start_server(&server, &env).instrument(info_span!("server start")).await?
            } else {
                self.reuse_server(&server, &env).instrument(info_span!("server reset")).await?
            };
            let host = crate::host_name();
            let address = env.port().map_or(host.clone(), |port| format!("{host}:{port}"));
            node.state.send(report::Kind::ServerReady(v1::ServerReady { attempt: self.start.attempt, address }));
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
        let user = match self.start.interactive {
            true => {
                Some((self.unless_cancelled(async { users.recv().await.ok_or_else(Failure::cancelled) }).await?, users))
            }
            false => None,
        };
        self.list_metric_files(&env).await;
        self.note_commit(&env).await;
        let result = self.run_command(&env, &gpus, user).instrument(info_span!("run")).await;
        match result {
            Err(failure) => Err(self.blame_interpreter(failure, &env).await),
            ok => ok,
        }
    }

    async fn run_command(&mut self, env: &TaskEnv, gpus: &[Arc<Gpu>], user: Option<(User, Users)>) -> Step {
        let (node, settings) = (self.node.clone(), self.node.directory.settings(self.allocation.id));
        let (command, term) =
            (self.work.run.clone().unwrap_or_default(), user.as_ref().map_or("", |((opening, _), _)| &opening.term));
        let runnable = Runnable { term, has_user: user.is_some(), ..Runnable::new(&command, &self.work.image) };
        let mut launch =
            self.unless_cancelled(env.launch(runnable, node.directory.task(LogId::run(self.start.attempt)))).await?;
        let console =
            user.as_ref().map(|((opening, _), _)| sessions::add_console(&mut launch, opening, env)).transpose()?;
        self.await_lease(env).await?;
        let mut window = self.window(gpus);
        if !launch.has_container {
            window.begin_with_the_run().await;
        }
        self.launch(Launch { timeout: self.timeout(), settings: Some(settings), ..launch }, env).await?;
        let run = self
            .allocation
            .attach_run(self.start.attempt)
            .ok_or_else(|| Failure::new(Outcome::Lost, "its task directory has gone"))?;
        if let Some(((first, users), console)) = user.zip(console) {
            tokio::spawn(shell::serve(run.clone(), console, Some(first), users, self.allocation.stop.clone()));
        }
        self.finish_run(run, window, env).await
    }

    fn window(&self, gpus: &[Arc<Gpu>]) -> Window {
        let meter = Meter::start(&self.node.gpus, gpus, &self.allocation.owner);
        Window::new(meter, self.work.measure.clone(), self.node.directory.task(LogId::run(self.start.attempt)))
    }

    async fn finish_run(&mut self, run: Task, mut window: Window, env: &TaskEnv) -> Step {
        let had_ended = run.has_exited() && window.is_inherited();
        let server = self.allocation.server.clone();
        let server_exited = async || match &server {
            Some(server) => server.command_exited().await,
            None => std::future::pending().await,
        };
        let stop_with_the_server = async {
            tokio::select! {
                biased;
                () = run.command_exited() => {}
                () = server_exited() => run.stop(),
            }
        };
        let ((), (), exit, scanner) =
            tokio::join!(stop_with_the_server, window.follow(&run), self.see_through(&run), self.scan(&run));
        let mut result = judge(&run, &exit, self.timeout());
        let outcome = result.as_ref().map_or_else(|failure| failure.outcome, |()| Outcome::Succeeded);
        if let Some(server) = &server {
            if outcome == Outcome::Failed {
                let _ = tokio::time::timeout(SERVER_DEATH_TIMEOUT, server_exited()).await;
            }
            // A server that died after a good run, while the agent was away, spoiled nothing.
            let was_in_time = had_ended && outcome == Outcome::Succeeded;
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
            self.note_metrics(&scanner, env).await;
            self.note_measurements(&window, &run, &exit);
        }
        result
    }
}
