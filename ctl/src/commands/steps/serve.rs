//! Runs the steps that the first node sends.

use super::channel::{self, Receiver, Sender};
use super::{ERRORS, OUTPUT, STATUS, Step, stop_signals};
use anyhow::{Context, Result};
use berth_spec::{READY_FOR_STEPS, STEPS_KEY};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::process::{Pid, Signal, kill_process_group};
use std::cell::Cell;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// For a process that the step has left behind, which would keep its output open for ever.
const LAST_WORDS: Duration = Duration::from_millis(200);
const CHUNK_BYTES: usize = 64 << 10;
const NOT_FOUND: u8 = 127;

pub async fn serve() -> Result<u8> {
    let key = std::env::var(STEPS_KEY)?;
    let port: u16 = std::env::var("BERTH_PORT")?.parse()?;
    let anywhere = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
    let listener = TcpListener::bind(&anywhere[..]).await?;
    let mut signals = stop_signals()?;
    println!("{READY_FOR_STEPS}");

    let is_stopping = Cell::new(false);
    let mut steps = FuturesUnordered::new();
    // The steps get the stop signal too, and have their grace to save their work.
    while !(is_stopping.get() && steps.is_empty()) {
        tokio::select! {
            accepted = listener.accept(), if !is_stopping.get() => {
                steps.extend(accepted.map(|(stream, _)| run_step(stream, &key, &is_stopping)));
            }
            Some(_) = steps.next() => {}
            _ = signals.next() => is_stopping.set(true),
        }
    }
    Ok(0)
}

fn spawn(step: &Step) -> Result<Child> {
    let (program, arguments) = step.words.split_first().context("the step has no command")?;
    let directory =
        step.directory.canonicalize().with_context(|| format!("can't enter {}", step.directory.display()))?;
    let mut command = Command::new(program);
    for name in &step.removed {
        command.env_remove(name);
    }
    command.args(arguments).envs(step.changed.iter().cloned()).env_remove(STEPS_KEY).env("PWD", &directory);
    command.current_dir(directory).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    command.spawn().with_context(|| format!("can't run {}", program.display()))
}

async fn pass_on(mut source: impl AsyncRead + Unpin, kind: u8, sender: &Mutex<Sender>, has_exited: &Cell<bool>) {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let had_exited = has_exited.get();
        match timeout(LAST_WORDS, source.read(&mut buffer)).await {
            Ok(Ok(length @ 1..)) => _ = sender.lock().await.send(kind, &buffer[..length]).await,
            Err(_) if !had_exited => {}
            _ => return,
        }
    }
}

/// A step whose sender has gone is stopped.
async fn obey_signals(mut receiver: Receiver, group: Pid, is_stopping: &Cell<bool>) {
    while let Ok((_, number)) = receiver.receive().await {
        if let Some(signal) = number.first().and_then(|number| Signal::from_named_raw((*number).into()))
            && !is_stopping.get()
        {
            let _ = kill_process_group(group, signal);
        }
    }
    let _ = kill_process_group(group, Signal::TERM);
    std::future::pending().await
}

async fn run_step(stream: TcpStream, key: &str, is_stopping: &Cell<bool>) -> Result<()> {
    let request = async {
        let (mut receiver, sender) = channel::open(stream, key.as_bytes()).await?;
        let step: Step = serde_json::from_slice(&receiver.receive().await?.1)?;
        anyhow::Ok((receiver, sender, step))
    };
    let (receiver, mut sender, step) = timeout(REQUEST_TIMEOUT, request).await??;
    let mut child = match spawn(&step) {
        Ok(child) => child,
        Err(error) => {
            let node = std::env::var("BERTH_NODE").unwrap_or_default();
            sender.send(ERRORS, format!("srun: on node {node}, {error:#}\n").as_bytes()).await?;
            return sender.send(STATUS, &[NOT_FOUND]).await;
        }
    };
    let group = child.id().and_then(|pid| Pid::from_raw(pid as i32)).context("the step has no process")?;
    let (output, errors) = child.stdout.take().zip(child.stderr.take()).context("the step has no pipes")?;
    let (sender, has_exited) = (Mutex::new(sender), Cell::new(false));
    let wait = async {
        let status = tokio::select! {
            status = child.wait() => status.ok(),
            () = obey_signals(receiver, group, is_stopping) => None,
        };
        has_exited.set(true);
        status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal))).unwrap_or(1) as u8
    };
    let (status, (), ()) = tokio::join!(
        wait,
        pass_on(output, OUTPUT, &sender, &has_exited),
        pass_on(errors, ERRORS, &sender, &has_exited)
    );
    sender.into_inner().send(STATUS, &[status]).await
}
