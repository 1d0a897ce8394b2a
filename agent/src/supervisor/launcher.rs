//! Starts supervisors, and keeps a few waiting so that a task needn't wait for one.

use super::{Launch, OWN_BINARY, SUPERVISE_COMMAND};
use crate::lock;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const SPARES: usize = 2;
/// For the task that has just been launched: a supervisor's start competes for the CPU, and its cgroup holds up forks.
const HEAD_START: std::time::Duration = std::time::Duration::from_millis(5);

#[derive(Clone, Default)]
pub struct Launcher(Arc<Mutex<VecDeque<UnixStream>>>);

/// The supervisor exits by itself if the socket is closed before it has a task.
fn spawn() -> io::Result<UnixStream> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let mut command = tokio::process::Command::new(OWN_BINARY);
    command.arg0("ctl").arg(SUPERVISE_COMMAND);
    for name in super::TOKENS {
        command.env_remove(name);
    }
    let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    tokio::spawn(async move { child.wait().await });
    ours.set_nonblocking(true)?;
    UnixStream::from_std(ours)
}

impl Launcher {
    pub fn refill(&self) {
        let spares = self.0.clone();
        tokio::task::spawn_blocking(move || {
            if !lock(&spares).is_empty() {
                std::thread::sleep(HEAD_START);
            }
            while lock(&spares).len() < SPARES
                && let Ok(spare) = spawn()
            {
                lock(&spares).push_back(spare);
            }
        });
    }

    /// Returns once the task's directory exists.
    pub async fn launch(&self, launch: &Launch) -> io::Result<()> {
        let mut message = serde_json::to_vec(launch)?;
        message.push(b'\n');
        if let Some(waiting) = &launch.pod {
            return waiting.hand_over(launch, &message).await;
        }
        loop {
            let spare = lock(&self.0).pop_front();
            let was_spare = spare.is_some();
            let mut supervisor = spare.map_or_else(spawn, Ok)?;
            let mut answer = String::new();
            if supervisor.write_all(&message).await.is_ok() {
                let _ = BufReader::new(supervisor).read_line(&mut answer).await;
            }
            self.refill();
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
