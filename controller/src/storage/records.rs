//! Where each record lies in the store.

use crate::storage::cold::Database;
use crate::storage::kv::Write;
use anyhow::{Context, Result};
use berth_model::{JobId, JobRecord};
use berth_proto::stored::Record;

/// Raised for any change that an older controller would misread. Each raise needs a migration.
pub const FORMAT: u32 = 3;

pub const CLUSTER: &str = "cluster";
pub const LIVE: &str = "live/";
pub const ENDED: &str = "ended/";
pub const NODES: &str = "nodes/";
pub const POINTS: &str = "points/";
pub const REQUESTS: &str = "requests/";
pub const USERS: &str = "users/";
pub const USAGE: &str = "usage/";
pub const BLOBS: &str = "blobs/";
pub const SEGMENTS: &str = "segments/";
pub const REMOVALS: &str = "removals/";
pub const PURGES: &str = "purges/";
pub const DESTINATIONS: &str = "destinations/";
pub const EVENTS: &str = "events/";
pub(crate) const PAGE: usize = 500;

/// Padded, so that key order is numeric order.
pub(crate) fn padded(number: u64) -> String {
    format!("{number:012}")
}

/// A key that lies `distance` numbers after `key`, if that starts with a number.
pub(crate) fn key_ahead(key: &str, distance: usize) -> Option<String> {
    let number: u64 = key.split(['/', '\0']).next()?.parse().ok()?;
    Some(padded(number.checked_add(distance as u64)?)).filter(|ahead| ahead.as_str() > key)
}

pub fn job_key(prefix: &str, job: JobId) -> String {
    format!("{prefix}{}", padded(job.0))
}

pub fn request_key(key: &str) -> String {
    format!("{REQUESTS}{key}")
}

pub fn put(key: String, record: &impl Record) -> Write {
    (key, Some(record.to_bytes().into()))
}

pub fn decode<R: Record>(key: &str, value: bytes::Bytes) -> Result<R> {
    R::from_bytes(value).with_context(|| format!("the stored record {key} is damaged"))
}

pub async fn get<R: Record>(db: &Database, key: &str) -> Result<Option<R>> {
    db.get(key).await?.map(|value| decode(key, value)).transpose()
}

pub async fn get_job(db: &Database, job: JobId) -> Result<Option<JobRecord>> {
    // In this order, a job that ends between the two reads is still found.
    match get(db, &job_key(LIVE, job)).await? {
        None => get(db, &job_key(ENDED, job)).await,
        live => Ok(live),
    }
}

/// Reads numbered records a page at a time.
pub struct Pages<'a> {
    db: &'a Database,
    prefix: String,
    next: Option<u64>,
    size: usize,
}

impl<'a> Pages<'a> {
    pub fn new(db: &'a Database, prefix: impl Into<String>, from: u64) -> Self {
        Pages { db, prefix: prefix.into(), next: Some(from), size: PAGE }
    }

    pub fn of(self, size: usize) -> Self {
        Pages { size, ..self }
    }

    /// `None` after the last page. A page is never empty.
    pub async fn next<R: Record>(&mut self) -> Result<Option<Vec<(u64, R)>>> {
        let Some(from) = self.next else { return Ok(None) };
        let mut page = Vec::new();
        for (number, value) in self.db.scan(&self.prefix, &padded(from), self.size).await? {
            let key = format!("{}{number}", self.prefix);
            page.push((
                number.parse().with_context(|| format!("the store has a stray key {key}"))?,
                decode(&key, value)?,
            ));
        }
        self.next = page.get(self.size - 1).map(|(last, _)| last + 1);
        Ok(Some(page).filter(|page| !page.is_empty()))
    }
}

/// The records under `prefix` from the key `from` on, which is moved past them. None are left if it is empty.
pub async fn next_page<R: Record>(db: &Database, prefix: &str, from: &mut String) -> Result<Vec<(String, R)>> {
    let page = db.scan(prefix, from, PAGE).await?;
    if let Some((last, _)) = page.last() {
        *from = format!("{last}\0");
    }
    page.into_iter().map(|(key, value)| decode(&key, value).map(|record| (key, record))).collect()
}

/// Visits every job. One that ends meanwhile may be seen twice, but none is missed.
pub(crate) async fn visit_jobs(db: &Database, mut visit: impl FnMut(JobRecord)) -> Result<()> {
    for prefix in [LIVE, ENDED] {
        let mut pages = Pages::new(db, prefix, 0);
        while let Some(page) = pages.next::<JobRecord>().await? {
            for (_, job) in page {
                visit(job);
            }
        }
    }
    Ok(())
}
