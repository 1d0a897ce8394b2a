//! The process that stands for a container, or for one more command in it.

use super::engine::{self, explain, has_status};
use super::flavour::Flavour;
use super::outage::Outages;
use super::output::{self, OutputPipe};
use super::{Container, ENDING_FILE, Ending, PASSED_ON, REQUEST, mounts};
use crate::host::directory::write_json;
use crate::host::processes::{self, Process};
use crate::supervisor::{End, SIGNAL_OF_EXIT, SIGNAL_OF_START, Task};
use anyhow::{Result, anyhow};
use bollard::Docker;
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::exec::{ResizeExecOptions, StartExecOptions, StartExecResults};
use bollard::models::ExecConfig;
use bollard::query_parameters::{
    AttachContainerOptions, ContainerArchiveInfoOptions, CreateContainerOptions, KillContainerOptions,
    ResizeContainerTTYOptions,
};
use futures_util::TryStreamExt;
use rustix::process::Signal;
use rustix::termios::{self, OptionalActions};
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};

/// How long `exec` waits for a container that is just being started.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// A sequence that nobody types, in place of Ctrl-P Ctrl-Q.
const DETACH_KEYS: &str = "ctrl-_,ctrl-^,ctrl-_,ctrl-^,ctrl-@";

const LONGEST_PAUSE: Duration = Duration::from_millis(500);

const KILLED: i64 = 137;

struct Proxy {
    docker: Docker,
    container: Container,
    is_terminal: bool,
    exec: Option<String>,
    /// `None` if the output comes through the engine.
    output: Option<OutputPipe>,
}

/// With a name, it only removes that container. Gives the exit status.
pub fn run_container_command(to_remove: Option<String>) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match to_remove {
            Some(name) => remove(&engine::connect().await.map_err(|cause| anyhow!(cause))?, &name).await.map(|()| 0),
            None => stand_for(serde_json::from_str(&std::env::var(REQUEST)?)?).await,
        }
    });
    // A thread may be waiting for input.
    runtime.shutdown_background();
    result
}

async fn remove(docker: &Docker, name: &str) -> Result<()> {
    mounts::unpin(name);
    engine::remove(docker, name).await.map_err(|cause| anyhow!(cause))
}

async fn stand_for(container: Container) -> Result<u8> {
    let not_started = |reason| Ending {
        end: End::NotStarted { reason, exit_code: None },
        duration: None,
        ran_out_of_memory: false,
        warning: None,
        is_removed: true,
    };
    let file = container.task_directory.join(ENDING_FILE);
    let is_terminal = std::io::stdin().is_terminal();
    let ending = match engine::connect().await {
        Err(reason) => not_started(reason),
        Ok(docker) => {
            let mut proxy = Proxy { docker, container, is_terminal, exec: None, output: None };
            let ending = proxy.run().await.unwrap_or_else(not_started);
            Ending {
                is_removed: !proxy.container.is_running && remove(&proxy.docker, &proxy.container.name).await.is_ok(),
                ..ending
            }
        }
    };
    let _ = write_json(&file, &ending);
    Ok(if let End::Exited(status) = ending.end { status as u8 } else { 1 })
}

/// This process dies with its supervisor, so the parent is no other.
fn tell_supervisor(signal: Signal) {
    if let Some(parent) = rustix::process::getppid() {
        let _ = rustix::process::kill_process(parent, signal);
    }
}

fn kills_for_memory_on_the_node() -> Option<u64> {
    crate::host::limits::out_of_memory_kills_in("/proc/vmstat")
}

impl Proxy {
    async fn attach(&self) -> Result<AttachContainerResults, String> {
        let detach_keys = Some(DETACH_KEYS.to_owned());
        let options =
            AttachContainerOptions { stream: true, stdin: true, stdout: true, stderr: true, logs: false, detach_keys };
        self.docker.attach_container(&self.container.name, Some(options)).await.map_err(explain)
    }

