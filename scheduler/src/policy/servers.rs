//! Shared servers: which one gets the next point, when another copy pays, and when one is given up.

use super::Policy;
use crate::cluster::{Allocation, Need, Usage, When};
use crate::job::{Job, hardware};
use berth_model::{AllocationId, Charge, Place};
use std::time::Duration;

/// A copy must save more than this, so that quick sweeps keep to one server.
const LEAST_SAVING: Duration = Duration::from_secs(1);

/// When it is worth starting one more server for a point.
pub(super) enum NextCopy {
    Now,
    At(Duration),
    NotYet,
}

impl Policy<'_> {
    /// Finds an idle server of the point's group, unless work that is ahead has reserved what that one holds.
    pub(super) fn idle_server_for(&self, job: &Job, point: u32, shunned: &[Place]) -> Option<AllocationId> {
        let group = job.plan().server_group(point)?;
        if job.has_too_many() || self.accounts.exceeded_cap(job.owner(), Charge::NONE).is_some() {
            return None;
        }
        let mut idle = self.cluster.allocations(self.cluster.idle());
        let is_its_own = |server: &Allocation| server.point.job == job.id() && server.server_group == Some(group);
        idle.find(|server| is_its_own(server) && self.may_serve(server, job, point, shunned)).map(|server| server.id)
    }

    fn may_serve(&self, server: &Allocation, job: &Job, point: u32, shunned: &[Place]) -> bool {
        let is_next_round = !job.is_search() && job.plan().round(point) > job.plan().round(server.stands_for());
        if !server.released.is_empty()
            || server.places().any(|place| shunned.contains(&place))
            || (is_next_round && self.does_another_server_come_first(job, point))
        {
            return false;
        }
        let timed_need = job.timed_need_of(point, true);
        let need = Need::from(job.request_of(point)).of_least_server();
        self.cluster.nodes_of(server).all(|node| {
            let held = server.usage(node);
            let reserved = node.reserved_against(job.id(), &timed_need);
            let must_yield = reserved.is_some_and(|reserved| reserved.usage.competes_with(held));
            let usable = node.open_to(&server.request, &Usage::default());
            let is_open = node.takes_work() && held.gpus & !usable == 0 && !job.was_refused_by(point, &node.name);
            is_open && !must_yield && node.eligible(&need).is_ok_and(|eligible| held.gpus & !eligible == 0)
        })
    }

    /// Whether an earlier point waits for a server that isn't running, and could have this one's GPUs.
    fn does_another_server_come_first(&self, job: &Job, point: u32) -> bool {
        let group = job.plan().server_group(point);
        self.queue.tickets_of(job.id()).any(|ticket| {
            ticket.point.point < point
                && job.plan().server_group(ticket.point.point) != group
                && hardware(job.lane_request(ticket.lane)) == hardware(&job.request_of(point))
                && self.server_copies(job, ticket.lane) == 0
        })
    }

    /// Gives the job's servers of that group which are at work on a node that is in contact.
    fn live_servers<'a>(&'a self, job: &'a Job, group: Option<u32>) -> impl Iterator<Item = &'a Allocation> {
        let all = self.cluster.allocations(job.allocations());
        all.filter(move |held| {
            held.server_group == group && held.is_working() && self.cluster.nodes_of(held).all(|node| node.is_reachable)
        })
    }

    /// Each kind of server is warmed up one at a time, since the point that it is started for goes on waiting.
    pub(super) fn is_a_server_warming(&self, job: &Job, point: u32) -> bool {
        job.plan().warms_servers()
            && self.live_servers(job, job.plan().server_group(point)).any(|held| held.warms_for.is_some())
    }

    pub(super) fn server_copies(&self, job: &Job, lane: usize) -> u32 {
        match job.plan().lanes()[lane].server_group {
            None => 0,
            group => self.live_servers(job, group).count() as u32,
        }
    }

    /// Another copy pays if the points that wait would keep the present ones busy for over twice as long as it loads.
    pub(super) fn next_copy(&self, job: &Job, point: u32, copies: u32) -> NextCopy {
        if copies == 0 {
            return NextCopy::Now;
        }
        let group = job.plan().server_group(point);
        let Some(timings) = group.and_then(|group| job.servers.timings(group)) else { return NextCopy::NotYet };
        let lanes = (0..job.lane_count()).filter(|lane| job.plan().lanes()[*lane].server_group == group);
        let pending = job.expected_in(lanes);
        let needed_run = (timings.load * 2 + LEAST_SAVING) * copies / pending.max(1);
        if timings.mean_run() >= Some(needed_run) {
            return NextCopy::Now;
        }
        // A point that is still running shows, as time passes, that points take at least so long.
        let all = self.cluster.allocations(job.allocations());
        let running = all.filter(|held| held.server_group == group && held.is_server_ready && held.attempt.is_some());
        match running.map(|held| held.since + needed_run).min() {
            Some(time) if time <= self.now => NextCopy::Now,
            Some(time) => NextCopy::At(time),
            None => NextCopy::NotYet,
        }
    }

    /// Whether a server that looks hopeless should be given up, since no copy runs and its place isn't to blame.
    pub fn gives_up_on_server(&self, job: &Job, point: u32, timed_out: bool) -> bool {
        let may_be_the_place = !timed_out && self.may_start_elsewhere(job, point);
        !may_be_the_place && self.server_copies(job, job.plan().lane_of(point)) == 0
    }

    /// Whether all the failed starts share a node or a GPU, and the point could run without that.
    fn may_start_elsewhere(&self, job: &Job, point: u32) -> bool {
        let Some((first, others)) = job.failed_starts(point).split_first() else { return false };
        let is_common = |place: &Place| others.iter().all(|site| site.places().any(|other| other == *place));
        first.places().filter(is_common).any(|place| {
            let need = Need { shunned: vec![place], ..job.need_of(point) };
            self.cluster.has_room(&need, When::Eventually, |_| true)
        })
    }
}
