//! The most GPUs that a user may hold.

use super::Policy;
use crate::cluster::{Need, Node, When};
use crate::job::Job;
use berth_spec::Request;
use std::sync::Arc;

impl Policy<'_> {
    /// Gives the fewest GPUs that the request could count as, on any node that could run it.
    pub(super) fn least_charge(&self, request: &Arc<Request>) -> u32 {
        if !request.exclusive {
            return request.gpus;
        }
        let need = Need::from(request.clone());
        let able = self.cluster.nodes().filter(|node| node.fit(&need, When::Ever).is_ok());
        able.map(|node| node.charge_for(request)).min().unwrap_or(request.gpus)
    }

    /// Gives the owner's cap, if it keeps the lane from starting. Work that counts as no GPU is never capped.
    pub(super) fn cap_in_the_way(&self, job: &Job, lane: usize) -> Option<u32> {
        self.accounts.cap(job.owner())?;
        match self.least_charge(job.lane_request(lane)) {
            0 => None,
            gpus => self.accounts.exceeded_cap(job.owner(), gpus),
        }
    }

    /// An exclusive job may be within its cap on a small node, and not on a large one.
    pub(super) fn is_within_cap(&self, job: &Job, request: &Request, node: &Node) -> bool {
        let gpus = node.charge_for(request);
        !request.exclusive || gpus == 0 || self.accounts.exceeded_cap(job.owner(), gpus).is_none()
    }
}
