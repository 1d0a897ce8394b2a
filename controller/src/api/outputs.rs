//! Which of the nodes' output directories `--retain` lets go. Nodes ask before they delete, and listings go by the same rule.

use super::{Answer, Service, store_failed};
use crate::storage::records;
use berth_proto::store::v1::JobRecord;
use berth_proto::v1;
use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;

/// Whether the job ended more than `period` ago.
pub(crate) fn has_expired(job: &JobRecord, period: Duration) -> bool {
    let age = Duration::from_millis(berth_proto::unix_time_ms().saturating_sub(job.finished_at_ms));
    job.final_state().has_ended() && age > period
}

impl Service {
    /// What the controller doesn't know stays, since it may be the only copy.
    pub(crate) async fn find_prunable_outputs(&self, request: v1::FindPrunableRequest) -> Answer<Vec<u64>> {
        let period = Duration::from_millis(request.retain_ms);
        let mut expired = BTreeMap::new();
        let mut prunable = Vec::new();
        for directory in request.directories {
            if let Entry::Vacant(unknown) = expired.entry(directory.job) {
                let job = records::get_job(&self.0.storage.db, directory.job).await.map_err(store_failed)?;
                unknown.insert(job.is_some_and(|job| has_expired(&job, period)));
            }
            if !expired[&directory.job] {
                continue;
            }
            let point = self.point_record(directory.job, directory.point).await?.unwrap_or_default();
            let attempt = point.attempts.iter().find(|attempt| attempt.id == directory.attempt);
            if directory.is_empty || attempt.is_some_and(v1::Attempt::ships_all_outputs) {
                prunable.push(directory.attempt);
            }
        }
        Ok(prunable)
    }

    pub(super) fn hide_pruned_outputs(&self, job: &JobRecord, attempts: &mut [v1::Attempt]) {
        for attempt in attempts {
            let of_node = self.0.live.heartbeat(&attempt.node).retain_ms.map(Duration::from_millis);
            if attempt.ships_all_outputs() && of_node.or(self.0.retain).is_some_and(|period| has_expired(job, period)) {
                attempt.output_dir.clear();
            }
        }
    }
}
