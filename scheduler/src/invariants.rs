//! Cross-checks the scheduler's indexes. Tests run it after every decision.

use crate::Scheduler;
use crate::node::Usage;
use crate::types::State;

impl Scheduler {
    /// # Panics
    /// If the state contradicts itself.
    pub fn check_invariants(&self) {
        assert!(self.vacancies.are_those_of(self.nodes.values()));
        for node in self.nodes.values() {
            let mut used = Usage::default();
            for allocation in node.allocations.iter().map(|id| &self.allocations[id]) {
                let usage = allocation.usage(node);
                assert_eq!(allocation.node, node.name);
                assert_eq!(used.gpus & usage.gpus, 0, "a GPU of {} has two owners", node.name);
                used = used.plus(usage);
            }
            assert_eq!(used, node.used);
            assert!(!used.exclusive || used.slots == 1, "an exclusive job shares {}", node.name);
            assert!(used.millicpus <= node.info.millicpus && used.memory_mib <= node.info.memory_mib);
        }
        for (id, allocation) in &self.allocations {
            assert!(self.nodes[&allocation.node].allocations.contains(id));
            assert!(self.jobs[&allocation.point.job].allocations.contains(id));
            assert!(allocation.attempt.map_or(allocation.stopping, |attempt| self.attempts[&attempt] == *id));
        }
        for (owner, account) in &self.accounts {
            let own = self.allocations.values().filter(|held| self.jobs[&held.point.job].settings.owner == *owner);
            assert_eq!(own.map(|held| held.charged_gpus).sum::<u32>(), account.held);
        }
        for job in self.jobs.values() {
            let attempts = job.allocations.iter().map(|id| &self.allocations[id]).filter(|held| held.attempt.is_some());
            let mut running: Vec<u32> = attempts.map(|held| held.point.point).filter(|point| *point > 0).collect();
            running.sort_unstable();
            assert_eq!(running, job.points().filter(|point| job.state(*point) == State::Running).collect::<Vec<_>>());
            assert_eq!(job.counts.iter().sum::<u32>(), job.plan.total());
            assert_eq!(job.lanes.iter().map(|lane| lane.pending).sum::<u32>(), job.count(State::Pending));
            let is_as_planned = !job.was_updated && job.settings.max_parallel == job.plan.spec.max_parallel;
            assert!(
                !is_as_planned || job.settings.max_parallel.is_none_or(|most| job.allocations.len() <= most as usize)
            );
            assert!(!job.is_finished(), "job {} should have ended", job.id);
        }
    }
}
