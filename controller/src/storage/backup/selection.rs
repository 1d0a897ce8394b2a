//! Keeps removed jobs out of a backup, also those whose data housekeeping has yet to delete.

use crate::storage::blobs::blob_of;
use crate::storage::cold::{Database, TOMBSTONE};
use crate::storage::logs::{log_of, snapshot_of};
use crate::storage::migrations::convert_point;
use crate::storage::points::{PointKey, PointPart};
use crate::storage::records::{self, ENDED, LIVE, POINTS, Pages, REMOVALS};
use anyhow::Result;
use berth_model::{Attempt, JobId, JobRecord, LogId, Member, Members, PointRecord};
use berth_proto::store::v1::{Entry, RemovalRecord, Segment};
use berth_proto::stored::{PointHead, Record};
use bytes::Bytes;
use prost::Message;
use std::collections::HashSet;

#[derive(Default)]
pub(super) struct Selection {
    removed_jobs: HashSet<JobId>,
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
            selection.removed_jobs.extend(page.into_iter().map(|(job, _)| JobId(job)));
        }
        Ok(selection)
    }

    /// Notes what the record uses, and gives it as it goes into the backup.
    pub fn take_in(&mut self, Entry { key, mut value }: Entry) -> Result<Entry> {
        if value == TOMBSTONE {
            self.deleted.insert(key.clone());
        } else if key.starts_with(LIVE) || key.starts_with(ENDED) {
            let job: JobRecord = records::decode(&key, value.clone())?;
            self.names.extend([job.definition, job.environment].into_iter().chain(job.snapshot));
        } else if key.starts_with(POINTS) {
            value = self.take_in_point(&key, value)?;
        }
        Ok(Entry { key, value })
    }

    /// A stopped controller's store may be of an earlier format, and is backed up as it is.
    fn take_in_point(&mut self, key: &str, value: Bytes) -> Result<Bytes> {
        let PointKey { point, is_head } = PointKey::parse(key)?;
        let converted = convert_point(key, value.clone())?;
        let is_of_an_earlier_format = converted.is_some();
        let mut attempts = Vec::new();
        for (key, value) in converted.unwrap_or_else(|| vec![(key.to_owned(), value.clone())]) {
            attempts.extend(PointPart::decode(key, value)?.attempt);
        }
        if !self.removed_jobs.contains(&point.job) {
            self.logs.extend(attempts.iter().flat_map(Attempt::logs));
            return Ok(value);
        } else if is_of_an_earlier_format {
            return crate::storage::migrations::strip_point(value);
        }
        let attempts = Vec::from_iter(attempts.iter().filter_map(bare));
        Ok(match attempts.first() {
            Some(attempt) if !is_head => attempt.to_bytes().into(),
            _ => PointHead::of(&PointRecord::default(), &attempts).to_bytes().into(),
        })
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

/// Keeps only what lets the restored controller finish the removal.
fn bare(attempt: &Attempt) -> Option<Attempt> {
    let nodes = attempt.members.iter().map(|member| Member { node: member.node.clone(), ..Member::default() });
    let members = Members::new(nodes.collect())?;
    Some(Attempt { reused_from: attempt.reused_from, ..Attempt::begin(attempt.id, attempt.allocation, members, 0) })
}
