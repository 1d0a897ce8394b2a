//! What telemetry is told: the milestones that jobs reach, and the state of the whole cluster.

use super::Leader;
use crate::auth::ADMIN;
use berth_proto::store::v1::JobRecord;
use berth_proto::v1::{self, get_usage_response::Usage};
use berth_scheduler::{AttemptId, JobId};
use std::collections::BTreeMap;

/// Metrics tell jobs apart by this and not by id, so that a thousand alike make one series.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobName {
    pub user: String,
    pub name: String,
}

pub(crate) struct Milestone {
    pub job: JobId,
    pub name: JobName,
    pub traceparent: String,
    pub submitted_at_ms: u64,
    pub reached: Reached,
}

pub(crate) enum Reached {
    Placed { point: u32, attempt: v1::Attempt, is_first: bool },
    AttemptEnded { point: u32, attempt: v1::Attempt },
    JobEnded(v1::State),
}

#[derive(Default)]
pub(crate) struct Backlog {
    /// Those with a point that waits.
    pub jobs: u64,
    pub pending_points: u64,
    pub running_points: u64,
}

#[derive(Default)]
pub(crate) struct Census {
    pub has_users: bool,
    pub nodes: Vec<v1::Node>,
    pub users: Vec<(Usage, Backlog)>,
    /// What running attempts have printed so far, the latest to start last.
    pub progress: Vec<(JobName, Vec<v1::Metric>)>,
}

fn user_of(job: &JobRecord) -> &str {
    if job.owner.is_empty() { ADMIN } else { &job.owner }
}

impl JobName {
    pub fn of(job: &JobRecord) -> JobName {
        JobName { user: user_of(job).to_owned(), name: job.name.clone() }
    }
}

impl Leader {
    pub(super) fn note_milestone(&mut self, job: JobId, reached: Reached) {
        let Some(record) = self.jobs.get(&job).map(|job| &job.record) else { return };
        let (traceparent, submitted_at_ms) = (record.traceparent.clone(), record.submitted_at_ms);
        self.batch.milestones.push(Milestone { job, name: JobName::of(record), traceparent, submitted_at_ms, reached });
    }

    pub(crate) fn census(&self) -> Census {
        let mut users: BTreeMap<String, (Usage, Backlog)> =
            self.list_usage().into_iter().map(|usage| (usage.user.clone(), (usage, Backlog::default()))).collect();
        let nobody = |name: &str| (Usage { user: name.to_owned(), ..Default::default() }, Backlog::default());
        users.entry(ADMIN.to_owned()).or_insert_with(|| nobody(ADMIN));
        for job in self.jobs.values() {
            let (user, counts) = (user_of(&job.record), job.record.points.unwrap_or_default());
            let (_, backlog) = match users.get_mut(user) {
                Some(known) => known,
                None => users.entry(user.to_owned()).or_insert_with(|| nobody(user)),
            };
            backlog.jobs += u64::from(counts.pending > 0);
            backlog.pending_points += u64::from(counts.pending);
            backlog.running_points += u64::from(counts.running);
        }
        let mut progress = BTreeMap::new();
        for heartbeat in self.nodes.keys().map(|name| self.live.heartbeat(name)) {
            progress.extend(heartbeat.attempts.iter().filter_map(|so_far| {
                let job = self.jobs.get(&self.running.get(&AttemptId(so_far.attempt))?.job)?;
                Some((so_far.attempt, (JobName::of(&job.record), so_far.metrics.clone())))
            }));
        }
        Census {
            has_users: self.has_users(),
            nodes: self.list_nodes(),
            users: users.into_values().collect(),
            progress: progress.into_values().collect(),
        }
    }
}
