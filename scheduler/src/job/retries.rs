//! What has gone wrong for a point so far, and whether it gets another attempt.

use super::Job;
use berth_model::{NodeName, Site};
use std::collections::BTreeSet;
use std::time::Duration;

/// The pause before a refused point is tried again doubles with each try, within these bounds.
const PAUSE: std::ops::Range<Duration> = Duration::from_secs(5)..Duration::from_secs(300);

#[derive(Default)]
pub(super) struct RetryState {
    pub failures: u32,
    failed_on: Vec<Site>,
    refused_by: BTreeSet<NodeName>,
    paused_until: Duration,
    wasted_warmups: u32,
}

impl Job {
    /// Whether the point has used some of its `retries`.
    pub fn is_retry(&self, point: u32) -> bool {
        self.retries.get(&point).is_some_and(|retry| retry.failures > 0)
    }

    /// The latest is last.
    pub fn failed_on(&self, point: u32) -> &[Site] {
        self.retries.get(&point).map_or(&[], |retry| &retry.failed_on)
    }

    pub fn was_refused(&self, point: u32) -> bool {
        self.retries.get(&point).is_some_and(|retry| !retry.refused_by.is_empty())
    }

    pub fn was_refused_by(&self, point: u32, node: &NodeName) -> bool {
        self.retries.get(&point).is_some_and(|retry| retry.refused_by.contains(node))
    }

    pub fn pause_left(&self, point: u32, now: Duration) -> Option<Duration> {
        self.retries.get(&point)?.paused_until.checked_sub(now).filter(|left| !left.is_zero())
    }

    fn allowed_retries(&self, point: u32) -> u32 {
        if self.halt.is_some() { 0 } else { self.plan.point(point).map_or(0, |point| point.limits.retries) }
    }

    /// Takes in a failure from the store, which has been counted already.
    pub fn recall_failure(&mut self, point: u32, site: Site) {
        if self.points().contains(&point) && !self.state(point).has_ended() {
            let failed_on = &mut self.retries.entry(point).or_default().failed_on;
            failed_on.retain(|known| *known != site);
            failed_on.push(site);
        }
    }

    /// Says whether the point is to be tried again.
    pub fn note_failure(&mut self, point: u32, site: &Site) -> bool {
        let allowed = self.allowed_retries(point);
        if allowed == 0 {
            return false;
        }
        let retry = self.retries.entry(point).or_default();
        retry.failures += 1;
        retry.failed_on.push(site.clone());
        retry.failures <= allowed
    }

    pub fn note_refusal(&mut self, point: u32, node: NodeName) {
        self.retries.entry(point).or_default().refused_by.insert(node);
    }

    /// For a point that every node has refused, since a registry or a directory server may be back in a while.
    /// Says whether it has a retry left for that.
    pub fn pause(&mut self, point: u32, now: Duration) -> bool {
        let allowed = self.allowed_retries(point);
        let retry = self.retries.entry(point).or_default();
        if retry.failures >= allowed {
            return false;
        }
        retry.refused_by.clear();
        retry.paused_until = now + PAUSE.start.saturating_mul(2u32.saturating_pow(retry.failures)).min(PAUSE.end);
        retry.failures += 1;
        true
    }

    /// Gives how many servers were warmed up for the point, and were gone before it could run.
    pub fn note_wasted_warmup(&mut self, point: u32) -> u32 {
        let retry = self.retries.entry(point).or_default();
        retry.wasted_warmups += 1;
        retry.wasted_warmups
    }
}
