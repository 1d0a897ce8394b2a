//! Carries out the steps of one attempt. Which step comes when is the machine's to say.

mod baseline;
mod blame;
mod checkpoint;
mod figures;
mod group;
mod history;
mod preparation;
mod run;
mod samples;
mod server;
mod support;
mod window;

use super::allocation::{Allocation, cancelled};
use super::environment::TaskEnv;
use super::machine::{AttemptStep, Machine, Seen, Step, TaskEnd};
use super::shell::{User, Users};
use crate::failure::Failure;
use crate::node::Node;
use crate::runtime::Prepared;
use crate::supervisor::fence::{Fence, Phase};
use crate::supervisor::{Exit, Task};
use baseline::Baseline;
use berth_host::time_since_boot;
use berth_model::Outcome;
use berth_proto::v1;
use berth_spec::load;
use run::FinishedRun;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use support::Support;
use tracing::{Instrument, Span, info_span};
use window::Window;

/// A reason quotes this many of a task's last lines.
const QUOTED_LINES: usize = 10;

pub struct Attempt<'a> {
    allocation: &'a mut Allocation,
    node: Arc<Node>,
    start: &'a v1::Start,
    work: v1::Work,
    limits: v1::Limits,
    report: v1::AttemptEnded,
    /// Those in the allocation's cgroup before this attempt.
    earlier_oom_kills: u64,
    baseline: Baseline,
    /// Each of the following is left by one step for later ones.
    env: Option<Arc<TaskEnv>>,
    users: Option<Users>,
    first_user: Option<User>,
    window: Option<Window>,
    finished: Option<FinishedRun>,
    load: Option<load::Summary>,
    /// A member's first task, from before the group has met until its launch.
    staged: Option<Prepared>,
    support: Support,
    timing: v1::Timing,
}

type Tried<T = ()> = Result<T, Failure>;

/// A trace has one span for each of these.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Gathering,
    ServerStart,
    ServerReset,
    Run,
    Other,
}

impl Stage {
    fn of(step: &AttemptStep) -> Stage {
        use AttemptStep::*;
        match step {
            Gather { .. } => Stage::Gathering,
            LaunchServer | AwaitReady => Stage::ServerStart,
            RecheckServer | Reset => Stage::ServerReset,
            LaunchRun | AdoptRun | AwaitRun | LookAtServer { .. } => Stage::Run,
            _ => Stage::Other,
        }
    }

    fn span(self) -> Span {
        match self {
            Stage::Gathering => info_span!("gathering"),
            Stage::ServerStart => info_span!("server start"),
            Stage::ServerReset => info_span!("server reset"),
            Stage::Run => info_span!("run"),
            Stage::Other => Span::none(),
        }
    }
}

/// The machine orders the steps so that each finds what it needs. A task's directory can be deleted from outside, though.
fn present<T>(part: Option<T>) -> Tried<T> {
    part.ok_or_else(|| Failure::new(Outcome::Lost, "its task directory has gone"))
}

impl<'a> Attempt<'a> {
    pub fn new(allocation: &'a mut Allocation, start: &'a v1::Start) -> Self {
        let node = allocation.node.clone();
        Attempt {
            baseline: Baseline::load(&node, start),
            node,
            allocation,
            start,
            work: start.work.clone().unwrap_or_default(),
            limits: start.limits.unwrap_or_default(),
            report: v1::AttemptEnded { attempt: start.attempt, allocation: start.allocation, ..Default::default() },
            earlier_oom_kills: 0,
            env: None,
            users: None,
            first_user: None,
            window: None,
            finished: None,
            load: None,
            staged: None,
            support: Support::NotBegun,
            timing: v1::Timing::default(),
        }
    }

    /// Goes on until the attempt is concluded, and gives its report.
    pub async fn drive(mut self, machine: &mut Machine) -> v1::AttemptEnded {
        let mut stage = Stage::Other;
        let mut span = Span::none();
        while let Step::Attempt(step) = machine.step().clone() {
            if Stage::of(&step) != stage {
                stage = Stage::of(&step);
                span = stage.span();
            }
            let warnings = self.pass_on_warnings();
            let seen = tokio::select! {
                biased;
                seen = self.carry_out(step).instrument(span.clone()) => seen.unwrap_or_else(Seen::Failed),
                never = warnings => match never {},
            };
            machine.advance(seen, *self.allocation.stop.borrow());
        }
        self.report
    }

    /// Puts what is seen on the GPUs in the heartbeats.
    fn pass_on_warnings(&self) -> impl Future<Output = Infallible> + use<> {
        let notices = self.allocation.resources.as_ref().map(|resources| resources.notices.subscribe());
        let (node, attempt) = (self.node.clone(), self.start.attempt_id());
        async move {
            if let Some(mut notices) = notices {
                notices.mark_changed();
                while notices.changed().await.is_ok() {
                    let warnings = notices.borrow().warnings.clone();
                    if !warnings.is_empty() {
                        node.state.note(attempt, |progress| progress.warnings = warnings);
                    }
                }
            }
            std::future::pending().await
        }
    }

