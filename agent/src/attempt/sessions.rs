//! What a user opens beside a running attempt: its own shell, further commands, and its ports.

use super::environment::{Runnable, Setting};
use super::failure::Failure;
use super::shell::{User, Users};
use crate::Node;
use crate::control::tunnel::Tunnel;
use crate::host::console::Console;
use crate::host::remove_tree::remove_tree;
use crate::supervisor::{Launch, Task};
use berth_proto::Dialer;
use berth_proto::v1::{self, LogId, attempt_ended::Outcome, opening::Kind};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};

const ENDED: &str = "the job has ended";

/// An attempt that is far enough along to take guests.
pub struct Venue {
    setting: Arc<Setting>,
    lease: watch::Receiver<Duration>,
    /// For an interactive job, each time that its user attaches.
    main: mpsc::Sender<User>,
    /// By directory; `None` once closed. Held during a launch, so that none slips past the end of the attempt.
    guests: tokio::sync::Mutex<Option<BTreeMap<PathBuf, Task>>>,
}

/// Gives the interactive job's user, each time that they come.
pub fn open_venue(node: &Node, setting: Arc<Setting>, lease: watch::Receiver<Duration>) -> Users {
    let (main, users) = mpsc::channel(1);
    let attempt = setting.start.attempt;
    let venue = Venue { setting, lease, main, guests: Some(BTreeMap::new()).into() };
    node.books.lock().venues.insert(attempt, Arc::new(venue));
    users
}

/// Returns once the guests' processes are gone, also those that an earlier agent let in.
pub async fn close_venue(node: &Node, attempt: u64) {
    let venue = node.books.lock().venues.remove(&attempt);
    let mut guests = match venue {
        Some(venue) => venue.guests.lock().await.take().unwrap_or_default(),
        None => BTreeMap::new(),
    };
    let directory = node.directory.exec_tasks(attempt);
    let Ok(entries) = std::fs::read_dir(&directory) else { return };
    // A second view of a task could see its end first, and the record would go before its user had the status.
    let task_at = |path: PathBuf| guests.remove(&path).or_else(|| Task::attach(&path, None));
    let tasks: Vec<Task> = entries.flatten().map(|entry| entry.path()).filter_map(task_at).collect();
    tasks.iter().for_each(Task::stop);
    for task in tasks {
        task.exit().await;
    }
    remove_tree(&directory);
}

/// Gives the launch a console in place of a log.
pub fn add_console(launch: &mut Launch, opening: &v1::Opening, setting: &Setting) -> Result<Console, Failure> {
    let opened = Console::open(opening.window, setting.account.as_ref());
    let (console, streams) = opened.map_err(|error| Failure::io("open a terminal", error))?;
    launch.streams = Some(streams);
    Ok(console)
}

pub async fn receive(node: Arc<Node>, dialer: Dialer, v1::OpenTunnel { tunnel, attempt, opening }: v1::OpenTunnel) {
    let Ok(tunnel) = Tunnel::dial(dialer, tunnel).await else { return };
    let opening = opening.unwrap_or_default();
    let venue = tokio::select! {
        venue = find_venue(&node, attempt) => venue,
        () = tunnel.closed() => return,
    };
    let Some(venue) = venue else { return tunnel.fail(ENDED.to_owned()).await };
    match &opening.kind {
        Some(Kind::Main(_)) => drop(venue.main.try_send((opening, tunnel))),
        Some(Kind::Exec(exec)) => match venue.exec(&node, &exec.words, &opening).await {
            Ok((console, task)) => tunnel.lead_to_task(console, task).await,
            Err(failure) => tunnel.fail(failure.reason).await,
        },
        Some(Kind::Ports(ports)) => match venue.connect(&node, ports).await {
            Ok(stream) => tunnel.lead_to_port(stream).await,
            Err(reason) => tunnel.fail(reason).await,
        },
        None => tunnel.fail("the node's agent is too old for this".to_owned()).await,
    }
}

/// The attempt may still be waiting for its GPUs' memory, or for its directory.
async fn find_venue(node: &Node, attempt: u64) -> Option<Arc<Venue>> {
    loop {
        {
            let entries = node.books.lock();
            match entries.venues.get(&attempt) {
                None if entries.ledger.attempts().contains(&attempt) && !entries.ledger.is_unacknowledged(attempt) => {}
                venue => return venue.cloned(),
            }
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

impl Venue {
    async fn exec(&self, node: &Node, words: &[String], opening: &v1::Opening) -> Result<(Console, Task), Failure> {
        let (start, failed) = (&self.setting.start, |error| Failure::io("start it", error));
        let (work, run) = (start.work.clone().unwrap_or_default(), node.directory.task(LogId::run(start.attempt)));
        let (image, beside) = match &work.server {
            Some(server) if !run.exists() => (&server.image, node.directory.task(LogId::server(start.allocation))),
            _ => (&work.image, run),
        };
        let directory = node.directory.exec_tasks(start.attempt).join(berth_proto::random_id().map_err(failed)?);
        let command = v1::Command { words: words.to_vec(), shell: false };
        let runnable = Runnable { command: &command, image, beside: Some(beside), term: &opening.term, has_user: true };
        let mut launch = self.setting.launch(runnable, directory.clone()).await?;
        let console = add_console(&mut launch, opening, &self.setting)?;
        let launch = Launch { fence: self.setting.fence(*self.lease.borrow()), ..launch };
        let (mut guests, ended) = (self.guests.lock().await, || Failure::new(Outcome::Failed, ENDED));
        let guests = guests.as_mut().ok_or_else(ended)?;
        node.supervisors.launch(&launch).await.map_err(failed)?;
        let task = Task::attach(&directory, Some(self.lease.clone())).ok_or_else(ended)?;
        guests.insert(directory, task.clone());
        Ok((console, task))
    }

    async fn connect(&self, node: &Node, wanted: &v1::opening::Ports) -> Result<TcpStream, String> {
        let ports: Vec<u16> = wanted
            .ports
            .iter()
            .filter_map(|port| if *port == 0 { self.setting.port() } else { (*port).try_into().ok() })
            .collect();
        let is_the_client =
            |port: u16| wanted.client_boot_id == node.directory.boot_id && wanted.client_port == u32::from(port);
        for port in ports.iter().filter(|port| !is_the_client(**port)) {
            if let Ok(stream) = TcpStream::connect(("localhost", *port)).await {
                return Ok(stream);
            }
        }
        Err(format!("nothing listens on port {} of the node", berth_spec::units::joined(ports, " or ")))
    }
}
