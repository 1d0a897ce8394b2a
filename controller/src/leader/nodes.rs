//! Agents' sessions: reconciling when one connects, and its reports.

use super::Leader;
use crate::leader::convert;
use anyhow::Result;
use berth_proto::store::v1::NodeRecord;
use berth_proto::v1::attempt_ended::Outcome;
use berth_proto::v1::{self, node_status, order, report};
use berth_scheduler::{AllocationId, AllocationInfo, Condition, Event, NodeName};
use tokio::sync::mpsc;

pub struct Session {
    /// Higher for each Hello that arrives.
    pub id: u64,
    pub orders: mpsc::Sender<v1::Order>,
}

#[derive(Default)]
pub(super) struct NodeEntry {
    pub record: NodeRecord,
    pub session: Option<Session>,
    pub last_session: u64,
    pub process: String,
    pub conditions: Vec<node_status::Condition>,
    pub obstacle: String,
}

pub(super) fn drain_key(gpu: &v1::GpuInfo) -> String {
    if gpu.uuid.is_empty() { gpu.index.to_string() } else { gpu.uuid.clone() }
}

impl NodeEntry {
    pub fn gpus(&self) -> &[v1::GpuInfo] {
        self.record.inventory.as_ref().map_or(&[], |inventory| &inventory.gpus)
    }

    /// One that was drained before it could be identified stays so once it is.
    pub fn is_drained(&self, gpu: &v1::GpuInfo) -> bool {
        self.record.drained_gpus.iter().any(|key| *key == gpu.uuid || key.parse() == Ok(gpu.index))
    }

    /// Says which of these GPUs is unhealthy, and why.
    pub fn fault_among(&self, indexes: &[u32]) -> Option<String> {
        let mut chosen = self.gpus().iter().zip(&self.conditions).filter(|(gpu, _)| indexes.contains(&gpu.index));
        let (gpu, condition) =
            chosen.find(|(_, condition)| condition.kind() == node_status::condition::Kind::Unhealthy)?;
        Some(format!("GPU {} is unhealthy: {}", gpu.index, condition.reason))
    }
}

impl Leader {
    pub(super) fn connect(&mut self, hello: v1::Hello, session: Session) -> Result<()> {
        let name: NodeName = hello.name.as_str().into();
        let node = self.nodes.entry(name.clone()).or_default();
        let earlier = node.record.clone();
        (node.record.instance, node.record.boot_id) = (hello.instance.clone(), hello.boot_id.clone());
        node.record.abandoned.retain(|id| hello.allocations.contains(id));
        node.record.removed = false;
        if node.record != earlier {
            self.batch.nodes.insert(name.clone());
        }
        (node.last_session, node.session, node.process) = (session.id, Some(session), hello.process.clone());
        tracing::info!(node = %name, "connected");
        self.batch.orders.retain(|(node, _)| *node != name);
        self.batch.orders.push((name.clone(), order::Kind::HeartbeatAck(v1::HeartbeatAck::default())));
        self.update_status(&name, hello.status.clone().unwrap_or_default());
        self.batch.sessions_changed = true;

        for held in self.scheduler.holdings(&name) {
            self.reconcile(&held, &hello, &earlier)?;
        }
        for id in hello.allocations.iter().filter(|id| self.scheduler.holding(AllocationId(**id)).is_none()) {
            self.batch.stop(&name, *id, !earlier.abandoned.contains(id));
        }
        Ok(())
    }

