//! Preemptible work gives way to work of a higher priority.

use crate::Scheduler;
use crate::allocation::Allocation;
use crate::fit::{Need, When};
use crate::gpu_set::GpuSet;
use crate::job::Job;
use crate::node::{Node, Usage};
use crate::types::*;

impl Scheduler {
    pub(crate) fn gives_way(&self, held: &Allocation, to: &Job) -> bool {
        let victim = &self.jobs[&held.point.job];
        let (theirs, ours) = (&victim.settings, &to.settings);
        let is_outranked = theirs.rank < ours.rank
            || (theirs.owner == ours.owner && theirs.priority < ours.priority && theirs.rank == ours.rank);
        victim.plan.spec.preemptible && is_outranked
    }

    /// Once the jobs that will end have ended, and the services that would give way have too.
    pub(crate) fn eventually(&self, job: &Job, node: &Node) -> When {
        if self.preemptible_jobs == 0 || node.used_by_services.slots == 0 {
            return When::Eventually;
        }
        let staying = node
            .allocations
            .iter()
            .map(|id| &self.allocations[id])
            .filter(|held| held.is_service && !self.gives_way(held, job));
        When::Given(staying.fold(Usage::default(), |sum, held| sum.plus(held.usage(node))))
    }

    /// If something here would give way: what stays, and the GPUs that would have to be taken.
    pub(crate) fn after_preemption(&self, job: &Job, node: &Node) -> Option<(When, GpuSet)> {
        let (mut stays, mut taken, mut is_possible) = (Usage::default(), 0, false);
        for held in node.allocations.iter().map(|id| &self.allocations[id]) {
            let gives_way = self.gives_way(held, job);
            is_possible |= gives_way;
            match held.stopping {
                true => {}
                false if gives_way => taken |= held.usage(node).gpus,
                false => stays = stays.plus(held.usage(node)),
            }
        }
        is_possible.then_some((When::Given(stays), taken))
    }

    /// Stops what is on `gpus`, and then the youngest of the rest until there is room.
    pub(crate) fn preempt(&mut self, id: JobId, need: &Need, name: &NodeName, gpus: GpuSet) {
        loop {
            let (job, node) = (&self.jobs[&id], &self.nodes[name]);
            let running =
                || node.allocations.iter().map(|id| (*id, &self.allocations[id])).filter(|(_, held)| !held.stopping);
            let stays = running().fold(Usage::default(), |sum, (_, held)| sum.plus(held.usage(node)));
            let mut victims = running().filter(|(_, held)| self.gives_way(held, job));
            let victim = match stays.gpus & gpus {
                0 if node.fit(need, When::Given(stays)).is_ok() => None,
                0 => victims.next_back(),
                _ => victims.find(|(_, held)| held.usage(node).gpus & gpus != 0),
            };
            let Some((victim, _)) = victim else { return };
            self.stop_for(victim, id);
        }
    }

    pub(crate) fn stop_for(&mut self, victim: AllocationId, by: JobId) {
        self.idle.remove(&victim);
        if let Some(held) = self.allocations.get_mut(&victim).filter(|held| !held.stopping) {
            (held.stopping, held.preempted_by) = (true, Some(by));
            self.effects.push(Effect::Stop(held.node.clone(), victim));
        }
    }
}
