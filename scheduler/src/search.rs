//! Finds the best node for a point, without asking each of a large cluster's.

use crate::Scheduler;
use crate::fit::{Fit, Need, When};
use crate::gpu_set::{EXHAUSTIVE, GpuSet};
use crate::job::Job;
use crate::node::{Link, Node};
use crate::types::*;
use berth_spec::Request;
use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

/// After this many nodes that fit, only one with better links is still looked at.
const ENOUGH: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Aim {
    Start,
    Preempt,
    Reserve,
}

#[derive(Default)]
pub(crate) struct Vacancies {
    /// The nodes that take work, by their free GPUs.
    nodes: BTreeSet<(u32, NodeName)>,
    /// By the number of GPUs: no node has ever had better.
    best_links: [Option<Link>; EXHAUSTIVE as usize + 1],
}

impl Vacancies {
    /// The fullest first.
    pub fn with_at_least(&self, gpus: u32) -> impl DoubleEndedIterator<Item = &NodeName> {
        self.nodes.range((gpus, NodeName::default())..).map(|(_, name)| name)
    }

    pub fn note_links(&mut self, node: &Node) {
        for (best, count) in self.best_links.iter_mut().zip(0..) {
            *best = best.iter().copied().chain(node.topology.best_link(count)).min();
        }
    }

    pub fn are_those_of<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> bool {
        self.nodes == nodes.filter_map(|node| Some((node.vacancy()?, node.name.clone()))).collect()
    }
}

impl Scheduler {
    /// For any change that may alter how many GPUs it has free.
    pub(crate) fn change_node(&mut self, name: &NodeName, change: impl FnOnce(&mut Node)) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        node.vacancy().map(|free| self.vacancies.nodes.remove(&(free, name.clone())));
        change(node);
        self.vacancies.nodes.extend(node.vacancy().map(|free| (free, node.name.clone())));
    }

    /// The likeliest first, and whether the first few are likely to hold the best.
    fn candidates<'a>(&'a self, need: &Need, aim: Aim) -> (Box<dyn Iterator<Item = &'a Node> + 'a>, bool) {
        let (gpus, node) = (need.request.gpus, |name: &NodeName| &self.nodes[name]);
        match (need.pin.as_ref().map(|(name, _)| &**name).or(need.request.node.as_deref()), aim) {
            (Some(name), _) => (Box::new(self.nodes.get(name).into_iter()), false),
            // Work without GPUs goes by how many jobs a node has.
            (_, Aim::Start) => (Box::new(self.vacancies.with_at_least(gpus).map(node)), gpus > 0),
            (_, Aim::Reserve) => (Box::new(self.vacancies.with_at_least(0).rev().map(node)), true),
            (_, Aim::Preempt) => (Box::new(self.nodes.values()), false),
        }
    }

    /// The best place for a point. A pinned job's first gets as many GPUs as its widest will need.
    pub(crate) fn search(
        &self,
        job: &Job,
        point: u32,
        need: &Need,
        aim: Aim,
        allowed: impl Fn(&Node) -> bool,
    ) -> Option<(&Node, Arc<Request>, GpuSet)> {
        let will_pin = job.plan.spec.pin && job.pin.is_none();
        let requests = || job.lanes.iter().map(|lane| &lane.request).chain(&job.warmup);
        let mut need = need.clone();
        if will_pin {
            let gpus = requests().map(|request| request.gpus).max().unwrap_or_default();
            need.request = Arc::new(Request { gpus, ..(*need.request).clone() });
        }
        // The first placement binds the rest, so it must leave every one of them somewhere to run.
        let is_first = job.model.is_none() && need.request.gpus > 0 && requests().count() > 1;
        let models = LazyCell::new(|| {
            (is_first && job.keeps_to_one_model()).then(|| self.models_that_run_all(job)).filter(|m| !m.is_empty())
        });
        let failed_on = job.retry_state.get(&point).map_or(&[][..], |retry_state| &retry_state.failed_on);
        let failed_starts = job.failed_starts(point);

        let fit = |node: &Node| -> Option<Fit> {
            let (when, spared) = match aim {
                Aim::Start => (When::Now(job.id), 0),
                Aim::Preempt => self.after_preemption(job, node)?,
                Aim::Reserve => (self.eventually(job, node), 0),
            };
            let here = failed_on.iter().chain(failed_starts).filter(|(name, _)| *name == node.name);
            let avoid = here.fold(0, |set, (_, gpus)| set | node.with_indexes(gpus));
            let avoid = if aim == Aim::Preempt { spared } else { avoid };
            let accepts = |pool| {
                let runs_here = |request: &Arc<Request>| {
                    node.fit_among(&request.clone().into(), When::Ever, 0, |other| {
                        request.gpus == 0 || other & pool == pool
                    })
                    .is_ok()
                };
                models.as_ref().is_none_or(|models| models.contains(&node.model_of(pool)))
                    && (!will_pin || requests().all(runs_here))
            };
            node.fit_among(&need, when, avoid, accepts).ok()
        };
        let (gpus, (candidates, may_stop_early)) = (need.request.gpus, self.candidates(&need, aim));
        let (mut best, mut found) = (None::<((u32, bool, Fit, &NodeName), &Node)>, 0);
        for node in candidates.filter(|node| aim == Aim::Start || node.reservation.is_none()) {
            if let Some(((0, false, so_far, _), _)) = best.filter(|_| may_stop_early && found >= ENOUGH) {
                let could_be_better = |link: Option<Link>| link.is_some_and(|link| link < so_far.worst_link);
                if aim == Aim::Reserve || !could_be_better(self.vacancies.best_links[gpus.min(EXHAUSTIVE) as usize]) {
                    break;
                } else if !could_be_better(node.topology.best_link(gpus)) {
                    continue;
                }
            }
            let Some(fit) =
                (allowed(node) && self.is_within_cap(job, &need.request, node)).then(|| fit(node)).flatten()
            else {
                continue;
            };
            let rank = (fit.avoided, failed_starts.iter().any(|(name, _)| *name == node.name), fit, &node.name);
            (best, found) = (best.filter(|(other, _)| *other < rank).or(Some((rank, node))), found + 1);
        }
        let ((_, _, best, _), node) = best?;
        Some((node, need.request.clone(), best.gpus))
    }

    pub(crate) fn models_that_run_all(&self, job: &Job) -> Vec<String> {
        let all: BTreeSet<&String> =
            self.nodes.values().flat_map(|node| &node.info.gpus).map(|gpu| &gpu.model).collect();
        let mut models: Vec<String> = all.into_iter().cloned().collect();
        models.retain(|model| {
            job.lanes.iter().map(|lane| &lane.request).chain(&job.warmup).all(|request| {
                let need = Need { model: Some(model.clone()), ..request.clone().into() };
                self.nodes.values().any(|node| node.fit(&need, When::Ever).is_ok())
            })
        });
        models
    }
}
