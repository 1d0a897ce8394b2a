//! What `srun` needs in a Slurm script of several nodes: a way to run a command on another of them.
//!
//! It runs as part of the job, with the job's account and GPUs, and so outlasts the agents and the controller.

mod channel;
mod send;
mod serve;

use anyhow::{Context, Result, bail};
use futures_util::stream::{self, Stream, StreamExt};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use tokio::signal::unix::{SignalKind, signal};

/// It has the words that send a step, one on each line.
const SEND_VARIABLE: &str = "BERTH_STEPS_SEND";

/// The kinds of messages.
const STEP: u8 = b's';
const SIGNAL: u8 = b'k';
const OUTPUT: u8 = b'o';
const ERRORS: u8 = b'e';
const STATUS: u8 = b'x';

/// Each node has its own GPUs and directories, so only what the script has changed travels.
#[derive(Serialize, Deserialize)]
struct Step {
    words: Vec<OsString>,
    changed: Vec<(OsString, OsString)>,
    removed: Vec<OsString>,
    /// It is relative if it lies within the job's own.
    directory: PathBuf,
}

/// Gives those that a job may be stopped with. From the call on, they no longer end this process.
fn stop_signals() -> Result<impl Stream<Item = Signal> + Unpin> {
    let mut all = Vec::new();
    for kind in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2] {
        let mut signals = signal(SignalKind::from_raw(kind.as_raw()))?;
        all.push(stream::poll_fn(move |context| signals.poll_recv(context)).map(move |()| kind));
    }
    Ok(stream::select_all(all))
}

/// Becomes the script. The job's account may have no way to this binary's path, so it stays open under this process id.
fn become_script(words: &[OsString]) -> Result<u8> {
    let binary = std::fs::File::open(berth_host::OWN_BINARY)?;
    fcntl_setfd(&binary, FdFlags::empty())?;
    let pid = std::process::id();
    // In a Pod the binary is a loader, whose own arguments come first.
    let started_as = std::fs::read("/proc/self/cmdline")?;
    let started_as = String::from_utf8_lossy(&started_as);
    let of_loader = started_as.split('\0').skip(1).take_while(|word| *word != berth_spec::STEPS_COMMAND);
    let (path, pid) = (format!("/proc/{pid}/fd/{}", binary.as_raw_fd()), pid.to_string());
    let send = [path.as_str()].into_iter().chain(of_loader).chain([berth_spec::STEPS_COMMAND, "send", &pid]);
    let (program, arguments) = words.split_first().context("there is no script")?;
    let error =
        std::process::Command::new(program).args(arguments).env(SEND_VARIABLE, Vec::from_iter(send).join("\n")).exec();
    Err(error).with_context(|| format!("can't run {}", program.display()))
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match &arguments[..] {
        [role, words @ ..] if role == "script" => become_script(words),
        [role] if role == "serve" => runtime()?.block_on(serve::serve()),
        [role, script, address, words @ ..] if role == "send" => {
            let address = address.to_string_lossy();
            let sent = runtime()?.block_on(send::send(&script.to_string_lossy(), &address, words));
            sent.with_context(|| format!("srun: the step at {address} is lost"))
        }
        _ => bail!("this command is only for Berth's own use"),
    }
}
