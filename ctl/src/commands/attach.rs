//! `ctl shell`, `ctl exec` and `ctl port-forward`: tunnels through the controller to a running job.

use crate::cluster;
use crate::commands::{submit, wait};
use crate::output::{self, note};
use anyhow::{Context, Result, bail};
use berth_client::Id;
use berth_client::{Api, Client};
use berth_proto::SHELL_TIMEOUT;
use berth_proto::v1::{self, AttachRequest, Target, frame::Kind, opening};
use bytes::Bytes;
use clap::Args;
use crossterm::terminal::{disable_raw_mode, enable_raw_mode};
use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustix::termios;
use std::io::{IsTerminal, Write};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Stdin};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

const CHUNK_BYTES: usize = 64 << 10;
/// A controller that hears no goodbye cancels the shell a little later.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct ExecFlags {
    /// A running job, or a point such as 12.7
    id: Id,
    #[command(flatten)]
    member: Member,
    /// It gets the job's GPUs, variables, directory and container, and ends with the job
    #[arg(trailing_var_arg = true, required = true, value_name = "CMD ARG")]
    command: Vec<String>,
}

#[derive(Args)]
pub struct PortFlags {
    /// A running job, or a point such as 12.7
    id: Id,
    /// The port here [default: a free one]. It leads to the job's $BERTH_PORT or, if nothing listens there, to the
    /// same port on the node. LOCAL:REMOTE names both
    #[arg(value_name = "PORT", value_parser = ports)]
    ports: Option<(u16, Option<u16>)>,
    #[command(flatten)]
    member: Member,
}

#[derive(Args, Default)]
struct Member {
    /// On this one of the job's nodes, from 0
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Beside this one of its `servers`
    #[arg(long, value_name = "NAME")]
    server: Option<String>,
}

fn ports(text: &str) -> Result<(u16, Option<u16>), &'static str> {
    let (local, remote) = text.split_once(':').map_or((text, None), |(local, remote)| (local, Some(remote)));
    local.parse().ok().zip(remote.map(str::parse).transpose().ok()).ok_or("write a port such as 8000, or LOCAL:REMOTE")
}

struct Tunnel {
    to_job: mpsc::Sender<AttachRequest>,
    from_job: Streaming<v1::Frame>,
}

/// Puts the terminal back when it is dropped.
struct RawTerminal;

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = disable_raw_mode();
    }
}

fn window() -> Option<v1::WindowSize> {
    let size = termios::tcgetwinsize(std::io::stdin()).ok().filter(|_| std::io::stdout().is_terminal())?;
    Some(v1::WindowSize { rows: size.ws_row.into(), columns: size.ws_col.into() })
}

async fn send(to_job: &mpsc::Sender<AttachRequest>, kind: Kind) {
    let _ = to_job.send(AttachRequest { frame: Some(kind.into()), ..Default::default() }).await;
}

async fn send_all(mut source: impl AsyncRead + Unpin, to_job: &mpsc::Sender<AttachRequest>) {
    let mut buffer = vec![0; CHUNK_BYTES];
    while let Ok(length @ 1..) = source.read(&mut buffer).await {
        send(to_job, Kind::Data(Bytes::copy_from_slice(&buffer[..length]))).await;
    }
    send(to_job, Kind::End(true)).await;
}

#[derive(Debug, thiserror::Error)]
#[error("lost the connection to the job: a controller or its node's agent has stopped, or the network has failed")]
struct Disconnected;

/// Gives the exit status, or `None` at the end of a connection.
async fn take_all(from_job: &mut Streaming<v1::Frame>, mut sink: impl AsyncWrite + Unpin) -> Result<Option<i32>> {
    loop {
        let frame = match from_job.message().await {
            Err(status) if status.code() == tonic::Code::Unauthenticated => bail!("{}", status.message()),
            frame => frame.ok().flatten(),
        };
        match frame.ok_or(Disconnected)?.kind {
            Some(Kind::Data(data)) => sink.write_all(&data).await.and(sink.flush().await)?,
            Some(Kind::Errors(data)) => std::io::stderr().write_all(&data)?,
            Some(Kind::End(_)) => return Ok(sink.shutdown().await.ok().and(None)),
            Some(Kind::ExitCode(status)) => return Ok(Some(status)),
            Some(Kind::Failure(reason)) => bail!(reason),
            _ => {}
        }
    }
}

