//! GPUs that are held for one attempt, or for a server and its attempts in turn.

use super::node::Node;
use super::usage::Usage;
use crate::types::AllocationInfo;
use berth_model::{AllocationId, AttemptId, Charge, JobId, NodeName, Place, PointId, Site, Stopping};
use berth_spec::Request;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Allocation {
    pub id: AllocationId,
    /// There is one for each member.
    pub sites: Vec<Site>,
    /// The positions of the members that no longer hold their GPUs.
    pub released: BTreeSet<usize>,
    pub request: Arc<Request>,
    /// What it counts as in caps and fair share.
    pub charge: Charge,
    /// The point that it runs, or ran last.
    pub point: PointId,
    pub attempt: Option<AttemptId>,
    /// While its server is warmed up, this is the point that the server was started for.
    pub warms_for: Option<u32>,
    /// Whether its attempt is the first after such a warm-up.
    pub follows_warmup: bool,
    pub server_group: Option<u32>,
    pub is_service: bool,
    pub stopping: Option<Stopping>,
    /// Whether it was let onto GPUs that are reserved for another job.
    pub fills_in: bool,
    /// When this scheduler took on its attempt.
    pub began_at: Duration,
    /// How long the attempt had run by then, under earlier leaders.
    pub earlier_age: Duration,
    pub is_server_ready: bool,
    /// When its server began to load or, once that is ready, when its point began.
    pub since: Duration,
}

impl Allocation {
    pub fn new(id: AllocationId, point: PointId, sites: Vec<Site>, request: Arc<Request>, now: Duration) -> Allocation {
        Allocation {
            id,
            charge: Charge::NONE,
            sites,
            released: BTreeSet::new(),
            request,
            point,
            attempt: None,
            warms_for: None,
            follows_warmup: false,
            server_group: None,
            is_service: false,
            stopping: None,
            fills_in: false,
            began_at: now,
            earlier_age: Duration::ZERO,
            is_server_ready: false,
            since: now,
        }
    }

    /// Gives the members that hold their GPUs, each with its position.
    pub fn held(&self) -> impl Iterator<Item = (usize, &Site)> + Clone {
        self.sites.iter().enumerate().filter(|(position, _)| !self.released.contains(position))
    }

    /// Gives each node on which it holds something, once.
    pub fn nodes(&self) -> BTreeSet<&NodeName> {
        self.held().map(|(_, site)| &site.node).collect()
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.held().flat_map(|(_, site)| site.places())
    }

    fn gpus_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a [u32]> {
        self.held().filter(|(_, site)| site.node == node.name).map(|(_, site)| &site.gpus[..])
    }

    /// The members on one node share its CPUs and its memory.
    pub fn usage(&self, node: &Node) -> Usage {
        Usage::of(&self.request, self.gpus_on(node).fold(0, |set, gpus| set | node.with_indexes(gpus)))
    }

    pub(super) fn charge_on(&self, node: &Node) -> Charge {
        let granted = Charge::whole(self.gpus_on(node).flatten().count() as u32);
        match &*self.request {
            request if request.gpu_share_mib.is_some() => node.charge_for(request, self.usage(node).gpus),
            request if request.exclusive => granted.max(Charge::whole(node.gpus().len() as u32)),
            _ => granted,
        }
    }

    /// Gives the point whose request and server it has.
    pub fn stands_for(&self) -> u32 {
        self.warms_for.unwrap_or(self.point.point)
    }

    /// Whether it runs an attempt that hasn't been told to stop.
    pub fn is_working(&self) -> bool {
        self.attempt.is_some() && self.stopping.is_none()
    }

    /// Gives the other job whose reservation waits for this allocation to end.
    pub fn awaited_by(&self, node: &Node) -> Option<JobId> {
        let reserved = node.reservation?;
        (reserved.job != self.point.job && reserved.usage.competes_with(self.usage(node))).then_some(reserved.job)
    }

    pub fn info(&self, position: usize, node: &Node) -> AllocationInfo {
        AllocationInfo {
            allocation: self.id.of_member(position),
            site: self.sites[position].clone(),
            attempt: self.attempt.map(|attempt| attempt.of_member(position)),
            point: self.point,
            stopping: self.stopping,
            fills_in: self.fills_in,
            node_gpus: self.request.exclusive.then(|| self.charge_on(node).gpus() as u32),
            share_mib: self.request.gpu_share_mib,
        }
    }
}

impl Node {
    pub fn usage_of<'a>(&self, allocations: impl Iterator<Item = &'a Allocation>) -> Usage {
        allocations.fold(Usage::default(), |sum, allocation| sum.plus(allocation.usage(self)))
    }
}
