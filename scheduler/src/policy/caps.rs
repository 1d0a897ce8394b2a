//! The most GPUs that a user may hold.

use super::Policy;
use crate::cluster::{Need, Node, Seat};
use crate::job::Job;
use berth_model::Charge;
use berth_spec::Request;
use std::sync::Arc;

impl Policy<'_> {
    /// Gives the fewest GPUs that the request could count as, on any node that could run it.
    pub(super) fn least_charge(&self, request: &Arc<Request>) -> Charge {
        if !request.exclusive && request.gpu_share_mib.is_none() {
            return Charge::whole(request.total_gpus());
        }
        let need = Need::from(request.clone()).of_one_node();
        let charge = |node: &Node| Some(node.charge_for(request, node.eligible(&need).ok()?));
        let mut charges = Vec::from_iter(self.cluster.nodes().filter_map(charge));
        charges.sort_unstable();
        let least: Charge = charges.iter().copied().take(request.node_count() as usize).sum();
        if request.exclusive || charges.is_empty() { least.max(Charge::whole(request.total_gpus())) } else { least }
    }

    /// Gives the owner's cap, if it keeps the lane from starting. Work that counts as no GPU is never capped.
    pub(super) fn cap_in_the_way(&self, job: &Job, lane: usize) -> Option<u32> {
        self.accounts.cap(job.owner())?;
        match self.least_charge(job.lane_request(lane)) {
            Charge::NONE => None,
            charge => self.accounts.exceeded_cap(job.owner(), charge),
        }
    }

    /// An exclusive job may be within its cap on a small node and not on a large one, and a share on a large card.
    pub(super) fn is_within_cap(&self, job: &Job, request: &Request, seats: &[Seat<'_>]) -> bool {
        if !request.exclusive && request.gpu_share_mib.is_none() {
            return true;
        }
        let charge: Charge = seats.iter().map(|seat| seat.node.charge_for(request, seat.gpus)).sum();
        charge == Charge::NONE || self.accounts.exceeded_cap(job.owner(), charge).is_none()
    }
}
