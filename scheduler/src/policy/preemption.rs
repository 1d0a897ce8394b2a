//! Preemptible work gives way to work of a higher priority. Other work is waited for.

use super::Policy;
use crate::cluster::{Allocation, GpuSet, Need, Node, Seat, Usage, When, members};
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

    /// Gives how long it may yet keep `job` waiting, or `None` if it has no timeout.
    fn time_left(&self, held: &Allocation, job: &Job) -> Option<Duration> {
        if held.stopping.is_some() || self.gives_way(held, job) {
            return Some(Duration::ZERO);
        }
        let longest = self.jobs[held.point.job].longest_run(held.point.point, held.is_server_ready)?;
        let since = if held.is_server_ready { held.since } else { held.began_at };
        Some(longest.saturating_sub(self.now.saturating_sub(since) + held.earlier_age))
    }

    /// Gives how long, by their timeouts, the holders of what is `wanted` may yet take.
    /// Those without a timeout may end at any time, and so count for nothing.
    pub(super) fn time_until_free(&self, job: &Job, node: &Node, wanted: Usage) -> Duration {
        let is_in_the_way =
            |held: &&Allocation| wanted.exclusive || held.request.exclusive || wanted.gpus & held.usage(node).gpus != 0;
        let holders = self.cluster.allocations(&node.allocations).filter(is_in_the_way);
        holders.filter_map(|held| self.time_left(held, job)).max().unwrap_or_default()
    }

    /// Gives the time after which the timeouts make sure that so many GPUs are free, or all that the node has.
    pub(super) fn sure_to_have(&self, job: &Job, node: &Node, gpus: u32) -> Option<Duration> {
        let mut left = vec![Duration::ZERO; node.gpus().len()];
        for held in self.cluster.allocations(&node.allocations) {
            let time = self.time_left(held, job).unwrap_or(Duration::MAX);
            for position in members(held.usage(node).gpus) {
                left[position] = left[position].max(time);
            }
        }
        left.sort_unstable();
        left.into_iter().take(gpus as usize).next_back().filter(|time| *time < Duration::MAX)
    }
}
