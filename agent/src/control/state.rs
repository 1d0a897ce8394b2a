//! The ledger as the agent's tasks share it, with the way to each allocation's task.

use crate::control::ledger::{Ledger, Stop};
use berth_host::time_since_boot;
use berth_model::{AllocationId, AttemptId};
use berth_proto::v1::{self, report};
use parking_lot::{Mutex, MutexGuard};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, mpsc, watch};

pub struct Handle {
    pub orders: mpsc::UnboundedSender<v1::Start>,
    pub stop: watch::Sender<Stop>,
    /// With `requeue_after`, until when its tasks may run.
    pub lease: watch::Sender<Duration>,
    pub retimed: watch::Sender<Option<Retimed>>,
    pub cue: watch::Sender<v1::Cue>,
}

/// The timeout of an attempt whose order has come again.
#[derive(Clone, Copy)]
pub struct Retimed {
    pub attempt: AttemptId,
    pub timeout: Option<Duration>,
}

#[derive(Default)]
pub struct Entries {
    pub ledger: Ledger,
    pub handles: BTreeMap<AllocationId, Handle>,
    /// By attempt, while it runs.
    pub progress: BTreeMap<AttemptId, v1::heartbeat::Progress>,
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
        self.entries.lock()
    }

    pub fn send(&self, report: report::Kind) {
        let mut entries = self.lock();
        if let report::Kind::AttemptEnded(end) = &report {
            entries.progress.remove(&AttemptId(end.attempt));
        }
        entries.ledger.report(report, time_since_boot());
        self.news.notify_one();
    }

    /// Changes what heartbeats say of an attempt.
    pub fn note(&self, attempt: AttemptId, change: impl FnOnce(&mut v1::heartbeat::Progress)) {
        change(
            self.lock()
                .progress
                .entry(attempt)
                .or_insert_with(|| v1::heartbeat::Progress { attempt: attempt.0, ..Default::default() }),
        )
    }

    pub fn close(&self, allocation: AllocationId) {
        let mut entries = self.lock();
        entries.ledger.close(allocation);
        entries.handles.remove(&allocation);
        self.news.notify_one();
    }

    pub async fn acknowledged(&self, attempt: AttemptId) {
        let mut acknowledgements = self.acknowledgements.subscribe();
        while self.lock().ledger.is_unacknowledged(attempt) {
            let _ = acknowledgements.changed().await;
        }
    }
}
