//! One pass over the waiting work, in order: start what fits, and preempt or reserve for the first that doesn't.

use crate::Scheduler;
use crate::fit::{Need, When};
use crate::job::Job;
use crate::node::{Node, Reservation, Usage};
use crate::queue::Ticket;
use crate::search::Aim;
use crate::types::*;
use berth_spec::WARMUP_POINT;
use std::time::Duration;

impl Scheduler {
    pub(crate) fn place_waiting_work(&mut self, now: Duration) {
        for name in std::mem::take(&mut self.reserved_nodes) {
            self.nodes.entry(name).and_modify(|node| node.reservation = None);
        }
        self.deadline = None;
        let mut users: Vec<_> = self.queues.users().map(|user| (user.clone(), self.share(user), None)).collect();
        while self.could_change_anything() {
            let next = users
                .iter_mut()
                .filter_map(|(user, share, last)| Some((self.queues.next_after(user, *last)?, *share, last)));
            let Some((ticket, _, last)) = next.min_by_key(|(ticket, share, _)| ticket.among_users(*share)) else {
                return;
            };
            // Starting a point replaces its ticket with a later one. A warm-up leaves it, to be tried again.
            if !self.try_start(ticket, true, now) {
                self.pass_blocked_retry(ticket, now);
                self.fill_in(ticket, now);
                *last = Some(ticket);
            }
        }
    }

    /// On a full cluster the rest of the queue can only wait, however many shapes it has.
    fn could_change_anything(&self) -> bool {
        let needs_no_free_gpu = self.preemptible_jobs + self.idle.len() + self.queues.shapes_without_gpus > 0;
        needs_no_free_gpu || self.reserved_nodes.is_empty() || self.vacancies.with_at_least(1).next().is_some()
    }

    /// Behind a blocked ticket, those with short timeouts may use reserved GPUs.
    fn fill_in(&mut self, blocked: Ticket, now: Duration) {
        let slack = self.reserved_nodes.iter().filter_map(|name| Some(self.nodes[name].reservation?.slack)).max();
        while let Some(line) = self.queues.line_of(&self.jobs[&blocked.point.job], blocked.lane)
            && let Some(&(_, shortest)) =
                line.shortest_first.first().filter(|(lasts, it)| Some(*lasts) <= slack && *it != blocked)
            && self.try_start(shortest, false, now)
        {}
    }

    /// Only the first of a shape may preempt or reserve.
    pub(crate) fn try_start(&mut self, ticket: Ticket, is_first: bool, now: Duration) -> bool {
        let Ticket { point, lane, lasts, .. } = ticket;
        if let Some(pause) = self.jobs[&point.job].pause_left(point.point, now) {
            self.deadline = self.deadline.into_iter().chain([now + pause]).min();
            return false;
        }
        let shunned = self.gpus_to_keep_off(&self.jobs[&point.job], point.point);
        if self.continue_on_idle_server(point, &shunned, now) {
            return true;
        }
        let job = &self.jobs[&point.job];
        let copies = self.server_copies(job, lane);
        let is_capped = self.cap_in_the_way(job, lane).is_some();
        if job.is_full()
            || is_capped
            || self.is_a_server_warming(job, point.point)
            || (copies > 0 && !self.is_another_copy_worthwhile(point, copies, now))
        {
            return false;
        }
        let job = &self.jobs[&point.job];
        let allowed = |node: &Node| !job.was_refused_by(point.point, &node.name);
        let need =
            self.shunning_suspects(job, Need { lasts, shunned, ..job.need(job.request_of(point.point)) }, allowed);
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
        if warming > 0 || !is_first {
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
