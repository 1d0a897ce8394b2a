//! Every way in which the controller turns a call down, with its words and its gRPC status.

use berth_model::text::show_duration;
use berth_model::{JobId, NodeName, PointId, Target};
use std::sync::Arc;
use std::time::Duration;
use tonic::{Code, Status};

pub type Answer<T> = Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the controller can't use its store: {0:#}")]
    Store(#[from] anyhow::Error),
    #[error(
        "the leader lost its place, or its store, in the middle of the call{}",
        .0.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default()
    )]
    Deposed(Option<String>),
    #[error("no controller leads: {0}")]
    NoLeader(String),
    #[error("this controller can't reach the leader at {0}")]
    LeaderOutOfReach(String),
    #[error("the data of removed jobs was deleted during the submit, and it may have shared some")]
    GenerationPassed,

    #[error("this token has been revoked")]
    Revoked,
    #[error("only the admin may do this: use the controller's admin.token")]
    AdminOnly,
    #[error("job {job} belongs to {whose}: you can only see its state")]
    NotYours { job: JobId, whose: String },
    #[error("the admin has set the {setting} of job {job}, so only the admin can raise it")]
    SetByAdmin { job: JobId, setting: &'static str },
    #[error("the admin has held job {0}, so only the admin can release it")]
    HeldByAdmin(JobId),
    #[error(
        "job {0} was let ahead of another because of its timeout or its low priority, so only the admin can raise that"
    )]
    FillsIn(JobId),
    #[error("job {by} has reserved the GPUs of job {job}, so only the admin can extend its timeout")]
    Awaited { job: JobId, by: JobId },

    #[error("there is no job {0}: `ctl jobs --all` lists the jobs")]
    NoSuchJob(JobId),
    #[error("job {0} has no warm-up, and its points count from 1")]
    NoWarmup(JobId),
    #[error("there is no point {target}: the last is {last}")]
    NoSuchPoint { target: Target, last: PointId },
    #[error("your jobs may run for at most {}: only an admin can give job {job} more", show_duration(*most))]
    OverTheLimit { job: JobId, most: Duration },
    #[error("the default timeout would be above the maximum: lower it, or raise that")]
    DefaultOverMaximum,
    #[error("there is no destination `{0}`: `ctl notify list` lists them")]
    NoSuchDestination(String),
    #[error("the URL must begin with https:// or http://, and have at most 2,000 characters")]
    BadUrl,
    #[error("there is the limit of {0} destinations already: remove one")]
    TooManyDestinations(usize),
    #[error("job {0} has ended, so there is nothing to change")]
    JobHasEnded(JobId),
    #[error("job {0} hasn't ended: `ctl cancel {0}` first")]
    JobIsLive(JobId),
    #[error("job {job} comes after job {dependency}, which hasn't succeeded: retry that first")]
    DependencyFailed { job: JobId, dependency: JobId },
    #[error("the user of job {0} has been removed, so it can't run again")]
    OrphanRetried(JobId),
    #[error("the user of job {0} has been removed, so it stays held")]
    OrphanReleased(JobId),
    #[error("point {point} has had the limit of {attempts} attempts: submit it anew")]
    TooManyAttempts { point: PointId, attempts: usize },

    #[error("`key` must be random text of 8 to 128 bytes")]
    BadKey,
    #[error("{0}")]
    BadJob(String),
    #[error("the environment is larger than the limit of 2 MiB: set `inherit_env: false`")]
    EnvironmentTooLarge,
    #[error("the job has `sync`, but its directory hasn't been uploaded")]
    NoSnapshot,
    #[error("a shell is one command, with no `sweep`, `repeat` or `warmup`")]
    NotAShell,
    #[error("a shell has one node: submit the job with `--nodes` and `-- sleep infinity`, and use `ctl exec --rank N`")]
    ShellOfSeveralNodes,

    #[error("`{name}` can't be {what}: use up to 64 letters, digits, `.`, `_`, `-` and `@`")]
    BadName { what: &'static str, name: String },
    #[error("`admin` is taken: choose another name")]
    AdminsName,
    #[error("there is a user {0} already: `ctl users update {0}`, or for a new token `ctl users rotate {0}`")]
    UserExists(Arc<str>),
    #[error("there is no user {0}: `ctl users list` lists them")]
    NoSuchUser(Arc<str>),
    #[error("say what to change")]
    NoChange,

    #[error("there is no node `{name}`: {}", near.as_ref().map_or("`ctl nodes` lists them".to_owned(), |near| format!("did you mean `{near}`?")))]
    NoSuchNode { name: String, near: Option<String> },
    #[error("node {node} has no GPU {gpu}: its GPUs are {known:?}")]
    NoSuchGpu { node: NodeName, gpu: u32, known: Vec<u32> },
    #[error("node {0} is connected, and would only join again: `ctl drain {0}`, and stop its agent first")]
    NodeIsConnected(NodeName),
    #[error("a later connection has overtaken this one")]
    Overtaken,
    #[error("another agent is connected as `{0}`: give this one another --name")]
    NameTaken(String),
    #[error(
        "an agent with a copy of this data directory is connected as `{0}`: give this one another --name and a new --data-dir"
    )]
    DirectoryCopied(String),
    #[error("another agent has work under the name `{0}`")]
    NameHasWork(String),
    #[error("the node's labels and GPUs take more than the limit of 256 KiB: give it fewer labels")]
    InventoryTooLarge,
    #[error("GPU {gpu} already belongs to node {node}: give each agent its own GPUs with --gpus")]
    GpuTaken { gpu: u32, node: NodeName },
    #[error(
        "GPU {gpu} already belongs to node {node}: it has work there, so start its agent again, or run `ctl nodes remove {node}`"
    )]
    GpuHasWork { gpu: u32, node: NodeName },
}

