//! One pass over the waiting work, in order: start what fits, and preempt or reserve for the first that doesn't.

use crate::Scheduler;
use crate::fit::{Fit, Need, When};
use crate::gpu_set::GpuSet;
use crate::job::Job;
use crate::node::{Node, Reservation, Usage};
use crate::queue::Ticket;
use crate::types::*;
use berth_spec::{Request, WARMUP_POINT};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
enum Aim {
    Start,
    Preempt,
    Reserve,
}

impl Scheduler {
    pub(crate) fn place_waiting_work(&mut self, now: Duration) {
        for name in std::mem::take(&mut self.reserved_nodes) {
            self.nodes.entry(name).and_modify(|node| node.reservation = None);
        }
        self.deadline = None;
        let mut users: Vec<_> = self.queues.users().map(|user| (user.clone(), self.share(user), None)).collect();
        loop {
            let next = users
                .iter_mut()
                .filter_map(|(user, share, last)| Some((self.queues.next_after(user, *last)?, *share, last)));
            let Some((ticket, _, last)) = next.min_by_key(|(ticket, share, _)| ticket.among_users(*share)) else {
                return;
            };
            // Starting a point replaces its ticket with a later one. A warm-up leaves it, to be tried again.
            if !self.try_start(ticket, now) {
                *last = Some(ticket);
            }
        }
    }

    fn try_start(&mut self, ticket: Ticket, now: Duration) -> bool {
        let Ticket { point, lane, .. } = ticket;
        if self.continue_on_idle_server(point, now) {
            return true;
        }
        let job = &self.jobs[&point.job];
        let copies = self.server_copies(job, lane);
        let is_capped = self.cap_in_the_way(job, lane).is_some();
        if job.is_full() || is_capped || (copies > 0 && !self.is_another_copy_worthwhile(point, copies, now)) {
            return false;
        }
        let job = &self.jobs[&point.job];
        let allowed = |node: &Node| !job.was_refused_by(point.point, &node.name);
        let need = self.shunning_suspects(job, job.point_need(point.point, false), allowed);
        let is_warm = |node: &Node| allowed(node) && (job.warmup.is_none() || job.warm.get(&node.name) == Some(&true));
        let is_cold =
            |node: &Node| allowed(node) && !job.warm.contains_key(&node.name) && node.fit(&need, When::Ever).is_ok();
        let warming = self.warming_nodes(job).count() as u32;
        let warmup = job.warmup_need(lane).filter(|_| warming < job.count(State::Pending));
        let warmup = warmup.filter(|warmup| self.exceeded_cap(&job.settings.owner, warmup.request.gpus).is_none());

        let search = |aim| {
            let for_point = self.search(job, point.point, &need, aim, is_warm).map(|found| (point.point, found));
            let for_warmup = || Some((WARMUP_POINT, self.search(job, WARMUP_POINT, warmup.as_ref()?, aim, is_cold)?));
            for_point.or_else(for_warmup)
        };
        if let Some((number, (node, request, gpus))) = search(Aim::Start) {
            let (name, model, gpus) = (node.name.clone(), node.model_of(gpus), node.indexes(gpus));
            let wanted = job.request_of(number).gpus as usize;
            self.commit_job_to(point.job, &name, (request.gpus > 0).then_some(model), &gpus);
            self.start(PointId { point: number, ..point }, name, gpus.into_iter().take(wanted).collect(), None, now);
            return true;
        }
        if warming > 0 {
            return false;
        }
        let is_covered =
            || self.reserved_nodes.iter().any(|name| self.nodes[name].fit(&need, When::Eventually).is_ok());
        let preempting = (self.preemptible_jobs > 0).then(|| search(Aim::Preempt)).flatten();
        let preempts = preempting.is_some();
        if let Some((_, (node, request, gpus))) =
            preempting.or_else(|| (copies == 0 && !is_covered()).then(|| search(Aim::Reserve))?)
        {
            let (name, usage) = (node.name.clone(), Usage::of(&request, gpus));
            let mut reservation = Reservation { job: point.job, usage, ..Default::default() };
            if preempts {
                self.preempt(point.job, &Need { request, ..need.clone() }, &name, gpus);
            } else {
                (reservation.slack, reservation.lent_below) =
                    (self.time_until_free(job, node, usage), Some(job.settings.rank));
            }
            self.nodes.entry(name.clone()).and_modify(|node| node.reservation = Some(reservation));
            self.reserved_nodes.push(name);
        }
        false
    }

    /// A warm-up on a node that is out of contact is nothing to wait for.
    pub(crate) fn warming_nodes<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a NodeName> + Clone {
        let is_reachable = |name: &NodeName| self.nodes.get(name).is_some_and(|node| node.reachable);
        job.warm.iter().filter(move |(name, done)| !**done && is_reachable(name)).map(|(name, _)| name)
    }

    /// The best place for a point. A pinned job's first gets as many GPUs as its widest will need.
    fn search(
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
        let models =
            (is_first && job.keeps_to_one_model()).then(|| self.models_that_run_all(job)).filter(|m| !m.is_empty());
        let failed_on = job.setbacks.get(&point).map_or(&[][..], |setbacks| &setbacks.failed_on);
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
        let is_open =
            |node: &&Node| if aim != Aim::Start { node.reservation.is_none() } else { node.may_fit_now(&need) };
        let candidates = self.nodes.values().filter(is_open).filter(|node| allowed(node));
        let rank =
            |(fit, node): &(Fit, &Node)| (fit.avoided, failed_starts.iter().any(|(name, _)| *name == node.name), *fit);
        let (best, node) = candidates.filter_map(|node| Some((fit(node)?, node))).min_by_key(rank)?;
        Some((node, need.request.clone(), best.gpus))
    }

    pub(crate) fn models_that_run_all(&self, job: &Job) -> Vec<String> {
        let mut models: Vec<String> =
            self.nodes.values().flat_map(|node| &node.info.gpus).map(|gpu| gpu.model.clone()).collect();
        models.sort();
        models.dedup();
        models.retain(|model| {
            job.lanes.iter().map(|lane| &lane.request).chain(&job.warmup).all(|request| {
                let need = Need { model: Some(model.clone()), ..request.clone().into() };
                self.nodes.values().any(|node| node.fit(&need, When::Ever).is_ok())
            })
        });
        models
    }

    fn commit_job_to(&mut self, id: JobId, node: &NodeName, model: Option<String>, gpus: &[u32]) {
        let job = &self.jobs[&id];
        let pins = job.plan.spec.pin && job.pin.is_none();
        let binds = |model: &String| job.lanes.len() == 1 || self.models_that_run_all(job).contains(model);
        let model = model.filter(|model| job.model.is_none() && job.keeps_to_one_model() && binds(model));
        if let Some(job) = self.jobs.get_mut(&id).filter(|_| pins || model.is_some()) {
            job.pin = job.pin.take().or_else(|| pins.then(|| (node.clone(), gpus.to_vec())));
            job.model = job.model.take().or(model);
            self.requeue_all(id);
        }
    }
}
