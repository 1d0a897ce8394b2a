//! Why a live job or point isn't getting on. It is worked out only when someone asks, and never stored.

use crate::text::{short_list, show_duration};
use crate::{Charge, JobId, NodeName, Owner, PointId};
use std::fmt;
use std::time::Duration;

/// The scheduler finds the causes for a point that hasn't started, and the leader those for one that has.
#[derive(Clone, Debug, PartialEq)]
pub enum Waiting {
    Held(JobId),
    Dependencies(Vec<JobId>),
    NodeWarmup(Vec<NodeName>),
    EarlierInSeries(PointId),
    NotChosen,
    EarlierRound,
    ServerWarmup,
    Paused {
        left: Duration,
    },
    MaxParallel(usize),
    Cap {
        owner: Owner,
        needed: Charge,
        is_exclusive: bool,
        held: Charge,
        most: u32,
    },
    Preempting {
        victim: JobId,
    },
    OtherGpus,
    SharedServer,
    /// It holds what the point needs, and what each of the nearest nodes lacks.
    NoRoom(String),
    UserRemoved(JobId),
    NodeUnreachable {
        node: NodeName,
        requeue_after: Option<Duration>,
    },
    UnhealthyGpu {
        node: NodeName,
        gpu: u32,
        why: String,
    },
    /// Its node says why its command hasn't begun.
    Delayed(String),
    ServerLoading(JobId),
    /// The members on these nodes have yet to say that they can start.
    Gathering(Vec<NodeName>),
}

impl Waiting {
    /// It follows the number of GPUs that a job counts as.
    pub const ALL_OF_A_NODE: &str = ", as `exclusive` counts all of a node's";
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Waiting::Held(job) => write!(f, "held until `ctl release {job}`"),
            Waiting::Dependencies(jobs) => write!(f, "waits for job {} to end", short_list(jobs)),
            Waiting::NodeWarmup(nodes) => write!(f, "waits for its warm-up on node {}", short_list(nodes)),
            Waiting::EarlierInSeries(point) => {
                write!(f, "waits for point {point}, which comes first in its `cutoff` series")
            }
            Waiting::NotChosen => write!(f, "the search chooses its next points by the results of those that run"),
            Waiting::EarlierRound => write!(f, "waits for the points of an earlier round to start"),
            Waiting::ServerWarmup => write!(f, "waits for the warm-up of its server"),
            Waiting::Paused { left } => {
                write!(f, "it couldn't be started, and is tried again in {}", show_duration(*left))
            }
            Waiting::MaxParallel(running) => write!(f, "`max_parallel` is {running}, and that many are running"),
            Waiting::Cap { owner, needed, is_exclusive, held, most } => {
                let note = if *is_exclusive { Waiting::ALL_OF_A_NODE } else { "" };
                write!(f, "needs {}{note}, but {owner} has {held} of the {most} allowed", needed.with_noun())
            }
            Waiting::Preempting { victim } => write!(f, "waits for job {victim}, which it has preempted, to stop"),
            Waiting::OtherGpus => write!(f, "its retry waits for other GPUs than those it failed on"),
            Waiting::SharedServer => write!(f, "waits its turn on a shared server"),
            Waiting::NoRoom(text) | Waiting::Delayed(text) => f.write_str(text),
            Waiting::UserRemoved(job) => {
                write!(f, "its user has been removed, so nothing more of it starts; `ctl cancel {job}` ends it")
            }
            Waiting::NodeUnreachable { node, requeue_after: Some(period) } => {
                let period = show_duration(*period);
                write!(f, "node {node} is unreachable; after {period}, what runs there is run elsewhere")
            }
            Waiting::NodeUnreachable { node, requeue_after: None } => {
                write!(f, "node {node} is unreachable; what runs there goes on, and reports when it is back")
            }
            Waiting::UnhealthyGpu { node, gpu, why } => write!(f, "on node {node}, GPU {gpu} is unhealthy: {why}"),
            Waiting::Gathering(nodes) => {
                write!(f, "all its members start together, once node {} is prepared", short_list(nodes))
            }
            Waiting::ServerLoading(job) => {
                write!(f, "its server isn't ready yet; `ctl logs {job} --server` shows its output")
            }
        }
    }
}
