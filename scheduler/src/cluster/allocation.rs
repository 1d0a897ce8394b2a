//! GPUs that are held for one attempt, or for a server and its attempts in turn.

use super::node::Node;
use super::usage::Usage;
use crate::types::AllocationInfo;
use berth_model::{AllocationId, AttemptId, Charge, JobId, PointId, Site, Stopping};
use berth_spec::Request;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Allocation {
    pub id: AllocationId,
    pub site: Site,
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
    pub fn new(id: AllocationId, point: PointId, site: Site, request: Arc<Request>, now: Duration) -> Allocation {
        Allocation {
            id,
            charge: Charge::whole(site.gpus.len() as u32),
            site,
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

    pub fn usage(&self, node: &Node) -> Usage {
        Usage::of(&self.request, node.with_indexes(&self.site.gpus))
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

    pub fn info(&self) -> AllocationInfo {
        AllocationInfo {
            allocation: self.id,
            site: self.site.clone(),
            attempt: self.attempt,
            point: self.point,
            stopping: self.stopping,
            fills_in: self.fills_in,
            node_gpus: self.request.exclusive.then(|| self.charge.gpus() as u32),
            share_mib: self.request.gpu_share_mib,
        }
    }
}

impl Node {
    pub fn usage_of<'a>(&self, allocations: impl Iterator<Item = &'a Allocation>) -> Usage {
        allocations.fold(Usage::default(), |sum, allocation| sum.plus(allocation.usage(self)))
    }
}
