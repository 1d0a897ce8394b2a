//! Keeps a point away from where it, or its job, has failed, as long as there is somewhere else.

use super::Policy;
use crate::cluster::{Need, Node, When};
use crate::job::{Job, Warmth};
use berth_model::{Place, State};

impl Policy<'_> {
    /// Gives the GPUs on which a retry has failed, if it could run on others that no stranger or service holds.
    pub(super) fn gpus_to_keep_off(&self, job: &Job, point: u32) -> Vec<Place> {
        if !job.is_retry(point) {
            return Vec::new();
        }
        let warmup = job.warmup_need(job.plan().lane_of(point)).map(|need| need.of_least_server());
        let would_take_it = |node: &Node| {
            let can_be_warm = job.warmth(&node.name) != Warmth::Cold
                || warmup.as_ref().is_none_or(|warmup| node.fit(warmup, When::Eventually).is_ok());
            can_be_warm && !job.was_refused_by(point, &node.name)
        };
        let all = job.failed_on(point);
        // If it has failed on them all, it at least keeps off the latest.
        let latest = &all[all.len().saturating_sub(1)..];
        for failures in [all, latest] {
            let shunned = failures.iter().flat_map(|site| site.places()).filter(|place| place.gpu.is_some()).collect();
            let need = Need { shunned, ..job.need_of(point) };
            if self.cluster.has_room(&need, When::Eventually, would_take_it) {
                return need.shunned;
            }
        }
        Vec::new()
    }

    /// Keeps `need` off the job's suspects if there is room elsewhere, or if it is worth waiting for some.
    pub(super) fn shunning_suspects(&self, job: &Job, point: u32, need: Need) -> Need {
        if !job.suspects.has_shunned() {
            return need;
        }
        let wary = Need { shunned: job.suspects.shunned().chain(&need.shunned).cloned().collect(), ..need.clone() };
        let fits = |when| self.cluster.has_room(&wary, when, |node| !job.was_refused_by(point, &node.name));
        let mut held = self.cluster.allocations(job.allocations());
        let works_elsewhere = job.counts()[State::Succeeded] > 0
            || held.any(|held| held.places().all(|place| !wary.shunned.contains(&place)));
        if fits(When::Now(job.id())) || (works_elsewhere && fits(When::Eventually)) { wary } else { need }
    }

    /// Whether a node that hasn't refused the point could run it, and its warm-up.
    pub fn has_node_left(&self, job: &Job, point: u32) -> bool {
        let warmup = job.warmup_need(job.plan().lane_of(point));
        let is_left = |node: &Node| node.is_reachable && !job.was_refused_by(point, &node.name);
        let of_one_node = warmup.as_ref().map(Need::of_least_server);
        let can_be_warm = |node: &Node| of_one_node.iter().all(|need| node.fit(need, When::Ever).is_ok());
        self.cluster.has_room(&job.need_of(point), When::Ever, |node| is_left(node) && can_be_warm(node))
            && warmup.is_none_or(|warmup| self.cluster.has_room(&warmup, When::Ever, is_left))
    }
}
