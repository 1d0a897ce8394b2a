//! What a user opens beside a running attempt: its own shell, further commands, and its ports.

use super::environment::{Runnable, TaskEnv};
use super::shell::{User, Users};
use crate::control::tunnel::Tunnel;
use crate::failure::Failure;
use crate::host::console::Console;
use crate::host::remove_tree::remove_tree;
use crate::node::Node;
use crate::supervisor::{Launch, Task};
use berth_client::Dialer;
use berth_model::LogId;
use berth_model::Outcome;
use berth_model::{AttemptId, TaskName};
use berth_proto::v1::{self, opening::Kind};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};

const ENDED: &str = "the job has ended";

/// An attempt that is far enough along for `exec`, a shell or a forwarded port.
struct ExecSessions {
    env: Arc<TaskEnv>,
    lease: watch::Receiver<Duration>,
    /// For an interactive job, each time that its user attaches.
    main: mpsc::Sender<User>,
    /// By directory; `None` once closed. Held during a launch, so that none slips past the end of the attempt.
    commands: tokio::sync::Mutex<Option<BTreeMap<PathBuf, Task>>>,
}

#[derive(Clone, Default)]
pub struct Sessions(Arc<Mutex<BTreeMap<AttemptId, Arc<ExecSessions>>>>);

impl Sessions {
    /// Gives the interactive job's user, each time that they come.
    pub fn open(&self, env: Arc<TaskEnv>, lease: watch::Receiver<Duration>) -> Users {
        let (main, users) = mpsc::channel(1);
        let attempt = env.start.attempt_id();
        let sessions = ExecSessions { env, lease, main, commands: Some(BTreeMap::new()).into() };
        self.0.lock().insert(attempt, Arc::new(sessions));
        users
    }

    /// Returns once the processes of each `exec` are gone, also those that an earlier agent started.
    /// It says whether there may have been any.
    pub async fn close(&self, node: &Node, attempt: AttemptId) -> bool {
        let sessions = self.0.lock().remove(&attempt);
        let mut commands = match sessions {
            Some(sessions) => sessions.commands.lock().await.take().unwrap_or_default(),
            None => BTreeMap::new(),
        };
        let directory = node.directory.exec_tasks(attempt);
        let Ok(entries) = std::fs::read_dir(&directory) else { return false };
        // A second view of a task could see its end first, and the record would go before its user had the status.
        let task_at = |path: PathBuf| commands.remove(&path).or_else(|| Task::attach(&path, None));
        let tasks: Vec<Task> = entries.flatten().map(|entry| entry.path()).filter_map(task_at).collect();
        for task in &tasks {
            task.stop();
        }
        for task in tasks {
            task.exit().await;
        }
        remove_tree(&directory);
        true
    }

    pub async fn receive(
        self,
        node: Arc<Node>,
        dialer: Dialer,
        v1::OpenTunnel { tunnel, attempt, opening }: v1::OpenTunnel,
    ) {
        let Ok(tunnel) = Tunnel::dial(dialer, tunnel).await else { return };
        let opening = opening.unwrap_or_default();
        let sessions = tokio::select! {
            sessions = self.find(&node, AttemptId(attempt)) => sessions,
            () = tunnel.closed() => return,
        };
        let Some(sessions) = sessions else { return tunnel.fail(ENDED.to_owned()).await };
        match &opening.kind {
            Some(Kind::Main(_)) => drop(sessions.main.try_send((opening, tunnel))),
            Some(Kind::Exec(exec)) => match sessions.exec(&node, &exec.words, &opening).await {
                Ok((console, task)) => tunnel.lead_to_task(console, task).await,
                Err(failure) => tunnel.fail(failure.reason.map_or(ENDED.to_owned(), |reason| reason.to_string())).await,
            },
            Some(Kind::Ports(ports)) => match sessions.connect(&node, ports).await {
                Ok(stream) => tunnel.lead_to_port(stream).await,
                Err(reason) => tunnel.fail(reason).await,
            },
            None => tunnel.fail("the call says neither what to run nor which port it wants".to_owned()).await,
        }
    }

    /// The attempt may still be waiting for its GPUs' memory, or for its directory.
    async fn find(&self, node: &Node, attempt: AttemptId) -> Option<Arc<ExecSessions>> {
        loop {
            {
                let entries = node.state.lock();
                match self.0.lock().get(&attempt) {
                    None if entries.ledger.attempts().contains(&attempt)
                        && !entries.ledger.is_unacknowledged(attempt) => {}
                    sessions => return sessions.cloned(),
                }
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// Gives the launch a console in place of a log.
pub fn add_console(launch: &mut Launch, opening: &v1::Opening, env: &TaskEnv) -> Result<Console, Failure> {
    let opened = Console::open(opening.window, env.account.as_ref());
    let (console, streams) = opened.map_err(|error| Failure::io("open a terminal", error))?;
    launch.streams = Some(streams);
    Ok(console)
}

impl ExecSessions {
    async fn exec(&self, node: &Node, words: &[String], opening: &v1::Opening) -> Result<(Console, Task), Failure> {
        let start = &self.env.start;
        let failed = |error| Failure::io("start it", error);
        let work = start.work.clone().unwrap_or_default();
        let run = node.directory.task(LogId::Run(start.attempt_id()));
        let (image, beside) = match &work.server {
            Some(server) if !run.exists() || work.is_load() => {
                (&server.image, node.directory.task(LogId::Server(start.allocation_id())))
            }
            _ => (&work.image, run),
        };
        let directory = node.directory.exec_tasks(start.attempt_id()).join(berth_host::random_id().map_err(failed)?);
        let command = v1::Command { words: words.to_vec(), ..Default::default() };
        let runnable = Runnable {
            beside: Some(beside),
            user: Some(opening),
            ..Runnable::new(TaskName::Exec, &command, image.as_deref())
        };
        let mut prepared = self.env.prepare(runnable, directory.clone()).await?;
        let console = add_console(&mut prepared.launch, opening, &self.env)?;
        prepared.launch.fence = self.env.fence(*self.lease.borrow());
        let ended = || Failure::new(Outcome::Failed, ENDED);
        let mut commands = self.commands.lock().await;
        let commands = commands.as_mut().ok_or_else(ended)?;
        prepared.start().await.map_err(failed)?;
        let task = Task::attach(&directory, Some(self.lease.clone())).ok_or_else(ended)?;
        super::oversight::oversee(node, start.allocation_id(), &task, None);
        commands.insert(directory, task.clone());
        Ok((console, task))
    }

    async fn connect(&self, node: &Node, wanted: &v1::opening::Ports) -> Result<TcpStream, String> {
        let ports: Vec<u16> = wanted
            .ports
            .iter()
            .filter_map(|port| if *port == 0 { self.env.port() } else { (*port).try_into().ok() })
            .collect();
        let is_the_client =
            |port: u16| wanted.client_boot_id == node.directory.boot_id && wanted.client_port == u32::from(port);
        for port in ports.iter().filter(|port| !is_the_client(**port)) {
            if let Ok(stream) = TcpStream::connect(("localhost", *port)).await {
                return Ok(stream);
            }
        }
        Err(format!("nothing listens on port {} of the node", berth_model::text::joined(ports, " or ")))
    }
}
