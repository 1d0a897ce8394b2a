//! What goes into the scheduler, and what comes out.

use berth_model::{
    AllocationId, AttemptId, Condition, Explanation, Inventory, JobId, Limit, NodeName, Outcome, Owner, PointId,
    Progress, Reason, Site, State, Stopping,
};
use berth_search::{Cost, Finding};
use berth_spec::Plan;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub attempt: AttemptId,
    pub allocation: AllocationId,
    /// There is one for each member. The members take the numbers that follow those of the attempt and the allocation.
    pub sites: Vec<Site>,
    /// In the warm-up of a shared server, this is the point that the server is started for.
    pub warms_for: Option<u32>,
}

/// What must be stored about a point.
#[derive(Clone, Debug, PartialEq)]
pub struct PointStatus {
    pub state: State,
    /// The attempts that counted against `retries`.
    pub failures: u32,
    /// Whether `cutoff` held for it.
    pub ends_series: bool,
}

/// What a job has besides its plan, or in place of what that says.
#[derive(Clone, Debug, Default)]
pub struct JobSettings {
    pub owner: Owner,
    /// Its priority among all users' jobs.
    pub rank: i32,
    /// Its priority among its owner's jobs.
    pub priority: i32,
    pub is_held: bool,
    pub max_parallel: Option<u32>,
    /// If it has been changed, this counts for all points.
    pub timeout: Option<Limit<Duration>>,
}

impl JobSettings {
    /// Gives those of a job of the admin's that nobody has changed.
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
    pub progress: Progress,
    /// The points that have a record, by their numbers.
    pub points: Vec<(u32, PointStatus)>,
    pub running: Vec<RunningAttempt>,
    pub warmed_nodes: Vec<NodeName>,
    /// A job of `after` that has already ended without success.
    pub failed_dependency: Option<JobId>,
}

pub struct RunningAttempt {
    pub point: u32,
    pub placement: Placement,
    pub age: Duration,
}

#[derive(Clone, Debug)]
pub struct AttemptEnd {
    pub attempt: AttemptId,
    pub outcome: Outcome,
    pub reason: Option<Explanation>,
    /// Why `cutoff` holds, if it does.
    pub cutoff: Option<String>,
    /// The position of the member that has failed first.
    pub blamed: usize,
    /// Whether the allocation lives on, with any of its servers.
    pub keeps_server: bool,
}

pub enum Input {
    /// Jobs that it depends on must have been added before, if they haven't ended.
    Add(Box<JobEntry>),
    Cancel(JobId, Option<u32>),
    Retry(JobId, Option<u32>),
    Update(JobId, JobSettings),
    /// The store says that a point which has yet to end has failed there before.
    FailedOn(PointId, Site),
    /// For a search: what the point's last attempt has shown, and what it has cost unless it was reused.
    Measured(PointId, Finding, Option<Cost>),
    /// The store says that the allocation is being stopped for that job.
    Preempted(AllocationId, JobId),
    /// The most GPUs that a user may hold.
    Cap(Owner, Option<u32>),
    /// The store says that the user has had this many decayed GPU-seconds.
    Used(Owner, f64),
    /// Adds or updates a node, which counts as unreachable until its conditions arrive.
    Inventory(NodeName, Arc<Inventory>),
    /// There is one for each GPU of the inventory.
    Conditions(NodeName, Vec<Condition>),
    /// For each GPU, the memory that others have there. A busy one takes shares only if it has a value.
    Taken(NodeName, Vec<Option<u64>>),
    Unreachable(NodeName),
    /// It is `None` once the node takes work again.
    Closed(NodeName, Option<Closure>),
    /// Its allocations must have ended.
    RemoveNode(NodeName),
    ServerReady(AllocationId),
    AttemptEnded(AttemptEnd),
    /// It is for one member. In a group, that may come while the attempt of the others goes on.
    Released(AllocationId),
}

/// Why a node takes no new work.
#[derive(Clone, Debug, PartialEq)]
pub enum Closure {
    Draining,
    /// The agent's own words complete "node a …".
    Obstacle(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Start(PointId, Placement),
    /// The allocation must end: its attempt, if it has one, and its server.
    Stop(NodeName, AllocationId),
    PointChanged(PointId, PointStatus, Option<Reason>),
    JobChanged(JobId, Progress),
    /// The scheduler has forgotten the job.
    JobEnded(JobId, State, Progress),
}

/// One member of an allocation, under the numbers by which its agent knows it.
#[derive(Clone, Debug)]
pub struct AllocationInfo {
    pub allocation: AllocationId,
    pub site: Site,
    pub attempt: Option<AttemptId>,
    pub point: PointId,
    pub stopping: Option<Stopping>,
    /// Whether it has reserved GPUs only because its timeout ends it in time.
    pub fills_in: bool,
    /// If it is exclusive, this is how many GPUs its node has.
    pub node_gpus: Option<u32>,
    pub share_mib: Option<u64>,
}
