//! The leader's chores, which keep the store small and carry out deletions. None holds up its task, and each can be
//! broken off anywhere and begun again.

mod garbage;
mod moving;
mod notifications;
mod removal;
mod requests;
mod retention;
mod shells;

pub(crate) use shells::Shells;

use crate::leader::{Command, Inbox, Reply};
use crate::storage::Storage;
use crate::storage::kv::Write;
use crate::storage::logs::Logs;
use anyhow::Result;
use berth_proto::store::v1::PurgeRecord;
use requests::REQUEST_SWEEP;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, RwLock, watch};
use tokio::time::{Instant, timeout};

const TICK: Duration = Duration::from_secs(5);
/// Pruning, and the search for what no job uses, come after a tenth of `--retain`, within these bounds.
const PRUNING: std::ops::Range<Duration> = TICK..Duration::from_secs(3600);
const PATROL: Duration = Duration::from_secs(2);
const WRITES_AT_ONCE: usize = 500;

/// What the services see of it.
#[derive(Default)]
pub(crate) struct Housekeeping {
    /// How long logs and outputs are kept.
    pub retain: Option<Duration>,
    pub shells: Shells,
    pub deliveries: notifications::Deliveries,
    /// Written to for each round, and read by backups.
    pub turn: RwLock<()>,
    /// Begins a round before its time.
    pub wake: Notify,
    /// Sent after each round.
    pub complaints: watch::Sender<Vec<String>>,
    pub removal_complaint: watch::Sender<Option<String>>,
    /// The keys of the purges that nodes have carried out.
    purged: watch::Sender<BTreeSet<String>>,
}

impl Housekeeping {
    pub fn new(retain: Option<Duration>) -> Housekeeping {
        Housekeeping { retain, ..Housekeeping::default() }
    }

    pub fn note_purged(&self, key: String) {
        self.purged.send_modify(|keys| _ = keys.insert(key));
    }
}

struct Chores {
    housekeeping: Arc<Housekeeping>,
    storage: Arc<Storage>,
    logs: Arc<Logs>,
    leader: Inbox,
    /// They get one tick more, for those who are reading them. `None` once there can be none.
    unused_segments: Option<(Instant, BTreeSet<String>)>,
    due_requests: BTreeSet<String>,
    /// For each kind of record, so that those which stay don't hide the rest.
    next_to_move: BTreeMap<&'static str, String>,
    /// By key, as they are in the store. `None` until they have been read.
    purges: Option<BTreeMap<String, PurgeRecord>>,
    next_sweep: Instant,
    next_pruning: Instant,
}

async fn patrol(leader: Inbox) -> Result<()> {
    loop {
        tokio::time::sleep(PATROL).await;
        leader.send(Command::Patrol).await?;
    }
}

pub(crate) async fn keep_house(housekeeping: Arc<Housekeeping>, storage: Arc<Storage>, logs: Arc<Logs>, leader: Inbox) {
    let mut watchman = tokio::task::JoinSet::new();
    watchman.spawn(shells::cancel_abandoned(housekeeping.clone(), leader.clone()));
    watchman.spawn(patrol(leader.clone()));
    watchman.spawn(notifications::deliver_forever(housekeeping.clone(), storage.clone(), leader.clone()));
    let mut chores = Chores {
        housekeeping: housekeeping.clone(),
        storage,
        logs,
        leader,
        unused_segments: Some((Instant::now(), BTreeSet::new())),
        due_requests: BTreeSet::new(),
        next_to_move: BTreeMap::new(),
        purges: None,
        next_sweep: Instant::now() + REQUEST_SWEEP,
        next_pruning: Instant::now(),
    };

    loop {
        let _ = timeout(TICK, housekeeping.wake.notified()).await;
        let _no_backup = housekeeping.turn.write().await;
        let complaints = chores.round().await;
        for complaint in complaints.iter().filter(|complaint| !housekeeping.complaints.borrow().contains(*complaint)) {
            tracing::warn!("housekeeping: {complaint}");
        }
        housekeeping.complaints.send_replace(complaints);
    }
}

impl Chores {
    /// Gives what went wrong. One chore that fails doesn't keep the others from being done.
    async fn round(&mut self) -> Vec<String> {
        let removed = self.carry_out_removals().await;
        self.housekeeping.removal_complaint.send_replace(removed.as_ref().err().map(|error| format!("{error:#}")));
        let mut results = vec![removed, self.move_records_out().await, self.storage.db.store.compact().await];
        if Instant::now() >= self.next_sweep {
            self.next_sweep = Instant::now() + REQUEST_SWEEP;
            results.push(self.forget_requests().await);
        }
        if Instant::now() >= self.next_pruning {
            let pruned = self.prune().await;
            if pruned.is_ok() {
                let pause = self
                    .housekeeping
                    .retain
                    .map_or(PRUNING.end, |period| (period / 10).clamp(PRUNING.start, PRUNING.end));
                self.next_pruning = Instant::now() + pause;
            }
            results.push(pruned);
        }
        let complaints = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}"));
        BTreeSet::from_iter(complaints).into_iter().collect()
    }

    async fn ask(&self, command: impl FnOnce(Reply<()>) -> Command) -> Result<()> {
        Ok(self.leader.ask(command).await?)
    }

    /// In order, and a few at a time, so that the leader's other work gets in between.
    async fn write(&self, writes: Vec<Write>) -> Result<()> {
        for some in writes.chunks(WRITES_AT_ONCE) {
            self.ask(|reply| Command::Write(some.iter().map(|write| vec![write.clone()]).collect(), reply)).await?;
        }
        Ok(())
    }
}
