//! Shared servers: handing one its next point, starting another copy, and giving up on one that can't start.

use crate::Scheduler;
use crate::allocation::Allocation;
use crate::fit::{Need, When};
use crate::job::{Job, hardware};
use crate::queue::Ticket;
use crate::suspects::places;
use crate::types::*;
use std::collections::BTreeMap;
use std::time::Duration;

/// A copy must save more than this, so that quick sweeps keep to one server.
const LEAST_SAVING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct ServerHistory {
    by_group: BTreeMap<u32, Timings>,
    /// Where starts failed in a row, by [`berth_spec::Plan::server_identity`]. Empty once one has worked.
    failed_starts: BTreeMap<String, Vec<(NodeName, Vec<u32>)>>,
}

#[derive(Clone, Copy, Default)]
struct Timings {
    load: Duration,
    runs: u32,
    total_run: Duration,
}

impl ServerHistory {
    /// A further copy would cost that too.
    pub fn note_warmup(&mut self, group: u32, took: Duration) {
        self.by_group.entry(group).or_default().load += took;
    }

    pub fn note_run(&mut self, group: u32, took: Duration) {
        let timings = self.by_group.entry(group).or_default();
        timings.runs += 1;
        timings.total_run += took;
    }
}

impl Job {
    /// Where the point's server has failed to start since it last did.
    pub fn failed_starts(&self, point: u32) -> &[(NodeName, Vec<u32>)] {
        let all = Some(&self.servers.failed_starts).filter(|all| all.values().any(|places| !places.is_empty()));
        all.and_then(|all| all.get(&self.plan.server_identity(point))).map_or(&[], Vec::as_slice)
    }
}

impl Scheduler {
    pub(crate) fn server_ready(&mut self, id: AllocationId, now: Duration) {
        let Some(allocation) = self.allocations.get_mut(&id).filter(|allocation| !allocation.server_ready) else {
            return;
        };
        let Some(job) = self.jobs.get_mut(&allocation.point.job) else { return };
        let load = now.saturating_sub(std::mem::replace(&mut allocation.since, now));
        allocation.server_ready = true;
        job.servers.failed_starts.insert(job.plan.server_identity(allocation.stands_for()), Vec::new());
        if let Some(group) = allocation.server_group {
            job.servers.by_group.entry(group).or_default().load = load;
        }
    }

    /// Gives the point to an idle server of its group, unless work that is ahead has reserved what that one holds.
    pub(crate) fn continue_on_idle_server(&mut self, point: PointId, shunned: &[Place], now: Duration) -> bool {
        let job = &self.jobs[&point.job];
        let Some(group) = job.plan.server_group(point.point) else { return false };
        let has_too_many = job.settings.max_parallel.is_some_and(|most| job.allocations.len() > most as usize);
        if has_too_many || self.exceeded_cap(&job.settings.owner, 0).is_some() {
            return false;
        }
        let suits = |id: &&AllocationId| {
            let allocation = &self.allocations[id];
            if allocation.point.job != point.job || allocation.server_group != Some(group) {
                return false;
            }
            let is_next_round = job.plan.round(point.point) > job.plan.round(allocation.stands_for());
            if places(&allocation.node, &allocation.gpus).any(|place| shunned.contains(&place))
                || (is_next_round && self.does_another_server_come_first(job, point.point))
            {
                return false;
            }
            let node = &self.nodes[&allocation.node];
            let held = allocation.usage(node);
            let reserved = node.reserved_against(point.job, &job.point_need(point.point, true));
            let must_yield = reserved.is_some_and(|(_, wanted)| wanted.competes_with(held));
            let is_open =
                node.takes_work() && held.gpus & !node.usable == 0 && !job.was_refused_by(point.point, &node.name);
            let eligible = node.eligible(&Need::from(job.request_of(point.point)));
            is_open && !must_yield && eligible.is_ok_and(|eligible| held.gpus & !eligible == 0)
        };
        let Some(&id) = self.idle.iter().find(suits) else { return false };
        let allocation = &self.allocations[&id];
        self.start(point, allocation.node.clone(), allocation.gpus.clone(), Some(id), now);
        true
    }

    /// Whether an earlier point waits for a server that isn't running, and could have this one's GPUs.
    fn does_another_server_come_first(&self, job: &Job, point: u32) -> bool {
        let group = job.plan.server_group(point);
        let comes_first = |ticket: &Ticket| {
            ticket.point.point < point
                && job.plan.server_group(ticket.point.point) != group
                && hardware(&job.lanes[ticket.lane].request) == hardware(&job.request_of(point))
                && self.server_copies(job, ticket.lane) == 0
        };
        job.lanes.iter().filter_map(|lane| lane.queued.as_ref()).any(|(_, ticket)| comes_first(ticket))
    }

