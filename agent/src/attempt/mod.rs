//! Carries out the controller's orders. Each allocation has one async task, which runs its attempts in turn.
//!
//! Orders aren't stored: a controller sends those of running attempts again on every connect. Running an order
//! adopts whatever tasks it already has, so the path after a restart is the ordinary one.

mod allocation;
mod environment;
pub mod failure;
pub(crate) mod file_op;
pub mod git;
pub mod interpreter;
pub mod metric_files;
mod readiness;
pub(crate) mod resources;
pub mod sessions;
mod shell;
pub mod snapshot;
pub(crate) mod steps;

use crate::Node;
use crate::control::ledger::{Action, Leftover};
use crate::control::shipping;
use crate::control::state::Handle;
use crate::host::directory::read_json;
use crate::supervisor::{Task, time_since_boot};
use allocation::Allocation;
use anyhow::Result;
use berth_proto::v1::{LogId, order};
use resources::{NodeResources, Record};
use std::collections::HashSet;
use std::sync::Arc;
use tokio::sync::mpsc;

fn spawn(node: &Arc<Node>, id: u64, resources: Option<NodeResources>) -> Handle {
    let (orders, inbox) = mpsc::unbounded_channel();
    let handle = Handle { orders, stop: Default::default(), lease: Default::default(), timeout: Default::default() };
    tokio::spawn(Allocation::new(node.clone(), id, resources, &handle).serve(inbox));
    handle
}

/// Takes up the allocations and logs that an earlier agent left.
pub fn resume(node: &Arc<Node>) -> Result<()> {
    let mut claimed = HashSet::new();
    for id in node.directory.allocations()? {
        // A power cut may have emptied it. An allocation has the id of its first attempt.
        let record = read_json(&node.directory.allocation(id)).unwrap_or(Record { attempt: id, ..Record::default() });
        let mut entries = node.state.lock();
        match entries.ledger.recover(id, record.attempt) {
            Leftover::Nothing => {
                let _ = std::fs::remove_file(node.directory.baseline(id));
                std::fs::remove_file(node.directory.allocation(id))?;
                continue;
            }
            Leftover::Server => claimed.extend([LogId::server(id)]),
            Leftover::Attempt => claimed.extend([LogId::server(id), LogId::run(record.attempt)]),
        }
        entries.handles.insert(id, spawn(node, id, Some(NodeResources::adopt(node, id, record)?)));
    }
    for log in node.directory.tasks()?.into_iter().filter(|log| !claimed.contains(log)) {
        Task::attach(&node.directory.task(log), None).map(|task| shipping::ship(node, log, task));
    }
    Ok(())
}

pub fn obey(node: &Arc<Node>, order: order::Kind) {
    let entries = &mut *node.state.lock();
    for action in entries.ledger.obey(order, time_since_boot()) {
        match action {
            Action::Run(start) => {
                let handle =
                    entries.handles.entry(start.allocation).or_insert_with(|| spawn(node, start.allocation, None));
                let _ = handle.orders.send(*start);
            }
            Action::Stop(id, how) => _ = entries.handles.get(&id).map(|handle| handle.stop.send_replace(how)),
            Action::Retime(id, attempt, timeout) => {
                _ = entries.handles.get(&id).map(|handle| handle.timeout.send_replace((attempt, timeout)))
            }
            Action::Disown(id) => node.gpus.disown(id),
            Action::Extend(id, until) => _ = entries.handles.get(&id).map(|handle| handle.lease.send_replace(until)),
            Action::Forget(attempt) => {
                let _ = std::fs::remove_file(node.directory.report(attempt));
                node.state.acknowledgements.send_replace(());
            }
        }
    }
}
