//! The agent's view of a task. It is the same for one that it has just launched and one that it finds at its start.

use super::watchdog::keep_running;
use super::*;
use crate::host::directory::{read_json, write_json};
use crate::host::processes::{self, Process};
use bytes::Bytes;
use rustix::process::Signal;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};

/// In the environment of all of a task's processes, with a value that is unique to it.
const TASK_MARKER: &str = "BERTH_TASK";
const CHUNK_BYTES: u64 = 256 << 10;

#[derive(Default)]
struct TaskProgress {
    command_started: bool,
    command_exited: bool,
    is_stuck: bool,
    exit: Option<Exit>,
}

#[derive(Clone)]
pub struct Task {
    directory: Arc<Path>,
    pub supervisor: u32,
    /// Also signalled when the log grows.
    progress: watch::Receiver<TaskProgress>,
    stop: Arc<Notify>,
    /// In milliseconds, and 0 for none.
    timeout: watch::Sender<Option<u128>>,
    lease: Option<watch::Receiver<Duration>>,
}

impl Task {
    pub fn marker(directory: &Path) -> (OsString, OsString) {
        (
            TASK_MARKER.into(),
            hex::encode(&berth_client::fingerprint(directory.as_os_str().as_encoded_bytes())[..12]).into(),
        )
    }

    /// Those that carry its marker, and their descendants, wherever they are in the process tree.
    pub fn processes(directory: &Path) -> Vec<u32> {
        let marker = Task::marker(directory).1.to_string_lossy().into_owned();
        processes::trees(|process| process.has_variable(TASK_MARKER, &marker))
    }

    /// `None` until the task has ended.
    pub fn recorded_exit(directory: &Path) -> Option<Exit> {
        read_json(&directory.join("exit.json"))
    }

    /// `None` unless the task may still be running.
    pub fn recorded_supervisor(directory: &Path) -> Option<u32> {
        let record: TaskRecord = read_json(&directory.join("task.json"))?;
        let is_of_this_boot = berth_host::boot_id().is_ok_and(|boot| boot == record.boot_id);
        (is_of_this_boot && Task::recorded_exit(directory).is_none()).then_some(record.supervisor)
    }

    /// `None` if no such task was launched. Each new `lease` is passed on to the supervisor.
    pub fn attach(directory: &Path, lease: Option<watch::Receiver<Duration>>) -> Option<Task> {
        let directory: Arc<Path> = directory.exists().then(|| directory.into())?;
        let record: TaskRecord = read_json(&directory.join("task.json")).unwrap_or_default();
        let exit = Task::recorded_exit(&directory);
        let (sender, progress) = watch::channel(TaskProgress {
            command_started: !record.has_container,
            command_exited: exit.is_some(),
            is_stuck: false,
            exit,
        });
        let task = Task {
            directory,
            supervisor: record.supervisor,
            progress,
            stop: Arc::default(),
            timeout: Default::default(),
            lease,
        };
        if !task.has_exited() {
            tokio::spawn(task.clone().follow(record, sender));
        }
        Some(task)
    }

    async fn follow(self, record: TaskRecord, progress: watch::Sender<TaskProgress>) {
        let exit = loop {
            let connected = async { UnixStream::connect(socket_path(&File::open(&self.directory)?)).await }.await;
            // A connection that ends shows nothing: only a refused one shows that the supervisor is gone.
            let is_gone = connected
                .as_ref()
                .is_err_and(|error| matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound));
            if let Ok(socket) = connected {
                tokio::select! {
                    () = self.listen(socket, &progress) => {}
                    never = keep_running(record.supervisor) => match never {},
                }
            }
            match Task::recorded_exit(&self.directory) {
                Some(exit) => break exit,
                None if is_gone => break self.clean_up_after_supervisor(&record, &progress).await,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        };
        progress.send_replace(TaskProgress {
            command_started: true,
            command_exited: true,
            is_stuck: false,
            exit: Some(exit),
        });
    }

