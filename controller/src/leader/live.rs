//! What is only in memory, and passes the leader's task by: the tokens that count, GPU readings, and who is watching which job.

use berth_model::{JobId, JobRecord, PointRecord};
use berth_proto::v1::Heartbeat;
use parking_lot::{Mutex, MutexGuard};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::broadcast;

/// A watcher that falls further behind reads the store again.
const WATCH_BACKLOG: usize = 64;

/// What one commit changed in a job.
pub struct JobChange {
    pub job: JobRecord,
    pub points: Vec<(u32, PointRecord)>,
}

#[derive(Default)]
pub struct Live {
    inner: Mutex<Inner>,
    pub(crate) access: crate::auth::Access,
}

#[derive(Default)]
struct Inner {
    heartbeats: HashMap<String, Arc<Heartbeat>>,
    watchers: HashMap<JobId, broadcast::Sender<Arc<JobChange>>>,
    last_call: Option<Instant>,
}

impl Live {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock()
    }

    pub fn note_call(&self) {
        self.lock().last_call = Some(Instant::now());
    }

    pub fn quiet_for(&self) -> Duration {
        self.lock().last_call.get_or_insert_with(Instant::now).elapsed()
    }

    pub fn set_heartbeat(&self, node: &str, heartbeat: Heartbeat) {
        self.lock().heartbeats.insert(node.to_owned(), Arc::new(heartbeat));
    }

    pub fn heartbeat(&self, node: &str) -> Arc<Heartbeat> {
        self.lock().heartbeats.get(node).cloned().unwrap_or_default()
    }

    pub fn watch(&self, job: JobId) -> broadcast::Receiver<Arc<JobChange>> {
        let watchers = &mut self.lock().watchers;
        if watchers.len() == watchers.capacity() {
            watchers.retain(|_, sender| sender.receiver_count() > 0);
        }
        watchers.entry(job).or_insert_with(|| broadcast::Sender::new(WATCH_BACKLOG)).subscribe()
    }

    pub fn publish(&self, job: JobId, change: impl FnOnce() -> JobChange) {
        let sender = self.lock().watchers.get(&job).filter(|sender| sender.receiver_count() > 0).cloned();
        if let Some(sender) = sender {
            let _ = sender.send(Arc::new(change()));
        }
    }

    /// Ends every watch, since the next leader's changes won't come through here.
    pub fn end_watches(&self) {
        self.lock().watchers.clear();
    }
}
