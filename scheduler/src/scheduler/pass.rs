//! One pass over the waiting work, in order: start what fits, and preempt or reserve for the first that doesn't.

use super::Scheduler;
use crate::policy::Move;
use crate::queue::{Passed, Ticket};
use crate::types::{Effect, Placement, RunningAttempt};
use berth_model::{AllocationId, AttemptId, Owner, PointId, Site, State, Stopping, WARMUP_POINT};
use std::time::Duration;

/// This many of a lane's retries are looked at for one that can use the GPUs that are free.
const RETRIES_IN_VIEW: usize = 8;

/// How far a pass has come in one user's queue.
struct Cursor {
    owner: Owner,
    share: u64,
    passed: Passed,
}

impl Scheduler {
    pub(super) fn place_waiting_work(&mut self) {
        self.cluster.clear_reservations();
        self.deadline = None;
        let cursor = |owner: &Owner| Cursor {
            owner: owner.clone(),
            share: self.accounts.share(owner, self.now),
            passed: Passed::default(),
        };
        let mut cursors = Vec::from_iter(self.queue.owners().map(cursor));
        while self.policy().could_change_anything() {
            let fronts = cursors
                .iter_mut()
                .filter_map(|cursor| Some((self.queue.next_turn(&cursor.owner, cursor.passed, self.now)?, cursor)));
            let Some((turn, cursor)) = fronts.min_by_key(|(turn, cursor)| turn.among_users(cursor.share)) else {
                return;
            };
            // Starting a point replaces its ticket with a later one. A warm-up leaves it, to be tried again.
            if !self.try_start(turn.ticket, true) {
                self.pass_blocked_retry(turn.ticket);
                self.fill_in(turn.ticket);
                cursor.passed.add(turn);
            }
        }
    }

    /// Behind a blocked ticket, those with short timeouts may use reserved GPUs.
    fn fill_in(&mut self, blocked: Ticket) {
        let slack = self.cluster.reserved_nodes().filter_map(|node| Some(node.reservation?.slack)).max();
        while let Some(shortest) = self.queue.shortest_beside(blocked.point.job, blocked.lane) {
            if shortest == blocked || shortest.lasts > slack || !self.try_start(shortest, false) {
                return;
            }
        }
    }

    /// Lets a lane's other points have the GPUs that its blocked retry keeps off.
    fn pass_blocked_retry(&mut self, blocked: Ticket) {
        let PointId { job: id, point: retry } = blocked.point;
        loop {
            let job = &mut self.jobs[id];
            // A pause holds back the whole lane, whose other points would be refused for the same cause.
            let is_paused = job.pause_left(retry, self.now).is_some();
            if !job.is_retry(retry) || job.is_serial() || is_paused || !self.queue.has_lane(id, blocked.lane) {
                return;
            }
            let others = job.foremost(blocked.lane, RETRIES_IN_VIEW).into_iter().filter(|point| *point != retry);
            let tickets = Vec::from_iter(others.map(|point| Ticket::new(job, blocked.lane, point)));
            if !tickets.into_iter().any(|ticket| self.try_start(ticket, false)) {
                return;
            }
        }
    }

    /// Says whether anything has started.
    fn try_start(&mut self, ticket: Ticket, may_reserve: bool) -> bool {
        let id = ticket.point.job;
        match self.policy().next_move(ticket, may_reserve) {
            Move::Continue(server) => {
                let Some(sites) = self.cluster.allocation(server).map(|server| server.sites.clone()) else {
                    return false;
                };
                self.start(ticket.point, sites, Some(server));
                return true;
            }
            Move::Start { point, sites, pin, keeps_to_model } => {
                if self.jobs[id].bind(pin, keeps_to_model) {
                    self.requeue_all(id);
                }
                self.start(id.point(point), sites, None);
                return true;
            }
            Move::Reserve { reservations, victims } => {
                for victim in victims {
                    self.stop(victim, Stopping::PreemptedBy(id));
                }
                for (node, reservation) in reservations {
                    self.cluster.reserve(node, reservation);
                }
            }
            Move::WaitUntil(time) => self.deadline = Some(self.deadline.map_or(time, |earlier| earlier.min(time))),
            Move::Wait => {}
        }
        false
    }

    /// Starts an attempt on new GPUs, or on an idle `server`. A new server may get its warm-up in the point's place.
    fn start(&mut self, mut point: PointId, sites: Vec<Site>, server: Option<AllocationId>) {
        let attempt = AttemptId(self.next_attempt);
        self.next_attempt += sites.len() as u64;
        let mut warms_for = None;
        if server.is_none() && !point.is_warmup() && self.jobs[point.job].plan().warms_servers() {
            warms_for = Some(point.point);
            point.point = WARMUP_POINT;
        }
        let allocation = server.unwrap_or(AllocationId::opened_by(attempt));
        let placement = Placement { attempt, allocation, sites, warms_for };
        self.occupy(
            point.job,
            RunningAttempt { point: point.point, placement: placement.clone(), age: Duration::ZERO },
        );
        self.effects.push(Effect::Start(point, placement));
        self.set_point(point, State::Running, None);
    }
}
