//! Deletes the definitions, environments and synced directories that no job uses. Equal jobs share them, so each goes
//! with its last job.

use super::Chores;
use crate::leader::Command;
use crate::storage::blobs::blob_of;
use crate::storage::logs::{SNAPSHOTS, snapshot_name, snapshot_of};
use crate::storage::migrations::plain_snapshot_name;
use crate::storage::records::{self, BLOBS};

use anyhow::Result;
use berth_proto::store::v1::RemovalRecord;
use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, SystemTime};

/// A snapshot is stored a moment before its job. One that is deleted too soon is uploaded again.
const YOUNG: Duration = Duration::from_secs(600);
/// Few, since each may be half a MiB.
const PARTS_PER_READ: usize = 64;

#[derive(Default)]
struct Candidates {
    /// Parts of blobs in the store.
    keys: BTreeSet<String>,
    /// Parts of blobs, and snapshots.
    objects: BTreeSet<String>,
}

fn name_of(object: &str) -> Option<&str> {
    blob_of(object).or(snapshot_of(object))
}

impl Candidates {
    fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.objects.is_empty()
    }
}

impl Chores {
    /// With no removals, it looks for what is left from refused submits, `--retain` and earlier releases.
    pub(super) async fn collect_garbage(&self, removals: &[(u64, RemovalRecord)]) -> Result<()> {
        let mut unused = if removals.is_empty() { self.everything().await? } else { self.parts_of(removals).await? };
        self.drop_what_is_used(&mut unused).await?;
        if unused.is_empty() {
            return Ok(());
        }
        let has_snapshots = unused.objects.iter().any(|object| snapshot_of(object).is_some());
        self.ask(|reply| Command::NextGeneration { of_snapshots: has_snapshots, reply }).await?;
        // A job may have come since the first look, but none can from now on.
        self.drop_what_is_used(&mut unused).await?;
        self.write(unused.keys.into_iter().map(|key| (key, None)).collect()).await?;
        let db = &self.storage.db;
        db.store.erase_deleted().await?;
        db.objects.delete_all(unused.objects).await
    }

    async fn keys_under(&self, prefix: &str) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        let mut from = String::new();
        loop {
            let page = self.storage.db.store.scan(prefix, &from, PARTS_PER_READ).await?;
            keys.extend(page.iter().map(|(key, _)| format!("{prefix}{key}")));
            let Some((last, _)) = page.get(PARTS_PER_READ - 1) else { return Ok(keys) };
            from = format!("{last}\0");
        }
    }

    async fn parts_of(&self, removals: &[(u64, RemovalRecord)]) -> Result<Candidates> {
        let mut candidates = Candidates::default();
        let mut blobs = BTreeSet::new();
        for (_, removal) in removals {
            blobs.extend([&removal.definition, &removal.environment]);
            if let Some(snapshot) = &removal.snapshot {
                candidates.objects.extend([snapshot_name(snapshot), plain_snapshot_name(snapshot)]);
            }
        }
        for folder in blobs.into_iter().map(|name| format!("{BLOBS}{name}/")) {
            candidates.keys.extend(self.keys_under(&folder).await?);
            candidates.objects.extend(self.storage.db.objects.names(&folder).await?);
        }
        Ok(candidates)
    }

    async fn everything(&self) -> Result<Candidates> {
        let storage = &self.storage;
        let objects = &storage.db.objects;
        let mut candidates =
            Candidates { keys: self.keys_under(BLOBS).await?.into_iter().collect(), ..Candidates::default() };
        // A restored store may share the object store with its original, whose later jobs it doesn't know.
        let is_restored = storage.check().await?.is_some_and(|cluster| cluster.restored_below > 0);
        let mut known = HashSet::new();
        if is_restored {
            records::visit_jobs(&storage.db, |job| known.extend(job.snapshot)).await?;
        } else {
            candidates.objects = objects.names(BLOBS).await?;
        }
        for object in objects.names(SNAPSHOTS).await? {
            if !is_restored || snapshot_of(&object).is_some_and(|name| known.contains(name)) {
                candidates.objects.insert(object);
            }
        }
        self.drop_what_is_used(&mut candidates).await?;
        for object in candidates.objects.clone().into_iter().filter(|object| snapshot_of(object).is_some()) {
            let stored_at = objects.describe(&object).await?.map(|found| SystemTime::from(found.last_modified));
            if stored_at.is_some_and(|at| !at.elapsed().is_ok_and(|age| age > YOUNG)) {
                candidates.objects.remove(&object);
            }
        }
        Ok(candidates)
    }

    async fn drop_what_is_used(&self, candidates: &mut Candidates) -> Result<()> {
        let all = candidates.keys.iter().chain(&candidates.objects);
        let mut unused = HashSet::<String>::from_iter(all.filter_map(|object| name_of(object)).map(str::to_owned));
        if !unused.is_empty() {
            records::visit_jobs(&self.storage.db, |job| {
                unused.remove(&job.definition);
                unused.remove(&job.environment);
                let has_expired = |period| job.has_expired(period, berth_host::unix_time_ms());
                if let Some(snapshot) = &job.snapshot
                    && !self.housekeeping.retain.is_some_and(has_expired)
                {
                    unused.remove(snapshot);
                }
            })
            .await?;
        }
        for names in [&mut candidates.keys, &mut candidates.objects] {
            names.retain(|object| name_of(object).is_some_and(|name| unused.contains(name)));
        }
        Ok(())
    }
}
