//! What `ctl top` and the search for a name read from the leader's memory.

use super::Leader;
use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_scheduler::JobId;
use std::collections::BTreeSet;

impl Leader {
    pub(crate) fn next_job(&self) -> u64 {
        self.cluster.next_job
    }

    pub(crate) fn live_ids(&self, is_wanted: impl Fn(&JobRecord) -> bool) -> Vec<u64> {
        self.jobs.values().filter(|job| is_wanted(&job.record)).map(|job| job.record.id).collect()
    }

    /// Up to `most` of those that run and as many of the oldest, in the order of their ids; and how many there are.
    pub(crate) fn foremost_jobs(&self, most: usize) -> (Vec<(JobRecord, Option<PointRecord>)>, usize) {
        let running = BTreeSet::from_iter(self.running.values().map(|point| point.job));
        let chosen = BTreeSet::from_iter(running.iter().take(most).chain(self.jobs.keys().take(most)));
        (chosen.into_iter().flat_map(|JobId(id)| self.live_jobs(id - 1, 1)).collect(), self.jobs.len())
    }
}
