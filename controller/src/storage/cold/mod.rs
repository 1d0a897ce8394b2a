//! Reads records wherever they are: in the store, or moved out of it into the object store.
//!
//! Moved records lie in sorted segments, to each of which the store keeps one pointer. What the store itself holds
//! wins, so a record may move at any time, whether or not it will change again.

mod moving;

pub use moving::Move;

use crate::storage::kv::Store;
use crate::storage::objects::Objects;
use crate::storage::records::{self, BLOBS, ENDED, EVENTS, POINTS, SEGMENTS};
use anyhow::{Context, Result, ensure};
use berth_proto::store::v1::{Segment, SegmentRecord};
use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

/// No protobuf message starts with a zero.
pub(crate) const TOMBSTONE: Bytes = Bytes::from_static(&[0]);
const CACHED_SEGMENTS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

pub struct Database {
    pub store: Arc<dyn Store>,
    pub objects: Objects,
    /// Whether this controller moves records out.
    pub moves: bool,
    cache: Mutex<LruCache<String, Arc<Segment>>>,
}

fn may_be_in_a_segment(key: &str) -> bool {
    [ENDED, EVENTS, POINTS].iter().any(|prefix| key.starts_with(prefix))
}

impl Database {
    pub fn new(store: Arc<dyn Store>, objects: Objects, moves: bool) -> Database {
        Database { store, objects, moves, cache: Mutex::new(LruCache::new(CACHED_SEGMENTS)) }
    }

    /// The store is read first, since a record leaves it only after it has arrived in a segment.
    pub async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        match self.store.get(key).await? {
            None if key.starts_with(BLOBS) => self.objects.get(key).await,
            None if may_be_in_a_segment(key) => {
                let found = self.scan_segments(key, "", 1).await?;
                Ok(found.into_iter().find(|(rest, _)| rest.is_empty()).map(|(_, value)| value))
            }
            value => Ok(value.filter(|value| *value != TOMBSTONE || !may_be_in_a_segment(key))),
        }
    }

    /// As [`Store::scan`].
    pub async fn scan(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        if !may_be_in_a_segment(prefix) {
            return self.store.scan(prefix, from, limit).await;
        }
        let mut found = Vec::new();
        let mut from = from.to_owned();
        // Numbers are mostly dense, so a first, short range spares etcd a walk over all the rest.
        let mut first_end = records::key_ahead(&from, limit.saturating_mul(2));
        while let wanted @ 1.. = limit - found.len() {
            let end = first_end.take();
            let stored = match &end {
                Some(end) => self.store.scan_below(prefix, &from, end, wanted).await?,
                None => self.store.scan(prefix, &from, wanted).await?,
            };
            let mut merged = BTreeMap::from_iter(self.scan_segments(prefix, &from, wanted).await?);
            merged.retain(|key, _| end.as_ref().is_none_or(|end| key < end));
            merged.extend(stored);
            let next = merged.keys().nth(wanted - 1).map(|last| format!("{last}\0")).or(end);
            found.extend(merged.into_iter().take(wanted).filter(|(_, value)| *value != TOMBSTONE));
            let Some(next) = next else { break };
            from = next;
        }
        Ok(found)
    }

    async fn scan_segments(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        let mut found = Vec::new();
        let mut from = format!("{prefix}{from}");
        let is_past = |key: &str| key > prefix && !key.starts_with(prefix);
        while let Some((last_key, pointer)) = self.store.scan(SEGMENTS, &from, 1).await?.pop() {
            let pointer: SegmentRecord = records::decode(&last_key, pointer)?;
            if is_past(&pointer.first_key) {
                break;
            }
            let entries = &self.segment(&pointer).await?.entries;
            let wanted = entries[entries.partition_point(|entry| entry.key < from)..]
                .iter()
                .map_while(|entry| Some((entry.key.strip_prefix(prefix)?.to_owned(), entry.value.clone())));
            found.extend(wanted.take(limit - found.len()));
            if found.len() == limit || is_past(&last_key) {
                break;
            }
            from = format!("{last_key}\0");
        }
        Ok(found)
    }

    pub(crate) async fn read_segment(&self, SegmentRecord { object, sha256, .. }: &SegmentRecord) -> Result<Bytes> {
        let damaged = || format!("{object} in the object store {} is damaged or missing", self.objects.url);
        let contents = self.objects.get(object).await?.with_context(damaged)?;
        ensure!(berth_client::fingerprint(&contents) == sha256[..], damaged());
        Ok(contents)
    }

    async fn segment(&self, pointer @ SegmentRecord { object, .. }: &SegmentRecord) -> Result<Arc<Segment>> {
        if let Some(segment) = self.cache.lock().get(object).cloned() {
            return Ok(segment);
        }
        let segment = Arc::new(records::decode::<Segment>(object, self.read_segment(pointer).await?)?);
        self.cache.lock().put(object.clone(), segment.clone());
        Ok(segment)
    }

    /// What to write in order to delete an ended job or a point.
    pub async fn deletion(&self) -> Result<Option<Bytes>> {
        let may_have_moved = self.moves || !self.store.scan(SEGMENTS, "", 1).await?.is_empty();
        Ok(may_have_moved.then_some(TOMBSTONE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::kv::RedbStore;
    use crate::storage::records::job_key;

    #[tokio::test]
    async fn a_scan_crosses_gaps_deletions_and_segments() {
        let dir = tempfile::tempdir().unwrap();
        let store = Arc::new(RedbStore::open(&dir.path().join("store")).unwrap());
        let mut term = store.lead(&|_| {}).await.unwrap();
        let db = Database::new(store, Objects::in_memory(), true);
        let write = |job, value: &Bytes| vec![(job_key(ENDED, berth_model::JobId(job)), Some(value.clone()))];
        let record = Bytes::from_static(b"record");
        term.commit([1, 2, 3, 9, 30, 31].map(|job| write(job, &record)).into()).await.unwrap();
        let moved = db.prepare_move(ENDED, "", |_, _| false).await.unwrap();
        term.commit(moved.writes(&db).await.unwrap()).await.unwrap();
        term.commit([4, 8, 20, 40].map(|job| write(job, &record)).into()).await.unwrap();
        term.commit([2, 30].map(|job| write(job, &TOMBSTONE)).into()).await.unwrap();

        for (from, limit) in (0..42).flat_map(|from| (1..10).map(move |limit| (from, limit))) {
            let found = db.scan(ENDED, &records::padded(from), limit).await.unwrap();
            let expected = [1, 3, 4, 8, 9, 20, 31, 40].into_iter().filter(|job| *job >= from).take(limit);
            let expected = Vec::from_iter(expected.map(|job| (records::padded(job), record.clone())));
            assert_eq!(found, expected, "{limit} from {from}");
        }
    }
}
