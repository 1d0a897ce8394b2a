//! Forgets the keys of requests, once nobody can still be sending them again.

use super::Chores;
use crate::storage::cold::Database;
use crate::storage::records::{self, REQUESTS};
use anyhow::Result;
use berth_model::JobId;
use berth_proto::store::v1::RequestRecord;
use std::collections::BTreeSet;
use std::time::Duration;

const REQUEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A key goes only if it was due the time before too, so even a wildly wrong clock leaves it this long.
pub(super) const REQUEST_SWEEP: Duration = Duration::from_secs(600);

impl Chores {
    pub(super) async fn forget_requests(&mut self) -> Result<()> {
        let due = due_requests(&self.storage.db, berth_host::unix_time_ms()).await?;
        let earlier = std::mem::replace(&mut self.due_requests, due);
        self.write(self.due_requests.intersection(&earlier).map(|key| (key.clone(), None)).collect()).await
    }
}

/// The keys of the requests that have outlived their job by a day.
async fn due_requests(db: &Database, now_ms: u64) -> Result<BTreeSet<String>> {
    let is_old = |time_ms: u64| Duration::from_millis(now_ms.saturating_sub(time_ms)) > REQUEST_LIFE;
    let mut due = BTreeSet::new();
    let mut from = String::new();
    while let page = records::next_page::<RequestRecord>(db, REQUESTS, &mut from).await?
        && !page.is_empty()
    {
        for (key, request) in page {
            if !is_old(request.made_at_ms) {
                continue;
            }
            let job = match request.job {
                Some(job) => records::get_job(db, JobId(job)).await?,
                None => None,
            };
            if job.is_none_or(|job| job.has_expired(REQUEST_LIFE, now_ms)) {
                due.insert(records::request_key(&key));
            }
        }
    }
    Ok(due)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::kv::{RedbStore, Store};
    use crate::storage::objects::Objects;
    use crate::storage::records::{ENDED, LIVE, job_key, put, request_key};
    use berth_model::{JobRecord, State};
    use std::sync::Arc;

    #[tokio::test]
    async fn a_requests_key_outlives_its_job_by_a_day() {
        let dir = tempfile::tempdir().unwrap();
        let day = REQUEST_LIFE.as_millis() as u64;
        let store = Arc::new(RedbStore::open(&dir.path().join("store")).unwrap());
        let ended = |finished_at_ms| JobRecord {
            final_state: Some(State::Failed),
            finished_at_ms: Some(finished_at_ms),
            ..Default::default()
        };
        let mut writes = vec![
            put(job_key(LIVE, JobId(1)), &JobRecord::default()),
            put(job_key(ENDED, JobId(2)), &ended(9 * day + 1)),
        ];
        writes.push(put(job_key(ENDED, JobId(3)), &ended(8 * day)));
        for (key, job, made_at_ms) in
            [("live", 1, 0), ("just ended", 2, 0), ("old", 3, 0), ("new", 3, 10 * day), ("removed", 4, 0)]
        {
            writes.push(put(request_key(key), &RequestRecord { job: Some(job), count: 0, made_at_ms }));
        }
        store.lead(&|_| {}).await.unwrap().commit(vec![writes]).await.unwrap();
        let db = Database::new(store, Objects::in_memory(), false);
        assert_eq!(due_requests(&db, 10 * day).await.unwrap(), ["old", "removed"].map(request_key).into());
    }
}
