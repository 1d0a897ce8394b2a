//! Preemptible work gives way to work of a higher priority. Other work is waited for.

use super::Policy;
use crate::cluster::{Allocation, GpuSet, Need, Node, Seat, Usage, When};
use crate::job::Job;
use berth_model::AllocationId;
use std::time::Duration;

/// A node as it would be if all that gives way had gone.
pub(super) struct Preempted {
    pub stays: Usage,
    /// The GPUs that would have to be taken from others.
    pub taken: GpuSet,
}

impl Policy<'_> {
    fn gives_way(&self, held: &Allocation, to: &Job) -> bool {
        let victim = &self.jobs[held.point.job];
        let theirs = victim.settings();
        let ours = to.settings();
        let is_outranked = theirs.rank < ours.rank
            || (theirs.owner == ours.owner && theirs.priority < ours.priority && theirs.rank == ours.rank);
        victim.plan().spec.preemptible && is_outranked
    }

    /// Gives what is in use once the jobs that will end have ended, and the services that would give way have too.
    pub(super) fn lasting_usage(&self, job: &Job, node: &Node) -> Usage {
        if !self.jobs.has_preemptible() || node.used_by_services.slots == 0 {
            return node.used_by_services;
        }
        let all = self.cluster.allocations(&node.allocations);
        node.usage_of(all.filter(|held| held.is_service && !self.gives_way(held, job)))
    }

    /// Gives `None` if nothing there would give way.
    pub(super) fn after_preemption(&self, job: &Job, node: &Node) -> Option<Preempted> {
        let all = self.cluster.allocations(&node.allocations);
        if !all.clone().any(|held| self.gives_way(held, job)) {
            return None;
        }
        let running = all.filter(|held| held.stopping.is_none());
        let stays = node.usage_of(running.clone().filter(|held| !self.gives_way(held, job)));
        let taken = node.usage_of(running.filter(|held| self.gives_way(held, job))).gpus;
        Some(Preempted { stays, taken })
    }

    /// Chooses from what is on `gpus` and then from the rest, the youngest first, until there is room.
    pub(super) fn victims(&self, job: &Job, need: &Need, seat: &Seat<'_>) -> Vec<AllocationId> {
        let Seat { node, gpus, .. } = *seat;
        let need = &seat.part_of(need);
        let all = self.cluster.allocations(&node.allocations);
        let mut running: Vec<&Allocation> = all.filter(|held| held.stopping.is_none()).collect();
        let mut victims = Vec::new();
        loop {
            let stays = node.usage_of(running.iter().copied());
            let victim = if gpus & !node.open_to(&need.request, &stays) != 0 {
                running.iter().rposition(|held| self.gives_way(held, job) && held.usage(node).gpus & gpus != 0)
            } else if node.fit(need, When::Given(&stays)).is_err() {
                running.iter().rposition(|held| self.gives_way(held, job))
            } else {
                None
            };
            let Some(position) = victim else { return victims };
            victims.push(running.remove(position).id);
        }
    }

    /// Gives how long, by their timeouts, the holders of what is `wanted` may yet take.
    /// Those without a timeout may end at any time, and so count for nothing.
    pub(super) fn time_until_free(&self, job: &Job, node: &Node, wanted: Usage) -> Duration {
        let mut longest_left = Duration::ZERO;
        for held in self.cluster.allocations(&node.allocations) {
            let is_in_the_way = wanted.exclusive || held.request.exclusive || wanted.gpus & held.usage(node).gpus != 0;
            if is_in_the_way
                && held.stopping.is_none()
                && !self.gives_way(held, job)
                && let Some(longest) = self.jobs[held.point.job].longest_run(held.point.point, held.is_server_ready)
            {
                let since = if held.is_server_ready { held.since } else { held.began_at };
                let age = self.now.saturating_sub(since) + held.earlier_age;
                longest_left = longest_left.max(longest.saturating_sub(age));
            }
        }
        longest_left
    }
}
