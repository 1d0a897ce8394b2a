//! What is only in memory, and passes the leader's task by: the tokens that count, GPU readings, the nodes'
//! clocks, and who is watching which job.

use super::activity::{GpuActivity, NodeActivity};
use berth_model::{JobId, JobRecord, PointRecord};
use berth_proto::v1::{GpuReading, Heartbeat};
use parking_lot::{Mutex, MutexGuard};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::broadcast;

/// A watcher that falls further behind reads the store again.
const WATCH_BACKLOG: usize = 64;
/// It keeps offsets above zero, for a node that has been up for longer than this controller.
const CLOCK_BASE: Duration = Duration::from_secs(1 << 32);
/// Two quartz clocks differ in pace by less than one part in this many.
const DRIFT: u32 = 5000;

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
    clocks: HashMap<String, Clock>,
    activities: HashMap<String, NodeActivity>,
    watchers: HashMap<JobId, broadcast::Sender<Arc<JobChange>>>,
    last_call: Option<Instant>,
}

/// How far a node's clock is behind this controller's. The report that was least long on its way tells that best.
#[derive(Clone, Copy)]
struct Clock {
    offset: Duration,
    as_of: Duration,
    is_sure: bool,
}

impl Live {
    /// `sent_at` is on the node's clock. With `is_sure`, this report or an earlier one wasn't long on its way.
    pub fn note_clock(&self, node: &str, sent_at: Duration, now: Duration, is_sure: bool) {
        let offset = (now + CLOCK_BASE).saturating_sub(sent_at);
        let clocks = &mut self.lock().clocks;
        match clocks.get_mut(node) {
            Some(clock) => {
                let drifted = clock.offset + now.saturating_sub(clock.as_of) / DRIFT;
                *clock = Clock { offset: offset.min(drifted), as_of: now, is_sure };
            }
            None => _ = clocks.insert(node.to_owned(), Clock { offset, as_of: now, is_sure }),
        }
    }

    /// The node may have restarted since its last session.
    pub fn forget_clock(&self, node: &str) {
        self.lock().clocks.remove(node);
    }

    /// Added to a time on that node, it gives one that can be compared with those of the others.
    pub fn clock_offset_ms(&self, node: &str) -> Option<u64> {
        Some(self.lock().clocks.get(node).filter(|clock| clock.is_sure)?.offset.as_millis() as u64)
    }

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

    pub fn note_activity(&self, node: &str, readings: &[GpuReading], now: Duration) {
        self.lock().activities.entry(node.to_owned()).or_default().note(readings, now);
    }

    pub(crate) fn activity<T>(&self, node: &str, gpu: u32, look: impl FnOnce(&GpuActivity) -> T) -> Option<T> {
        self.lock().activities.get(node)?.gpus.get(&gpu).map(look)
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
