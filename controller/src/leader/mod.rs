//! The state, and all that changes it. A step takes the commands that are waiting, lets the scheduler decide, commits
//! once, and only then answers clients and tells agents. After any error the leader must be loaded anew.
//!
//! It reads no clock and knows no network, so the simulation drives it as the controller does. Once it is loaded, it
//! waits for the store alone: what may be in the object store comes with the command.

mod admin;
mod admission;
mod attempts;
mod batch;
pub(crate) mod convert;
mod fencing;
mod jobs;
mod listing;
pub(crate) mod live;
mod load;
mod nodes;
mod observation;
pub(crate) mod orders;
mod overview;
mod removal;
mod rivals;
pub(crate) mod slurm;
mod updates;
mod users;
mod verdicts;

pub use jobs::{NewJob, Retry};
pub use nodes::Session;
pub(crate) use observation::{Backlog, Census, JobName, Milestone, Reached};

use crate::auth::Role;
use crate::shared_values::SharedValues;
use crate::storage::Storage;
use crate::storage::cold::Move;
use crate::storage::kv::{Term, Unit};
use anyhow::Result;
use batch::Batch;
use berth_proto::store::v1::{ClusterRecord, JobRecord, PointRecord, UsageRecord, UserRecord};
use berth_proto::v1;
use berth_scheduler::{AttemptId, Event, JobId, NodeName, Owner, PointId, Scheduler};
use berth_spec::Plan;
use live::Live;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tonic::Status;

pub type Reply<T> = oneshot::Sender<Result<T, Status>>;

/// The text is a request's key, which makes it safe to send twice.
pub enum Command {
    Submit(Box<NewJob>, Reply<v1::SubmitResponse>),
    /// This and `Update` know only live jobs. The caller finds out whether any other exists.
    Cancel(Role, v1::Target, Reply<v1::CancelResponse>),
    Update(Role, v1::UpdateJobRequest, Reply<v1::UpdateJobResponse>),
    Retry(Box<Retry>, Reply<v1::RetryResponse>),
    /// The caller may remove them.
    RemoveJobs(Vec<JobRecord>, String, Reply<()>),
    /// Raises the generation of blobs and, if true, that of snapshots.
    NextGeneration(bool, Reply<()>),
    ChangeUser(v1::ChangeUserRequest, Reply<v1::ChangeUserResponse>),
    /// Replaces the token of the admin or the agents, and is answered with the new one.
    RotateToken(Role, String, Reply<String>),
    Drain(v1::DrainRequest, Reply<v1::Node>),
    RemoveNode(v1::RemoveNodeRequest, Reply<v1::RemoveNodeResponse>),
    MoveOut(Move, Reply<()>),
    /// Is answered only if this controller still leads.
    Confirm(Reply<()>),
    /// Housekeeping's, to records that the leader doesn't hold.
    Write(Vec<Unit>, Reply<()>),
    /// Reads the state as the last commit left it.
    Inspect(Box<dyn FnOnce(&Leader) + Send>),
    Connect(v1::Hello, Session, Reply<()>),
    Report(NodeName, u64, v1::report::Kind),
    Disconnect(NodeName, u64),
}

#[derive(Clone, Copy)]
pub struct Now {
    /// On a clock that never jumps. Every decision goes by this.
    pub since_election: Duration,
    /// Only for records that people read.
    pub unix_ms: u64,
}

pub struct Leader {
    storage: Arc<Storage>,
    live: Arc<Live>,
    term: Box<dyn Term>,
    now: Now,
    cluster: ClusterRecord,
    scheduler: Scheduler,
    jobs: BTreeMap<JobId, Box<LiveJob>>,
    nodes: BTreeMap<NodeName, nodes::NodeEntry>,
    running: HashMap<AttemptId, PointId>,
    /// Of the running attempts that may read metrics from where others can write.
    stakes: BTreeMap<AttemptId, rivals::Stake>,
    users: BTreeMap<Owner, UserRecord>,
    usage: BTreeMap<Owner, UsageRecord>,
    leases: fencing::Leases,
    /// By blob name, so that a thousand jobs from one shell hold one copy.
    environments: SharedValues<String, v1::Environment>,
    batch: Batch,
    /// Of the last step.
    pub(crate) milestones: Vec<Milestone>,
}

