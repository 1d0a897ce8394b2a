//! Why a point hasn't started. The checks mirror those of [`Policy::next_move`].

use super::Policy;
use super::misfits::{describe, wants};
use crate::cluster::{Misfit, Need, Node, When};
use crate::job::Job;
use berth_model::text::plural;
use berth_model::{JobId, State, Stopping, Waiting};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Beyond this many, nodes are only counted.
const NODES_NAMED: usize = 3;

/// What has been worked out since the state last changed. It spares a listing a look at every node for every job.
#[derive(Default)]
pub struct Reasons(BTreeMap<Question, String>);

/// Beside its need, all that matters of a job is which reservations let it in.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Question {
    need: Need,
    is_let_in: Vec<bool>,
}

impl Policy<'_> {
    /// Without a point, it answers for the job's first one that waits.
    pub fn why_waiting(&self, job: &Job, point: Option<u32>, known: &mut Reasons) -> Option<Waiting> {
        if job.counts()[State::Pending] == 0 {
            return None;
        }
        let queued = self.queue.tickets_of(job.id()).map(|ticket| ticket.point.point).min();
        let point = point.or(queued).or_else(|| job.points().find(|point| job.is_pending(*point)))?;
        if !job.is_pending(point) {
            return None;
        }
        let lane = job.plan().lane_of(point);
        let warming = Vec::from_iter(self.warming_nodes(job).cloned());
        Some(if job.settings().is_held {
            Waiting::Held(job.id())
        } else if !job.waits_for().is_empty() {
            Waiting::Dependencies(job.waits_for().iter().copied().collect())
        } else if !warming.is_empty() && job.counts()[State::Running] == 0 {
            Waiting::NodeWarmup(warming)
        } else if let Some(earlier) = job.waits_in_series(point) {
            Waiting::EarlierInSeries(job.id().point(earlier))
        } else if !job.is_chosen(point) {
            Waiting::NotChosen
        } else if job.waits_for_a_round(point) {
            Waiting::EarlierRound
        } else if self.is_a_server_warming(job, point) {
            Waiting::ServerWarmup
        } else if let Some(left) = job.pause_left(point, self.now) {
            Waiting::Paused { left }
        } else if job.is_full() {
            Waiting::MaxParallel(job.allocations().len())
        } else if let Some(most) = self.cap_in_the_way(job, lane) {
            let request = job.lane_request(lane);
            Waiting::Cap {
                owner: job.owner().clone(),
                needed: self.least_charge(request),
                is_exclusive: request.exclusive,
                held: self.accounts.held(job.owner()),
                most,
            }
        } else if let Some(victim) = self.preempted_by(job.id()) {
            Waiting::Preempting { victim }
        } else if !self.gpus_to_keep_off(job, point).is_empty() {
            Waiting::OtherGpus
        } else if self.server_copies(job, lane) > 0 {
            Waiting::SharedServer
        } else {
            let need = match job.warmup_need(lane) {
                Some(warmup) if job.is_cold_everywhere() => warmup,
                _ => self.shunning_suspects(job, point, job.timed_need_of(point, false)),
            };
            let is_let_in = self.cluster.reserved_nodes().map(|node| node.reserved_against(job.id(), &need).is_none());
            let question = Question { need: Need { lasts: None, ..need.clone() }, is_let_in: is_let_in.collect() };
            Waiting::NoRoom(known.0.entry(question).or_insert_with(|| self.why_no_room(job, &need)).clone())
        })
    }

    fn preempted_by(&self, job: JobId) -> Option<JobId> {
        let mut held = self.cluster.reserved_nodes().flat_map(|node| self.cluster.allocations(&node.allocations));
        held.find(|held| held.stopping == Some(Stopping::PreemptedBy(job))).map(|held| held.point.job)
    }

    fn why_no_room(&self, job: &Job, need: &Need) -> String {
        let mut parts = vec![wants(need)];
        let is_wide = need.request.is_wide();
        let need = &need.of_one_node();
        let mut misses: Vec<(Option<Misfit>, &Node)> =
            self.cluster.nodes().map(|node| (node.fit(need, When::Now(job.id())).err(), node)).collect();
        let is_candidate = |(misfit, node): &(Option<Misfit>, &Node)| {
            misfit.is_none_or(|misfit| !misfit.is_permanent() || node.may_hide_a_fit(misfit))
        };
        if misses.iter().any(is_candidate) {
            misses.retain(is_candidate);
        }
        misses.sort_by_key(|(misfit, node)| Reverse((*misfit, node.free_gpus())));
        if misses.is_empty() {
            parts.push("no node has joined yet".to_owned());
        }
        if is_wide {
            let with_room = misses.extract_if(.., |(misfit, _)| misfit.is_none()).count();
            let what = if need.request.spread { " for the largest" } else { "" };
            parts.push(format!("there is room{what} on {}", plural(with_room, "node")));
        }

        for (misfit, node) in misses.iter().take(NODES_NAMED) {
            let lack = match misfit {
                Some(misfit) => describe(self.cluster, node, need, *misfit, job.id()),
                None => "has room, but an earlier point goes first or needs another kind of GPU".to_owned(),
            };
            parts.push(format!("node {} {lack}", node.name));
        }
        if misses.len() > NODES_NAMED {
            parts.push(format!("no room on {} either", plural(misses.len() - NODES_NAMED, "more node")));
        }
        parts.join("; ")
    }
}
