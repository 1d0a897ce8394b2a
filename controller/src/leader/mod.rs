//! The one task that owns the state. It takes the commands that are waiting, lets the scheduler decide, commits
//! once, and only then answers clients and tells agents. After any error it starts again from the store.

mod attempts;
mod batch;
mod jobs;
mod load;
mod nodes;

pub(crate) use jobs::NewJob;
pub(crate) use load::check_store;
pub(crate) use nodes::Session;

use crate::Shared;
use crate::shared_values::SharedValues;
use crate::store::Term;
use anyhow::{Result, bail};
use batch::Batch;
use berth_proto::store::v1::{ClusterRecord, JobRecord, PointRecord};
use berth_proto::v1;
use berth_scheduler::{AttemptId, Event, JobId, NodeName, PointId, Scheduler};
use berth_spec::Plan;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tonic::Status;

/// Commands that one commit may cover. Senders wait when as many again are queued.
const BATCH_COMMANDS: usize = 1024;

pub(crate) type Reply<T> = oneshot::Sender<Result<T, Status>>;

pub(crate) enum Command {
    Submit(Box<NewJob>, Reply<v1::SubmitResponse>),
    Cancel(v1::Target, Reply<v1::CancelResponse>),
    Retry(v1::Target, String, Reply<v1::RetryResponse>),
    /// Reads the state as the last commit left it.
    Inspect(Box<dyn FnOnce(&Leader) + Send>),
    Connect(v1::Hello, Session, Reply<()>),
    Report(NodeName, u64, v1::report::Kind),
    Disconnect(NodeName, u64),
}

pub(crate) struct Leader {
    shared: Arc<Shared>,
    term: Box<dyn Term>,
    began: Instant,
    cluster: ClusterRecord,
    scheduler: Scheduler,
    jobs: HashMap<JobId, LiveJob>,
    nodes: BTreeMap<NodeName, nodes::NodeEntry>,
    running: HashMap<AttemptId, PointId>,
    /// By blob name, so that a thousand jobs from one shell hold one copy.
    environments: SharedValues<String, v1::Environment>,
    batch: Batch,
}

struct LiveJob {
    record: JobRecord,
    plan: Arc<Plan>,
    environment: Arc<v1::Environment>,
    /// The records that may still change. Those of ended points are only in the store.
    points: HashMap<u32, PointRecord>,
}

/// Ends only if the store can't be used at all.
pub(crate) async fn lead_forever(shared: Arc<Shared>) -> Result<()> {
    loop {
        let Err(error) = lead(&shared).await;
        shared.leader.send_replace(None);
        shared.live.end_watches();
        if error.is::<load::WrongStore>() {
            return Err(error);
        }
        tracing::warn!("not leading: {error:#}");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn lead(shared: &Arc<Shared>) -> Result<std::convert::Infallible> {
    let mut leader = Leader::load(shared.clone(), shared.store.lead().await?).await?;
    leader.finish_batch().await?;
    tracing::info!(jobs = leader.jobs.len(), nodes = leader.nodes.len(), "leading");
    let (sender, mut inbox) = mpsc::channel(BATCH_COMMANDS);
    shared.leader.send_replace(Some(sender));
    let mut commands = Vec::new();
    loop {
        let deadline = leader.scheduler.next_deadline().map(|deadline| leader.began + deadline);
        tokio::select! {
            _ = inbox.recv_many(&mut commands, BATCH_COMMANDS) => {}
            () = tokio::time::sleep_until(deadline.unwrap_or(leader.began)), if deadline.is_some() => {}
            () = leader.term.lost() => bail!("the leader's lease ran out"),
        }
        let mut inspections = Vec::new();
        let waiting = commands.len();
        for command in commands.drain(..) {
            match command {
                Command::Submit(job, reply) => {
                    leader.submit(*job).await.map(|answer| leader.batch.reply(reply, answer))?
                }
                Command::Cancel(target, reply) => {
                    leader.cancel(target).await.map(|answer| leader.batch.reply(reply, answer))?
                }
                Command::Retry(target, key, reply) => {
                    leader.retry(target, key).await.map(|answer| leader.batch.reply(reply, answer))?
                }
                Command::Inspect(inspect) => inspections.push(inspect),
                Command::Connect(hello, session, reply) => {
                    leader.connect(hello, session).map(|answer| leader.batch.reply(reply, answer))?
                }
                Command::Report(node, session, report) => leader.report(&node, session, report),
                Command::Disconnect(node, session) => leader.disconnect(&node, session),
            }
        }
        if waiting == 0 || inspections.len() < waiting {
            leader.finish_batch().await?;
        }
        inspections.into_iter().for_each(|inspect| inspect(&leader));
    }
}

impl Leader {
    fn apply(&mut self, event: Event) {
        self.scheduler.apply(event, self.began.elapsed());
    }
}
