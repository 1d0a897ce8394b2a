//! Keeps removed jobs out of a backup, also those whose data housekeeping has yet to delete.

use crate::storage::blobs::blob_of;
use crate::storage::cold::{Database, TOMBSTONE};
use crate::storage::logs::{log_of, snapshot_of};
use crate::storage::records::{self, ENDED, LIVE, POINTS, Pages, REMOVALS};
use anyhow::Result;
use berth_proto::store::v1::{Entry, JobRecord, PointRecord, RemovalRecord, Segment};
use berth_proto::v1::{Attempt, LogId};
use bytes::Bytes;
use prost::Message;
use std::collections::HashSet;

#[derive(Default)]
pub(super) struct Selection {
    removed_jobs: HashSet<u64>,
    /// The keys that the store has deleted, and segments may still hold.
    deleted: HashSet<String>,
    /// Of the blobs and snapshots that jobs use.
    names: HashSet<String>,
    logs: HashSet<LogId>,
}

impl Selection {
    pub async fn new(db: &Database) -> Result<Selection> {
        let mut selection = Selection::default();
        let mut pages = Pages::new(db, REMOVALS, 0);
        while let Some(page) = pages.next::<RemovalRecord>().await? {
            selection.removed_jobs.extend(page.into_iter().map(|(job, _)| job));
        }
        Ok(selection)
    }

    /// Notes what the record uses, and gives it as it goes into the backup.
    pub fn take_in(&mut self, Entry { key, mut value }: Entry) -> Result<Entry> {
        if value == TOMBSTONE {
            self.deleted.insert(key.clone());
        } else if key.starts_with(LIVE) || key.starts_with(ENDED) {
            let job: JobRecord = records::decode(&key, value.clone())?;
            self.names.extend([job.definition, job.environment, job.snapshot]);
        } else if key.starts_with(POINTS) {
            let point: PointRecord = records::decode(&key, value.clone())?;
            if records::job_of(&key).is_some_and(|job| self.removed_jobs.contains(&job)) {
                // This much lets the restored controller finish the removal.
                let bare = |Attempt { id, allocation, node, reused_from, .. }| Attempt {
                    id,
                    allocation,
                    node,
                    reused_from,
                    ..Attempt::default()
                };
                let attempts = point.attempts.into_iter().map(bare).collect();
                value = PointRecord { attempts, ..PointRecord::default() }.encode_to_vec().into();
            } else {
                self.logs.extend(point.attempts.iter().flat_map(Attempt::logs));
            }
        }
        Ok(Entry { key, value })
    }

    /// All of the store's own records must have been taken in.
    pub fn take_in_segment(&mut self, name: &str, contents: Bytes) -> Result<Bytes> {
        let mut kept = Segment::default();
        for entry in records::decode::<Segment>(name, contents)?.entries {
            if !self.deleted.contains(&entry.key) {
                kept.entries.push(self.take_in(entry)?);
            }
        }
        Ok(kept.encode_to_vec().into())
    }

    /// For an object, or a part of a blob.
    pub fn wants(&self, object: &str) -> bool {
        blob_of(object).or(snapshot_of(object)).is_some_and(|name| self.names.contains(name))
            || log_of(object).is_some_and(|log| self.logs.contains(&log))
    }
}
