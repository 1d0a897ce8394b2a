//! Answers that are kept for a moment, so that many tabs cost the controller no more than one.

use anyhow::Result;
use bytes::Bytes;
use lru::LruCache;
use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::sync::Mutex;

/// A page asks every 400 ms, so a change shows within a second.
pub const FRESH_FOR: Duration = Duration::from_millis(300);
const ENTRIES: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const UNUSED_FOR: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Json {
    pub bytes: Bytes,
    /// It is the ETag, by which a page that has the same already is sent nothing.
    pub tag: String,
}

impl From<Vec<u8>> for Json {
    fn from(bytes: Vec<u8>) -> Json {
        Json { tag: format!("\"{}\"", hex::encode(&berth_client::fingerprint(&bytes)[..12])), bytes: bytes.into() }
    }
}

impl From<serde_json::Value> for Json {
    fn from(value: serde_json::Value) -> Json {
        value.to_string().into_bytes().into()
    }
}

struct Kept {
    json: Json,
    version: String,
    until: Instant,
}

struct Entry {
    /// It is locked while its answer is made, so that those who ask meanwhile share that.
    kept: Rc<Mutex<Option<Kept>>>,
    used_at: Instant,
}

pub struct Cache(RefCell<LruCache<String, Entry>>);

impl Default for Cache {
    fn default() -> Cache {
        Cache(RefCell::new(LruCache::new(ENTRIES)))
    }
}

impl Cache {
    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }

    fn slot(&self, key: &str) -> Rc<Mutex<Option<Kept>>> {
        let mut entries = self.0.borrow_mut();
        while entries.peek_lru().is_some_and(|(_, entry)| entry.used_at.elapsed() > UNUSED_FOR) {
            entries.pop_lru();
        }
        let entry =
            entries.get_or_insert_mut(key.to_owned(), || Entry { kept: Rc::default(), used_at: Instant::now() });
        entry.used_at = Instant::now();
        entry.kept.clone()
    }

    /// What takes long to make is kept for longer, so that a large sweep leaves time for the other pages.
    /// With a `version`, it is also kept for as long as that stays the same.
    pub async fn get<T: Into<Json>>(
        &self,
        key: &str,
        version: String,
        make: impl AsyncFnOnce() -> Result<T>,
    ) -> Result<Json> {
        let slot = self.slot(key);
        let mut slot = slot.lock().await;
        let is_good = |kept: &&Kept| Instant::now() < kept.until || (!version.is_empty() && kept.version == version);
        if let Some(kept) = slot.as_ref().filter(is_good) {
            return Ok(kept.json.clone());
        }
        let began = Instant::now();
        let json: Json = make().await?.into();
        let until = began + FRESH_FOR.max((began.elapsed() * 4).min(began.elapsed() + 10 * FRESH_FOR));
        *slot = Some(Kept { json: json.clone(), version, until });
        Ok(json)
    }
}
