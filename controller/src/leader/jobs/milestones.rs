//! What telemetry is told of a job's way. Unlike an event, a milestone has the job's name and results, and isn't stored.

use berth_model::{Attempt, JobId, JobRecord, Owner, State};

/// Metrics tell jobs apart by this and not by id, so that a thousand alike make one series.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct JobName {
    pub user: Owner,
    pub name: String,
}

pub struct Milestone {
    pub job: JobId,
    pub name: JobName,
    pub traceparent: Option<String>,
    pub submitted_at_ms: u64,
    pub reached: Reached,
}

pub enum Reached {
    Placed { point: u32, attempt: Attempt, is_first: bool },
    AttemptEnded { point: u32, attempt: Attempt },
    JobEnded(State),
}

impl JobName {
    pub fn of(job: &JobRecord) -> JobName {
        JobName { user: job.owner.clone(), name: job.name.clone() }
    }
}

impl Milestone {
    pub(super) fn new(job: &JobRecord, reached: Reached) -> Milestone {
        let traceparent = job.traceparent.clone();
        Milestone { job: job.id, name: JobName::of(job), traceparent, submitted_at_ms: job.submitted_at_ms, reached }
    }
}