    fn reconcile(&mut self, held: &AllocationInfo, hello: &v1::Hello, earlier: &NodeRecord) -> Result<()> {
        let name = &held.node;
        let Some(attempt) = held.attempt else {
            // One that isn't stopping is an idle server, which this step may yet give a point.
            if held.stopping {
                self.batch.stop(name, held.allocation.0, false);
            }
            return Ok(());
        };
        let end = if hello.attempts.contains(&attempt.0) {
            None
        } else if earlier.instance != hello.instance {
            let reason = format!("node {name} came back with another data directory; its processes may still run");
            Some((Outcome::Forgotten, reason))
        } else if earlier.boot_id != hello.boot_id {
            Some((Outcome::Rebooted, format!("node {name} restarted")))
        } else if attempt.0 < self.cluster.restored_below {
            Some((Outcome::Rebooted, "its result isn't in the backup that was restored".to_owned()))
        } else {
            held.stopping.then(|| (Outcome::Cancelled, "cancelled".to_owned()))
        };
        match end {
            Some((outcome, reason)) => self.declare_gone(held, outcome, reason),
            // Either the order never arrived, or a restarted agent needs it, since it stores none.
            None => self.batch.orders.push((name.clone(), self.start_order(held.point, attempt)?)),
        }
        if held.stopping {
            self.batch.stop(name, held.allocation.0, false);
        }
        Ok(())
    }

    /// Ends an allocation, and its attempt, without a report from its node.
    pub(super) fn declare_gone(&mut self, held: &AllocationInfo, outcome: Outcome, reason: String) {
        if let Some(attempt) = held.attempt {
            let report = v1::AttemptEnded { attempt: attempt.0, outcome: outcome.into(), reason, ..Default::default() };
            self.end_attempt(&held.node, report);
        }
        self.apply(Event::Released(held.allocation));
    }

    fn is_current(&self, name: &NodeName, session: u64) -> bool {
        self.nodes.get(name).and_then(|node| node.session.as_ref()).is_some_and(|current| current.id == session)
    }

    pub(super) fn disconnect(&mut self, name: &NodeName, session: u64) {
        if self.is_current(name, session) {
            tracing::warn!(node = %name, "unreachable; its jobs run on");
            self.nodes.entry(name.clone()).and_modify(|node| node.session = None);
            self.apply(Event::Unreachable(name.clone()));
            self.batch.sessions_changed = true;
        }
    }

    pub(super) fn show_nodes(&self) {
        self.term.show_nodes(
            self.nodes.iter().filter(|(_, node)| node.session.is_some()).map(|(name, _)| name.to_string()).collect(),
        );
    }

    /// For an order that changes no state. Says whether the node is there to get it.
    pub(crate) fn send_now(&self, name: &str, order: order::Kind) -> bool {
        let session = self.nodes.get(name).and_then(|node| node.session.as_ref());
        session.is_some_and(|session| session.orders.try_send(v1::Order { kind: Some(order) }).is_ok())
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
            report::Kind::Renew(renewal) => self.renew(name, renewal),
            report::Kind::Hello(_) | report::Kind::Heartbeat(_) | report::Kind::Purged(_) => {}
        }
    }

    fn update_status(&mut self, name: &NodeName, status: v1::NodeStatus) {
        let Some(node) = self.nodes.get(name) else { return };
        let inventory = status.inventory.unwrap_or_default();
        let is_new = node.record.inventory.as_ref() != Some(&inventory);
        // A driver that came up late. The agent hears why when it connects again.
        if let Some(session) = node.session.as_ref().map(|session| session.id)
            && is_new
            && self.check_inventory(name, &node.record.boot_id, &inventory).is_err()
        {
            return self.disconnect(name, session);
        }
        let Some(node) = self.nodes.get_mut(name) else { return };
        (node.conditions, node.obstacle) = (status.conditions, status.obstacle);
        if is_new {
            let info = convert::node_info(node.record.inventory.insert(inventory));
            self.batch.nodes.insert(name.clone());
            self.apply(Event::Inventory(name.clone(), info));
        }
        self.tell_scheduler(name);
    }

    /// What the agent reports, less what an admin has drained.
    pub(super) fn tell_scheduler(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get(name).filter(|node| node.session.is_some()) else { return };
        let condition =
            |(gpu, reported)| if node.is_drained(gpu) { Condition::Drained } else { convert::condition(reported) };
        let conditions = node.gpus().iter().zip(&node.conditions).map(condition).collect();
        let obstacle = Some(node.obstacle.clone()).filter(|obstacle| !obstacle.is_empty());
        let closed = node.record.draining.then(|| "is draining".to_owned()).or(obstacle);
        self.apply(Event::Conditions(name.clone(), conditions));
        self.apply(Event::Closed(name.clone(), closed));
    }
}
