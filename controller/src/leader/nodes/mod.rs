//! The nodes: their records, their agents' sessions, and the orders that wait for the next commit.

mod admission;
mod faults;
mod listing;

pub use listing::{Holder, Occupants};

use super::commit::Change;
use crate::error::{Answer, Error};
use crate::storage::cold::Database;
use crate::storage::records::{self, NODES, put};
use berth_model::{Action, Actor, AllocationId, Condition, Event, GpuInfo, Inventory, NodeName, NodeRecord};
use berth_proto::v1::node_status::{self, condition::Kind};
use berth_proto::v1::{self, order};
use berth_scheduler::{Closure, Input};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tokio::sync::mpsc;

const MAX_NODES: usize = 1_000_000;

pub struct Session {
    /// It is higher for each Hello that arrives.
    pub id: u64,
    /// They are boxed, since each node's channel keeps room for dozens.
    pub orders: mpsc::Sender<Box<v1::Order>>,
}

#[derive(Default)]
pub struct Nodes {
    by_name: BTreeMap<NodeName, Node>,
    /// The nodes whose records must be written, each with the events that tell of it.
    changed: BTreeMap<NodeName, Vec<Event>>,
    orders: Vec<(NodeName, order::Kind)>,
    have_sessions_changed: bool,
}

#[derive(Default)]
struct Node {
    record: NodeRecord,
    session: Option<Session>,
    last_session: u64,
    process: String,
    conditions: Vec<node_status::Condition>,
    obstacle: Option<String>,
    /// In the present session.
    told_drained: Option<Vec<u32>>,
}

pub struct Fault {
    pub gpu: u32,
    pub why: String,
}

impl Node {
    fn gpus(&self) -> &[GpuInfo] {
        self.record.inventory.as_ref().map_or(&[], |inventory| &inventory.gpus)
    }

    /// One that was drained before it could be identified stays so once it is.
    fn is_drained(&self, gpu: &GpuInfo) -> bool {
        self.record.drained_gpus.iter().any(|key| is_key_of(key, gpu))
    }
}

fn is_key_of(key: &str, gpu: &GpuInfo) -> bool {
    gpu.uuid.as_deref() == Some(key) || key.parse() == Ok(gpu.index)
}

impl Nodes {
    pub async fn load(db: &Database) -> anyhow::Result<Nodes> {
        let mut nodes = Nodes::default();
        for (name, value) in db.scan(NODES, "", MAX_NODES).await? {
            let record = records::decode(&name, value)?;
            nodes.by_name.insert(name.into(), Node { record, ..Node::default() });
        }
        Ok(nodes)
    }

