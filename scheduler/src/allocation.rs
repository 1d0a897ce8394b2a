//! Allocations: GPUs that are held for one attempt, or for a server and its attempts in turn.

use crate::Scheduler;
use crate::job::Job;
use crate::node::{Node, Reservation, Usage};
use crate::types::*;
use berth_spec::{Request, WARMUP_POINT};
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug)]
pub(crate) struct Allocation {
    pub node: NodeName,
    pub gpus: Vec<u32>,
    pub request: Arc<Request>,
    /// What it counts as in caps and fair share.
    pub charged_gpus: u32,
    /// The point that it runs, or ran last.
    pub point: PointId,
    pub attempt: Option<AttemptId>,
    /// The point that its server was started for, while that is warmed up.
    pub warms_for: Option<u32>,
    /// Whether its attempt is the first after that.
    pub follows_warmup: bool,
    pub server_group: Option<u32>,
    pub is_service: bool,
    pub stopping: bool,
    pub preempted_by: Option<JobId>,
    pub fills_in: bool,
    /// Its attempt's start, and how long it had run by then if it is from the store.
    pub began: (Duration, Duration),
    pub server_ready: bool,
    /// When its server began to load or, once that is ready, when its point began.
    pub since: Duration,
}

impl Allocation {
    pub fn usage(&self, node: &Node) -> Usage {
        Usage::of(&self.request, node.with_indexes(&self.gpus))
    }

    /// The point whose request and server it has.
    pub fn stands_for(&self) -> u32 {
        self.warms_for.unwrap_or(self.point.point)
    }

    pub fn holding(&self, allocation: AllocationId) -> AllocationInfo {
        AllocationInfo {
            allocation,
            node: self.node.clone(),
            attempt: self.attempt,
            point: self.point,
            gpus: self.gpus.clone(),
            stopping: self.stopping,
            preempted_by: self.preempted_by,
            fills_in: self.fills_in,
            node_gpus: self.request.exclusive.then_some(self.charged_gpus),
        }
    }
}

impl Scheduler {
    /// Starts an attempt on new GPUs or, with `reuse`, on an idle server. A new server may get its warm-up in its place.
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
        let warms_up = reuse.is_none() && point.point != WARMUP_POINT && self.jobs[&point.job].plan.warms_servers();
        let warms_for = warms_up.then_some(point.point);
        let point = if warms_up { PointId { point: WARMUP_POINT, ..point } } else { point };
        let placement =
            Placement { attempt, allocation: reuse.unwrap_or(AllocationId(attempt.0)), node, gpus, warms_for };
        self.occupy(point, &placement, now, Duration::ZERO);
        let (held, node) = (&self.allocations[&placement.allocation], &self.nodes[&placement.node]);
        let is_on_reserved =
            |reserved: Reservation| reserved.job != point.job && reserved.usage.competes_with(held.usage(node));
        let fills_in = node.reservation.is_some_and(is_on_reserved);
        self.allocations.entry(placement.allocation).and_modify(|held| held.fills_in = fills_in);
        self.effects.push(Effect::Start(point, placement));
        self.set_point(point, State::Running, String::new());
    }

    pub(crate) fn occupy(&mut self, point: PointId, placement: &Placement, now: Duration, age: Duration) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        let Placement { attempt, allocation: id, node, gpus, warms_for } = placement.clone();
        let stands_for = warms_for.unwrap_or(point.point);
        if stands_for == WARMUP_POINT {
            job.warm.insert(node.clone(), false);
        }
        job.allocations.insert(id);
        let request = job.request_of(stands_for);
        let charged_gpus = match self.allocations.get(&id) {
            Some(earlier) => earlier.charged_gpus,
            None => self.nodes.get(&node).map_or(0, |node| node.charge_for(&request)).max(gpus.len() as u32),
        };
        let allocation = Allocation {
            node: node.clone(),
            gpus,
            request,
            charged_gpus,
            point,
            attempt: Some(attempt),
            warms_for,
            follows_warmup: self.allocations.get(&id).is_some_and(|earlier| earlier.warms_for.is_some()),
            server_group: job.plan.server_group(stands_for),
            is_service: job.plan.spec.run.is_none(),
            stopping: false,
            preempted_by: None,
            fills_in: false,
            began: (now, age),
            server_ready: self.idle.remove(&id),
            since: now,
        };
        let owner = job.settings.owner.clone();
        if self.allocations.insert(id, allocation).is_none() {
            let account = self.account(&owner);
            account.held += charged_gpus;
            account.charge(age.as_secs_f64() * f64::from(charged_gpus));
        }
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
        // One that was being preempted now won't be queued again, which must be stored too.
        if let Some(allocation) =
            self.allocations.get_mut(&id).filter(|held| !held.stopping || held.preempted_by.is_some())
        {
            (allocation.stopping, allocation.preempted_by) = (true, None);
            self.effects.push(Effect::Stop(allocation.node.clone(), id));
        }
    }

    /// How long, by their timeouts, the holders of what `wanted` needs may yet take. Those without one may end any time.
    pub(crate) fn time_until_free(&self, job: &Job, node: &Node, wanted: Usage) -> Duration {
        let holders = node
            .allocations
            .iter()
            .map(|id| &self.allocations[id])
            .filter(|held| !held.stopping && !self.gives_way(held, job));
        let left = |held: &Allocation| {
            let longest = self.jobs[&held.point.job].longest_run(held.point.point, held.server_ready)?;
            let (since, age) = if held.server_ready { (held.since, held.began.1) } else { held.began };
            Some(longest.saturating_sub(self.now.saturating_sub(since) + age))
        };
        let is_in_the_way =
            |held: &&Allocation| wanted.exclusive || held.request.exclusive || wanted.gpus & held.usage(node).gpus != 0;
        holders.filter(is_in_the_way).filter_map(left).max().unwrap_or_default()
    }

    /// The other job whose reservation waits for this allocation to end.
    pub fn awaited_by(&self, id: AllocationId) -> Option<JobId> {
        let held = self.allocations.get(&id)?;
        let node = self.nodes.get(&held.node)?;
        let reserved = node.reservation?;
        (reserved.job != held.point.job && reserved.usage.competes_with(held.usage(node))).then_some(reserved.job)
    }

    /// Frees an allocation that has no attempt.
    pub(crate) fn release(&mut self, id: AllocationId) {
        if self.allocations.get(&id).is_none_or(|allocation| allocation.attempt.is_some()) {
            return;
        }
        let Some(Allocation { node, point, charged_gpus, .. }) = self.allocations.remove(&id) else { return };
        self.account(&self.jobs[&point.job].settings.owner.clone()).held -= charged_gpus;
        self.idle.remove(&id);
        self.nodes.entry(node.clone()).and_modify(|node| _ = node.allocations.remove(&id));
        self.jobs.entry(point.job).and_modify(|job| _ = job.allocations.remove(&id));
        self.recount(&node);
        self.touch(point.job);
    }

    pub(crate) fn recount(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get(name) else { return };
        let (mut used, mut by_services) = (Usage::default(), Usage::default());
        for allocation in node.allocations.iter().map(|id| &self.allocations[id]) {
            let usage = allocation.usage(node);
            used = used.plus(usage);
            if allocation.is_service {
                by_services = by_services.plus(usage);
            }
        }
        self.change_node(name, |node| (node.used, node.used_by_services) = (used, by_services));
    }
}
