//! The steps of an attempt's own command: launching or adopting it, and watching it to its end.

use super::samples;
use super::window::Window;
use super::{Attempt, Tried, present};
use crate::attempt::allocation::cancelled;
use crate::attempt::environment::{Runnable, TaskEnv};
use crate::attempt::machine::Seen;
use crate::attempt::{sessions, shell};
use crate::failure::Failure;
use crate::gpu::Meter;
use crate::runtime::Prepared;
use crate::supervisor::{End, Exit, Task};
use berth_host::time_since_boot;
use berth_model::{LogId, TaskName};
use berth_proto::v1;
use berth_spec::MetricScanner;
use std::path::PathBuf;

pub(super) struct FinishedRun {
    task: Task,
    pub exit: Exit,
    window: Window,
    scanner: MetricScanner,
    history: v1::History,
}

impl Attempt<'_> {
    pub(super) fn run_directory(&self) -> PathBuf {
        self.node.directory.task(LogId::Run(self.start.attempt_id()))
    }

    fn new_window(&self, env: &TaskEnv) -> Window {
        let meter = Meter::start(&self.node.gpus, env.gpus(), self.allocation.id, self.start.gpu_share_mib.is_some());
        Window::new(meter, self.work.measure.clone(), self.run_directory())
    }

    pub(super) async fn await_user(&mut self) -> Tried {
        let users = present(self.users.as_mut())?;
        self.first_user = tokio::select! {
            biased;
            () = cancelled(self.allocation.stop.clone()) => None,
            user = users.recv() => user,
        };
        if self.first_user.is_some() { Ok(()) } else { Err(Failure::cancelled()) }
    }

    pub(super) async fn prepare_run(&mut self, user: Option<&v1::Opening>) -> Tried<Prepared> {
        let (env, staged) = (self.env()?, self.staged.take());
        let command = self.work.run.clone().unwrap_or_default();
        // Where a load needs an image, its server's is on the node already.
        let of_the_server = self.work.server.as_ref().filter(|_| command.is_load).and_then(|it| it.image.as_deref());
        let image = of_the_server.or(self.work.image.as_deref());
        let runnable = Runnable { user, ..Runnable::new(TaskName::Run, &command, image) };
        self.unless_cancelled(env.prepare_anew(staged, runnable, self.run_directory())).await
    }

    pub(super) async fn launch_run(&mut self) -> Tried {
        let env = self.env()?;
        self.list_metric_files(&env).await;
        self.note_commit(&env).await;
        let user = self.first_user.take();
        let opening = user.as_ref().map(|(opening, _)| opening);
        let mut task = self.prepare_run(opening).await?;
        let console = opening.map(|opening| sessions::add_console(&mut task.launch, opening, &env)).transpose()?;
        self.await_lease(&env).await?;
        let mut window = self.new_window(&env);
        // Making a container is no part of a run, so its window begins when the supervisor says so.
        if !task.launch.has_container {
            window.begin_with_the_run().await;
        }
        task.launch.timeout = self.timeout();
        task.launch.settings = Some(self.node.directory.settings(self.allocation.id));
        self.launch(task, &env).await?;
        self.allocation.attach_run(self.start.attempt_id());
        let run = present(self.allocation.run.clone())?;
        if let Some((console, users)) = console.zip(self.users.take()) {
            tokio::spawn(shell::serve(run, console, user, users, self.allocation.stop.clone()));
        }
        self.window = Some(window);
        Ok(())
    }

    pub(super) fn adopt_run(&mut self) -> Tried {
        let env = self.env()?;
        let run = present(self.allocation.run.clone())?;
        let users = self.allocation.sessions.open(env.clone(), self.allocation.lease.clone());
        if self.start.interactive {
            tokio::spawn(shell::adopt(run, users, self.allocation.stop.clone()));
        }
        self.window = Some(self.new_window(&env).inherited());
        Ok(())
    }

    pub(super) async fn await_run(&mut self) -> Tried<Seen> {
        let task = present(self.allocation.run.clone())?;
        let mut window = present(self.window.take())?;
        let was_unwatched = task.has_exited() && window.is_inherited();
        let stop_with_the_server = async {
            if let Some(server) = &self.allocation.server {
                tokio::select! {
                    biased;
                    () = task.command_exited() => {}
                    () = server.command_exited() => task.stop(),
                }
            }
        };
        let gauge = window.gauge();
        let sample = async {
            let is_wanted = self.start.membership.as_ref().is_some_and(|it| it.sends_samples);
            if is_wanted { samples::record(&gauge, task.command_exited()).await.1 } else { Vec::new() }
        };
        let ((), (), exit, scanner, history, samples) = tokio::join!(
            stop_with_the_server,
            window.follow(&task),
            self.see_through(&task),
            self.scan(&task),
            self.record_history(&task),
            sample
        );
        self.timing.samples = samples;
        let run = self.end_of(&task, exit.clone());
        self.finished = Some(FinishedRun { task, exit, window, scanner, history });
        Ok(Seen::RunEnded { run, was_unwatched })
    }

    pub(super) async fn note_run(&mut self, run: FinishedRun, env: &TaskEnv) {
        self.report.log_bytes = run.task.log_bytes();
        self.report.age_ms = time_since_boot().saturating_sub(run.exit.ended_at).as_millis() as u64;
        if !matches!(run.exit.end, End::NotStarted { .. }) {
            self.note_metrics(&run.scanner, env).await;
            self.note_measurements(&run.window, &run.task, &run.exit);
            self.note_history(run.history, &run.window, &run.exit);
        }
    }
}