struct LiveJob {
    record: JobRecord,
    plan: Arc<Plan>,
    environment: Arc<v1::Environment>,
    /// The records that may still change. Those of ended points are only in the store.
    points: HashMap<u32, PointRecord>,
}

impl Leader {
    /// `now` must have been read after the commands arrived.
    pub async fn step(&mut self, commands: Vec<Command>, now: Now) -> Result<()> {
        self.now = now;
        self.milestones.clear();
        let (waiting, mut inspections) = (commands.len(), Vec::new());
        for command in commands {
            match command {
                Command::Inspect(inspect) => inspections.push(inspect),
                command => self.obey(command).await?,
            }
        }
        if waiting == 0
            || inspections.len() < waiting
            || self.next_deadline().is_some_and(|at| at <= now.since_election)
        {
            self.give_up_on_silent_allocations();
            self.finish_batch().await?;
        }
        inspections.into_iter().for_each(|inspect| inspect(self));
        Ok(())
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(job, reply) => {
                let answer = self.submit(*job).await;
                self.batch.reply(reply, answer)
            }
            Command::Cancel(role, target, reply) => {
                let answer = self.cancel(&role, target);
                self.batch.reply(reply, answer)
            }
            Command::Retry(retry, reply) => {
                let answer = self.retry(*retry).await;
                self.batch.reply(reply, answer)
            }
            Command::RemoveJobs(jobs, key, reply) => self.remove_jobs(jobs, key, reply).await?,
            Command::NextGeneration(of_snapshots, reply) => {
                self.next_generation(of_snapshots);
                self.batch.reply(reply, Ok(()))
            }
            Command::Update(role, request, reply) => {
                let answer = self.update(&role, request);
                self.batch.reply(reply, answer)
            }
            Command::ChangeUser(request, reply) => {
                let answer = self.change_user(request).await;
                self.batch.reply(reply, answer)
            }
            Command::RotateToken(whose, key, reply) => {
                let answer = self.rotate_token(whose, key).await;
                self.batch.reply(reply, answer)
            }
            Command::Drain(request, reply) => {
                let answer = self.drain(request);
                self.batch.reply(reply, answer)
            }
            Command::RemoveNode(request, reply) => {
                let answer = self.remove_node(request).await;
                self.batch.reply(reply, answer)
            }
            Command::MoveOut(moved, reply) => {
                self.batch.first.extend(moved.writes(&self.storage.db).await?);
                self.batch.reply(reply, Ok(()))
            }
            Command::Confirm(reply) => self.batch.reply(reply, Ok(())),
            Command::Write(units, reply) => {
                self.batch.first.extend(units);
                self.batch.reply(reply, Ok(()))
            }
            Command::Connect(hello, session, reply) => {
                let answer = self.admit(&hello, session.id);
                if answer.is_ok() {
                    self.connect(hello, session)?;
                }
                self.batch.reply(reply, answer)
            }
            Command::Report(node, session, report) => self.report(&node, session, report),
            Command::Disconnect(node, session) => self.disconnect(&node, session),
            Command::Inspect(_) => {}
        }
        Ok(())
    }

    /// When to step again even if no command has come.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.scheduler.next_deadline().into_iter().chain(self.leases.next_expiry()).min()
    }

    /// Resolves when another controller may have taken over.
    pub async fn deposed(&self) {
        self.term.lost().await
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    fn apply(&mut self, event: Event) {
        self.scheduler.apply(event, self.now.since_election);
    }
}
