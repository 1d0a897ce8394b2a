//! Which of the nodes' output directories `--retain` lets go. Nodes ask before they delete.

use crate::storage::cold::Database;
use crate::storage::points::get_point;
use crate::storage::records::get_job;
use anyhow::Result;
use berth_model::{AttemptId, JobId};
use berth_proto::v1;
use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;

/// What the controller doesn't know stays, since it may be the only copy.
pub(super) async fn find_prunable(db: &Database, request: v1::FindPrunableRequest) -> Result<Vec<u64>> {
    let period = Duration::from_millis(request.retain_ms);
    let mut expired = BTreeMap::new();
    let mut prunable = Vec::new();
    for directory in request.directories {
        let id = JobId(directory.job);
        if let Entry::Vacant(unknown) = expired.entry(id) {
            unknown
                .insert(get_job(db, id).await?.is_some_and(|job| job.has_expired(period, berth_host::unix_time_ms())));
        }
        if !expired[&id] {
            continue;
        }
        let point = get_point(db, id.point(directory.point)).await?.unwrap_or_default();
        let member =
            point.attempts.iter().find_map(|it| Some(&it.members[it.position_of(AttemptId(directory.attempt))?]));
        if directory.is_empty || member.is_some_and(|member| member.outputs.is_shipped_whole()) {
            prunable.push(directory.attempt);
        }
    }
    Ok(prunable)
}