    async fn start_container(&mut self, env: Vec<String>) -> Result<AttachContainerResults, String> {
        let docker = &self.docker;
        let name = &self.container.name;
        let mut prepared = mounts::prepare(&self.container)?;
        if prepared.workdir.is_none() {
            let image = docker.inspect_image(&self.container.image).await.map_err(explain)?;
            prepared.workdir =
                image.config.and_then(|config| config.working_dir).filter(|path| !path.is_empty()).map(Into::into);
        }
        let flavour = Flavour::of(docker, &self.container.nvidia_gpus).await?;
        let body = engine::describe(&self.container, &prepared, env, self.is_terminal, flavour);
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        if !self.container.has_user {
            let pipe = OutputPipe::make(&self.container.task_directory)
                .map_err(|error| format!("can't make a pipe: {error}"))?;
            docker.create_container(Some(options.clone()), pipe.redirect(body.clone())).await.map_err(explain)?;
            let shell = ContainerArchiveInfoOptions { path: output::SHELL.to_owned() };
            match docker.get_container_archive_info(name, Some(shell)).await {
                Ok(_) => self.output = Some(pipe),
                Err(_) => engine::remove(docker, name).await?,
            }
        }
        if self.output.is_none() {
            docker.create_container(Some(options), body).await.map_err(explain)?;
        }
        let streams = self.attach().await?;
        docker.start_container(name, None).await.map_err(explain)?;
        mounts::unpin(name);
        Ok(streams)
    }

