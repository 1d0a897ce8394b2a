//! The log of what has happened, to which each commit appends.
//!
//! It outlives `ctl rm`, so an event holds nothing that a job's user wrote: only ids, names of users and nodes, and sums.

use crate::{AttemptId, JobId, NodeName, Owner, Place, PointId, State, Target};
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub time_ms: u64,
    pub actor: Actor,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Actor {
    Controller,
    Person(Owner),
    Node(NodeName),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Submitted(JobId),
    Updated(JobId),
    Cancelled(Target),
    Retried(Target),
    Removed(JobId),
    AttemptBegan(PointId, AttemptId),
    /// An attempt that its node declined ends as pending.
    AttemptEnded {
        point: PointId,
        attempt: AttemptId,
        state: State,
        usage: Usage,
    },
    JobEnded(JobId, State),
    UserAdded(Arc<str>),
    UserUpdated(Arc<str>),
    UserRemoved(Arc<str>),
    TokenRotated(Owner),
    JoinTokenRotated,
    NodeJoined(NodeName),
    NodeRemoved(NodeName),
    Drained(Place),
    Undrained(Place),
}

/// What an attempt has cost, and whom.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub owner: Owner,
    pub gpu_seconds: f64,
    pub energy_j: Option<f64>,
}
