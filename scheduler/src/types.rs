//! What goes into the scheduler, and what comes out.

use crate::node::{Condition, NodeInfo};
use berth_spec::Plan;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub type NodeName = Arc<str>;
/// A user's name; empty for the admin.
pub type Owner = Arc<str>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PointId {
    pub job: JobId,
    /// From 1; [`berth_spec::WARMUP_POINT`] is the warm-up.
    pub point: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId(pub u64);

/// An allocation has the number of its first attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AllocationId(pub u64);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    Running,
    Succeeded,
    Failed,
    TimedOut,
    Cancelled,
    Skipped,
    Lost,
}

impl State {
    pub fn has_ended(self) -> bool {
        !matches!(self, State::Pending | State::Running)
    }

    pub fn is_failure(self) -> bool {
        matches!(self, State::Failed | State::TimedOut | State::Lost)
    }
}

/// How many points are in each state, in the order of [`State`].
pub type Counts = [u32; 8];

/// The state of every point that hadn't started when a job was stopped. They get no records of their own.
#[derive(Clone, Debug, PartialEq)]
pub struct Halt {
    pub state: State,
    pub reason: String,
}

/// One GPU, or a whole node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub node: NodeName,
    pub gpu: Option<u32>,
}

/// What must be stored about a job, besides its points.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobProgress {
    pub counts: Counts,
    pub halt: Option<Halt>,
    /// The GPU model that the sweep keeps to.
    pub model: Option<String>,
    pub pin: Option<(NodeName, Vec<u32>)>,
    /// Where its points fail at once.
    pub suspects: Vec<Place>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub attempt: AttemptId,
    pub allocation: AllocationId,
    pub node: NodeName,
    pub gpus: Vec<u32>,
    /// In the warm-up of a shared server: the point that the server is started for.
    pub warms_for: Option<u32>,
}

/// What must be stored about a point.
#[derive(Clone, Debug, PartialEq)]
pub struct PointStatus {
    pub state: State,
    /// Attempts that counted against `retries`.
    pub failures: u32,
    /// Whether `cutoff` held for it.
    pub ends_series: bool,
}

/// What a job has besides its plan, or in place of what that says.
#[derive(Clone, Debug, Default)]
pub struct JobSettings {
    pub owner: Owner,
    /// Its priority among all users' jobs, and among its owner's.
    pub rank: i32,
    pub priority: i32,
    pub is_held: bool,
    pub max_parallel: Option<u32>,
    /// For all points, if it has been changed.
    pub timeout: Option<Option<Duration>>,
}

impl JobSettings {
    /// For a job of the admin's.
    pub fn of(plan: &Plan) -> JobSettings {
        let spec = &plan.spec;
        JobSettings {
            rank: spec.priority,
            priority: spec.priority,
            max_parallel: spec.max_parallel,
            ..JobSettings::default()
        }
    }
}

/// A job to take on: a new one, or one from the store.
pub struct JobEntry {
    pub id: JobId,
    pub plan: Arc<Plan>,
    pub settings: JobSettings,
    pub progress: JobProgress,
    /// The points that have a record.
    pub points: Vec<(u32, PointStatus)>,
    /// Each with how long it has run.
    pub running: Vec<(u32, Placement, Duration)>,
    pub warmed_nodes: Vec<NodeName>,
    /// Those of `after` that have already ended without success.
    pub failed_dependency: Option<JobId>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Succeeded,
    Failed,
    TimedOut,
    Cancelled,
    /// Its supervisor died, so its exit status is unknown.
    Lost,
    /// Its node no longer knows it, and it may still be running, so it isn't retried.
    Forgotten,
    /// The node restarted under it or was removed, which isn't the point's fault.
    NodeLost,
    /// Its node was out of contact for `requeue_after`, so it has been stopped.
    Fenced,
    ServerDidNotStart {
        timed_out: bool,
    },
    /// It never started, because its GPUs weren't free after all.
    Declined,
    /// It never started, because the node couldn't get its image or its account, or apply its settings.
    Refused,
    /// Another attempt may have written the file of its metrics, which is no fault of its GPUs.
    Contested,
}

#[derive(Clone, Debug)]
pub struct AttemptEnd {
    pub attempt: AttemptId,
    pub outcome: Outcome,
    pub reason: String,
    /// Why `cutoff` holds, if it does.
    pub cutoff: Option<String>,
    /// Whether the allocation lives on, with its server.
    pub keeps_server: bool,
}

pub enum Event {
    /// Jobs that it depends on must have been added before, if they haven't ended.
    Add(Box<JobEntry>),
    Cancel(JobId, Option<u32>),
    Retry(JobId, Option<u32>),
    Update(JobId, JobSettings),
    /// From the store: GPUs on which a point that has yet to end has failed before.
    FailedOn(PointId, NodeName, Vec<u32>),
    /// From the store: the allocation is being stopped for that job.
    Preempted(AllocationId, JobId),
    /// The most GPUs that a user may hold.
    Cap(Owner, Option<u32>),
    /// From the store: decayed GPU-seconds.
    Used(Owner, f64),
    /// Adds or updates a node, which counts as unreachable until its conditions arrive.
    Inventory(NodeName, NodeInfo),
    /// One for each GPU of the inventory.
    Conditions(NodeName, Vec<Condition>),
    Unreachable(NodeName),
    /// Why the node takes no new work, completing "node a …"; `None` once it does again.
    Closed(NodeName, Option<String>),
    /// Its allocations must have ended.
    RemoveNode(NodeName),
    ServerReady(AllocationId),
    AttemptEnded(AttemptEnd),
    Released(AllocationId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Start(PointId, Placement),
    /// End the allocation: stop its attempt, if it has one, and its server.
    Stop(NodeName, AllocationId),
    PointChanged(PointId, PointStatus, String),
    JobChanged(JobId, JobProgress),
    /// The scheduler has forgotten the job.
    JobEnded(JobId, State, JobProgress),
}

#[derive(Clone, Debug)]
pub struct AllocationInfo {
    pub allocation: AllocationId,
    pub node: NodeName,
    pub attempt: Option<AttemptId>,
    pub point: PointId,
    pub gpus: Vec<u32>,
    pub stopping: bool,
    pub preempted_by: Option<JobId>,
    /// Whether it has reserved GPUs only because its timeout ends it in time.
    pub fills_in: bool,
    /// All of the node's, if it is exclusive.
    pub node_gpus: Option<u32>,
}
