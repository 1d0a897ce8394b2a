//! Carries out the controller's orders. Each allocation has one async task, which runs its attempts in turn.
//!
//! Orders aren't stored: a controller sends those of running attempts again on every connect. Running an order
//! adopts whatever tasks it already has, so the path after a restart is the ordinary one.

mod allocation;
mod attempt;
mod environment;
mod git;
mod holding;
mod metric_files;
mod readiness;
mod verdict;

use crate::directory::read_json;
use crate::ledger::{Handle, Stop};
use crate::supervisor::Task;
use crate::{Node, shipping};
use allocation::Allocation;
use anyhow::Result;
use berth_proto::v1::{self, LogId, report};
use holding::{Holding, Record};
use std::collections::HashSet;
use std::sync::Arc;
use tokio::sync::{mpsc, watch};

fn spawn(node: &Arc<Node>, id: u64, holding: Option<Holding>) -> Handle {
    let ((orders, inbox), stop) = (mpsc::unbounded_channel(), watch::Sender::new(Stop::No));
    let attempt = (holding.as_ref().map_or(0, |holding| holding.record.attempt), false);
    tokio::spawn(Allocation::new(node.clone(), id, holding, stop.subscribe()).serve(inbox));
    Handle { orders, stop, attempt }
}

/// Takes up the allocations and logs that an earlier agent left.
pub fn resume(node: &Arc<Node>) -> Result<()> {
    let mut claimed = HashSet::new();
    for id in node.directory.allocations()? {
        let record = read_json::<Record>(&node.directory.allocation(id)).unwrap_or_default();
        let is_latest = |report: &v1::AttemptEnded| report.allocation == id && report.attempt >= record.attempt;
        let keeps_server = node
            .ledger
            .lock()
            .reports
            .values()
            .rfind(|(report, _)| is_latest(report))
            .map(|(report, _)| report.keeps_server);
        match keeps_server {
            // It had been released, and only its record was left.
            Some(false) => {
                std::fs::remove_file(node.directory.allocation(id))?;
                continue;
            }
            Some(true) => claimed.extend([LogId::server(id)]),
            None => claimed.extend([LogId::server(id), LogId::run(record.attempt)]),
        }
        let handle = spawn(node, id, Some(Holding::adopt(node, id, record)?));
        node.ledger.lock().allocations.insert(id, handle);
    }
    for log in node.directory.tasks()?.into_iter().filter(|log| !claimed.contains(log)) {
        Task::attach(&node.directory.task(log)).map(|task| shipping::ship(node, log, task));
    }
    Ok(())
}

pub fn start(node: &Arc<Node>, start: v1::Start) {
    let mut ledger = node.ledger.lock();
    if ledger.reports.contains_key(&start.attempt) {
        return;
    }
    let handle = ledger.allocations.entry(start.allocation).or_insert_with(|| spawn(node, start.allocation, None));
    if std::mem::replace(&mut handle.attempt, (start.attempt, true)) != (start.attempt, true) {
        let _ = handle.orders.send(start);
    }
}

pub fn stop(node: &Node, order: v1::Stop) {
    let wanted = if order.when_idle { Stop::WhenIdle } else { Stop::Now };
    let stopping = node.ledger.lock().allocations.get(&order.allocation).map(|handle| {
        handle.stop.send_if_modified(|stop| *stop < wanted && std::mem::replace(stop, wanted) != wanted);
    });
    if order.when_idle {
        node.gpus.disown(order.allocation);
    }
    if stopping.is_none() {
        node.ledger.send(report::Kind::Released(order.allocation));
    }
}

pub fn acknowledge(node: &Node, attempt: u64) {
    node.ledger.lock().reports.remove(&attempt);
    let _ = std::fs::remove_file(node.directory.report(attempt));
}
