//! The leader's chores, which keep the store small and old objects from piling up. None holds up its task.

use crate::Shared;
use crate::access::Role;
use crate::archive::Move;
use crate::leader::{Command, Leader, Reply};
use crate::logs::{LOGS, OUTPUTS, SNAPSHOTS, is_berths, snapshot_name};
use crate::records::{self, REQUESTS};
use crate::service::{ask, inspect};
use anyhow::{Context, Result};
use berth_proto::store::v1::RequestRecord;
use futures_util::TryStreamExt;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_secs(5);
/// So that a store which fills as fast as it is emptied is still compacted.
const MOVES_PER_TICK: usize = 100;
const REQUEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A key goes only if it was due the time before too, so even a wildly wrong clock leaves it this long.
const REQUEST_SWEEP: Duration = Duration::from_secs(600);
const PRUNING: std::ops::Range<Duration> = TICK..Duration::from_secs(3600);
const PAGE: usize = 500;

struct Chores {
    shared: Arc<Shared>,
    leader: mpsc::Sender<Command>,
    /// They get one tick more, for those who are reading them. `None` once there can be none.
    unused_segments: Option<BTreeSet<String>>,
    due_requests: BTreeSet<String>,
    /// For each kind of record, so that those which stay don't hide the rest.
    next_to_move: BTreeMap<&'static str, String>,
}

pub(crate) async fn keep_house(shared: Arc<Shared>, leader: mpsc::Sender<Command>) {
    let mut chores = Chores {
        shared: shared.clone(),
        leader,
        unused_segments: Some(BTreeSet::new()),
        due_requests: BTreeSet::new(),
        next_to_move: BTreeMap::new(),
    };
    let (mut next_sweep, mut next_pruning, mut last_complaints) =
        (Instant::now() + REQUEST_SWEEP, Instant::now(), Vec::new());
    let mut watchman = tokio::task::JoinSet::new();
    watchman.spawn(cancel_forsaken_shells(shared.clone(), chores.leader.clone()));
    loop {
        sleep(TICK).await;
        let _no_backup = shared.housekeeping.write().await;
        let mut results = vec![chores.move_records_out().await, shared.storage.archive.store.compact().await];
        if Instant::now() >= next_sweep {
            next_sweep = Instant::now() + REQUEST_SWEEP;
            results.push(chores.forget_requests(berth_proto::unix_time_ms()).await);
        }
        if let Some(period) = shared.retain.filter(|_| Instant::now() >= next_pruning) {
            next_pruning = Instant::now() + (period / 10).clamp(PRUNING.start, PRUNING.end);
            results.push(chores.prune(period).await);
        }
        let complaints: Vec<String> =
            results.into_iter().filter_map(|result| Some(format!("{:#}", result.err()?))).collect();
        for complaint in complaints.iter().filter(|complaint| !last_complaints.contains(*complaint)) {
            tracing::warn!("housekeeping is held up: {complaint}");
        }
        last_complaints = complaints;
    }
}

/// For a client that died before it attached, or whose leader did.
async fn cancel_forsaken_shells(shared: Arc<Shared>, leader: mpsc::Sender<Command>) -> Result<()> {
    let mut earlier = Vec::new();
    loop {
        sleep(TICK).await;
        let mut forsaken = inspect(&leader, Leader::interactive_jobs).await?;
        forsaken.retain(|job| shared.tunnels.attached.get(job).is_none());
        for job in forsaken.iter().filter(|job| earlier.contains(*job)) {
            let _ = ask(&leader, |reply| {
                Command::Cancel(Role::Admin, berth_proto::v1::Target { job: *job, point: None }, reply)
            })
            .await;
        }
        earlier = forsaken;
    }
}

impl Chores {
    async fn ask(&self, command: impl FnOnce(Reply<()>) -> Command) -> Result<()> {
        Ok(ask(&self.leader, command).await?)
    }

    /// Gives the key to go on from. It stops where nothing moves, since a long queue's definitions all stay.
    async fn move_from(&mut self, prefix: &'static str, mut from: String) -> Result<String> {
        for _ in 0..MOVES_PER_TICK {
            let stays = |key: &str, value: &_| self.shared.storage.keeps_in_the_store(key, value);
            let mut moved = self.shared.storage.archive.prepare_move(prefix, &from, stays).await?;
            let is_empty = moved.is_empty();
            from = moved.rest.take().unwrap_or_default();
            if !is_empty {
                self.unused_segments.get_or_insert_default();
                ask(&self.leader, |reply| Command::MoveOut(moved, reply)).await?;
            }
            if is_empty || from.is_empty() {
                break;
            }
        }
        Ok(from)
    }

