//! The gRPC services. They read the store themselves, and pass every change to the leader's task.

mod cluster;
pub(crate) mod health;
mod names;
mod outputs;
mod pages;
pub(crate) mod proxy;
mod queries;
mod read_log;
mod removal;
pub(crate) mod reuse;
mod snapshots;
pub(crate) mod submission;
mod tunnels;
pub(crate) mod views;
mod watch;

pub(crate) use outputs::has_expired;
pub(crate) use tunnels::Tunnels;

use crate::Shared;
use crate::auth::{Caller, Role};
use crate::leader::{Command, Leader, Reply};
use crate::leadership::Route;
use crate::storage::records;
use berth_proto::store::v1::JobRecord;
use berth_proto::v1;
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

#[derive(Clone)]
pub(crate) struct Service(pub Arc<Shared>);

pub(crate) type Answer<T> = Result<T, Status>;
pub(crate) type Stream<T> = ReceiverStream<Answer<T>>;

/// The sending end of a response stream. Its small buffer makes a slow reader hold up only its own call.
pub(crate) struct Sink<T>(mpsc::Sender<Answer<T>>);

impl<T> Sink<T> {
    pub(crate) async fn send(&self, message: T) -> Answer<()> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the caller has left"))
    }
}

/// Runs `produce` until it ends, or the caller leaves or loses its token.
pub(crate) fn stream<R, T: Send + 'static, F>(
    request: Request<R>,
    produce: impl FnOnce(R, Role, Sink<T>) -> F,
) -> Answer<Response<Stream<T>>>
where
    F: Future<Output = Answer<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let caller = Caller::of(&request)?;
    let producing = produce(request.into_inner(), caller.role.clone(), Sink(sender.clone()));
    tokio::spawn(async move {
        let result = tokio::select! {
            biased;
            status = caller.revoked() => Err(status),
            result = producing => result,
            () = sender.closed() => Ok(()),
        };
        if let Err(status) = result {
            let _ = sender.send(Err(status)).await;
        }
    });
    Ok(Response::new(ReceiverStream::new(receiver)))
}

pub(crate) fn store_failed(error: anyhow::Error) -> Status {
    Status::unavailable(format!("the controller can't use its store: {error:#}"))
}

fn not_leading() -> Status {
    Status::unavailable("the leader lost its place, or its store, in the middle of the call")
}

/// The caller may send the same again.
pub(crate) fn nothing_done(why: impl Into<String>) -> Status {
    let mut status = Status::unavailable(why);
    status.metadata_mut().insert(berth_proto::NOTHING_DONE, tonic::metadata::MetadataValue::from_static("1"));
    status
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

pub(crate) async fn ask<T>(leader: &mpsc::Sender<Command>, command: impl FnOnce(Reply<T>) -> Command) -> Answer<T> {
    let (reply, answer) = oneshot::channel();
    leader.send(command(reply)).await.map_err(|_| not_leading())?;
    answer.await.map_err(|_| not_leading())?
}

pub(crate) async fn inspect<T: Send + 'static>(
    leader: &mpsc::Sender<Command>,
    look: impl FnOnce(&Leader) -> T + Send + 'static,
) -> Answer<T> {
    ask(leader, |reply| Command::Inspect(Box::new(move |leader| _ = reply.send(Ok(look(leader)))))).await
}

impl Service {
    /// Only the leader knows the tokens, so without one every caller is told just that.
    pub fn gate(&self, for_agents: bool) -> impl FnMut(Request<()>) -> Answer<Request<()>> + Clone + use<> {
        let service = self.clone();
        move |request| service.leader().and_then(|_| service.0.live.access.admit(request, for_agents))
    }

    async fn own_job(&self, role: &Role, target: v1::Target) -> Answer<JobRecord> {
        let job = self.job_record(target).await?;
        role.check_owns(&job).map(|()| job)
    }

    pub(crate) fn leader(&self) -> Answer<mpsc::Sender<Command>> {
        Err(nothing_done(match &*self.0.route.borrow() {
            Route::Here(leader) => return Ok(leader.clone()),
            Route::There(address) => format!("this controller can't reach the leader at {address}"),
            Route::Nowhere(why) => format!("no controller leads: {why}"),
        }))
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Answer<T> {
        self.0.live.note_call();
        ask(&self.leader()?, command).await
    }

    async fn inspect<T: Send + 'static>(&self, look: impl FnOnce(&Leader) -> T + Send + 'static) -> Answer<T> {
        self.0.live.note_call();
        inspect(&self.leader()?, look).await
    }

    async fn job_record(&self, target: v1::Target) -> Answer<JobRecord> {
        self.0.live.note_call();
        self.leader()?;
        let record = records::get_job(&self.0.storage.db, target.job)
            .await
            .map_err(store_failed)?
            .ok_or_else(|| no_such_job(target.job))?;
        check_target(&record, target).map(|()| record)
    }
}
