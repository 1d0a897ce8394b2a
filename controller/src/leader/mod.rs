//! The state, and all that changes it. A step takes the commands that are waiting, lets the scheduler decide, commits
//! once, and only then answers clients and tells agents. After any error the leader must be loaded anew.
//!
//! It reads no clock and knows no network, so the simulation drives it as the controller does. Once it is loaded, it
//! waits for the store alone: what may be in the object store comes with the command.
//!
//! [`Jobs`], [`Nodes`] and [`Users`] each guard their own records, and note what of them must be written.
//! The handlers carry one command across them and the scheduler.

mod activity;
mod command;
mod commit;
mod destinations;
mod handle;
mod handlers;
pub(crate) mod jobs;
mod leases;
mod live;
mod load;
mod nodes;
mod policy;
mod queries;
mod requests;
pub mod submission;
mod users;

pub use command::{Command, NewJob, Reply, Retry};
pub(crate) use handle::{Inbox, LeaderHandle, Route};
pub(crate) use jobs::{JobName, Milestone, Reached};
pub use live::Live;
pub use nodes::Session;
pub(crate) use queries::{Backlog, Census};

use crate::error::Answer;
use crate::storage::Storage;
use crate::storage::kv::Term;
use anyhow::Result;
use berth_model::{Event, Reason};
use berth_proto::store::v1::ClusterRecord;
use berth_scheduler::{Input, Scheduler};
use commit::Change;
use destinations::Destinations;
use jobs::Jobs;
use leases::Leases;
use nodes::Nodes;
use requests::Requests;
use std::sync::Arc;
use std::time::Duration;
use users::Users;

#[derive(Clone, Copy)]
pub struct Now {
    /// This clock never jumps, and every decision goes by it.
    pub since_election: Duration,
    /// This one is only for records that people read.
    pub unix_ms: u64,
}

pub struct Leader {
    storage: Arc<Storage>,
    live: Arc<Live>,
    term: Box<dyn Term>,
    now: Now,
    cluster: ClusterRecord,
    scheduler: Scheduler,
    jobs: Jobs,
    nodes: Nodes,
    users: Users,
    destinations: Destinations,
    patrol: handlers::Patrol,
    leases: Leases,
    requests: Requests,
    batch: Batch,
    /// Those of the last step.
    milestones: Vec<Milestone>,
}

/// What the commands so far have left to do, besides what the parts have noted.
#[derive(Default)]
struct Batch {
    /// These are blobs and deletions, on which the rest may build.
    first: Vec<Change>,
    /// They tell of changes to the cluster's own record.
    cluster_events: Vec<Event>,
    have_tokens_changed: bool,
    replies: Vec<Box<dyn FnOnce() + Send + Sync>>,
}

impl Batch {
    fn reply<T: Send + Sync + 'static>(&mut self, reply: Reply<T>, answer: Answer<T>) {
        self.replies.push(Box::new(move || _ = reply.send(answer)));
    }
}

impl Leader {
    /// `now` must have been read after the commands arrived.
    pub async fn step(&mut self, commands: Vec<Command>, now: Now) -> Result<()> {
        self.now = now;
        self.milestones.clear();
        let is_due = self.next_deadline().is_some_and(|at| at <= now.since_election);
        let mut must_decide = commands.is_empty() || is_due;
        let mut inspections = Vec::new();
        for command in commands {
            if let Command::Inspect(inspect) = command {
                inspections.push(inspect);
            } else {
                must_decide = true;
                self.obey(command).await?;
            }
        }
        if must_decide {
            self.give_up_on_silent_allocations();
            self.give_up_on_absent_members();
            self.finish_batch().await?;
        }
        for inspect in inspections {
            inspect(self);
        }
        Ok(())
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(job, reply) => {
                let answer = self.submit(*job).await;
                self.batch.reply(reply, answer);
            }
            Command::Cancel { role, target, reply } => {
                let answer = self.cancel(&role, target);
                self.batch.reply(reply, answer);
            }
            Command::Retry(retry, reply) => {
                let answer = self.retry(*retry).await;
                self.batch.reply(reply, answer);
            }
            Command::Update { role, job, overrides, reply } => {
                let answer = self.update(&role, job, overrides);
                self.batch.reply(reply, answer);
            }
            Command::RemoveJobs { role, jobs, key, reply } => self.remove_jobs(&role, jobs, key, reply).await?,
            Command::NextGeneration { of_snapshots, reply } => {
                self.next_generation(of_snapshots);
                self.batch.reply(reply, Ok(()));
            }
            Command::ChangeUser(by, request, reply) => {
                let answer = self.change_user(by, request).await;
                self.batch.reply(reply, answer);
            }
            Command::RotateToken { by, whose, key, reply } => {
                let answer = self.rotate_token(by, whose, key).await;
                self.batch.reply(reply, answer);
            }
            Command::Drain(by, request, reply) => {
                let answer = self.drain(by, request);
                self.batch.reply(reply, answer);
            }
            Command::RemoveNode(by, request, reply) => {
                let answer = self.remove_node(by, request).await;
                self.batch.reply(reply, answer);
            }
            Command::SetPolicy(by, policy, reply) => {
                let answer = self.set_policy(by, policy);
                self.batch.reply(reply, answer);
            }
            Command::ChangeDestination(by, request, reply) => {
                let answer = self.change_destination(by, request).await;
                self.batch.reply(reply, answer);
            }
            Command::NoteDelivered(name, number) => self.destinations.note_delivered(&name, number),
            Command::Patrol => self.patrol(),
            Command::Abandon(job) => self.intervene(job.into(), Reason::Abandoned),
            Command::MoveOut(moved, reply) => {
                self.batch.first.extend(moved.writes(&self.storage.db).await?.into_iter().map(Change::from));
                self.batch.reply(reply, Ok(()));
            }
            Command::Confirm(reply) => self.batch.reply(reply, Ok(())),
            Command::Write(units, reply) => {
                self.batch.first.extend(units.into_iter().map(Change::from));
                self.batch.reply(reply, Ok(()));
            }
            Command::Connect(hello, session, reply) => {
                let answer = self.admit(&hello, session.id);
                if answer.is_ok() {
                    self.connect(*hello, session)?;
                }
                self.batch.reply(reply, answer);
            }
            Command::Report { node, session, report } => self.report(&node, session, *report),
            Command::Disconnect { node, session } => self.disconnect(&node, session),
            Command::Inspect(inspect) => inspect(self),
        }
        Ok(())
    }

    /// Says when to step again even if no command has come.
    pub fn next_deadline(&self) -> Option<Duration> {
        [self.scheduler.next_deadline(), self.leases.next_expiry(), self.deadline_of_absent_members()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Resolves when another controller may have taken over.
    pub async fn deposed(&self) {
        self.term.lost().await
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub(crate) fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub(crate) fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub(crate) fn users(&self) -> &Users {
        &self.users
    }

    pub(crate) fn destinations(&self) -> &Destinations {
        &self.destinations
    }

    pub(crate) fn milestones(&self) -> &[Milestone] {
        &self.milestones
    }

    fn apply(&mut self, input: Input) {
        self.scheduler.apply(input, self.now.since_election);
    }
}
