//! What the leader's task can be asked.

use super::{Leader, Session};
use crate::auth::Role;
use crate::error::Answer;
use crate::storage::Generation;
use crate::storage::cold::Move;
use crate::storage::kv::Unit;
use crate::storage::recall::{Recalled, WholeJob};
use berth_model::{JobId, JobRecord, NodeName, Overrides, Owner, PointRecord, Target};
use berth_proto::v1;
use berth_spec::Plan;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::oneshot;

pub type Reply<T> = oneshot::Sender<Answer<T>>;

/// A request's `key` makes it safe to send twice.
pub enum Command {
    Submit(Box<NewJob>, Reply<v1::SubmitResponse>),
    /// This and `Update` know only live jobs. The caller finds out whether any other exists.
    Cancel {
        role: Role,
        target: Target,
        reply: Reply<v1::CancelResponse>,
    },
    Update {
        role: Role,
        job: JobId,
        overrides: Overrides,
        reply: Reply<()>,
    },
    Retry(Box<Retry>, Reply<v1::RetryResponse>),
    /// The caller has checked that the role may remove them.
    RemoveJobs {
        role: Role,
        jobs: Vec<JobRecord>,
        key: String,
        reply: Reply<()>,
    },
    /// Raises the generation of blobs, and perhaps that of snapshots too.
    NextGeneration {
        of_snapshots: bool,
        reply: Reply<()>,
    },
    /// From here on, an [`Owner`] is the admin who asks.
    ChangeUser(Owner, v1::ChangeUserRequest, Reply<v1::ChangeUserResponse>),
    /// Replaces the token of the admin or of the agents, and is answered with the new one.
    RotateToken {
        by: Owner,
        whose: Role,
        key: String,
        reply: Reply<String>,
    },
    Drain(Owner, v1::DrainRequest, Reply<v1::Node>),
    RemoveNode(Owner, v1::RemoveNodeRequest, Reply<v1::RemoveNodeResponse>),
    SetPolicy(Owner, v1::Policy, Reply<()>),
    ChangeDestination(Owner, v1::ChangeDestinationRequest, Reply<v1::ChangeDestinationResponse>),
    /// The destination's messages are dealt with, up to this number of events.
    NoteDelivered(Arc<str>, u64),
    /// Looks for idle GPUs, and for faults that the events haven't told of.
    Patrol,
    /// Cancels a shell whose client has gone.
    Abandon(JobId),
    MoveOut(Move, Reply<()>),
    /// It is answered only if this controller still leads.
    Confirm(Reply<()>),
    /// Housekeeping writes so to records that the leader doesn't hold.
    Write(Vec<Unit>, Reply<()>),
    /// Reads the state as the last commit left it.
    Inspect(Box<dyn FnOnce(&Leader) + Send>),
    Connect(Box<v1::Hello>, Session, Reply<()>),
    Report {
        node: NodeName,
        session: u64,
        report: Box<v1::report::Kind>,
    },
    Disconnect {
        node: NodeName,
        session: u64,
    },
}

/// A submit, checked and encrypted before it reaches the leader's task.
pub struct NewJob {
    pub key: String,
    pub record: JobRecord,
    pub plan: Arc<Plan>,
    pub environment: v1::Environment,
    pub blobs: Vec<Unit>,
    pub reused: Vec<(u32, PointRecord)>,
    pub allow_unplaceable: bool,
    pub role: Role,
    /// That of its blobs and its snapshot.
    pub generation: Generation,
    /// The jobs that it comes after.
    pub earlier: BTreeMap<JobId, Recalled>,
    /// The job whose logs and outputs `reused` shares.
    pub reused_from: Option<(JobId, Recalled)>,
}

pub struct Retry {
    pub role: Role,
    pub target: Target,
    pub key: String,
    pub job: WholeJob,
    /// The jobs that it comes after.
    pub earlier: BTreeMap<JobId, Recalled>,
}
