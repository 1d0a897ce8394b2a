//! Carries out the controller's orders. Each allocation has one async task, which drives its machine.
//!
//! Orders aren't stored: a controller sends those of running attempts again on every connect. Running an order
//! adopts whatever tasks it already has, so the path after a restart is the ordinary one.

mod allocation;
mod environment;
pub mod machine;
mod oversight;
mod readiness;
mod resources;
mod sessions;
mod shell;
mod steps;

use crate::control::ledger::{Action, Leftover};
use crate::control::state::{Handle, Retimed};
use crate::host::directory::read_json;
use crate::node::Node;
use crate::supervisor::Task;
use allocation::Allocation;
use anyhow::Result;
use berth_client::Dialer;
use berth_host::time_since_boot;
use berth_model::{AllocationId, LogId};
use berth_proto::v1::{self, order};
use resources::{NodeResources, Record};
use sessions::Sessions;
use std::collections::HashSet;
use std::sync::Arc;
use tokio::sync::mpsc;

pub struct Allocations {
    node: Arc<Node>,
    sessions: Sessions,
}

impl Allocations {
    /// Takes up the allocations and logs that an earlier agent left.
    pub fn resume(node: Arc<Node>) -> Result<Allocations> {
        let allocations = Allocations { node: node.clone(), sessions: Sessions::default() };
        let mut claimed = HashSet::new();
        for id in node.directory.allocations()? {
            // A power cut may have emptied it.
            let record = read_json(&node.directory.allocation(id));
            let record = record.unwrap_or(Record { attempt: id.first_attempt(), ..Record::default() });
            let mut entries = node.state.lock();
            match entries.ledger.recover(id, record.attempt) {
                Leftover::Nothing => {
                    let _ = std::fs::remove_file(node.directory.baseline(id));
                    std::fs::remove_file(node.directory.allocation(id))?;
                    continue;
                }
                Leftover::Server => claimed.extend([LogId::Server(id)]),
                Leftover::Attempt => claimed.extend([LogId::Server(id), LogId::Run(record.attempt)]),
            }
            entries.handles.insert(id, allocations.spawn(id, Some(NodeResources::adopt(&node, id, record)?)));
        }
        for log in node.directory.tasks()?.into_iter().filter(|log| !claimed.contains(log)) {
            if let Some(task) = Task::attach(&node.directory.task(log), None) {
                node.shipping.ship(log, task);
            }
        }
        Ok(allocations)
    }

    fn spawn(&self, id: AllocationId, resources: Option<NodeResources>) -> Handle {
        let (orders, inbox) = mpsc::unbounded_channel();
        let handle = Handle {
            orders,
            stop: Default::default(),
            lease: Default::default(),
            retimed: Default::default(),
            cue: Default::default(),
        };
        tokio::spawn(Allocation::new(self.node.clone(), self.sessions.clone(), id, resources, &handle).serve(inbox));
        handle
    }

    pub fn obey(&self, order: order::Kind) {
        let node = &self.node;
        let entries = &mut *node.state.lock();
        let handles = &mut entries.handles;
        for action in entries.ledger.obey(order, time_since_boot()) {
            match action {
                Action::Run(start) => {
                    let id = start.allocation_id();
                    let _ = handles.entry(id).or_insert_with(|| self.spawn(id, None)).orders.send(*start);
                }
                Action::Stop(id, how) if let Some(handle) = handles.get(&id) => {
                    handle.stop.send_replace(how);
                }
                Action::Retime { allocation, attempt, timeout } if let Some(handle) = handles.get(&allocation) => {
                    handle.retimed.send_replace(Some(Retimed { attempt, timeout }));
                }
                Action::Extend(id, until) if let Some(handle) = handles.get(&id) => {
                    handle.lease.send_replace(until);
                }
                Action::Cue(id, cue) if let Some(handle) = handles.get(&id) => {
                    handle.cue.send_replace(cue);
                }
                Action::Cue(..) | Action::Stop(..) | Action::Retime { .. } | Action::Extend(..) => {}
                Action::Disown(id) => node.gpus.disown(id),
                Action::Forget(attempt) => {
                    let _ = std::fs::remove_file(node.directory.report(attempt));
                    node.state.acknowledgements.send_replace(());
                }
            }
        }
    }

    pub fn open_tunnel(&self, dialer: Dialer, order: v1::OpenTunnel) {
        tokio::spawn(self.sessions.clone().receive(self.node.clone(), dialer, order));
    }
}
