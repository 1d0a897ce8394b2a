//! `--retain`: deletes the logs and outputs of jobs that ended long enough ago.

use super::Chores;
use crate::storage::logs::{LOGS, OUTPUTS, READINGS, log_of};
use crate::storage::migrations::encrypt_snapshots;
use crate::storage::points::PointReader;
use crate::storage::records;
use anyhow::{Context, Result};
use berth_model::{Attempt, LogId, WARMUP_POINT};
use futures_util::TryStreamExt;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

impl Chores {
    pub(super) async fn prune(&self) -> Result<()> {
        encrypt_snapshots(&self.storage, &self.logs).await?;
        if let Some(period) = self.housekeeping.retain {
            self.prune_logs(period).await?;
        }
        self.collect_garbage(&[]).await
    }

    /// An object must be that old by the object store's own clock too, so one wrong clock deletes nothing.
    async fn prune_logs(&self, period: Duration) -> Result<()> {
        let db = &self.storage.db;
        let objects = &db.objects;
        // On a full disk, which is when pruning is needed most, the last reading serves.
        let stamped = objects.put("clock", Default::default()).await;
        let now = objects.describe("clock").await?.with_context(|| format!("{stamped:?}"))?.last_modified;
        let mut old = HashMap::<LogId, Vec<String>>::new();
        for folder in [LOGS, OUTPUTS, READINGS] {
            let mut all = objects.list(folder);
            while let Some(object) = all.try_next().await? {
                if let Some(log) = log_of(object.location.as_ref())
                    && object.last_modified + period < now
                {
                    old.entry(log).or_default().push(object.location.to_string());
                }
            }
        }
        if old.is_empty() {
            return Ok(());
        }
        let mut recent = BTreeSet::new();
        records::visit_jobs(db, |job| {
            recent.extend((!job.has_expired(period, berth_host::unix_time_ms())).then_some(job.id))
        })
        .await?;
        for job in recent {
            let mut reader = PointReader::within_job(db, job.point(WARMUP_POINT));
            while let Some(part) = reader.next_part().await? {
                for log in part.attempt.iter().flat_map(Attempt::logs) {
                    old.remove(&log);
                }
            }
        }
        objects.delete_all(Vec::from_iter(old.into_values().flatten())).await
    }
}