    async fn move_records_out(&mut self) -> Result<()> {
        let storage = self.shared.storage.clone();
        let archive = &storage.archive;
        for name in storage.take_large_blobs() {
            self.move_from(records::BLOBS, name).await?;
        }
        for prefix in Move::PREFIXES.into_iter().filter(|_| archive.moves) {
            let from = self.next_to_move.get(prefix).cloned().unwrap_or_default();
            let rest = self.move_from(prefix, from).await?;
            self.next_to_move.insert(prefix, rest);
        }
        if let Some(earlier) = self.unused_segments.as_ref().filter(|_| archive.moves) {
            let unused = archive.unused_segments().await?;
            self.ask(Command::Confirm).await?;
            for name in unused.intersection(earlier) {
                archive.objects.delete(name).await?;
            }
            self.unused_segments = Some(&unused - earlier).filter(|left| !left.is_empty());
        }
        Ok(())
    }

    async fn forget_requests(&mut self, now_ms: u64) -> Result<()> {
        let due = due_requests(&self.shared.storage.archive, now_ms).await?;
        let earlier = std::mem::replace(&mut self.due_requests, due);
        for keys in Vec::from_iter(self.due_requests.intersection(&earlier).cloned()).chunks(PAGE) {
            self.ask(|reply| Command::Delete(keys.to_vec(), reply)).await?;
        }
        Ok(())
    }

    /// Ages go by the object store's own clock.
    async fn prune(&self, period: Duration) -> Result<()> {
        let objects = &self.shared.storage.archive.objects;
        // On a full disk, which is when pruning is needed most, the last reading serves.
        let stamped = objects.put("clock", Default::default()).await;
        let now = objects.describe("clock").await?.with_context(|| format!("{stamped:?}"))?.last_modified;
        let in_use = inspect(&self.leader, Leader::snapshots_in_use).await?;
        let in_use: BTreeSet<String> = in_use.iter().map(|name| snapshot_name(name)).collect();
        // A snapshot is stored a moment before its job.
        for (folder, period) in [(LOGS, period), (OUTPUTS, period), (SNAPSHOTS, period.max(PRUNING.end))] {
            let mut all = objects.list(folder);
            while let Some(object) = all.try_next().await? {
                if object.last_modified + period < now
                    && is_berths(object.location.as_ref())
                    && !in_use.contains(object.location.as_ref())
                {
                    objects.delete(object.location.as_ref()).await?;
                }
            }
        }
        Ok(())
    }
}

/// The keys of the requests that have outlived their job by a day.
async fn due_requests(archive: &crate::Archive, now_ms: u64) -> Result<BTreeSet<String>> {
    let is_old = |time_ms: u64| Duration::from_millis(now_ms.saturating_sub(time_ms)) > REQUEST_LIFE;
    let (mut due, mut from) = (BTreeSet::new(), String::new());
    while let page = records::next_page::<RequestRecord>(archive, REQUESTS, &mut from).await?
        && !page.is_empty()
    {
        for (key, request) in page {
            if is_old(request.made_at_ms)
                && let job = records::get_job(archive, request.job).await?
                && job.is_none_or(|job| job.final_state().has_ended() && is_old(job.finished_at_ms))
            {
                due.insert(records::request_key(&key));
            }
        }
    }
    Ok(due)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::{ENDED, LIVE, job_key, put, request_key};
    use crate::store::{RedbStore, Store};
    use berth_proto::store::v1::JobRecord;
    use berth_proto::v1::State;

    #[tokio::test]
    async fn a_requests_key_outlives_its_job_by_a_day() {
        let (dir, day) = (tempfile::tempdir().unwrap(), REQUEST_LIFE.as_millis() as u64);
        let store = Arc::new(RedbStore::open(&dir.path().join("store")).unwrap());
        let ended =
            |finished_at_ms| JobRecord { final_state: State::Failed.into(), finished_at_ms, ..Default::default() };
        let mut writes =
            vec![put(job_key(LIVE, 1), &JobRecord::default()), put(job_key(ENDED, 2), &ended(9 * day + 1))];
        writes.push(put(job_key(ENDED, 3), &ended(8 * day)));
        for (key, job, made_at_ms) in
            [("live", 1, 0), ("just ended", 2, 0), ("old", 3, 0), ("new", 3, 10 * day), ("removed", 4, 0)]
        {
            writes.push(put(request_key(key), &RequestRecord { job, points: 0, made_at_ms }));
        }
        store.lead(&|_| {}).await.unwrap().commit(vec![writes]).await.unwrap();
        let archive = crate::Archive::new(store, crate::Objects::in_memory(), false);
        assert_eq!(due_requests(&archive, 10 * day).await.unwrap(), ["old", "removed"].map(request_key).into());
    }
}