    async fn carry_out(&mut self, step: AttemptStep) -> Tried<Seen> {
        match step {
            AttemptStep::Acquire => self.acquire().await?,
            AttemptStep::Enter { has_run } => return self.enter(has_run).await,
            AttemptStep::Record => self.record()?,
            AttemptStep::Admit => {
                self.unless_cancelled(self.node.runtimes.default.admit(!self.start.gpu_ids.is_empty())).await?;
            }
            AttemptStep::Prepare { is_new } => self.prepare(is_new).await?,
            AttemptStep::ApplySettings => self.apply_settings().await?,
            AttemptStep::Gather { is_new } => self.gather(is_new).await?,
            AttemptStep::LaunchServer => self.launch_server().await?,
            AttemptStep::AwaitReady => return self.await_first_readiness().await,
            AttemptStep::RecheckServer => return self.recheck_server().await,
            AttemptStep::Reset => return self.reset_server().await,
            AttemptStep::AnnounceServer => {
                if self.start.is_support() {
                    self.begin_support().await?;
                }
                self.announce_server()?
            }
            AttemptStep::Support => return self.support().await,
            AttemptStep::AwaitServers => return self.await_servers().await,
            AttemptStep::AwaitService => {
                let service = present(self.allocation.server.as_ref())?;
                return Ok(Seen::Ended(self.end_of(service, self.see_through(service).await)));
            }
            AttemptStep::AwaitUser => self.await_user().await?,
            AttemptStep::LaunchRun => self.launch_run().await?,
            AttemptStep::AdoptRun if self.start.is_support() => self.adopt_support()?,
            AttemptStep::AdoptRun => self.adopt_run()?,
            AttemptStep::AwaitRun => return self.await_run().await,
            AttemptStep::LookAtServer { is_patient } => return self.look_at_server(is_patient).await,
            AttemptStep::Conclude(result) => self.conclude(result).await,
        }
        Ok(Seen::Done)
    }

    async fn conclude(&mut self, mut result: Tried) {
        let ended_at = self.finished.as_ref().map(|run| run.exit.ended_at);
        if let Some(finished) = self.finished.take()
            && let Some(env) = self.env.clone()
        {
            self.note_run(finished, &env).await;
            if let Err(failure) = &mut result {
                self.blame_interpreter(failure, &env).await;
                self.blame_load(failure, &env);
            }
        }
        if let Err(failure) = &mut result {
            self.blame_runtime(failure).await;
        }
        self.blame_share(&mut result);
        if let Some(resources) = &self.allocation.resources {
            let warnings = &mut self.report.warnings;
            resources.notices.send_modify(|notices| warnings.extend(notices.warnings.drain(..).map(Into::into)));
        }
        self.users = None;
        self.staged = None;
        self.note_timing();
        self.report.launched_no_server = self.work.server.is_some()
            && self.allocation.server.is_none()
            && self.start.attempt == self.start.allocation;
        let had_execs = self.allocation.sessions.close(&self.node, self.start.attempt_id()).await;
        self.allocation.quiet_since = ended_at.filter(|_| !had_execs);
        let Failure { outcome, mut reason, exit_code } =
            result.err().unwrap_or(Failure { outcome: Outcome::Succeeded, reason: None, exit_code: Some(0) });
        self.blame_memory(outcome, &mut reason);
        match outcome {
            Outcome::Succeeded | Outcome::Declined => tracing::debug!("ended: {outcome:?}"),
            _ => tracing::info!("ended: {outcome:?}"),
        }
        self.put_checkpoint_away(outcome == Outcome::Declined).await;
        if outcome == Outcome::Declined {
            let _ = std::fs::remove_dir(&self.report.output_dir);
        }
        self.report.set_outcome(outcome.into());
        self.report.reason = reason.map(Into::into);
        self.report.exit_code = exit_code;
    }

    fn env(&self) -> Tried<Arc<TaskEnv>> {
        present(self.env.clone())
    }

    fn servers_env(&self) -> Tried<Arc<TaskEnv>> {
        self.env()?.of_server()
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        self.report.warnings.extend(warnings.into_iter().map(v1::Warning::from));
    }

    fn timeout(&self) -> Option<Duration> {
        match *self.allocation.retimed.borrow() {
            Some(retimed) if retimed.attempt == self.start.attempt_id() => retimed.timeout,
            _ => self.limits.timeout_ms.map(Duration::from_millis),
        }
    }

    fn end_of(&self, task: &Task, exit: Exit) -> TaskEnd {
        TaskEnd { exit, last_lines: task.last_lines(QUOTED_LINES), timeout: self.timeout() }
    }

    /// It is for the task that the timeout is for, which `ctl update` may change, or may have while no agent was there.
    async fn see_through(&self, task: &Task) -> Exit {
        let from_ms = time_since_boot().saturating_sub(task.age()).as_millis() as u64;
        self.node.state.note(self.start.attempt_id(), |progress| progress.timed_from_ms = Some(from_ms));
        let retime = async {
            let mut changes = self.allocation.retimed.clone();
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

    async fn unless_cancelled<T>(&self, work: impl Future<Output = Tried<T>>) -> Tried<T> {
        tokio::select! {
            biased;
            () = cancelled(self.allocation.stop.clone()) => Err(Failure::cancelled()),
            result = work => result,
        }
    }

    /// With `requeue_after`, it waits for a lease that leaves a task time to run.
    async fn await_lease(&self, env: &TaskEnv) -> Tried<Option<Fence>> {
        let mut lease = self.allocation.lease.clone();
        let leaves_time =
            |until: &Duration| env.fence(*until).is_none_or(|fence| fence.phase(time_since_boot()) == Phase::Run);
        let renewed = async { lease.wait_for(leaves_time).await.map(|until| *until).map_err(|_| Failure::fenced()) };
        Ok(env.fence(self.unless_cancelled(renewed).await?))
    }

    async fn launch(&self, mut task: Prepared, env: &TaskEnv) -> Tried {
        task.launch.fence = self.await_lease(env).await?;
        task.start().await.map_err(|error| Failure::io("start it", error))
    }
}
