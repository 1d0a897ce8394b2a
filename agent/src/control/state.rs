//! The ledger as the agent's tasks share it, with the way to each allocation's task.

use crate::control::ledger::{Ledger, Stop};
use crate::lock;
use crate::supervisor::time_since_boot;
use berth_proto::v1::{self, report};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::sync::{Notify, mpsc, watch};

pub struct Handle {
    pub orders: mpsc::UnboundedSender<v1::Start>,
    pub stop: watch::Sender<Stop>,
    /// With `requeue_after`, until when its tasks may run.
    pub lease: watch::Sender<Duration>,
    /// An attempt, and its timeout if its order has come again.
    pub timeout: watch::Sender<(u64, Option<Duration>)>,
}

#[derive(Default)]
pub struct Entries {
    pub ledger: Ledger,
    pub handles: BTreeMap<u64, Handle>,
    /// By attempt, while it runs.
    pub progress: BTreeMap<u64, v1::heartbeat::Progress>,
    pub sessions: BTreeMap<u64, Arc<crate::attempt::sessions::ExecSessions>>,
}

#[derive(Default)]
pub struct AgentState {
    entries: Mutex<Entries>,
    /// Signalled when there is something to send.
    pub news: Arc<Notify>,
    pub acknowledgements: watch::Sender<()>,
}

impl AgentState {
    pub fn lock(&self) -> MutexGuard<'_, Entries> {
        lock(&self.entries)
    }

    pub fn send(&self, report: report::Kind) {
        let mut entries = self.lock();
        if let report::Kind::AttemptEnded(end) = &report {
            entries.progress.remove(&end.attempt);
        }
        entries.ledger.report(report, time_since_boot());
        self.news.notify_one();
    }

    /// Changes what heartbeats say of an attempt.
    pub fn note(&self, attempt: u64, change: impl FnOnce(&mut v1::heartbeat::Progress)) {
        change(
            self.lock()
                .progress
                .entry(attempt)
                .or_insert_with(|| v1::heartbeat::Progress { attempt, ..Default::default() }),
        )
    }

    pub fn close(&self, allocation: u64) {
        let mut entries = self.lock();
        entries.ledger.close(allocation);
        entries.handles.remove(&allocation);
        self.news.notify_one();
    }

    pub async fn acknowledged(&self, attempt: u64) {
        let mut acknowledgements = self.acknowledgements.subscribe();
        while self.lock().ledger.is_unacknowledged(attempt) {
            let _ = acknowledgements.changed().await;
        }
    }
}
