//! Further attempts: off the GPUs that failed a point, and after a pause if it couldn't be started.

use crate::Scheduler;
use crate::fit::{Need, When};
use crate::job::Job;
use crate::node::Node;
use crate::queue::Ticket;
use crate::types::*;
use std::collections::BTreeSet;
use std::time::Duration;

/// It doubles with each try.
const PAUSE: std::ops::Range<Duration> = Duration::from_secs(5)..Duration::from_secs(300);
/// How many of a lane's retries are looked at for one that can use the GPUs that are free.
const RETRIES_IN_VIEW: usize = 8;

/// What went wrong for a point so far.
#[derive(Default)]
pub(crate) struct RetryState {
    pub failures: u32,
    pub failed_on: Vec<(NodeName, Vec<u32>)>,
    pub refused_by: BTreeSet<NodeName>,
    pub paused_until: Duration,
    /// Servers that were warmed up for it, and were gone before it could run.
    pub wasted_warmups: u32,
}

impl RetryState {
    /// For when every node has refused the point. A registry or a directory server may be back in a while.
    pub fn pause(&mut self, now: Duration) {
        self.refused_by.clear();
        self.paused_until = now + PAUSE.start.saturating_mul(2u32.saturating_pow(self.failures)).min(PAUSE.end);
    }
}

impl Job {
    /// Whether it has used some of its `retries`.
    pub fn is_retry(&self, point: u32) -> bool {
        self.retry_state.get(&point).is_some_and(|retry_state| retry_state.failures > 0)
    }

    pub fn pause_left(&self, point: u32, now: Duration) -> Option<Duration> {
        self.retry_state.get(&point)?.paused_until.checked_sub(now).filter(|left| !left.is_zero())
    }
}

impl Scheduler {
    /// Those on which a retry has failed, if it could run on others that no stranger or service holds.
    pub(crate) fn gpus_to_keep_off(&self, job: &Job, point: u32) -> Vec<Place> {
        let Some(retry_state) = job.retry_state.get(&point).filter(|retry_state| retry_state.failures > 0) else {
            return Vec::new();
        };
        let warmup = job.warmup_need(job.plan.lane_of(point));
        let would_take_it = |node: &Node| {
            let can_be_warm = job.warm.contains_key(&node.name)
                || warmup.as_ref().is_none_or(|warmup| node.fit(warmup, When::Eventually).is_ok());
            can_be_warm && !retry_state.refused_by.contains(&node.name)
        };
        // If it has failed on them all, it at least keeps off the latest.
        let latest = &retry_state.failed_on[retry_state.failed_on.len().saturating_sub(1)..];
        for failures in [&retry_state.failed_on, latest] {
            let mut shunned = Vec::new();
            for (node, gpus) in failures {
                shunned.extend(gpus.iter().map(|gpu| Place { node: node.clone(), gpu: Some(*gpu) }));
            }
            let need = Need { shunned, ..job.need(job.request_of(point)) };
            if self.nodes.values().any(|node| node.fit(&need, When::Eventually).is_ok() && would_take_it(node)) {
                return need.shunned;
            }
        }
        Vec::new()
    }

    /// Lets a lane's other points have the GPUs that its blocked retry keeps off.
    pub(crate) fn pass_blocked_retry(&mut self, blocked: Ticket, now: Duration) {
        let PointId { job: id, point: retry } = blocked.point;
        // A pause holds back the whole lane, whose other points would be refused for the same cause.
        while let Some(job) = self.jobs.get_mut(&id)
            && job.is_retry(retry)
            && job.lanes[blocked.lane].queued.is_some()
            && !job.is_serial()
            && job.pause_left(retry, now).is_none()
        {
            let others = job.foremost(blocked.lane, RETRIES_IN_VIEW).into_iter().filter(|point| *point != retry);
            let tickets: Vec<Ticket> = others.map(|point| blocked.for_point(job, point)).collect();
            if !tickets.into_iter().any(|ticket| self.try_start(ticket, false, now)) {
                return;
            }
        }
    }
}