    async fn start_exec(&mut self, env: Vec<String>) -> Result<AttachContainerResults, String> {
        let config = ExecConfig {
            cmd: Some(engine::command(&self.container)),
            env: Some(env),
            tty: Some(self.is_terminal),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            detach_keys: Some(DETACH_KEYS.to_owned()),
            ..Default::default()
        };
        let began = Instant::now();
        let id = loop {
            match self.docker.create_exec(&self.container.name, config.clone()).await {
                Err(error)
                    if (has_status(&error, 404) || has_status(&error, 409)) && began.elapsed() < START_TIMEOUT =>
                {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                created => break self.exec.insert(created.map_err(explain)?.id),
            }
        };
        let options = StartExecOptions { detach: false, tty: self.is_terminal, output_capacity: None };
        match self.docker.start_exec(id, Some(options)).await.map_err(explain)? {
            StartExecResults::Attached { output, input } => Ok(AttachContainerResults { output, input }),
            StartExecResults::Detached => Err("Docker gave no streams".to_owned()),
        }
    }

    async fn resize(&self) {
        let Ok(termios::Winsize { ws_row: height, ws_col: width, .. }) = termios::tcgetwinsize(std::io::stdin()) else {
            return;
        };
        let _ = match &self.exec {
            Some(id) => self.docker.resize_exec(id, ResizeExecOptions { height, width }).await,
            None => {
                self.docker
                    .resize_container_tty(
                        &self.container.name,
                        ResizeContainerTTYOptions { h: height.into(), w: width.into() },
                    )
                    .await
            }
        };
    }

    /// To every process, as outside a container. The engine would send it only to the first.
    async fn pass_on(&self, number: i32) {
        let mut inside = Task::processes(&self.container.task_directory);
        // The init process would hand the command a second copy.
        inside.retain(|pid| {
            *pid != std::process::id()
                && Process::find(*pid).is_some_and(|it| !it.is_named("docker-init") && !it.is_named("podman-init"))
        });
        processes::signal(&inside, Signal::from_named_raw(number).unwrap_or(Signal::TERM));
        if inside.is_empty() && self.exec.is_none() {
            let _ = self
                .docker
                .kill_container(&self.container.name, Some(KillContainerOptions { signal: number.to_string() }))
                .await;
        }
    }

    /// Its exit status, and whether it ran out of memory; `None` while it runs.
    async fn status(&self, outages: &Outages<'_>) -> Result<Option<(i64, bool)>, String> {
        if let Some(id) = &self.exec {
            return Ok(self.docker.inspect_exec(id).await.map_err(explain)?.exit_code.map(|status| (status, false)));
        }
        let state = outages.state().await?;
        let status = if state.running == Some(true) { None } else { state.exit_code };
        Ok(status.map(|status| (status, state.oom_killed == Some(true))))
    }

    /// Copies the streams until the command has ended, and attaches again after a restart of the engine.
    async fn follow(&self, mut streams: AttachContainerResults, outages: &Outages<'_>) -> Result<(i64, bool), String> {
        let mut stdin = tokio::io::stdin();
        loop {
            let AttachContainerResults { output, mut input } = streams;
            let copy = async |part| {
                let _ = match part {
                    LogOutput::StdErr { message } => std::io::stderr().write_all(&message),
                    part => std::io::stdout().write_all(&part.into_bytes()).and_then(|()| std::io::stdout().flush()),
                };
                Ok(())
            };
            let feed = async {
                let _ = tokio::io::copy(&mut stdin, &mut input).await;
                let _ = input.shutdown().await;
                std::future::pending().await
            };
            tokio::select! {
                _ = output.try_for_each(copy) => {}
                () = feed => {}
            }
            let mut pause = Duration::from_millis(5);
            streams = loop {
                if let Some(status) = self.status(outages).await? {
                    return Ok(status);
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
                // With the pipe, the engine's streams have nothing more to give, but their end tells of the container's.
                if self.exec.is_none()
                    && outages.has_happened.get()
                    && let Ok(streams) = self.attach().await
                    && self.status(outages).await?.is_none()
                {
                    break streams;
                }
            };
        }
    }

    async fn run(&mut self) -> Result<Ending, String> {
        let passed_on = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some(format!("{}={}", name.to_str()?.strip_prefix(PASSED_ON)?, value.display()))
        };
        let env = std::env::vars_os().filter_map(passed_on).collect();
        let earlier_kills = kills_for_memory_on_the_node();
        // The terminal inside does the editing and the echo.
        if let Ok(mut modes) = termios::tcgetattr(std::io::stdin()) {
            modes.make_raw();
            let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &modes);
        }
        let listen = |kind| signal(kind).map_err(|error| error.to_string());
        let stop_signal = self.container.stop_signal;
        let mut resizes = listen(SignalKind::window_change())?;
        // Before the start: the engine would go on to make a container that nobody removes.
        let mut stops = listen(SignalKind::from_raw(stop_signal)).or_else(|_| listen(SignalKind::terminate()))?;
        let streams =
            if self.container.is_running { self.start_exec(env).await? } else { self.start_container(env).await? };
        let began = Instant::now();
        tell_supervisor(SIGNAL_OF_START);
        let outages = Outages::new(&self.docker, &self.container.name).await;
        let copy_output = async {
            match &self.output {
                Some(pipe) => pipe.copy_forever().await,
                None => std::future::pending().await,
            }
        };
        let pass_on_signals = async {
            self.resize().await;
            loop {
                tokio::select! {
                    _ = stops.recv() => self.pass_on(stop_signal).await,
                    _ = resizes.recv() => self.resize().await,
                }
            }
        };
        let status = tokio::select! {
            status = self.follow(streams, &outages) => status,
            never = outages.watch(|| tell_supervisor(SIGNAL_OF_EXIT)) => match never {},
            never = pass_on_signals => never,
            never = copy_output => match never {},
        };
        let duration = outages.ended_at.get().unwrap_or_else(Instant::now) - began;
        let may_lack_output = outages.has_happened.get() && self.output.is_none() && !self.container.has_user;
        if let Some(pipe) = self.output.take() {
            pipe.copy_the_rest();
        }
        tell_supervisor(SIGNAL_OF_EXIT);
        // The engine misses the kill if the container is gone too soon after it.
        let ran_out_of_memory = status.as_ref().is_ok_and(|(status, is_known)| {
            *is_known || (*status == KILLED && kills_for_memory_on_the_node() > earlier_kills)
        });
        Ok(Ending {
            end: status.map_or_else(End::Lost, |(status, _)| End::Exited(status as i32)),
            duration: outages.knows_the_end().then_some(duration),
            ran_out_of_memory,
            warning: may_lack_output.then(|| {
                "Docker restarted, and the log may lack what was printed meanwhile, since the image has no /bin/sh"
                    .to_owned()
            }),
            is_removed: false,
        })
    }
}
