//! What the agent holds, and what it still has to tell the controller.

use crate::lock;
use berth_proto::v1::{self, AttemptEnded, report};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;
use tokio::sync::{Notify, mpsc, watch};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stop {
    No,
    WhenIdle,
    Now,
}

/// The way to an allocation's task.
pub struct Handle {
    pub orders: mpsc::UnboundedSender<v1::Start>,
    pub stop: watch::Sender<Stop>,
    /// The last attempt that it was given, and whether this process gave it.
    pub attempt: (u64, bool),
}

#[derive(Default)]
pub struct Entries {
    pub allocations: BTreeMap<u64, Handle>,
    /// Until acknowledged, each with the time that it was made.
    pub reports: BTreeMap<u64, (AttemptEnded, Instant)>,
    /// By attempt, while it runs.
    pub addresses: BTreeMap<u64, String>,
    pub metrics: BTreeMap<u64, Vec<v1::Metric>>,
    /// Not yet sent on the present connection.
    unsent: Vec<report::Kind>,
}

pub struct Ledger {
    entries: Mutex<Entries>,
    /// Signalled when there is something to send.
    pub news: Arc<Notify>,
}

impl Ledger {
    pub fn new(reports: Vec<AttemptEnded>) -> Ledger {
        let reports = reports.into_iter().map(|report| (report.attempt, (report, Instant::now()))).collect();
        Ledger { entries: Mutex::new(Entries { reports, ..Default::default() }), news: Arc::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, Entries> {
        lock(&self.entries)
    }

    pub fn send(&self, report: report::Kind) {
        let mut entries = self.lock();
        match &report {
            report::Kind::ServerReady(ready) => _ = entries.addresses.insert(ready.attempt, ready.address.clone()),
            report::Kind::AttemptEnded(end) => {
                entries.addresses.remove(&end.attempt);
                entries.metrics.remove(&end.attempt);
                entries.reports.insert(end.attempt, (end.clone(), Instant::now()));
            }
            _ => {}
        }
        entries.unsent.push(report);
        self.news.notify_one();
    }

    pub fn take_unsent(&self) -> Vec<report::Kind> {
        std::mem::take(&mut self.lock().unsent)
    }

    /// Queues again all that a controller may have missed, and gives the allocations and attempts that are known.
    pub fn begin_connection(&self) -> (Vec<u64>, Vec<u64>) {
        let entries = &mut *self.lock();
        let ready = |(attempt, address): (&u64, &String)| {
            report::Kind::ServerReady(v1::ServerReady { attempt: *attempt, address: address.clone() })
        };
        let ended = |(report, made): &(AttemptEnded, Instant)| {
            report::Kind::AttemptEnded(AttemptEnded {
                age_ms: report.age_ms + made.elapsed().as_millis() as u64,
                ..report.clone()
            })
        };
        entries.unsent = entries.addresses.iter().map(ready).chain(entries.reports.values().map(ended)).collect();
        let attempts: BTreeSet<u64> = entries
            .allocations
            .values()
            .map(|handle| handle.attempt.0)
            .chain(entries.reports.keys().copied())
            .collect();
        (entries.allocations.keys().copied().collect(), attempts.into_iter().collect())
    }
}