    async fn listen(&self, mut socket: UnixStream, progress: &watch::Sender<TaskProgress>) {
        let mut events = [0; 1024];
        let mut lease = self.lease.clone();
        if let Some(lease) = &mut lease {
            lease.mark_changed();
        }
        let mut timeout = self.timeout.subscribe();
        timeout.mark_changed();
        let with_number = |number: u128, meaning: u8| [number.to_string().as_bytes(), &[meaning]].concat();
        loop {
            let renewed = async {
                let lease = lease.as_mut()?;
                lease.changed().await.ok().map(|()| *lease.borrow())
            };
            tokio::select! {
                () = self.stop.notified() => drop(socket.write_all(&[STOP]).await),
                Some(until) = renewed => drop(socket.write_all(&with_number(until.as_millis(), EXTEND)).await),
                Ok(()) = timeout.changed() => {
                    let message = timeout.borrow().map(|ms| with_number(ms, RETIME));
                    let _ = socket.write_all(&message.unwrap_or_default()).await;
                }
                read = socket.read(&mut events) => match read {
                    Ok(length @ 1..) => progress.send_modify(|progress| {
                        progress.command_started |= events[..length].contains(&CONTAINER_STARTED);
                        progress.command_exited |= events[..length].contains(&COMMAND_EXITED);
                        progress.is_stuck |= events[..length].contains(&STUCK);
                    }),
                    _ => return,
                },
            }
        }
    }

    /// A task counts as ended only once its processes are shown to be gone.
    async fn clean_up_after_supervisor(&self, record: &TaskRecord, progress: &watch::Sender<TaskProgress>) -> Exit {
        let began = std::time::Instant::now();
        let rebooted = berth_host::boot_id().is_ok_and(|boot| boot != record.boot_id);
        // One that lives has finished this task, whose directory is being removed, and its cgroup may hold the next.
        let has_moved_on = |cgroup: &PathBuf| {
            cgroup::members(cgroup).contains(&record.supervisor)
                && Process::find(record.supervisor).is_some_and(|it| !it.is_exiting)
        };
        let own_cgroup = record.cgroup.clone().filter(|cgroup| !has_moved_on(cgroup));
        loop {
            let directory = self.directory.clone();
            let cgroup = own_cgroup.clone();
            let has_container = record.has_container;
            let supervisor = if rebooted { None } else { record.supervisor_in_pod() };
            let kill_all = move || {
                let mut left = Task::processes(&directory);
                left.extend(cgroup.iter().flat_map(|path| cgroup::members(path)));
                left.extend(supervisor);
                left.retain(|pid| processes::is_alive(*pid));
                processes::signal(&left, Signal::KILL);
                // After a reboot it is stopped, and the engine may not be up.
                left.is_empty() && (!has_container || container::remove(&directory) || rebooted)
            };
            if matches!(tokio::task::spawn_blocking(kill_all).await, Ok(true)) {
                break;
            }
            let is_stuck = began.elapsed() > STUCK_AFTER;
            progress.send_modify(|progress| progress.is_stuck = is_stuck);
            tokio::time::sleep(Duration::from_millis(if is_stuck { 500 } else { 20 })).await;
        }
        for path in own_cgroup.iter() {
            cgroup::remove(path);
        }
        let end = if rebooted { End::Rebooted } else { End::SupervisorDied };

        let exit = record.pod.as_ref().and_then(|_| in_pod::last_word(&self.directory));
        // A shutdown stops Pods too.
        let exit = exit.filter(|exit| !(rebooted && exit.stopped == Some(StopCause::Evicted)));
        let exit = exit.unwrap_or(Exit::unseen(end, time_since_boot()));
        let _ = write_json(&self.directory.join("exit.json"), &exit);
        exit
    }

    fn connect(&self) -> io::Result<std::os::unix::net::UnixStream> {
        std::os::unix::net::UnixStream::connect(socket_path(&File::open(&self.directory)?))
    }

