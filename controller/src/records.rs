//! Where each record lies in the store.

use crate::store::{Store, Write};
use anyhow::{Context, Result};
use berth_proto::store::v1::JobRecord;
use prost::Message;

/// Raised for any change that an older controller would misread. Each raise needs a migration.
pub const FORMAT: u32 = 1;

pub const CLUSTER: &str = "cluster";
pub const LIVE: &str = "live/";
pub const ENDED: &str = "ended/";
pub const NODES: &str = "nodes/";
const PAGE: usize = 500;

/// Padded, so that key order is numeric order.
fn padded(number: u64) -> String {
    format!("{number:012}")
}

pub fn job_key(prefix: &str, job: u64) -> String {
    format!("{prefix}{}", padded(job))
}

pub fn points_prefix(job: u64) -> String {
    format!("points/{}/", padded(job))
}

pub fn point_key(job: u64, point: u32) -> String {
    points_prefix(job) + &padded(point.into())
}

pub fn request_key(key: &str) -> String {
    format!("requests/{key}")
}

pub fn put(key: String, record: &impl Message) -> Write {
    (key, Some(record.encode_to_vec().into()))
}

pub fn decode<R: Message + Default>(key: &str, value: bytes::Bytes) -> Result<R> {
    R::decode(value).with_context(|| format!("the stored record {key} is damaged"))
}

pub async fn get<R: Message + Default>(store: &dyn Store, key: &str) -> Result<Option<R>> {
    store.get(key).await?.map(|value| decode(key, value)).transpose()
}

pub async fn get_job(store: &dyn Store, job: u64) -> Result<Option<JobRecord>> {
    // In this order, a job that ends between the two reads is still found.
    match get(store, &job_key(LIVE, job)).await? {
        None => get(store, &job_key(ENDED, job)).await,
        live => Ok(live),
    }
}

/// Reads numbered records a page at a time.
pub struct Pages<'a> {
    store: &'a dyn Store,
    prefix: String,
    next: Option<u64>,
}

impl<'a> Pages<'a> {
    pub fn new(store: &'a dyn Store, prefix: impl Into<String>, from: u64) -> Self {
        Pages { store, prefix: prefix.into(), next: Some(from) }
    }

    /// `None` after the last page. A page is never empty.
    pub async fn next<R: Message + Default>(&mut self) -> Result<Option<Vec<(u64, R)>>> {
        let Some(from) = self.next else { return Ok(None) };
        let mut page = Vec::new();
        for (number, value) in self.store.scan(&self.prefix, &padded(from), PAGE).await? {
            let key = format!("{}{number}", self.prefix);
            page.push((
                number.parse().with_context(|| format!("the store has a stray key {key}"))?,
                decode(&key, value)?,
            ));
        }
        self.next = page.get(PAGE - 1).map(|(last, _)| last + 1);
        Ok(Some(page).filter(|page| !page.is_empty()))
    }
}
