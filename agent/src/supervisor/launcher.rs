//! Starts supervisors, and keeps those that are free, so that a task needn't wait for one.

use super::{Launch, SUPERVISE_COMMAND};
use berth_host::OWN_BINARY;
use parking_lot::Mutex;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

/// For the task that has just been launched: a supervisor's start competes for the CPU, and its cgroup holds up forks.
const HEAD_START: Duration = Duration::from_millis(10);
/// All but one are let go after this long without work.
const SPARE_FOR: Duration = Duration::from_secs(2);

struct Supervisor {
    socket: BufReader<UnixStream>,
    pid: u32,
}

#[derive(Default)]
struct Pool {
    /// Each since when. The one that was freed last is last.
    free: Vec<(Supervisor, Instant)>,
    is_tended: bool,
}

#[derive(Clone)]
pub struct Launcher {
    pool: Arc<Mutex<Pool>>,
    parent_cgroup: Option<PathBuf>,
}

/// The supervisor exits by itself if the socket is closed before it has a task.
fn spawn(parent_cgroup: Option<PathBuf>) -> io::Result<Supervisor> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let mut command = tokio::process::Command::new(OWN_BINARY);
    command.arg0("ctl").arg(SUPERVISE_COMMAND).args(parent_cgroup);
    for name in super::TOKENS {
        command.env_remove(name);
    }
    let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let pid = child.id().unwrap_or_default();
    tokio::spawn(async move { child.wait().await });
    ours.set_nonblocking(true)?;
    Ok(Supervisor { socket: BufReader::with_capacity(256, UnixStream::from_std(ours)?), pid })
}

impl Launcher {
    pub fn new(parent_cgroup: Option<PathBuf>) -> Launcher {
        Launcher { pool: Arc::default(), parent_cgroup }
    }

    /// Brings the free ones back to exactly one, in a while.
    pub fn tend(&self) {
        if std::mem::replace(&mut self.pool.lock().is_tended, true) {
            return;
        }
        let Launcher { pool, parent_cgroup } = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(HEAD_START).await;
                let parent_cgroup = parent_cgroup.clone();
                if pool.lock().free.is_empty()
                    && let Ok(Ok(spare)) = tokio::task::spawn_blocking(|| spawn(parent_cgroup)).await
                {
                    pool.lock().free.push((spare, Instant::now()));
                }
                let Pool { free, is_tended } = &mut *pool.lock();
                if free.len() > 1 && free[0].1.elapsed() > SPARE_FOR {
                    free.remove(0);
                }
                *is_tended = free.len() > 1;
                if !*is_tended {
                    return;
                }
            }
        });
    }

    async fn take_back(self, mut supervisor: Supervisor) {
        if supervisor.socket.read_u8().await.is_ok() {
            self.pool.lock().free.push((supervisor, Instant::now()));
            self.tend();
        }
    }

    /// Returns once the task's directory exists.
    pub async fn launch(&self, launch: &Launch) -> io::Result<()> {
        let mut message = serde_json::to_vec(launch)?;
        message.push(b'\n');
        loop {
            let spare = self.pool.lock().free.pop().map(|(supervisor, _)| supervisor);
            let was_spare = spare.is_some();
            let mut supervisor = spare.map_or_else(|| spawn(self.parent_cgroup.clone()), Ok)?;
            let mut answer = String::new();
            let Supervisor { socket, pid } = &mut supervisor;
            let ask = async {
                socket.write_all(&message).await?;
                socket.read_line(&mut answer).await
            };
            tokio::select! {
                _ = ask => {}
                never = super::watchdog::keep_running(*pid) => match never {},
            }
            tokio::spawn(self.clone().take_back(supervisor));
            self.tend();
            match answer.trim_end() {
                _ if launch.directory.exists() => return Ok(()),
                "" if was_spare => {}
                "" => return Err(io::Error::other("its supervisor died at once")),
                problem => {
                    return Err(problem
                        .parse()
                        .map_or_else(|_| io::Error::other(problem.to_owned()), io::Error::from_raw_os_error));
                }
            }
        }
    }
}
