//! Agents' sessions: reconciling when one connects, its reports, and the listing of nodes.

use super::Leader;
use crate::convert;
use anyhow::Result;
use berth_proto::store::v1::NodeRecord;
use berth_proto::v1::attempt_ended::Outcome;
use berth_proto::v1::node::gpu::State as GpuState;
use berth_proto::v1::node_status::{Condition, condition};
use berth_proto::v1::{self, order, report};
use berth_scheduler::{AllocationId, Event, Holding, NodeName};
use berth_spec::WARMUP_POINT;
use tokio::sync::mpsc;
use tonic::Status;

pub(crate) struct Session {
    pub id: u64,
    pub orders: mpsc::Sender<v1::Order>,
}

#[derive(Default)]
pub(super) struct NodeEntry {
    pub record: NodeRecord,
    pub session: Option<Session>,
    pub conditions: Vec<Condition>,
}

impl Leader {
    pub(super) fn connect(&mut self, hello: v1::Hello, session: Session) -> Result<Result<(), Status>> {
        let name: NodeName = hello.name.as_str().into();
        let node = self.nodes.entry(name.clone()).or_default();
        let (same_instance, same_boot) = (node.record.instance == hello.instance, node.record.boot_id == hello.boot_id);
        if node.session.is_some() && !same_instance {
            return Ok(Err(Status::already_exists(format!(
                "another agent is connected as `{name}`: give this one another --name"
            ))));
        }
        if !same_instance || !same_boot {
            (node.record.instance, node.record.boot_id) = (hello.instance, hello.boot_id);
            self.batch.nodes.insert(name.clone());
        }
        node.session = Some(session);
        tracing::info!(node = %name, "connected");
        self.batch.orders.retain(|(node, _)| *node != name);
        self.batch.orders.push((name.clone(), order::Kind::Pulse(v1::Pulse {})));
        self.update_status(&name, hello.status.unwrap_or_default());
        self.show_nodes();

        let holdings = self.scheduler.holdings(&name);
        for unknown in hello.allocations.iter().filter(|id| holdings.iter().all(|held| held.allocation.0 != **id)) {
            self.batch.stop(&name, *unknown, true);
        }
        for Holding { allocation, attempt, point, stopping, .. } in holdings {
            let Some(attempt) = attempt else {
                self.batch.stop(&name, allocation.0, false);
                continue;
            };
            let end = match (hello.attempts.contains(&attempt.0), same_instance, same_boot) {
                (true, ..) => None,
                (_, false, _) => Some((
                    Outcome::Forgotten,
                    format!("node {name} came back with another data directory; its processes may still run"),
                )),
                (_, _, false) => Some((Outcome::Rebooted, format!("node {name} restarted"))),
                _ => stopping.then(|| (Outcome::Cancelled, "cancelled".to_owned())),
            };
            if let Some((outcome, reason)) = end {
                let keeps_server = hello.allocations.contains(&allocation.0);
                self.end_attempt(
                    &name,
                    v1::AttemptEnded {
                        attempt: attempt.0,
                        outcome: outcome.into(),
                        reason,
                        keeps_server,
                        ..Default::default()
                    },
                );
            } else {
                // Either the order never arrived, or a restarted agent needs it, since it stores none.
                self.batch.orders.push((name.clone(), self.start_order(point, attempt)?));
            }
            if stopping {
                self.batch.stop(&name, allocation.0, false);
            }
        }
        Ok(Ok(()))
    }

    fn is_current(&self, name: &NodeName, session: u64) -> bool {
        self.nodes.get(name).and_then(|node| node.session.as_ref()).is_some_and(|current| current.id == session)
    }

    pub(super) fn disconnect(&mut self, name: &NodeName, session: u64) {
        if self.is_current(name, session) {
            tracing::warn!(node = %name, "unreachable; its jobs run on");
            self.nodes.entry(name.clone()).and_modify(|node| node.session = None);
            self.apply(Event::Unreachable(name.clone()));
            self.show_nodes();
        }
    }