    /// One at a time for each kind of server, since the point that it is started for goes on waiting.
    pub(crate) fn is_a_server_warming(&self, job: &Job, point: u32) -> bool {
        let is_warming = |held: &Allocation| {
            let is_alive = held.attempt.is_some() && !held.stopping && self.nodes[&held.node].reachable;
            held.warms_for.is_some() && held.server_group == job.plan.server_group(point) && is_alive
        };
        job.plan.warms_servers() && job.allocations.iter().any(|id| is_warming(&self.allocations[id]))
    }

    pub(crate) fn server_copies(&self, job: &Job, lane: usize) -> u32 {
        let Some(group) = job.plan.lanes()[lane].server_group else { return 0 };
        let held = job.allocations.iter().map(|id| &self.allocations[id]);
        let serving = held.filter(|held| held.server_group == Some(group) && held.attempt.is_some() && !held.stopping);
        serving.filter(|held| self.nodes[&held.node].reachable).count() as u32
    }

    /// Whether the points that wait would keep the present copies busy for over twice as long as a new one loads.
    /// If a running point's growing time will make that so, it sets the deadline.
    pub(crate) fn is_another_copy_worthwhile(&mut self, point: PointId, copies: u32, now: Duration) -> bool {
        let job = &self.jobs[&point.job];
        let group = job.plan.server_group(point.point);
        let Some(timings) = group.and_then(|group| job.servers.by_group.get(&group)) else { return false };
        let in_group = job.lanes.iter().zip(job.plan.lanes()).filter(|(_, lane)| lane.server_group == group);
        let pending: u32 = in_group.map(|(lane, _)| lane.pending).sum();
        let needed_run = (timings.load * 2 + LEAST_SAVING) * copies / pending.max(1);

        let held = job.allocations.iter().map(|id| &self.allocations[id]);
        let running = held.filter(|held| held.server_group == group && held.server_ready && held.attempt.is_some());
        let worthwhile_at = running.map(|held| held.since + needed_run).min();
        if timings.total_run.checked_div(timings.runs) >= Some(needed_run) || worthwhile_at.is_some_and(|at| at <= now)
        {
            return true;
        }
        self.deadline = self.deadline.into_iter().chain(worthwhile_at).min();
        false
    }

    pub(crate) fn release_idle_servers(&mut self) {
        while let Some(id) = self.idle.pop_first() {
            self.stop(id);
            self.touch(self.allocations[&id].point.job);
        }
    }

    /// Whether all the failed starts share a node or a GPU, and the point could run without that.
    fn may_start_elsewhere(&self, job: &Job, point: u32) -> bool {
        let Some(((node, gpus), others)) = job.failed_starts(point).split_first() else { return false };
        let is_common = |Place { gpu, .. }: &Place| {
            others.iter().all(|(name, used)| name == node && gpu.is_none_or(|gpu| used.contains(&gpu)))
        };
        places(node, gpus).filter(is_common).any(|place| {
            let need = Need { shunned: vec![place], ..job.need(job.request_of(point)) };
            self.nodes.values().any(|node| node.fit(&need, When::Eventually).is_ok())
        })
    }

    /// Fails the waiting points whose server is started in the same way, once it is clear that it can't start.
    pub(crate) fn server_did_not_start(
        &mut self,
        point: PointId,
        place: (NodeName, Vec<u32>),
        timed_out: bool,
        reason: &str,
    ) {
        let Some(job) = self.jobs.get_mut(&point.job) else { return };
        let identity = job.plan.server_identity(point.point);
        let is_shared = job.plan.server_group(point.point).is_some();
        let never_started = !job.servers.failed_starts.contains_key(&identity);
        let failures = job.servers.failed_starts.entry(identity.clone()).or_default();
        failures.push(place);
        // Only `per` says for sure which parameters a server reads. Without it, one that exits may try for each point.
        let is_hopeless =
            (failures.len() >= 2 && (is_shared || timed_out)) || (never_started && timed_out && is_shared);
        let job = &self.jobs[&point.job];
        let may_be_the_place = !timed_out && self.may_start_elsewhere(job, point.point);
        if !is_hopeless || may_be_the_place || self.server_copies(job, job.plan.lane_of(point.point)) > 0 {
            return;
        }
        let is_alike =
            |other: &u32| job.state(*other) == State::Pending && job.plan.server_identity(*other) == identity;
        let cause = reason.split(';').next().unwrap_or_default();
        for other in job.points().filter(is_alike).collect::<Vec<_>>() {
            let reason = format!("not run, since its server didn't start for {}.{}: {cause}", point.job, point.point);
            self.set_point(PointId { point: other, ..point }, State::Failed, reason);
        }
    }
}
