//! The nodes, and the allocations on them. Only [`Cluster`] changes either, so its sums and indexes stay in step.

mod allocation;
mod fit;
mod gpu_set;
mod layout;
mod node;
mod usage;
mod vacancies;

pub use allocation::Allocation;
pub use fit::{Fit, Misfit, Need, When};
pub use gpu_set::{GpuSet, members};
pub use layout::{Offer, Seat, lay_out, sites_of};
pub use node::{Node, Reservation};
pub use usage::Usage;
pub use vacancies::Vacancies;

use crate::types::Closure;
use berth_model::{AllocationId, AttemptId, Charge, Condition, Inventory, NodeName, Stopping};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

#[derive(Default)]
pub struct Cluster {
    nodes: BTreeMap<NodeName, Node>,
    vacancies: Vacancies,
    allocations: BTreeMap<AllocationId, Allocation>,
    attempts: BTreeMap<AttemptId, AllocationId>,
    /// These allocations have a server and no point. The next decision gives each one, or stops it.
    idle: BTreeSet<AllocationId>,
    reserved: Vec<NodeName>,
}

impl Cluster {
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Node> + Clone {
        self.nodes.values()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    /// Gives those on which it holds something.
    pub fn nodes_of<'a>(&'a self, allocation: &'a Allocation) -> impl Iterator<Item = &'a Node> {
        allocation.nodes().into_iter().map(|name| &self.nodes[name])
    }

    pub fn reserved_nodes(&self) -> impl Iterator<Item = &Node> {
        self.reserved.iter().map(|name| &self.nodes[name])
    }

    pub fn vacancies(&self) -> &Vacancies {
        &self.vacancies
    }

    /// Gives the nodes that take work and have that many GPUs free, the fullest first.
    pub fn with_free_gpus(&self, gpus: u32) -> impl DoubleEndedIterator<Item = &Node> {
        self.vacancies.with_at_least(gpus).map(|name| &self.nodes[name])
    }

    /// Gives the nodes on which a share could go to a GPU that is in use already.
    pub fn with_gaps(&self) -> impl Iterator<Item = &Node> {
        self.vacancies.with_gaps().map(|name| &self.nodes[name])
    }

    pub fn allocation(&self, id: AllocationId) -> Option<&Allocation> {
        self.allocations.get(&id)
    }

    /// Gives the allocation of which that is a member, with the member's position, unless that has been released.
    pub fn member(&self, member: AllocationId) -> Option<(&Allocation, usize)> {
        let (id, allocation) = self.allocations.range(..=member).next_back()?;
        let position = (member.0 - id.0) as usize;
        (position < allocation.sites.len() && !allocation.released.contains(&position))
            .then_some((allocation, position))
    }

    /// All the ids must be those of allocations that are held.
    pub fn allocations<'a>(
        &'a self,
        ids: &'a BTreeSet<AllocationId>,
    ) -> impl DoubleEndedIterator<Item = &'a Allocation> + Clone {
        ids.iter().map(|id| &self.allocations[id])
    }

    pub fn idle(&self) -> &BTreeSet<AllocationId> {
        &self.idle
    }

    fn change_node(&mut self, name: &NodeName, change: impl FnOnce(&mut Node)) {
        if let Some(node) = self.nodes.get_mut(name) {
            self.vacancies.remove(node);
            change(node);
            self.vacancies.insert(node);
        }
    }

    fn add_node(&mut self, name: &NodeName) -> &mut Node {
        self.nodes.entry(name.clone()).or_insert_with(|| Node { name: name.clone(), ..Node::default() })
    }

    pub fn set_inventory(&mut self, name: &NodeName, inventory: Arc<Inventory>) {
        self.add_node(name);
        self.change_node(name, |node| node.set_inventory(inventory));
        self.vacancies.note_links(&self.nodes[name]);
        self.recount(name);
    }

    pub fn set_conditions(&mut self, name: &NodeName, conditions: Vec<Condition>) {
        self.change_node(name, |node| node.set_conditions(conditions));
    }

    pub fn set_taken(&mut self, name: &NodeName, taken_mib: Vec<Option<u64>>) {
        self.change_node(name, |node| node.taken_mib = taken_mib);
    }

    pub fn set_unreachable(&mut self, name: &NodeName) {
        self.change_node(name, |node| node.is_reachable = false);
    }

    pub fn set_closed(&mut self, name: &NodeName, closure: Option<Closure>) {
        self.change_node(name, |node| node.closed = closure);
    }

    /// Says whether it was removed. One that has allocations isn't.
    pub fn remove_node(&mut self, name: &NodeName) -> bool {
        let Some(node) = self.nodes.get(name).filter(|node| node.allocations.is_empty()) else { return false };
        self.vacancies.remove(node);
        self.reserved.retain(|reserved| reserved != name);
        self.nodes.remove(name);
        true
    }

    pub fn reserve(&mut self, name: NodeName, reservation: Reservation) {
        self.add_node(&name).reservation = Some(reservation);
        self.reserved.push(name);
    }

    pub fn clear_reservations(&mut self) {
        for name in std::mem::take(&mut self.reserved) {
            self.add_node(&name).reservation = None;
        }
    }

    fn charge_of(&self, allocation: &Allocation) -> Charge {
        self.nodes_of(allocation).map(|node| allocation.charge_on(node)).sum()
    }

    /// Adds an allocation, or gives an idle one its next attempt. Gives what a new one counts as.
    pub fn occupy(&mut self, mut allocation: Allocation) -> Option<Charge> {
        let id = allocation.id;
        allocation.is_server_ready = self.idle.remove(&id);
        self.attempts.extend(allocation.attempt.map(|attempt| (attempt, id)));
        let names = Vec::from_iter(allocation.nodes().into_iter().cloned());
        for name in &names {
            self.add_node(name).allocations.insert(id);
        }
        let fills_in = self.nodes_of(&allocation).any(|node| allocation.awaited_by(node).is_some());
        allocation.fills_in = fills_in;
        if let Some(earlier) = self.allocations.get(&id) {
            allocation.charge = earlier.charge;
            allocation.follows_warmup = earlier.warms_for.is_some();
            self.allocations.insert(id, allocation);
            names.iter().for_each(|name| self.recount(name));
            return None;
        }

        allocation.charge = self.charge_of(&allocation);
        for name in &names {
            self.change_node(name, |node| {
                let usage = allocation.usage(node);
                node.used = node.used.plus(usage);
                if allocation.is_service {
                    node.used_by_services = node.used_by_services.plus(usage);
                }
            });
        }
        let charge = allocation.charge;
        self.allocations.insert(id, allocation);
        Some(charge)
    }

    /// Gives the allocation and how long its server took to load, unless that was known already.
    pub fn note_server_ready(&mut self, id: AllocationId, now: Duration) -> Option<(&Allocation, Duration)> {
        let allocation = self.allocations.get_mut(&id).filter(|allocation| !allocation.is_server_ready)?;
        let load = now.saturating_sub(allocation.since);
        allocation.since = now;
        allocation.is_server_ready = true;
        Some((allocation, load))
    }

    /// Gives the allocation that ran the attempt. If that keeps its server and isn't being stopped, it is now idle.
    pub fn end_attempt(&mut self, attempt: AttemptId, keeps_server: bool) -> Option<&Allocation> {
        let id = self.attempts.remove(&attempt)?;
        let allocation = self.allocations.get_mut(&id)?;
        allocation.attempt = None;
        if keeps_server && allocation.stopping.is_none() {
            self.idle.insert(id);
        }
        Some(allocation)
    }

    /// Gives the allocation, if its nodes must be told. A stop for good overrides a preemption, and nothing else overrides.
    pub fn stop(&mut self, id: AllocationId, why: Stopping) -> Option<&Allocation> {
        self.idle.remove(&id);
        let allocation = self.allocations.get_mut(&id)?;
        match (allocation.stopping, why) {
            (None, _) | (Some(Stopping::PreemptedBy(_)), Stopping::ForGood) => {
                allocation.stopping = Some(why);
                Some(allocation)
            }
            _ => None,
        }
    }

    /// Frees an allocation, unless it has an attempt.
    pub fn release(&mut self, id: AllocationId) -> Option<Allocation> {
        if self.allocations.get(&id)?.attempt.is_some() {
            return None;
        }
        let allocation = self.allocations.remove(&id)?;
        self.idle.remove(&id);
        for name in allocation.nodes() {
            self.change_node(name, |node| {
                node.allocations.remove(&id);
                let usage = allocation.usage(node);
                node.used = node.used.minus(usage);
                if allocation.is_service {
                    node.used_by_services = node.used_by_services.minus(usage);
                }
            });
        }
        Some(allocation)
    }

    /// Frees what one member holds, and gives by how much that has lowered the allocation's charge.
    pub fn release_member(&mut self, id: AllocationId, position: usize) -> Charge {
        let Some(allocation) = self.allocations.get_mut(&id) else { return Charge::NONE };
        let name = allocation.sites[position].node.clone();
        let node = self.nodes.entry(name.clone()).or_default();
        let mut freed = allocation.charge_on(node);
        allocation.released.insert(position);
        if allocation.held().any(|(_, site)| site.node == name) {
            freed -= allocation.charge_on(node);
        } else {
            node.allocations.remove(&id);
        }
        // The node may have gained GPUs since an exclusive job was charged for them all.
        freed = freed.min(allocation.charge);
        allocation.charge -= freed;
        self.recount(&name);
        freed
    }

    fn recount(&mut self, name: &NodeName) {
        let node = &self.nodes[name];
        let all = self.allocations(&node.allocations);
        let used = node.usage_of(all.clone());
        let used_by_services = node.usage_of(all.filter(|allocation| allocation.is_service));
        self.change_node(name, |node| {
            node.used = used;
            node.used_by_services = used_by_services;
        });
    }

    /// # Panics
    /// If the indexes contradict each other, or a node is overbooked.
    pub fn check_invariants(&self) {
        assert!(self.vacancies.are_those_of(self.nodes.values()));
        for node in self.nodes.values() {
            let mut used = Usage::default();
            for allocation in self.allocations(&node.allocations) {
                let usage = allocation.usage(node);
                assert!(allocation.nodes().contains(&node.name));
                for position in members(used.gpus & usage.gpus) {
                    let shareable = node.info.gpus[position].shareable_mib.unwrap_or(0);
                    let shared = used.mib_on(position) + usage.mib_on(position);
                    assert!(shared <= shareable, "a GPU of {} is given out twice", node.name);
                }
                used = used.plus(usage);
            }
            assert_eq!(used, node.used);
            let services = self.allocations(&node.allocations).filter(|allocation| allocation.is_service);
            assert_eq!(node.usage_of(services), node.used_by_services);
            assert!(!used.exclusive || used.slots == 1, "an exclusive job shares {}", node.name);
            assert!(used.millicpus <= node.info.millicpus && used.memory_mib <= node.info.memory_mib);
        }
        for (id, allocation) in &self.allocations {
            assert!(self.nodes_of(allocation).all(|node| node.allocations.contains(id)));
            match allocation.attempt {
                Some(attempt) => assert_eq!(self.attempts[&attempt], *id),
                None => assert!(allocation.stopping.is_some()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use berth_model::{GpuInfo, JobId, Site};
    use berth_spec::Request;

    fn with_an_allocation() -> Cluster {
        let mut cluster = Cluster::default();
        let gpus = (0..2).map(|index| GpuInfo { index, ..GpuInfo::default() }).collect();
        cluster.set_inventory(&"a".into(), Arc::new(Inventory { gpus, ..Inventory::default() }));
        cluster.set_conditions(&"a".into(), vec![Condition::Free; 2]);
        let site = Site { node: "a".into(), gpus: vec![1] };
        let request = Arc::new(Request { gpus: 1, ..Request::default() });
        let allocation = Allocation::new(AllocationId(1), JobId(1).point(1), vec![site], request, Duration::ZERO);
        assert!(cluster.occupy(Allocation { attempt: Some(AttemptId(1)), ..allocation }).is_some());
        cluster
    }

    #[test]
    fn gpus_are_vacant_again_only_once_their_attempt_has_ended_and_they_are_released() {
        let mut cluster = with_an_allocation();
        assert!(cluster.release(AllocationId(1)).is_none() && !cluster.remove_node(&"a".into()));
        assert_eq!([1, 2].map(|gpus| cluster.with_free_gpus(gpus).count()), [1, 0]);
        assert!(cluster.end_attempt(AttemptId(1), false).is_some() && cluster.release(AllocationId(1)).is_some());
        assert_eq!(cluster.with_free_gpus(2).count(), 1);
        cluster.check_invariants();
    }

    #[test]
    fn a_cancel_overrides_a_preemption_and_not_the_reverse() {
        let mut cluster = with_an_allocation();
        let preempted = Stopping::PreemptedBy(JobId(2));
        let stops = [preempted, preempted, Stopping::ForGood, preempted, Stopping::ForGood];
        assert_eq!(stops.map(|why| cluster.stop(AllocationId(1), why).is_some()), [true, false, true, false, false]);
    }

    #[test]
    fn a_node_that_is_removed_takes_its_reservation_with_it() {
        let mut cluster = Cluster::default();
        cluster.reserve("a".into(), Reservation::default());
        assert!(cluster.remove_node(&"a".into()));
        assert_eq!(cluster.reserved_nodes().count(), 0);
    }
}