impl Error {
    pub fn code(&self) -> Code {
        use Error::*;
        match self {
            Store(_) | Deposed(_) | NoLeader(_) | LeaderOutOfReach(_) => Code::Unavailable,
            GenerationPassed | Overtaken => Code::Unavailable,
            Revoked => Code::Unauthenticated,
            AdminOnly | NotYours { .. } | SetByAdmin { .. } | HeldByAdmin(_) => Code::PermissionDenied,
            FillsIn(_) | Awaited { .. } | InventoryTooLarge => Code::PermissionDenied,
            NoSuchJob(_) | NoWarmup(_) | NoSuchPoint { .. } | NoSuchUser(_) => Code::NotFound,
            NoSuchNode { .. } | NoSuchGpu { .. } => Code::NotFound,
            JobHasEnded(_) | JobIsLive(_) | DependencyFailed { .. } | TooManyAttempts { .. } => {
                Code::FailedPrecondition
            }
            OrphanRetried(_) | OrphanReleased(_) | NoSnapshot | UserExists(_) => Code::FailedPrecondition,
            NodeIsConnected(_) => Code::FailedPrecondition,
            BadKey | BadJob(_) | EnvironmentTooLarge | NotAShell | ShellOfSeveralNodes => Code::InvalidArgument,
            BadName { .. } | AdminsName | NoChange => Code::InvalidArgument,
            OverTheLimit { .. } => Code::PermissionDenied,
            DefaultOverMaximum | BadUrl | TooManyDestinations(_) => Code::InvalidArgument,
            NoSuchDestination(_) => Code::NotFound,
            NameTaken(_) | GpuTaken { .. } | GpuHasWork { .. } => Code::AlreadyExists,
            // The obstacle may be only a connection whose end hasn't been noticed yet.
            DirectoryCopied(_) | NameHasWork(_) => Code::Aborted,
        }
    }

    /// Whether it is sure that the call has changed nothing, so that the caller may send the same again.
    fn has_done_nothing(&self) -> bool {
        matches!(self, Error::NoLeader(_) | Error::LeaderOutOfReach(_) | Error::GenerationPassed)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Status {
        let mut status = Status::new(error.code(), error.to_string());
        if error.has_done_nothing() {
            status.metadata_mut().insert(berth_proto::NOTHING_DONE, tonic::metadata::MetadataValue::from_static("1"));
        }
        status
    }
}