    fn show_nodes(&self) {
        self.term.show_nodes(
            self.nodes.iter().filter(|(_, node)| node.session.is_some()).map(|(name, _)| name.to_string()).collect(),
        );
    }

    /// An agent that is too far behind is dropped. It gets what it missed when it connects again.
    pub(super) fn send(&mut self, name: &NodeName, order: order::Kind) {
        let Some(session) = self.nodes.get(name).and_then(|node| node.session.as_ref()) else { return };
        if session.orders.try_send(v1::Order { kind: Some(order) }).is_err() {
            self.disconnect(name, session.id);
        }
    }

    pub(super) fn report(&mut self, name: &NodeName, session: u64, report: report::Kind) {
        if !self.is_current(name, session) {
            return;
        }
        match report {
            report::Kind::Status(status) => self.update_status(name, status),
            report::Kind::ServerReady(ready) => self.server_ready(name, ready),
            report::Kind::AttemptEnded(end) => {
                self.batch.orders.push((name.clone(), order::Kind::Acknowledged(end.attempt)));
                self.end_attempt(name, end);
            }
            report::Kind::Released(allocation) => self.apply(Event::Released(AllocationId(allocation))),
            report::Kind::Hello(_) | report::Kind::Heartbeat(_) => {}
        }
    }

    fn update_status(&mut self, name: &NodeName, status: v1::NodeStatus) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let conditions = status.conditions.iter().map(convert::condition).collect();
        node.conditions = status.conditions;
        let inventory = status.inventory.unwrap_or_default();
        if node.record.inventory.as_ref() != Some(&inventory) {
            let info = convert::node_info(node.record.inventory.insert(inventory));
            self.batch.nodes.insert(name.clone());
            self.apply(Event::Inventory(name.clone(), info));
        }
        self.apply(Event::Conditions(name.clone(), conditions));
    }

    pub(crate) fn is_simulated(&self, node: &str) -> bool {
        self.nodes
            .get(node)
            .and_then(|node| node.record.inventory.as_ref())
            .is_some_and(|inventory| inventory.simulated)
    }

    pub(crate) fn list_nodes(&self) -> Vec<v1::Node> {
        self.nodes.iter().map(|(name, node)| self.describe_node(name, node)).collect()
    }

    fn describe_node(&self, name: &NodeName, node: &NodeEntry) -> v1::Node {
        let (holdings, heartbeat) = (self.scheduler.holdings(name), self.shared.live.heartbeat(name));
        let reachable = node.session.is_some();
        let gpu = |(position, gpu): (usize, &v1::GpuInfo)| {
            let holder = holdings.iter().find(|held| held.gpus.contains(&gpu.index)).map(|held| held.point);
            let (state, reason) = match (holder, node.conditions.get(position).filter(|_| reachable)) {
                (Some(point), _) if point.point == WARMUP_POINT => {
                    (GpuState::Allocated, format!("job {} (warm-up)", point.job))
                }
                (Some(point), _) if self.jobs[&point.job].record.is_sweep => {
                    (GpuState::Allocated, format!("job {}.{}", point.job, point.point))
                }
                (Some(point), _) => (GpuState::Allocated, format!("job {}", point.job)),
                (None, None) => (GpuState::Unknown, "the node is unreachable".to_owned()),
                (None, Some(condition)) => match condition.kind() {
                    condition::Kind::Free => (GpuState::Free, condition.reason.clone()),
                    condition::Kind::Busy => (GpuState::Busy, condition.reason.clone()),
                    condition::Kind::Unknown => (GpuState::Unknown, condition.reason.clone()),
                },
            };
            let reading = heartbeat.readings.iter().find(|reading| reachable && reading.index == gpu.index).copied();
            v1::node::Gpu { state: state.into(), reason, reading }
        };
        let gpus = node.record.inventory.iter().flat_map(|inventory| &inventory.gpus).enumerate().map(gpu).collect();
        v1::Node { name: name.to_string(), reachable, inventory: node.record.inventory.clone(), gpus }
    }
}
