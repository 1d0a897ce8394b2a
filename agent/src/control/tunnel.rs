//! A connection that the agent dials back when a user wants one: to a command's streams, or to a port.

use crate::host::console::{self, Console};
use crate::supervisor::{End, Exit, Task};
use anyhow::{Context, Result};
use berth_client::Dialer;
use berth_proto::v1::{self, agents_client::AgentsClient, frame::Kind};
use bytes::Bytes;
use std::os::fd::OwnedFd;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

const CHUNK_BYTES: usize = 64 << 10;
/// For a daemon that a command has handed its output to, which would keep it open for ever.
const LAST_WORDS: Duration = Duration::from_millis(200);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Tunnel {
    from_user: Streaming<v1::Frame>,
    to_user: mpsc::Sender<v1::Frame>,
}

async fn send(to_user: &mpsc::Sender<v1::Frame>, kind: Kind) -> Option<()> {
    to_user.send(kind.into()).await.ok()
}

async fn after_last_words(task: Option<&Task>) -> Option<()> {
    task?.exit().await;
    tokio::time::sleep(LAST_WORDS).await;
    Some(())
}

/// Until the source ends, or is silent once the task has ended.
async fn send_all(
    mut source: impl AsyncRead + Unpin,
    kind: fn(Bytes) -> Kind,
    to_user: &mpsc::Sender<v1::Frame>,
    task: Option<&Task>,
) {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let read = tokio::select! {
            read = source.read(&mut buffer) => read,
            Some(()) = after_last_words(task) => return,
        };
        let Ok(length @ 1..) = read else { return };
        if send(to_user, kind(Bytes::copy_from_slice(&buffer[..length]))).await.is_none() {
            return;
        }
    }
}

/// Until the user has gone.
async fn take_all(
    from_user: &mut Streaming<v1::Frame>,
    sink: &mut Option<impl AsyncWrite + Unpin>,
    terminal: Option<&OwnedFd>,
    on_end: impl Fn(),
) {
    while let Ok(Some(frame)) = from_user.message().await {
        match (frame.kind, &mut *sink) {
            (Some(Kind::Data(data)), Some(open)) => drop(open.write_all(&data).await),
            (Some(Kind::End(_)), Some(open)) if terminal.is_none() => {
                let _ = open.shutdown().await;
                *sink = None;
                on_end();
            }
            (Some(Kind::Resize(window)), _) if let Some(terminal) = &terminal => console::resize(terminal, window),
            _ => {}
        }
    }
}

impl Tunnel {
    /// On a connection of its own, so that one which stalls holds up no other.
    pub async fn dial(mut dialer: Dialer, name: String) -> Result<Tunnel> {
        let (to_user, frames) = mpsc::channel(2);
        send(&to_user, Kind::Tunnel(name)).await.context("no room")?;
        let from_user = AgentsClient::new(dialer.dial().await?).tunnel(ReceiverStream::new(frames)).await?.into_inner();
        Ok(Tunnel { from_user, to_user })
    }

    pub async fn closed(&self) {
        self.to_user.closed().await
    }

    /// Dropping the call would discard what is still on its way.
    async fn finish(mut self, last: Kind) {
        send(&self.to_user, last).await;
        drop(self.to_user);
        let _ =
            tokio::time::timeout(FLUSH_TIMEOUT, async { while let Ok(Some(_)) = self.from_user.message().await {} })
                .await;
    }

    pub async fn fail(self, reason: String) {
        self.finish(Kind::Failure(reason)).await
    }

    pub async fn lead_to_port(mut self, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let (source, sink) = stream.into_split();
        let mut sink = Some(sink);
        send(&self.to_user, Kind::Opened(true)).await;
        let answer = async {
            send_all(source, Kind::Data, &self.to_user, None).await;
            send(&self.to_user, Kind::End(true)).await;
            self.to_user.closed().await
        };
        tokio::select! {
            () = answer => {}
            () = take_all(&mut self.from_user, &mut sink, None, || {}) => {}
        }
    }

    /// The task is stopped if the user goes.
    pub async fn lead_to_task(mut self, mut console: Console, task: Task) {
        console.far_ends.clear();
        let exit = self.converse(&mut console, &task, || {}).await;
        drop(console);
        match exit {
            Some(exit) => self.tell_exit(exit).await,
            None => task.stop(),
        }
    }

    /// Until the task has ended and said all, or with `None` until the user has gone.
    pub async fn converse(&mut self, console: &mut Console, task: &Task, on_end_of_input: impl Fn()) -> Option<Exit> {
        let Console { input, output, errors, terminal, .. } = console;
        send(&self.to_user, Kind::Opened(true)).await;
        let to_user = &self.to_user;
        let ended = Some(task);
        let answer = async {
            let errors = async {
                if let Some(errors) = errors {
                    send_all(errors, Kind::Errors, to_user, ended).await
                }
            };
            tokio::join!(send_all(output, Kind::Data, to_user, ended), errors, task.exit()).2
        };
        tokio::select! {
            exit = answer => Some(exit),
            () = take_all(&mut self.from_user, input, terminal.as_ref(), on_end_of_input) => None,
            () = to_user.closed() => None,
        }
    }

    pub async fn tell_exit(self, exit: Exit) {
        if let End::NotStarted { reason, exit_code: Some(_) } = &exit.end {
            send(&self.to_user, Kind::Errors(format!("error: {reason}\r\n").into())).await;
        }
        self.finish(match exit.end {
            End::Exited(status) | End::NotStarted { exit_code: Some(status), .. } => Kind::ExitCode(status),
            End::Killed(signal) => Kind::ExitCode(128 + signal),
            End::NotStarted { reason, .. } | End::Lost(reason) => Kind::Failure(reason),
            End::SupervisorDied | End::Rebooted => Kind::Failure("its supervisor was killed".to_owned()),
        })
        .await
    }
}
