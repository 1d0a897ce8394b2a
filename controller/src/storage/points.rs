//! Reads points. Each has a head, with its last attempt, and after that a record for each earlier attempt.

use crate::storage::cold::Database;
use crate::storage::records::{self, PAGE, POINTS, decode, padded};
use anyhow::{Context, Result};
use berth_model::{Attempt, AttemptId, JobId, LogId, PointId, PointRecord};
use berth_proto::stored::PointHead;
use bytes::Bytes;
use std::collections::{BTreeSet, HashSet, VecDeque};

/// A point is abridged after this many attempts have been read, so that no more are in memory whole.
const ABRIDGE_EVERY: usize = 64;

pub fn points_prefix(job: JobId) -> String {
    format!("{POINTS}{}/", padded(job.0))
}

pub fn point_key(point: PointId) -> String {
    points_prefix(point.job) + &padded(point.point.into())
}

pub fn attempt_key(point: PointId, attempt: AttemptId) -> String {
    format!("{}/{:020}", point_key(point), attempt.0)
}

/// What a key under [`POINTS`] names.
#[derive(Clone, Copy)]
pub struct PointKey {
    pub point: PointId,
    pub is_head: bool,
}

impl PointKey {
    pub fn parse(key: &str) -> Result<PointKey> {
        let parse = || {
            let mut parts = key.strip_prefix(POINTS)?.split('/');
            let point = JobId(parts.next()?.parse().ok()?).point(parts.next()?.parse().ok()?);
            Some(PointKey { point, is_head: parts.next().is_none() })
        };
        parse().with_context(|| format!("the store has a stray key {key}"))
    }
}

/// One record under [`POINTS`], with the attempt that it holds.
pub struct PointPart {
    pub key: String,
    pub point: PointId,
    pub attempt: Option<Attempt>,
}

impl PointPart {
    pub fn decode(key: String, value: Bytes) -> Result<PointPart> {
        let PointKey { point, is_head } = PointKey::parse(&key)?;
        let attempt =
            if is_head { decode::<PointHead>(&key, value)?.point.attempts.pop() } else { Some(decode(&key, value)?) };
        Ok(PointPart { key, point, attempt })
    }
}

/// Reads in key order, with one call to the store for a page of records.
pub struct PointReader<'a> {
    db: &'a Database,
    prefix: String,
    ahead: VecDeque<(String, Bytes)>,
    /// Nothing has been read from this key on, which is without the prefix. It is `None` if there is nothing more.
    unread: Option<String>,
}

impl<'a> PointReader<'a> {
    fn new(db: &'a Database, prefix: String, from: String) -> Self {
        PointReader { db, prefix, ahead: VecDeque::new(), unread: Some(from) }
    }

    pub fn from_job(db: &'a Database, first: JobId) -> Self {
        PointReader::new(db, POINTS.to_owned(), padded(first.0))
    }

    /// It reads the one job, from that point on.
    pub fn within_job(db: &'a Database, first: PointId) -> Self {
        PointReader::new(db, points_prefix(first.job), padded(first.point.into()))
    }

    async fn peek(&mut self) -> Result<Option<PointKey>> {
        if self.ahead.is_empty()
            && let Some(from) = &self.unread
        {
            let page = self.db.scan(&self.prefix, from, PAGE).await?;
            self.unread = page.get(PAGE - 1).map(|(last, _)| format!("{last}\0"));
            self.ahead = page.into_iter().map(|(rest, value)| (format!("{}{rest}", self.prefix), value)).collect();
        }
        self.ahead.front().map(|(key, _)| PointKey::parse(key)).transpose()
    }

    /// Unlike whole points, the parts leave out no attempt.
    pub async fn next_part(&mut self) -> Result<Option<PointPart>> {
        self.peek().await?;
        self.ahead.pop_front().map(|(key, value)| PointPart::decode(key, value)).transpose()
    }

    pub async fn next(&mut self) -> Result<Option<(PointId, PointRecord)>> {
        let Some(PointKey { point, is_head }) = self.peek().await? else { return Ok(None) };
        // A commit that landed in part may have left a warm-up's attempt without a head.
        let head = match self.ahead.pop_front_if(|_| is_head) {
            Some((key, value)) => decode(&key, value)?,
            None => PointHead::default(),
        };
        Ok(Some((point, self.complete(point, head).await?)))
    }

    async fn complete(&mut self, id: PointId, head: PointHead) -> Result<PointRecord> {
        let mut point = head.point;
        let last = point.attempts.pop();
        let mut read = 0;
        while self.peek().await?.is_some_and(|next| next.point == id)
            && let Some((key, value)) = self.ahead.pop_front()
        {
            let earlier: Attempt = decode(&key, value)?;
            if last.as_ref().is_none_or(|last| last.id != earlier.id) {
                point.attempts.push(earlier);
            }
            read += 1;
            if read % ABRIDGE_EVERY == 0 {
                point.abridge();
            }
        }
        point.attempts.reserve_exact(last.iter().len());
        point.attempts.extend(last);
        point.attempts.sort_by_key(|attempt| attempt.id);
        point.abridge();
        Ok(point)
    }

    /// For a reader made with [`PointReader::from_job`]. Jobs must be asked for in the order of their ids.
    pub async fn points_of(&mut self, job: JobId) -> Result<Vec<(u32, PointRecord)>> {
        let first_key = points_prefix(job);
        while self.ahead.pop_front_if(|(key, _)| *key < first_key).is_some() {}
        if let Some(unread) = &mut self.unread {
            *unread = padded(job.0).max(std::mem::take(unread));
        }
        let mut points = Vec::new();
        while self.peek().await?.is_some_and(|next| next.point.job == job)
            && let Some((id, point)) = self.next().await?
        {
            points.push((id.point, point));
        }
        Ok(points)
    }
}

pub async fn get_point(db: &Database, id: PointId) -> Result<Option<PointRecord>> {
    match records::get::<PointHead>(db, &point_key(id)).await? {
        Some(head) if head.has_earlier_attempts => {
            PointReader::new(db, point_key(id) + "/", String::new()).complete(id, head).await.map(Some)
        }
        head => Ok(head.map(|head| head.point)),
    }
}

pub async fn get_points(db: &Database, job: JobId) -> Result<Vec<(u32, PointRecord)>> {
    let mut reader = PointReader::within_job(db, job.point(0));
    let mut points = Vec::new();
    while let Some((id, point)) = reader.next().await? {
        points.push((id.point, point));
    }
    Ok(points)
}

/// Takes out of `logs` each that a job from `first_job` on has, other than those in `except`.
pub async fn drop_logs_in_use(
    db: &Database,
    logs: &mut HashSet<LogId>,
    first_job: JobId,
    except: &BTreeSet<JobId>,
) -> Result<()> {
    let mut reader = PointReader::from_job(db, first_job);
    while !logs.is_empty()
        && let Some(part) = reader.next_part().await?
    {
        if !except.contains(&part.point.job) {
            for log in part.attempt.iter().flat_map(Attempt::logs) {
                logs.remove(&log);
            }
        }
    }
    Ok(())
}
