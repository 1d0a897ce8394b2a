//! What should become of a waiting point. A [`Policy`] only reads the state, and the scheduler carries out its moves.

mod caps;
mod misfits;
mod preemption;
mod refusal;
mod search;
mod servers;
mod shunning;
mod waiting;

pub use refusal::Refusal;
pub use waiting::Reasons;

use crate::cluster::{Cluster, Need, Node, Reservation, Seat, Usage, When, sites_of};
use crate::job::{Job, Jobs, Warmth};
use crate::queue::{Accounts, Queue, Ticket};
use berth_model::{AllocationId, NodeName, Site, State, WARMUP_POINT};
use search::{Aim, Found};
use servers::NextCopy;
use std::time::Duration;

pub struct Policy<'a> {
    pub cluster: &'a Cluster,
    pub jobs: &'a Jobs,
    pub queue: &'a Queue,
    pub accounts: &'a Accounts,
    pub now: Duration,
}

pub enum Move {
    /// The point runs on this idle server.
    Continue(AllocationId),
    /// The ticket's point starts, or a warm-up does in its place. A job pins itself to more GPUs than it may use.
    Start {
        point: u32,
        sites: Vec<Site>,
        pin: Option<Site>,
        keeps_to_model: Option<String>,
    },
    /// The point waits for these GPUs, once the `victims` have been told to stop.
    Reserve {
        reservations: Vec<(NodeName, Reservation)>,
        victims: Vec<AllocationId>,
    },
    /// Time alone will change the answer then.
    WaitUntil(Duration),
    Wait,
}

impl Policy<'_> {
    /// Only the first ticket of a shape may preempt or reserve.
    pub fn next_move(&self, ticket: Ticket, may_reserve: bool) -> Move {
        let job = &self.jobs[ticket.point.job];
        let point = ticket.point.point;
        if let Some(pause) = job.pause_left(point, self.now) {
            return Move::WaitUntil(self.now + pause);
        }
        let shunned = self.gpus_to_keep_off(job, point);
        if let Some(server) = self.idle_server_for(job, point, &shunned) {
            return Move::Continue(server);
        }
        if job.is_full() || self.cap_in_the_way(job, ticket.lane).is_some() || self.is_a_server_warming(job, point) {
            return Move::Wait;
        }
        let copies = self.server_copies(job, ticket.lane);
        match self.next_copy(job, point, copies) {
            NextCopy::Now => {}
            NextCopy::At(time) => return Move::WaitUntil(time),
            NextCopy::NotYet => return Move::Wait,
        }

        let need = self.shunning_suspects(job, point, Need { lasts: ticket.lasts, shunned, ..job.need_of(point) });
        let warming = self.warming_nodes(job).count() as u32;
        let warmup = job.warmup_need(ticket.lane).filter(|warmup| {
            warming < job.counts()[State::Pending]
                && self.accounts.exceeded_cap(job.owner(), self.least_charge(&warmup.request)).is_none()
        });
        let search = |aim| self.search_warm_or_cold(job, point, &need, warmup.as_ref(), aim);
        if let Some(found) = search(Aim::Start) {
            return self.start_on(job, &found);
        }
        if warming > 0 || !may_reserve {
            return Move::Wait;
        }

        let reserve = |found: &Found<'_>, like: Reservation, victims: Vec<AllocationId>| {
            // Packing servers is a heuristic, which may miss now what it finds for a reservation.
            if found.request.spread && found.seats.iter().all(|seat| seat.is_free_for(&found.request)) {
                return self.start_on(job, found);
            }
            let on = |seat: &Seat<'_>| {
                (seat.node.name.clone(), Reservation { usage: Usage::of(&found.request, seat.gpus), ..like })
            };
            Move::Reserve { reservations: found.seats.iter().map(on).collect(), victims }
        };
        if self.jobs.has_preemptible()
            && let Some(found) = search(Aim::Preempt)
        {
            let need = Need { request: found.request.clone(), ..need.clone() };
            let victims = found.seats.iter().flat_map(|seat| self.victims(job, &need, seat)).collect();
            return reserve(&found, Reservation { job: job.id(), ..Reservation::default() }, victims);
        }
        let of_one_node = need.of_one_node();
        let could_run_it = |node: &Node| node.fit(&of_one_node, When::Eventually).is_ok();
        if copies == 0
            && !self.cluster.reserved_nodes().any(could_run_it)
            && let Some(found) = search(Aim::Reserve)
        {
            // No node of a group is needed before its last is free.
            let until_free =
                |seat: &Seat<'_>| self.time_until_free(job, seat.node, Usage::of(&found.request, seat.gpus));
            let slack = found.seats.iter().map(until_free).max().unwrap_or_default();
            let like =
                Reservation { job: job.id(), slack, lent_below: Some(job.settings().rank), ..Default::default() };
            return reserve(&found, like, Vec::new());
        }
        Move::Wait
    }

    fn start_on(&self, job: &Job, found: &Found<'_>) -> Move {
        let Seat { node, gpus, .. } = found.seats[0];
        Move::Start {
            point: found.point,
            sites: sites_of(&job.request_of(found.point), &found.seats),
            pin: job.will_pin().then(|| Site { node: node.name.clone(), gpus: node.indexes(gpus) }),
            keeps_to_model: self.model_to_keep_to(job, found),
        }
    }

    /// Finds a warm node for the point, or else a cold one for its warm-up.
    fn search_warm_or_cold(
        &self,
        job: &Job,
        point: u32,
        need: &Need,
        warmup: Option<&Need>,
        aim: Aim,
    ) -> Option<Found<'_>> {
        let is_allowed = |node: &Node| !job.was_refused_by(point, &node.name);
        let is_warm = |node: &Node| job.warmup_request().is_none() || job.warmth(&node.name) == Warmth::Warm;
        let of_one_node = need.of_least_server();
        let is_worth_warming =
            |node: &Node| job.warmth(&node.name) == Warmth::Cold && node.fit(&of_one_node, When::Ever).is_ok();
        self.search(job, point, need, aim, |node| is_allowed(node) && is_warm(node)).or_else(|| {
            // A warm-up of several nodes makes up their number with warm ones.
            let may_join =
                |node: &Node| job.warmth(&node.name) == Warmth::Warm && warmup.is_some_and(|it| it.request.is_wide());
            let is_wanted = |node: &Node| is_allowed(node) && (is_worth_warming(node) || may_join(node));
            let found = self.search(job, WARMUP_POINT, warmup?, aim, is_wanted)?;
            found.seats.iter().any(|seat| is_worth_warming(seat.node)).then_some(found)
        })
    }

    /// A warm-up on a node that is out of contact is nothing to wait for.
    fn warming_nodes<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a NodeName> + Clone {
        job.warming_nodes().filter(|name| self.cluster.node(name).is_some_and(|node| node.is_reachable))
    }

    fn model_to_keep_to(&self, job: &Job, found: &Found<'_>) -> Option<String> {
        if found.request.gpus == 0 || !job.will_keep_to_a_model() {
            return None;
        }
        let model = found.seats[0].node.model_of(found.seats[0].gpus);
        (job.lane_count() == 1 || self.models_that_run_all(job).contains(&model)).then_some(model)
    }

    /// On a full cluster the rest of the queue can only wait, however many shapes it has.
    pub fn could_change_anything(&self) -> bool {
        self.jobs.has_preemptible()
            || !self.cluster.idle().is_empty()
            || self.queue.has_work_without_gpus()
            || self.cluster.reserved_nodes().next().is_none()
            || self.cluster.vacancies().with_at_least(1).next().is_some()
            || self.cluster.with_gaps().next().is_some()
    }
}
