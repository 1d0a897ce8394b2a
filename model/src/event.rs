//! The log of what has happened, to which each commit appends.
//!
//! It outlives `ctl rm`, so an event holds nothing that a job's user wrote: only ids, names of users and nodes, and sums.

use crate::{AttemptId, JobId, NodeName, Owner, Place, PointId, State, Target};
use std::fmt;
use std::ops::Range;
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
    PolicyChanged,
    DestinationAdded(Arc<str>),
    DestinationRemoved(Arc<str>),
    IdleWarned(JobId),
    /// A node is unreachable, or a GPU unhealthy, for this cause.
    Faulted(Place, String),
    Recovered(Place),
    /// It lands with what it tells of, so that no notification is lost.
    MessageDue {
        to: Arc<str>,
        news: News,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum News {
    JobEnded(JobId, State),
    JobIdles(JobId),
    Test,
}

/// What an attempt has cost, and whom.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub owner: Owner,
    pub gpu_seconds: f64,
    pub energy_j: Option<f64>,
    pub period_ms: Range<u64>,
}

impl Usage {
    /// Gives the part that falls within the period, as if it had been even over its time.
    pub fn within(&self, period_ms: &Range<u64>) -> Option<Usage> {
        let common = self.period_ms.start.max(period_ms.start)..self.period_ms.end.min(period_ms.end);
        let share = (common.end.checked_sub(common.start).filter(|ms| *ms > 0)? as f64)
            / (self.period_ms.end - self.period_ms.start) as f64;
        Some(Usage {
            owner: self.owner.clone(),
            gpu_seconds: self.gpu_seconds * share,
            energy_j: self.energy_j.map(|joules| joules * share),
            period_ms: common,
        })
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Actor::Controller => f.write_str("the controller"),
            Actor::Person(who) => who.fmt(f),
            Actor::Node(node) => write!(f, "node {node}"),
        }
    }
}

impl Action {
    /// Gives its kind and its subject, as `ctl events` shows them. What only serves Berth itself has none.
    pub fn in_words(&self) -> Option<(&'static str, String)> {
        let job = |id: &dyn fmt::Display| format!("job {id}");
        let user = |name: &dyn fmt::Display| format!("user {name}");
        Some(match self {
            Action::Submitted(id) => ("submitted", job(id)),
            Action::Updated(id) => ("updated", job(id)),
            Action::Cancelled(target) => ("cancelled", job(target)),
            Action::Retried(target) => ("retried", job(target)),
            Action::Removed(id) => ("removed", job(id)),
            Action::AttemptBegan(point, _) => ("attempt_began", job(point)),
            Action::AttemptEnded { point, state: State::Pending, .. } => ("attempt_declined", job(point)),
            Action::AttemptEnded { point, .. } => ("attempt_ended", job(point)),
            Action::JobEnded(id, _) => ("ended", job(id)),
            Action::IdleWarned(id) => ("idle_warned", job(id)),
            Action::UserAdded(name) => ("user_added", user(name)),
            Action::UserUpdated(name) => ("user_updated", user(name)),
            Action::UserRemoved(name) => ("user_removed", user(name)),
            Action::TokenRotated(whose) => ("token_rotated", user(whose)),
            Action::JoinTokenRotated => ("token_rotated", "the join token".to_owned()),
            Action::NodeJoined(node) => ("node_joined", format!("node {node}")),
            Action::NodeRemoved(node) => ("node_removed", format!("node {node}")),
            Action::Drained(place) => ("drained", place.to_string()),
            Action::Undrained(place) => ("undrained", place.to_string()),
            Action::Faulted(place, _) => ("faulted", place.to_string()),
            Action::Recovered(place) => ("recovered", place.to_string()),
            Action::PolicyChanged => ("policy_changed", "the cluster".to_owned()),
            Action::DestinationAdded(name) => ("destination_added", format!("destination {name}")),
            Action::DestinationRemoved(name) => ("destination_removed", format!("destination {name}")),
            Action::MessageDue { .. } => return None,
        })
    }

    pub fn detail(&self) -> Option<&str> {
        match self {
            Action::AttemptEnded { state, .. } | Action::JobEnded(_, state) if state.has_ended() => Some(state.word()),
            Action::Faulted(_, why) => Some(why),
            _ => None,
        }
    }
}

#[test]
fn an_attempt_across_the_end_of_a_period_is_divided_between_the_two() {
    let usage = Usage { gpu_seconds: 80.0, energy_j: Some(400.0), period_ms: 1000..41_000, ..Usage::default() };
    let within = |period| usage.within(&period).map(|part| (part.gpu_seconds, part.energy_j));
    assert_eq!(within(0..11_000), Some((20.0, Some(100.0))));
    assert_eq!(within(11_000..u64::MAX), Some((60.0, Some(300.0))));
    assert_eq!([within(0..1000), within(50_000..60_000)], [None, None]);
}
