//! Where each record lies in the store.

use crate::storage::cold::Database;
use crate::storage::kv::Write;
use anyhow::{Context, Result};
use berth_proto::store::v1::{JobRecord, PointRecord};
use berth_proto::v1::{Attempt, LogId};
use prost::Message;
use std::collections::{BTreeSet, HashSet, VecDeque};

/// Raised for any change that an older controller would misread. Each raise needs a migration.
/// Format 2 only adds to format 1, which is read as it is.
pub const FORMAT: u32 = 2;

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
const PAGE: usize = 500;

/// Padded, so that key order is numeric order.
fn padded(number: u64) -> String {
    format!("{number:012}")
}

/// A key that lies `distance` numbers after `key`, if that starts with a number.
pub(crate) fn key_ahead(key: &str, distance: usize) -> Option<String> {
    let number: u64 = key.split(['/', '\0']).next()?.parse().ok()?;
    Some(padded(number.checked_add(distance as u64)?)).filter(|ahead| ahead.as_str() > key)
}

pub fn job_key(prefix: &str, job: u64) -> String {
    format!("{prefix}{}", padded(job))
}

pub fn points_prefix(job: u64) -> String {
    format!("{POINTS}{}/", padded(job))
}

pub fn point_key(job: u64, point: u32) -> String {
    points_prefix(job) + &padded(point.into())
}

/// The job of a key such as `ended/JOB` or `points/JOB/POINT`.
pub(crate) fn job_of(key: &str) -> Option<u64> {
    key.split('/').nth(1)?.parse().ok()
}

pub fn request_key(key: &str) -> String {
    format!("{REQUESTS}{key}")
}

pub fn put(key: String, record: &impl Message) -> Write {
    (key, Some(record.encode_to_vec().into()))
}

pub fn decode<R: Message + Default>(key: &str, value: bytes::Bytes) -> Result<R> {
    R::decode(value).with_context(|| format!("the stored record {key} is damaged"))
}

pub async fn get<R: Message + Default>(db: &Database, key: &str) -> Result<Option<R>> {
    db.get(key).await?.map(|value| decode(key, value)).transpose()
}

pub async fn get_job(db: &Database, job: u64) -> Result<Option<JobRecord>> {
    // In this order, a job that ends between the two reads is still found.
    match get(db, &job_key(LIVE, job)).await? {
        None => get(db, &job_key(ENDED, job)).await,
        live => Ok(live),
    }
}

pub async fn get_points(db: &Database, job: u64) -> Result<Vec<(u32, PointRecord)>> {
    let (mut pages, mut points) = (Pages::new(db, points_prefix(job), 0), Vec::new());
    while let Some(page) = pages.next().await? {
        points.extend(page.into_iter().map(|(number, record)| (number as u32, record)));
    }
    Ok(points)
}

/// Reads the points of many jobs, in the order of their ids, with one call for a page of them and not one for each job.
pub struct PointReader<'a> {
    db: &'a Database,
    ahead: VecDeque<(String, bytes::Bytes)>,
    /// The key from which on nothing has been read. `None` if there is nothing more.
    unread: Option<String>,
}

impl<'a> PointReader<'a> {
    pub fn new(db: &'a Database) -> Self {
        PointReader { db, ahead: VecDeque::new(), unread: Some(String::new()) }
    }

    pub async fn of(&mut self, job: u64) -> Result<Vec<(u32, PointRecord)>> {
        let (first, next_job, mut points) = (padded(job) + "/", padded(job + 1), Vec::new());
        loop {
            while let Some((key, value)) = self.ahead.pop_front_if(|(key, _)| *key < next_job) {
                if let Some(number) = key.strip_prefix(&first) {
                    let number = number.parse().with_context(|| format!("the store has a stray key {POINTS}{key}"))?;
                    points.push((number, decode(&key, value)?));
                }
            }
            let Some(from) = self.unread.as_ref().filter(|from| **from < next_job) else { return Ok(points) };
            self.ahead = self.db.scan(POINTS, from.max(&first), PAGE).await?.into();
            self.unread = self.ahead.get(PAGE - 1).map(|(last, _)| format!("{last}\0"));
        }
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
    pub async fn next<R: Message + Default>(&mut self) -> Result<Option<Vec<(u64, R)>>> {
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
pub async fn next_page<R: Message + Default>(
    db: &Database,
    prefix: &str,
    from: &mut String,
) -> Result<Vec<(String, R)>> {
    let page = db.scan(prefix, from, PAGE).await?;
    page.last().into_iter().for_each(|(last, _)| *from = format!("{last}\0"));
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

/// Takes out of `logs` each that a job from `first_job` on has, other than those in `except`.
pub(crate) async fn drop_logs_in_use(
    db: &Database,
    logs: &mut HashSet<LogId>,
    first_job: u64,
    except: &BTreeSet<u64>,
) -> Result<()> {
    let mut from = padded(first_job);
    while !logs.is_empty()
        && let page = next_page::<PointRecord>(db, POINTS, &mut from).await?
        && !page.is_empty()
    {
        for (key, point) in page {
            if job_of(&format!("{POINTS}{key}")).is_some_and(|job| except.contains(&job)) {
                continue;
            }
            for log in point.attempts.iter().flat_map(Attempt::logs) {
                logs.remove(&log);
            }
        }
    }
    Ok(())
}