    /// Lets a shell outlive this agent.
    pub fn deposit_console(&self, console: &[BorrowedFd<'_>]) {
        let _ = self.connect().and_then(|socket| files::send(socket, console));
    }

    pub fn close_input(&self) {
        let _ = self.connect().and_then(|mut socket| socket.write_all(&[CLOSE_INPUT]));
    }

    /// What an earlier agent deposited.
    pub async fn borrow_console(&self) -> io::Result<Vec<OwnedFd>> {
        let mut socket = self.connect()?;
        let borrow = move || {
            socket.write_all(&[LEND_CONSOLE])?;
            socket.set_read_timeout(Some(STUCK_AFTER))?;
            let mut heard = [0; 64];
            loop {
                let (length, console) = files::receive(&socket, &mut heard)?;
                if length == 0 || heard[..length].contains(&CONSOLE) {
                    return Ok(console);
                }
            }
        };
        tokio::task::spawn_blocking(borrow).await?
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn stop(&self) {
        self.stop.notify_one();
    }

    /// It counts from the task's start.
    pub fn retime(&self, timeout: Option<Duration>) {
        self.timeout.send_replace(Some(timeout.unwrap_or_default().as_millis()));
    }

    /// It goes by the time of its record, which holds also for a task that an earlier agent launched.
    pub fn age(&self) -> Duration {
        let made = self.directory.join("task.json").metadata().and_then(|record| record.modified());
        made.ok().and_then(|made| made.elapsed().ok()).unwrap_or_default()
    }

    pub fn has_exited(&self) -> bool {
        self.progress.borrow().command_exited
    }

    /// Whether all its processes are gone.
    pub fn has_ended(&self) -> bool {
        self.progress.borrow().exit.is_some()
    }

    /// That is later than the task's start only in a container. It also resolves if the command never starts.
    pub async fn command_started(&self) {
        let _ = self.progress.clone().wait_for(|progress| progress.command_started || progress.command_exited).await;
    }

    pub async fn command_exited(&self) {
        let _ = self.progress.clone().wait_for(|progress| progress.command_exited).await;
    }

    /// Resolves to false if it ends without that.
    pub async fn gets_stuck(&self) -> bool {
        let mut progress = self.progress.clone();
        progress
            .wait_for(|progress| progress.is_stuck || progress.exit.is_some())
            .await
            .is_ok_and(|progress| progress.is_stuck)
    }

    /// Resolves once all its processes are gone.
    pub async fn exit(&self) -> Exit {
        let exit = self
            .progress
            .clone()
            .wait_for(|progress| progress.exit.is_some())
            .await
            .ok()
            .and_then(|progress| progress.exit.clone());
        match exit {
            Some(exit) => exit,
            // The agent is shutting down.
            None => std::future::pending().await,
        }
    }

    pub fn log_bytes(&self) -> u64 {
        self.directory.join("log").metadata().map_or(0, |log| log.len())
    }

    /// Waits until there is output, or none can come.
    pub async fn has_output(&self) -> bool {
        let _ = self.progress.clone().wait_for(|progress| progress.exit.is_some() || self.log_bytes() > 0).await;
        self.log_bytes() > 0
    }

    /// As plain text, for a reason.
    pub fn last_lines(&self, count: usize) -> String {
        let tail = read_at(&self.directory, self.log_bytes().saturating_sub(2000)).unwrap_or_default();
        let text = String::from_utf8_lossy(&berth_spec::plain_text(&tail)).into_owned();
        let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(count)..].join("\n")
    }
}

fn read_at(directory: &Path, offset: u64) -> io::Result<Bytes> {
    let log = match File::open(directory.join("log")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Bytes::new()),
        log => log?,
    };
    let mut chunk = vec![0; log.metadata()?.len().saturating_sub(offset).min(CHUNK_BYTES) as usize];
    log.read_exact_at(&mut chunk, offset)?;
    Ok(chunk.into())
}

/// Follows a task's log to its end.
pub struct LogReader {
    task: Task,
    offset: u64,
}

impl LogReader {
    pub fn new(task: &Task, offset: u64) -> LogReader {
        LogReader { task: task.clone(), offset }
    }

    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            // A reader that is far behind never has to wait, and would keep its thread.
            tokio::task::yield_now().await;
            let has_ended = self.task.progress.borrow_and_update().exit.is_some();
            let chunk = read_at(&self.task.directory, self.offset)?;
            self.offset += chunk.len() as u64;
            if !chunk.is_empty() || has_ended {
                return Ok(Some(chunk).filter(|chunk| !chunk.is_empty()));
            }
            if self.task.progress.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }
}