impl Tunnel {
    async fn open(client: &Client, target: Target, member: &Member, opening: v1::Opening) -> Result<Tunnel> {
        let is_a_shell = matches!(opening.kind, Some(opening::Kind::Main(_)));
        let open = async |mut api: Api| {
            let (to_job, requests) = mpsc::channel(2);
            let (rank, server) = (member.rank, member.server.clone().unwrap_or_default());
            to_job
                .send(AttachRequest { target: Some(target), opening: Some(opening.clone()), frame: None, rank, server })
                .await?;
            let mut from_job = api.attach(ReceiverStream::new(requests)).await?.into_inner();
            match from_job.message().await?.and_then(|first| first.kind) {
                Some(Kind::Opened(_)) => Ok(Tunnel { to_job, from_job }),
                Some(Kind::Failure(reason)) => bail!(reason),
                _ => bail!("job {target} has ended"),
            }
        };
        if is_a_shell { client.follow(open).await } else { client.call(open).await }
    }

    async fn open_command(client: &Client, target: Target, member: &Member, kind: opening::Kind) -> Result<Tunnel> {
        let term = window().and_then(|_| std::env::var("TERM").ok()).unwrap_or_default();
        Tunnel::open(client, target, member, v1::Opening { kind: Some(kind), window: window(), term }).await
    }

    /// Joins it to this process's own streams, and gives the exit status.
    async fn converse(mut self, input: &mut Stdin) -> Result<u8> {
        let mut resizes = signal(SignalKind::window_change())?;
        let _raw = window().map(|_| enable_raw_mode().map(|()| RawTerminal)).transpose()?;
        let follow_window = async {
            while let Some(window) = window() {
                send(&self.to_job, Kind::Resize(window)).await;
                resizes.recv().await;
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            status = take_all(&mut self.from_job, tokio::io::stdout()) => Ok(status?.map_or(1, |status| status as u8)),
            _ = async { tokio::join!(send_all(input, &self.to_job), follow_window) } => Ok(1),
        }
    }
}

/// Listens from the call on. The future gives the exit status for the signal that has come.
fn interruption() -> Result<impl Future<Output = u8>> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = hangup.recv() => 129,
            _ = interrupt.recv() => 130,
            _ = terminate.recv() => 143,
        }
    })
}

/// Gives the shell's exit status, through any restart of a controller or of its agent.
async fn attend(client: &Client, target: Target) -> Result<u8> {
    // Even the first call may be repeated, and find its predecessor still there.
    let first = Member::default();
    let open = || Tunnel::open_command(client, target, &first, opening::Kind::Main(opening::Main { again: true }));
    let mut tunnel = tokio::select! {
        opened = open() => opened?,
        Err(error) = wait::show_waits(client, target) => return Err(error),
    };
    let mut input = tokio::io::stdin();
    loop {
        match tunnel.converse(&mut input).await {
            Err(error) if error.is::<Disconnected>() => {
                note("\nlost the connection; the shell lives on for ten minutes")
            }
            result => return result,
        }
        tunnel = timeout(SHELL_TIMEOUT, open()).await.map_err(|_| Disconnected)??;
        note("attached again; what was on its way at that moment may be missing");
    }
}

pub async fn shell(flags: submit::ShellFlags) -> Result<u8> {
    let (client, target, _) = submit::queue(&flags.try_into()?, true).await?;
    let cancel = || timeout(GOODBYE_TIMEOUT, client.call(async |mut api| Ok(api.cancel(target).await?)));
    let interrupted = interruption()?;
    let attended = tokio::select! {
        attended = attend(&client, target) => attended,
        status = interrupted => {
            let _ = cancel().await;
            return Ok(status);
        }
    };
    let status = match attended {
        Ok(status) => status,
        Err(error) => match client.job(target.job, false).await {
            Ok(job) if job.state().has_ended() => {
                if job.attempts.last().is_some_and(|attempt| attempt.exit_code.is_some()) {
                    note("the shell ended while it was out of reach, so what it printed last is missing");
                }
                return Ok(wait::conclude(target, &v1::JobUpdate { job: Some(job), points: Vec::new() }));
            }
            _ => {
                let _ = cancel().await;
                return Err(error);
            }
        },
    };
    // So that the GPUs are free when this returns, and a shell that was stopped says why.
    let end = client.watch(target, false, |_| Ok(())).await?;
    let was_stopped = end.job.as_ref().is_some_and(|job| {
        job.state() == v1::State::TimedOut || job.attempts.last().is_some_and(|attempt| attempt.ran_out_of_memory)
    });
    Ok(if was_stopped { wait::conclude(target, &end) } else { status })
}

