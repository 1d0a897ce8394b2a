//! Allocations: GPUs that are held for one attempt, or for a server and its attempts in turn.

use crate::Scheduler;
use crate::node::{Node, Usage};
use crate::types::*;
use berth_spec::{Request, WARMUP_POINT};
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug)]
pub(crate) struct Allocation {
    pub node: NodeName,
    pub gpus: Vec<u32>,
    pub request: Arc<Request>,
    /// The point that it runs, or ran last.
    pub point: PointId,
    pub attempt: Option<AttemptId>,
    pub server_group: Option<u32>,
    pub is_service: bool,
    pub stopping: bool,
    pub server_ready: bool,
    /// When its server began to load or, once that is ready, when its point began.
    pub since: Duration,
}

impl Allocation {
    pub fn usage(&self, node: &Node) -> Usage {
        Usage::of(&self.request, node.with_indexes(&self.gpus))
    }

    pub fn holding(&self, allocation: AllocationId) -> Holding {
        Holding {
            allocation,
            node: self.node.clone(),
            attempt: self.attempt,
            point: self.point,
            gpus: self.gpus.clone(),
            stopping: self.stopping,
        }
    }
}

impl Scheduler {
    /// Starts an attempt on new GPUs or, with `reuse`, on an idle server.
    pub(crate) fn start(
        &mut self,
        point: PointId,
        node: NodeName,
        gpus: Vec<u32>,
        reuse: Option<AllocationId>,
        now: Duration,
    ) {
        let attempt = AttemptId(self.next_attempt);
        self.next_attempt += 1;
        let placement = Placement { attempt, allocation: reuse.unwrap_or(AllocationId(attempt.0)), node, gpus };
        self.occupy(point, &placement, now);
        self.effects.push(Effect::Start(point, placement));
        self.set_point(point, State::Running, String::new());
    }

    pub(crate) fn occupy(&mut self, point: PointId, placement: &Placement, now: Duration) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        let Placement { attempt, allocation: id, node, gpus } = placement.clone();
        if point.point == WARMUP_POINT {
            job.warm.insert(node.clone(), false);
        }
        job.allocations.insert(id);
        let allocation = Allocation {
            node: node.clone(),
            gpus,
            request: job.request_of(point.point),
            point,
            attempt: Some(attempt),
            server_group: job.plan.server_group(point.point),
            is_service: job.plan.spec.run.is_none(),
            stopping: false,
            server_ready: self.idle.remove(&id),
            since: now,
        };
        self.allocations.insert(id, allocation);
        self.attempts.insert(attempt, id);
        self.nodes
            .entry(node.clone())
            .or_insert_with(|| Node { name: node.clone(), ..Node::default() })
            .allocations
            .insert(id);
        self.recount(&node);
    }

    pub(crate) fn stop(&mut self, id: AllocationId) {
        self.idle.remove(&id);
        if let Some(allocation) = self.allocations.get_mut(&id).filter(|allocation| !allocation.stopping) {
            allocation.stopping = true;
            self.effects.push(Effect::Stop(allocation.node.clone(), id));
        }
    }

    /// Frees an allocation that has no attempt.
    pub(crate) fn release(&mut self, id: AllocationId) {
        if self.allocations.get(&id).is_none_or(|allocation| allocation.attempt.is_some()) {
            return;
        }
        let Some(Allocation { node, point, .. }) = self.allocations.remove(&id) else { return };
        self.idle.remove(&id);
        self.nodes.entry(node.clone()).and_modify(|node| _ = node.allocations.remove(&id));
        self.jobs.entry(point.job).and_modify(|job| _ = job.allocations.remove(&id));
        self.recount(&node);
        self.touch(point.job);
    }

    pub(crate) fn recount(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let (mut used, mut by_services) = (Usage::default(), Usage::default());
        for allocation in node.allocations.iter().map(|id| &self.allocations[id]) {
            let usage = allocation.usage(node);
            used = used.plus(usage);
            if allocation.is_service {
                by_services = by_services.plus(usage);
            }
        }
        (node.used, node.used_by_services) = (used, by_services);
    }
}
