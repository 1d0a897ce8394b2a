//! Finds the best node for a point, without asking each of a large cluster's.

use super::Policy;
use super::preemption::Preempted;
use crate::cluster::{Fit, GpuSet, Need, Node, When};
use crate::job::Job;
use berth_model::{Link, NodeName};
use berth_spec::Request;
use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

/// After this many nodes that fit, only one with better links is still looked at.
const ENOUGH: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    Start,
    Preempt,
    Reserve,
}

pub(super) struct Found<'a> {
    pub point: u32,
    pub node: &'a Node,
    /// For a job that pins itself, it is as wide as the job's widest.
    pub request: Arc<Request>,
    pub gpus: GpuSet,
}

/// The lower is the better, field by field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank<'a> {
    avoided_gpus: u32,
    has_failed_a_server: bool,
    fit: Fit,
    node: &'a NodeName,
}

struct Candidates<'a> {
    /// The likeliest come first.
    nodes: Box<dyn Iterator<Item = &'a Node> + 'a>,
    /// Whether the first few are likely to hold the best.
    may_stop_early: bool,
}

impl Policy<'_> {
    fn candidates(&self, need: &Need, aim: Aim) -> Candidates<'_> {
        let gpus = need.request.gpus;
        if let Some(name) = need.pin.as_ref().map(|pin| &*pin.node).or(need.request.node.as_deref()) {
            return Candidates { nodes: Box::new(self.cluster.node(name).into_iter()), may_stop_early: false };
        }
        match aim {
            Aim::Start if need.request.gpu_share_mib.is_some() => {
                let others = self.cluster.with_free_gpus(gpus).filter(|node| !node.has_gaps());
                Candidates { nodes: Box::new(self.cluster.with_gaps().chain(others)), may_stop_early: true }
            }
            // Work without GPUs goes by how many jobs a node has.
            Aim::Start => Candidates { nodes: Box::new(self.cluster.with_free_gpus(gpus)), may_stop_early: gpus > 0 },
            Aim::Reserve => Candidates { nodes: Box::new(self.cluster.with_free_gpus(0).rev()), may_stop_early: true },
            Aim::Preempt => Candidates { nodes: Box::new(self.cluster.nodes()), may_stop_early: false },
        }
    }

    pub(super) fn search(
        &self,
        job: &Job,
        point: u32,
        need: &Need,
        aim: Aim,
        is_allowed: impl Fn(&Node) -> bool,
    ) -> Option<Found<'_>> {
        let mut need = need.clone();
        if job.will_pin() {
            let gpus = job.requests().map(|request| request.gpus).max().unwrap_or_default();
            need.request = Arc::new(Request { gpus, ..(*need.request).clone() });
        }
        let gpus = need.request.gpus;
        // The first placement binds the rest, so it must leave every one of them somewhere to run.
        let models = LazyCell::new(|| {
            let binds_others = gpus > 0 && job.requests().nth(1).is_some() && job.will_keep_to_a_model();
            if binds_others { self.models_that_run_all(job) } else { Vec::new() }
        });
        let accepts = |node: &Node, pool: GpuSet| {
            (models.is_empty() || models.contains(&node.model_of(pool)))
                && (!job.will_pin() || job.requests().all(|request| could_run_within(node, pool, request)))
        };
        let failed_starts = job.failed_starts(point);
        let fit = |node: &Node| {
            let failed_here = job.failed_on(point).iter().chain(failed_starts).filter(|site| site.node == node.name);
            let mut avoid = failed_here.fold(0, |set, site| set | node.with_indexes(&site.gpus));
            let stays;
            let when = match aim {
                Aim::Start => When::Now(job.id()),
                Aim::Reserve => {
                    stays = self.lasting_usage(job, node);
                    When::Given(&stays)
                }
                Aim::Preempt => {
                    Preempted { stays, taken: avoid } = self.after_preemption(job, node)?;
                    When::Given(&stays)
                }
            };
            node.fit_among(&need, when, avoid, |pool| accepts(node, pool)).ok()
        };

        let Candidates { nodes, may_stop_early } = self.candidates(&need, aim);
        let mut best: Option<(Rank<'_>, &Node)> = None;
        let mut found = 0;
        for node in nodes.filter(|node| aim == Aim::Start || node.reservation.is_none()) {
            if may_stop_early
                && found >= ENOUGH
                && let Some((Rank { avoided_gpus: 0, has_failed_a_server: false, fit: so_far, .. }, _)) = best
            {
                let is_better = |link: Option<Link>| link.is_some_and(|link| link < so_far.worst_link);
                if aim == Aim::Reserve || !is_better(self.cluster.vacancies().best_link(gpus)) {
                    break;
                } else if !is_better(node.topology.best_link(gpus)) {
                    continue;
                }
            }
            if is_allowed(node)
                && let Some(fit) = fit(node)
                && self.is_within_cap(job, &need.request, node, fit.gpus)
            {
                let has_failed_a_server = failed_starts.iter().any(|site| site.node == node.name);
                let rank = Rank { avoided_gpus: fit.avoided, has_failed_a_server, fit, node: &node.name };
                if best.is_none_or(|(other, _)| rank < other) {
                    best = Some((rank, node));
                }
                found += 1;
            }
        }
        best.map(|(rank, node)| Found { point, node, request: need.request.clone(), gpus: rank.fit.gpus })
    }

    pub(super) fn models_that_run_all(&self, job: &Job) -> Vec<String> {
        let all: BTreeSet<&String> = self.cluster.nodes().flat_map(|node| node.gpus()).map(|gpu| &gpu.model).collect();
        let runs_on = |model: &String, request: &Arc<Request>| {
            let need = Need { model: Some(model.clone()), ..request.clone().into() };
            self.cluster.nodes().any(|node| node.fit(&need, When::Ever).is_ok())
        };
        all.into_iter().filter(|model| job.requests().all(|request| runs_on(model, request))).cloned().collect()
    }
}

fn could_run_within(node: &Node, pool: GpuSet, request: &Arc<Request>) -> bool {
    let contains_it = |other: GpuSet| request.gpus == 0 || other & pool == pool;
    node.fit_among(&request.clone().into(), When::Ever, 0, contains_it).is_ok()
}
