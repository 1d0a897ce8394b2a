//! The gRPC services. They read the store themselves, and pass every change to the leader's task.

mod agents;
mod cluster;
mod queries;
mod read_log;
mod submit;
mod watch;

use crate::leader::{Command, Leader, Reply};
use crate::{Shared, records};
use berth_proto::store::v1::JobRecord;
use berth_proto::v1;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

/// Covers a controller that has just started. A standby then sends the client on to another.
const LEADER_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Service(pub Arc<Shared>);

type Answer<T> = Result<T, Status>;
type Stream<T> = ReceiverStream<Answer<T>>;

/// The sending end of a response stream. Its small buffer makes a slow reader hold up only its own call.
struct Sink<T>(mpsc::Sender<Answer<T>>);

impl<T> Sink<T> {
    async fn send(&self, message: T) -> Answer<()> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the caller has left"))
    }
}

/// Runs `produce` until it ends or the caller leaves.
fn stream<T: Send + 'static, F>(produce: impl FnOnce(Sink<T>) -> F) -> Answer<Response<Stream<T>>>
where
    F: Future<Output = Answer<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(2);
    let producing = produce(Sink(sender.clone()));
    tokio::spawn(async move {
        let result = tokio::select! {
            result = producing => result,
            () = sender.closed() => Ok(()),
        };
        if let Err(status) = result {
            let _ = sender.send(Err(status)).await;
        }
    });
    Ok(Response::new(ReceiverStream::new(receiver)))
}

fn store_failed(error: anyhow::Error) -> Status {
    Status::unavailable(format!("the controller can't use its store: {error:#}"))
}

fn not_leading() -> Status {
    Status::unavailable("this controller isn't the leader, or can't write to its store")
}

pub(crate) fn no_such_job(id: u64) -> Status {
    Status::not_found(format!("there is no job {id}: `ctl jobs --all` lists the jobs"))
}

pub(crate) fn check_target(job: &JobRecord, target: v1::Target) -> Answer<()> {
    let total = job.points.unwrap_or_default().total();
    match target.point {
        Some(berth_spec::WARMUP_POINT) if !job.has_warmup => {
            Err(Status::not_found(format!("job {} has no warm-up, and its points count from 1", job.id)))
        }
        Some(point) if point > total => {
            Err(Status::not_found(format!("there is no point {target}: the last is {}.{total}", job.id)))
        }
        _ => Ok(()),
    }
}

impl Service {
    async fn leader(&self) -> Answer<mpsc::Sender<Command>> {
        let mut leader = self.0.leader.subscribe();
        let found = tokio::time::timeout(LEADER_PATIENCE, leader.wait_for(Option::is_some)).await;
        found.ok().and_then(Result::ok).and_then(|sender| sender.clone()).ok_or_else(not_leading)
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Answer<T> {
        self.0.live.note_call();
        let (reply, answer) = oneshot::channel();
        self.leader().await?.send(command(reply)).await.map_err(|_| not_leading())?;
        answer.await.map_err(|_| not_leading())?
    }

    async fn inspect<T: Send + 'static>(&self, look: impl FnOnce(&Leader) -> T + Send + 'static) -> Answer<T> {
        self.ask(|reply| Command::Inspect(Box::new(move |leader| _ = reply.send(Ok(look(leader)))))).await
    }

    async fn job_record(&self, target: v1::Target) -> Answer<JobRecord> {
        self.0.live.note_call();
        self.leader().await?;
        let record = records::get_job(&*self.0.store, target.job)
            .await
            .map_err(store_failed)?
            .ok_or_else(|| no_such_job(target.job))?;
        check_target(&record, target).map(|()| record)
    }
}
