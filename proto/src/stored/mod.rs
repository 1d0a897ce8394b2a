//! Between the messages of `berth.store.v1` and the model. None of them is part of an API, so each can change alone.

mod events;
mod jobs;
mod nodes;
mod points;

pub use points::PointHead;

use crate::store::v1 as store;
use crate::v1;
use berth_model::{Owner, State};
use bytes::Bytes;
use prost::Message;

/// What the controller can keep under one key.
pub trait Record: Sized {
    fn to_bytes(&self) -> Vec<u8>;

    fn from_bytes(bytes: Bytes) -> Result<Self, Damaged>;
}

#[derive(Debug, thiserror::Error)]
pub enum Damaged {
    #[error(transparent)]
    Undecodable(#[from] prost::DecodeError),
    #[error("it has no {0}")]
    Lacks(&'static str),
    #[error("it is of an earlier format, and no leader has converted it yet")]
    Unconverted,
}

/// These are the controller's own bookkeeping, and have no counterpart in the model.
macro_rules! stored_as_they_are {
    ($($message:ident),*) => {$(
        impl Record for store::$message {
            fn to_bytes(&self) -> Vec<u8> {
                self.encode_to_vec()
            }

            fn from_bytes(bytes: Bytes) -> Result<Self, Damaged> {
                Ok(Self::decode(bytes)?)
            }
        }
    )*};
}

stored_as_they_are! {
    ClusterRecord, Definition, DestinationRecord, DestinationSecrets, PurgeRecord, RemovalRecord, RequestRecord, Segment, SegmentRecord, UsageRecord, UserRecord
}

const STATES: [(State, store::State); 8] = [
    (State::Pending, store::State::Pending),
    (State::Running, store::State::Running),
    (State::Succeeded, store::State::Succeeded),
    (State::Failed, store::State::Failed),
    (State::TimedOut, store::State::TimedOut),
    (State::Cancelled, store::State::Cancelled),
    (State::Skipped, store::State::Skipped),
    (State::Lost, store::State::Lost),
];

fn store_state(state: State) -> i32 {
    STATES[state as usize].1.into()
}

/// The record that all warm-ups share has no state, and reads as pending.
pub fn read_state(stored: i32) -> State {
    STATES.into_iter().find(|(_, known)| i32::from(*known) == stored).map(|(state, _)| state).unwrap_or_default()
}

fn store_owner(owner: &Owner) -> Option<String> {
    owner.user().map(|name| name.to_string())
}

fn read_owner(user: Option<String>) -> Owner {
    user.map_or(Owner::Admin, |name| Owner::User(name.into()))
}

/// The controller only passes an environment on, so it holds one in the form in which clients and agents have it.
impl Record for v1::Environment {
    fn to_bytes(&self) -> Vec<u8> {
        use store::environment::{Limit, Variable};
        let variable = |it: v1::environment::Variable| Variable { name: it.name, value: it.value };
        let v1::Environment { variables, secrets, umask, limits, directory, links, git_commits } = self.clone();
        let variables = variables.into_iter().map(variable).collect();
        let secrets = secrets.into_iter().map(variable).collect();
        let limits = limits.into_iter().map(|it| Limit { resource: it.resource, soft: it.soft }).collect();
        store::Environment { variables, secrets, umask, limits, directory, links, git_commits }.encode_to_vec()
    }

    fn from_bytes(bytes: Bytes) -> Result<Self, Damaged> {
        use v1::environment::{Limit, Variable};
        let variable = |it: store::environment::Variable| Variable { name: it.name, value: it.value };
        let store::Environment { variables, secrets, umask, limits, directory, links, git_commits } =
            Message::decode(bytes)?;
        let variables = variables.into_iter().map(variable).collect();
        let secrets = secrets.into_iter().map(variable).collect();
        let limits = limits.into_iter().map(|it| Limit { resource: it.resource, soft: it.soft }).collect();
        Ok(v1::Environment { variables, secrets, umask, limits, directory, links, git_commits })
    }
}