    /// Gives what a new scheduler must be told.
    pub fn inputs(&self) -> Vec<Input> {
        let input =
            |(name, node): (&NodeName, &Node)| Some(Input::Inventory(name.clone(), node.record.inventory.clone()?));
        self.by_name.iter().filter_map(input).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &NodeName> {
        self.by_name.iter().filter(|(_, node)| !node.record.is_removed).map(|(name, _)| name)
    }

    pub fn find(&self, name: &str) -> Answer<NodeName> {
        self.names().find(|known| ***known == *name).cloned().ok_or_else(|| {
            let near = berth_spec::suggest(name, self.names().map(|name| &**name)).map(|near| near.to_string());
            Error::NoSuchNode { name: name.to_owned(), near }
        })
    }

    /// Gives `None` for a node that isn't in the cluster.
    pub fn is_reachable(&self, name: &str) -> Option<bool> {
        self.by_name.get(name).filter(|node| !node.record.is_removed).map(|node| node.session.is_some())
    }

    pub fn inventory(&self, name: &str) -> Option<&Inventory> {
        self.by_name.get(name)?.record.inventory.as_deref()
    }

    pub fn session(&self, name: &str) -> Option<&Session> {
        self.by_name.get(name)?.session.as_ref()
    }

    /// Whether it has had a session with this leader.
    pub fn was_connected(&self, name: &str) -> bool {
        self.by_name.get(name).is_some_and(|node| node.last_session > 0)
    }

    pub fn is_on_boot(&self, name: &str, boot_id: &str) -> bool {
        self.by_name.get(name).is_some_and(|node| node.record.boot_id == boot_id)
    }

    pub fn is_current(&self, name: &str, session: u64) -> bool {
        self.session(name).is_some_and(|current| current.id == session)
    }

    /// Gives the first of these GPUs that is unhealthy.
    pub fn fault_among(&self, name: &str, indexes: &[u32]) -> Option<Fault> {
        let node = self.by_name.get(name)?;
        let mut gpus = node.gpus().iter().zip(&node.conditions);
        let (gpu, condition) = gpus.find(|(gpu, it)| indexes.contains(&gpu.index) && it.kind() == Kind::Unhealthy)?;
        Some(Fault { gpu: gpu.index, why: condition.reason.clone() })
    }

    /// Gives what the agent reports, less what an admin has drained, for the scheduler.
    pub fn availability(&self, name: &NodeName) -> Vec<Input> {
        let Some(node) = self.by_name.get(name).filter(|node| node.session.is_some()) else { return Vec::new() };
        let condition = |(gpu, reported): (_, &node_status::Condition)| {
            if node.is_drained(gpu) { Condition::Drained } else { reported.clone().into() }
        };
        let conditions = node.gpus().iter().zip(&node.conditions).map(condition).collect();
        let closure = if node.record.is_draining {
            Some(Closure::Draining)
        } else {
            node.obstacle.clone().map(Closure::Obstacle)
        };
        let taken = node.conditions.iter().map(|condition| condition.taken_mib).collect();
        vec![
            Input::Conditions(name.clone(), conditions),
            Input::Taken(name.clone(), taken),
            Input::Closed(name.clone(), closure),
        ]
    }

    /// Tells the node's agent which GPUs to let go of, unless it knows.
    pub fn tell_drained(&mut self, name: &NodeName) {
        let Some(node) = self.by_name.get_mut(name) else { return };
        let drained = node.gpus().iter().filter(|gpu| node.record.is_draining || node.is_drained(gpu));
        let gpus = Vec::from_iter(drained.map(|gpu| gpu.index));
        if node.told_drained.replace(gpus.clone()).as_ref() != Some(&gpus) {
            self.order(name, order::Kind::Drained(v1::Drained { gpus }));
        }
    }

    /// Gives the record as it was before. Orders for an earlier session are dropped, since reconciling repeats them.
    pub fn connect(&mut self, name: &NodeName, hello: &v1::Hello, session: Session, now_ms: u64) -> NodeRecord {
        let is_new = self.is_reachable(name).is_none();
        let node = self.by_name.entry(name.clone()).or_default();
        let earlier = node.record.clone();
        node.record.instance = hello.instance.clone();
        node.record.boot_id = hello.boot_id.clone();
        node.record.abandoned.retain(|id| hello.allocations.contains(&id.0));
        node.record.is_removed = false;
        if is_new {
            let joined =
                Event { time_ms: now_ms, actor: Actor::Node(name.clone()), action: Action::NodeJoined(name.clone()) };
            self.changed.entry(name.clone()).or_default().push(joined);
        } else if node.record != earlier {
            self.changed.entry(name.clone()).or_default();
        }
        node.last_session = session.id;
        node.session = Some(session);
        node.told_drained = None;
        node.process = hello.process.clone();
        self.have_sessions_changed = true;
        self.orders.retain(|(node, _)| node != name);
        self.order(name, order::Kind::HeartbeatAck(v1::HeartbeatAck::default()));
        earlier
    }

    pub fn disconnect(&mut self, name: &str) {
        if let Some(node) = self.by_name.get_mut(name) {
            node.session = None;
            self.have_sessions_changed = true;
        }
    }

    pub fn set_inventory(&mut self, name: &NodeName, inventory: Arc<Inventory>) {
        self.by_name.entry(name.clone()).or_default().record.inventory = Some(inventory);
        self.changed.entry(name.clone()).or_default();
    }

    pub fn set_status(&mut self, name: &NodeName, conditions: Vec<node_status::Condition>, obstacle: Option<String>) {
        let node = self.by_name.entry(name.clone()).or_default();
        node.conditions = conditions;
        node.obstacle = obstacle;
    }

    /// It is for one GPU, or without one for the whole node. Without a reason, be it an empty one, it is undrained.
    pub fn set_drained(
        &mut self,
        name: &NodeName,
        gpu: Option<u32>,
        reason: Option<String>,
        event: Event,
    ) -> Answer<()> {
        let node = self.by_name.entry(name.clone()).or_default();
        if let Some(index) = gpu {
            let Some(gpu) = node.gpus().iter().find(|gpu| gpu.index == index).cloned() else {
                let known = node.gpus().iter().map(|gpu| gpu.index).collect();
                return Err(Error::NoSuchGpu { node: name.clone(), gpu: index, known });
            };
            node.record.drained_gpus.retain(|key| !is_key_of(key, &gpu));
            node.record.drain_reasons.retain(|key, _| !is_key_of(key, &gpu));
            if let Some(reason) = reason {
                let key = gpu.uuid.unwrap_or(index.to_string());
                node.record.drained_gpus.push(key.clone());
                node.record.drain_reasons.insert(key, reason);
            } else {
                self.order(name, order::Kind::ClearFaults(index));
            }
        } else {
            node.record.is_draining = reason.is_some();
            node.record.drain_reasons.insert(String::new(), reason.unwrap_or_default());
        }
        self.changed.entry(name.clone()).or_default().push(event);
        Ok(())
    }

    pub fn remove(&mut self, name: &NodeName, abandoned: impl Iterator<Item = AllocationId>, event: Event) {
        let record = &mut self.by_name.entry(name.clone()).or_default().record;
        record.abandoned.extend(abandoned);
        record.is_removed = true;
        record.inventory = None;
        record.is_draining = false;
        record.drained_gpus.clear();
        record.drain_reasons.clear();
        self.changed.entry(name.clone()).or_default().push(event);
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        let change = |(name, events): (NodeName, Vec<Event>)| {
            let record = &self.by_name[&name].record;
            let key = format!("{NODES}{name}");
            let is_forgotten = record.is_removed && record.abandoned.is_empty();
            Change::new(if is_forgotten { (key, None) } else { put(key, record) }, events)
        };
        std::mem::take(&mut self.changed).into_iter().map(change).collect()
    }

    /// The order is sent after the next commit.
    pub fn order(&mut self, name: &NodeName, order: order::Kind) {
        self.orders.push((name.clone(), order));
    }

    pub fn order_stop(&mut self, name: &NodeName, allocation: AllocationId) {
        self.order(name, order::Kind::Stop(v1::Stop { allocation: allocation.0, when_idle: false }));
    }

    pub fn has_orders(&self) -> bool {
        !self.orders.is_empty()
    }

    /// An agent that is too far behind is dropped, and gets what it missed when it connects again. It gives those.
    pub fn send_orders(&mut self) -> Vec<NodeName> {
        let mut dropped = Vec::new();
        for (name, order) in std::mem::take(&mut self.orders) {
            if self.session(&name).is_some() && !self.send_now(&name, order) {
                self.disconnect(&name);
                dropped.push(name);
            }
        }
        dropped
    }

    /// It is for an order that changes no state, and says whether the node is there to get it.
    pub fn send_now(&self, name: &str, order: order::Kind) -> bool {
        self.session(name)
            .is_some_and(|session| session.orders.try_send(Box::new(v1::Order { kind: Some(order) })).is_ok())
    }

    /// Gives the connected nodes, if they have changed since the last call.
    pub fn take_connected(&mut self) -> Option<BTreeSet<String>> {
        let connected =
            self.by_name.iter().filter(|(_, node)| node.session.is_some()).map(|(name, _)| name.to_string());
        std::mem::take(&mut self.have_sessions_changed).then(|| connected.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(nodes: &mut Nodes, room: usize) -> mpsc::Receiver<Box<v1::Order>> {
        let (orders, received) = mpsc::channel(room);
        nodes.connect(&"a".into(), &v1::Hello::default(), Session { id: 1, orders }, 0);
        received
    }

    #[test]
    fn an_agent_that_falls_behind_is_dropped_and_gets_no_later_order() {
        let mut nodes = Nodes::default();
        let received = connect(&mut nodes, 2);
        for allocation in 0..5 {
            nodes.order_stop(&"a".into(), AllocationId(allocation));
        }
        assert!(received.is_empty(), "nothing is sent before the commit");
        assert_eq!(nodes.send_orders(), ["a".into()]);
        assert_eq!((received.len(), nodes.is_reachable("a")), (2, Some(false)));
    }

    #[test]
    fn a_gpu_that_was_drained_without_a_uuid_stays_so_once_it_has_one() {
        let mut nodes = Nodes::default();
        let _received = connect(&mut nodes, 9);
        let with_uuid = |uuid: Option<&str>| {
            let gpus = vec![GpuInfo { uuid: uuid.map(str::to_owned), ..GpuInfo::default() }];
            Arc::new(Inventory { gpus, ..Inventory::default() })
        };
        let event = || Event { time_ms: 0, actor: Actor::Controller, action: Action::NodeJoined("a".into()) };
        let is_drained = |nodes: &Nodes| nodes.by_name["a"].is_drained(&nodes.by_name["a"].gpus()[0]);
        nodes.set_inventory(&"a".into(), with_uuid(None));
        nodes.set_drained(&"a".into(), Some(0), Some(String::new()), event()).unwrap();
        nodes.set_inventory(&"a".into(), with_uuid(Some("GPU-1")));
        assert!(is_drained(&nodes) && nodes.set_drained(&"a".into(), Some(1), Some(String::new()), event()).is_err());
        nodes.set_drained(&"a".into(), Some(0), None, event()).unwrap();
        assert!(!is_drained(&nodes));
    }
}
