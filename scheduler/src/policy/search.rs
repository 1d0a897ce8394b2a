//! Finds the best node or nodes for a point, without asking each of a large cluster's.

use super::Policy;
use super::preemption::Preempted;
use crate::cluster::{Fit, GpuSet, Need, Node, Offer, Seat, When, lay_out};
use crate::job::{Job, Warmth};
use berth_model::{Link, NodeName, WARMUP_POINT};
use berth_spec::Request;
use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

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
    /// For a job that pins itself, it is as wide as the job's widest.
    pub request: Arc<Request>,
    /// There is one for each node.
    pub seats: Vec<Seat<'a>>,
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

    /// `nodes` takes the fullest that have room, as any job does. Otherwise the emptiest come first.
    fn candidates_for_a_group(&self, job: &Job, need: &Need, aim: Aim) -> Box<dyn Iterator<Item = &Node> + '_> {
        match aim {
            Aim::Start if need.request.nodes > 1 => Box::new(self.cluster.with_free_gpus(need.request.gpus)),
            Aim::Start => Box::new(self.cluster.with_free_gpus(1).rev()),
            Aim::Preempt => Box::new(self.cluster.with_free_gpus(0).rev()),
            // Backfill can't put off the time by which these are free. It would put off that of the emptiest for ever.
            Aim::Reserve => {
                let mut nodes = Vec::from_iter(self.cluster.with_free_gpus(0).rev());
                nodes.sort_by_cached_key(|node| {
                    self.sure_to_have(job, node, need.request.gpus).unwrap_or(Duration::MAX)
                });
                Box::new(nodes.into_iter())
            }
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
        let fit = |node: &Node, need: &Need, accepts: &dyn Fn(GpuSet) -> bool| {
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
                    // A group may take some nodes from others, and find the rest free.
                    let as_it_is = || need.request.is_wide().then_some(Preempted { stays: node.used, taken: 0 });
                    Preempted { stays, taken: avoid } = self.after_preemption(job, node).or_else(as_it_is)?;
                    When::Given(&stays)
                }
            };
            node.fit_among(need, when, avoid, accepts).ok()
        };
        let has_failed_a_server = |node: &Node| failed_starts.iter().any(|site| site.node == node.name);
        let is_open = |node: &&Node| aim == Aim::Start || node.reservation.is_none();

        if need.request.is_wide() {
            let offer = |node: &Node, need: &Need, pool: GpuSet| {
                let fit = fit(node, need, &|other| other == pool && accepts(node, pool))?;
                // A warm-up is for the nodes that have had none.
                let is_warm = point == WARMUP_POINT && job.warmth(&node.name) == Warmth::Warm;
                Some(Offer { fit, is_last_resort: fit.avoided > 0 || has_failed_a_server(node) || is_warm })
            };
            let nodes = self.candidates_for_a_group(job, &need, aim).filter(is_open).filter(|node| is_allowed(node));
            let seats = lay_out(&need, nodes, if aim == Aim::Preempt { ENOUGH } else { 0 }, offer)?;
            return self.is_within_cap(job, &need.request, &seats).then_some(Found {
                point,
                request: need.request,
                seats,
            });
        }

        let Candidates { nodes, may_stop_early } = self.candidates(&need, aim);
        let mut best: Option<(Rank<'_>, &Node)> = None;
        let mut found = 0;
        for node in nodes.filter(is_open) {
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
                && let Some(fit) = fit(node, &need, &|pool| accepts(node, pool))
                && self.is_within_cap(job, &need.request, &[Seat::alone(node, fit.gpus)])
            {
                let has_failed_a_server = has_failed_a_server(node);
                let rank = Rank { avoided_gpus: fit.avoided, has_failed_a_server, fit, node: &node.name };
                if best.is_none_or(|(other, _)| rank < other) {
                    best = Some((rank, node));
                }
                found += 1;
            }
        }
        best.map(|(rank, node)| Found {
            point,
            request: need.request.clone(),
            seats: vec![Seat::alone(node, rank.fit.gpus)],
        })
    }

    pub(super) fn models_that_run_all(&self, job: &Job) -> Vec<String> {
        let all: BTreeSet<&String> = self.cluster.nodes().flat_map(|node| node.gpus()).map(|gpu| &gpu.model).collect();
        let runs_on = |model: &String, request: &Arc<Request>| {
            let need = Need { model: Some(model.clone()), ..request.clone().into() };
            self.cluster.has_room(&need, When::Ever, |_| true)
        };
        all.into_iter().filter(|model| job.requests().all(|request| runs_on(model, request))).cloned().collect()
    }
}

fn could_run_within(node: &Node, pool: GpuSet, request: &Arc<Request>) -> bool {
    let contains_it = |other: GpuSet| request.gpus == 0 || other & pool == pool;
    node.fit_among(&request.clone().into(), When::Ever, 0, contains_it).is_ok()
}