impl ExecFlags {
    pub fn new(id: Id, command: Vec<String>) -> ExecFlags {
        ExecFlags { id, member: Member::default(), command }
    }
}

/// Runs a command beside the job, with no input and no terminal. Its errors go to standard error.
pub async fn output_of(client: &Client, target: Target, words: Vec<String>) -> Result<String> {
    let opening = v1::Opening { kind: Some(opening::Kind::Exec(opening::Exec { words })), ..Default::default() };
    let mut tunnel = Tunnel::open(client, target, &Member::default(), opening).await?;
    send(&tunnel.to_job, Kind::End(true)).await;
    let mut printed = Vec::new();
    if take_all(&mut tunnel.from_job, &mut printed).await? != Some(0) {
        bail!("job {target} can't be entered in this way");
    }
    Ok(String::from_utf8_lossy(&printed).into_owned())
}

pub async fn exec(ExecFlags { id, member, command }: ExecFlags) -> Result<u8> {
    let (client, id) = cluster::find(&id).await?;
    let kind = opening::Kind::Exec(opening::Exec { words: command });
    let tunnel = Tunnel::open_command(&client, id, &member, kind).await?;
    let mut input = tokio::io::stdin();
    tokio::select! {
        status = interruption()? => Ok(status),
        status = tunnel.converse(&mut input) => status,
    }
}

async fn forward(
    client: &Client,
    target: Target,
    member: &Member,
    ports: Vec<u32>,
    mut local: TcpStream,
) -> Result<()> {
    let ports = opening::Ports {
        ports,
        client_boot_id: berth_host::boot_id()?,
        client_port: local.local_addr()?.port().into(),
    };
    let opening = v1::Opening { kind: Some(opening::Kind::Ports(ports)), ..Default::default() };
    let Tunnel { to_job, mut from_job } = Tunnel::open(client, target, member, opening).await?;
    local.set_nodelay(true)?;
    let (source, sink) = local.split();
    // Either end may hang up at any time, which is no error of Berth's.
    let _ = tokio::try_join!(take_all(&mut from_job, sink), send_all(source, &to_job).map(Ok));
    // The last of what was sent must arrive before the call is dropped.
    drop(to_job);
    while let Ok(Some(_)) = from_job.message().await {}
    Ok(())
}

/// Prints the local address, and goes on until the job ends.
pub async fn port_forward(PortFlags { id, ports, member }: PortFlags) -> Result<u8> {
    let (client, id) = cluster::find(&id).await?;
    let (local, remote) = ports.unwrap_or_default();
    let remote: Vec<u32> = remote
        .map_or_else(|| [0].into_iter().chain((local > 0).then_some(local.into())).collect(), |port| vec![port.into()]);
    // This also fails for another user's job.
    if client.job(id.job, true).await?.state().has_ended() {
        bail!("job {id} has ended");
    }
    let listener = TcpListener::bind(("127.0.0.1", local)).await;
    let listener =
        listener.with_context(|| format!("can't listen on port {local} here; choose another, as in LOCAL:REMOTE"))?;
    output::line(listener.local_addr()?)?;
    note(format!("this leads to job {id} until it ends, or Ctrl-C"));
    let serve = async {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => connections.push(forward(&client, id, &member, remote.clone(), accepted?.0)),
                Some(result) = connections.next() => result.unwrap_or_else(|error| note(format!("a connection failed: {error:#}"))),
            }
        }
    };
    tokio::select! {
        failed = serve => failed,
        ended = client.watch(id, false, |_| Ok(())) => ended.map(|_| note(format!("job {id} has ended"))).map(|()| 0),
    }
}
