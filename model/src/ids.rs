//! A distinct type for each kind of name, so that one can't be passed for another.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::Arc;

/// The number under which a job's warm-ups run. Users see it, as in `ctl logs 3.0`.
pub const WARMUP_POINT: u32 = 0;

pub type NodeName = Arc<str>;

macro_rules! numeric_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

numeric_id!(JobId);

numeric_id! {
    /// It is unique in the cluster, and a later attempt has a higher one.
    AttemptId
}

numeric_id! {
    /// An allocation has the number of the attempt that opened it.
    AllocationId
}

impl AttemptId {
    /// Gives the number by which an agent knows the member at that position.
    pub fn of_member(self, position: usize) -> AttemptId {
        AttemptId(self.0 + position as u64)
    }
}

impl AllocationId {
    /// Gives the number by which an agent knows the member at that position.
    pub fn of_member(self, position: usize) -> AllocationId {
        AllocationId(self.0 + position as u64)
    }

    pub fn opened_by(attempt: AttemptId) -> AllocationId {
        AllocationId(attempt.0)
    }

    pub fn first_attempt(self) -> AttemptId {
        AttemptId(self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PointId {
    pub job: JobId,
    /// Points count from 1, after [`WARMUP_POINT`].
    pub point: u32,
}

impl JobId {
    pub fn point(self, point: u32) -> PointId {
        PointId { job: self, point }
    }
}

impl PointId {
    pub fn is_warmup(self) -> bool {
        self.point == WARMUP_POINT
    }
}

impl fmt::Display for PointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.point)
    }
}

/// A whole job, or one of its points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub job: JobId,
    pub point: Option<u32>,
}

impl Target {
    pub fn includes(self, point: u32) -> bool {
        self.point.is_none_or(|only| only == point)
    }
}

impl From<JobId> for Target {
    fn from(job: JobId) -> Target {
        Target { job, point: None }
    }
}

impl From<PointId> for Target {
    fn from(id: PointId) -> Target {
        Target { job: id.job, point: Some(id.point) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.point {
            Some(point) => self.job.point(point).fmt(f),
            None => self.job.fmt(f),
        }
    }
}

/// A run has a log for each attempt. A server has one for all the attempts that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LogId {
    Run(AttemptId),
    Server(AllocationId),
}

impl LogId {
    pub fn number(self) -> u64 {
        match self {
            LogId::Run(attempt) => attempt.0,
            LogId::Server(allocation) => allocation.0,
        }
    }

    /// Nodes and controllers have stored logs under this name, so it can't change.
    pub fn file_name(self) -> String {
        match self {
            LogId::Run(attempt) => format!("{attempt}.run"),
            LogId::Server(allocation) => format!("{allocation}.server"),
        }
    }

    pub fn from_file_name(name: &str) -> Option<LogId> {
        let (number, task) = name.split_once('.')?;
        match task {
            "run" => Some(LogId::Run(AttemptId(number.parse().ok()?))),
            "server" => Some(LogId::Server(AllocationId(number.parse().ok()?))),
            _ => None,
        }
    }
}

/// Whose a job is, and so who is charged for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    #[default]
    Admin,
    User(Arc<str>),
}

impl Owner {
    /// The admin's name in listings, which no user can have.
    pub const ADMIN_NAME: &str = "admin";

    pub fn user(&self) -> Option<&Arc<str>> {
        match self {
            Owner::Admin => None,
            Owner::User(name) => Some(name),
        }
    }

    pub fn name(&self) -> &str {
        self.user().map_or(Owner::ADMIN_NAME, |name| name)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[test]
fn a_log_is_found_again_by_its_file_name() {
    for log in [LogId::Run(AttemptId(7)), LogId::Server(AllocationId(7))] {
        assert_eq!(LogId::from_file_name(&log.file_name()), Some(log));
    }
    assert_eq!(["7.reset", "x.run", "7.run.left"].map(LogId::from_file_name), [None; 3]);
}
