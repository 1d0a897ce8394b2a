//! Moves records out of the store. New objects count only once the leader's commit points to them.

use super::{Database, TOMBSTONE};
use crate::storage::kv::{MAX_KEYS_AT_ONCE, Unit};
use crate::storage::records::{self, BLOBS, CLUSTER, ENDED, EVENTS, POINTS, SEGMENTS, put};
use anyhow::Result;
use berth_proto::store::v1::{ClusterRecord, Entry, Segment, SegmentRecord};
use bytes::Bytes;
use prost::Message;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const SEGMENT_BYTES: usize = 1 << 20;
/// With `MOVE_BYTES`, few enough that one segment's new pointers fit in one transaction.
const MOVE_RECORDS: usize = 500;
const MOVE_BYTES: usize = 8 << 20;
/// Blobs are large, and each takes a call of its own.
const MOVE_BLOBS: usize = 32;

/// Records that are in the object store now, and the pointers that say so.
pub struct Move {
    prefix: &'static str,
    /// Where the next should begin, if this one had to leave records behind.
    pub rest: Option<String>,
    records: Vec<(String, Bytes)>,
    pointers: Vec<Unit>,
}

impl Move {
    pub const PREFIXES: [&str; 4] = [ENDED, POINTS, EVENTS, BLOBS];

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Only the one who writes may call this, and must commit the result next. A record that has changed stays.
    pub(crate) async fn writes(self, db: &Database) -> Result<Vec<Unit>> {
        let Move { prefix, records, pointers, .. } = self;
        let mut unchanged = Vec::new();
        for some in records.chunks(MAX_KEYS_AT_ONCE) {
            let keys = Vec::from_iter(some.iter().map(|(key, _)| format!("{prefix}{key}")));
            let present = db.store.get_many(&keys).await?;
            let is_unchanged = |(((_, moved), present), _): &((&(String, Bytes), Option<Bytes>), String)| {
                present.as_ref() == Some(moved)
            };
            unchanged.extend(some.iter().zip(present).zip(keys).filter(is_unchanged).map(|(_, key)| key));
        }
        Ok(pointers.into_iter().chain(unchanged.into_iter().map(|key| vec![(key, None)])).collect())
    }
}

impl Database {
    async fn pointers(&self) -> Result<BTreeMap<String, SegmentRecord>> {
        let all = self.store.scan(SEGMENTS, "", i32::MAX as usize).await?;
        all.into_iter().map(|(last_key, value)| Ok((last_key.clone(), records::decode(&last_key, value)?))).collect()
    }

    /// Another store may share the object store: the one that this was restored from, or one started by mistake.
    async fn own_segments(&self) -> Result<String> {
        let cluster: ClusterRecord = records::get(self, CLUSTER).await?.unwrap_or_default();
        Ok(format!("{SEGMENTS}{}-", cluster.lineage))
    }

    /// The result must be committed, in this term, before the next is prepared.
    /// It looks at the keys from `from` on. `stays` is asked only about blobs.
    pub async fn prepare_move(
        &self,
        prefix: &'static str,
        from: &str,
        stays: impl Fn(&str, &Bytes) -> bool,
    ) -> Result<Move> {
        let limit = if prefix == BLOBS { MOVE_BLOBS } else { MOVE_RECORDS };
        let mut records = self.store.scan(prefix, from, limit).await?;
        let found = records.len();
        let mut bytes = 0;
        records.retain(|(_, value)| {
            bytes += value.len();
            bytes <= MOVE_BYTES
        });
        let has_more = found == limit || records.len() < found;
        let rest = if has_more { records.last().map(|(key, _)| format!("{key}\0")) } else { None };
        records.retain(|(key, value)| prefix != BLOBS || !stays(key, value));
        let whole_keys = records.iter().map(|(key, value)| (format!("{prefix}{key}"), value.clone()));
        let mut pointers = Vec::new();
        if prefix == BLOBS || records.is_empty() {
            for (key, value) in whole_keys {
                self.objects.put(&key, value).await?;
            }
        } else {
            let index = self.pointers().await?;
            let mut by_segment = BTreeMap::<Option<&String>, Vec<_>>::new();
            for (key, value) in whole_keys {
                let home = index.range(key.clone()..).next().or(index.last_key_value());
                by_segment.entry(home.map(|(last_key, _)| last_key)).or_default().push((key, value));
            }
            for (last_key, changes) in by_segment {
                pointers.push(self.rewrite(last_key.map(|last_key| (last_key, &index[last_key])), changes).await?);
            }
        }
        Ok(Move { prefix, rest, records, pointers })
    }

    /// Writes the segments that replace `old`, and gives the change of pointers.
    async fn rewrite(&self, old: Option<(&String, &SegmentRecord)>, changes: Vec<(String, Bytes)>) -> Result<Unit> {
        let mut entries = BTreeMap::new();
        let mut unit = Unit::new();
        if let Some((last_key, pointer)) = old {
            let segment = self.segment(pointer).await?;
            entries.extend(segment.entries.iter().map(|entry| (entry.key.clone(), entry.value.clone())));
            unit.push((format!("{SEGMENTS}{last_key}"), None));
        }
        entries.extend(changes);
        entries.retain(|_, value| *value != TOMBSTONE);
        // Even parts, since growth in the middle would otherwise split off one crumb after another.
        let total: usize = entries.iter().map(|(key, value)| key.len() + value.len()).sum();
        let part_bytes = total.div_ceil(total / SEGMENT_BYTES + 1);
        while !entries.is_empty() {
            let mut segment = Segment::default();
            let mut bytes = 0;
            while bytes < part_bytes
                && let Some((key, value)) = entries.pop_first()
            {
                bytes += key.len() + value.len();
                segment.entries.push(Entry { key, value });
            }
            let [first_key, last_key] = [0, segment.entries.len() - 1].map(|at| segment.entries[at].key.clone());
            let object = self.own_segments().await? + &berth_host::random_id()?;
            let contents = segment.encode_to_vec();
            let sha256 = berth_client::fingerprint(&contents).to_vec().into();
            self.objects.put(&object, contents.into()).await?;
            self.cache.lock().put(object.clone(), Arc::new(segment));
            unit.push(put(format!("{SEGMENTS}{last_key}"), &SegmentRecord { first_key, object, sha256 }));
        }
        Ok(unit)
    }

    /// The segments that nothing points to. If leadership is confirmed after this, nothing ever will.
    pub async fn unused_segments(&self) -> Result<BTreeSet<String>> {
        let mut names = self.objects.names(SEGMENTS).await?;
        let own = self.own_segments().await?;
        names.retain(|name| name.starts_with(&own));
        for pointer in self.pointers().await?.values() {
            names.remove(&pointer.object);
        }
        Ok(names)
    }
}
