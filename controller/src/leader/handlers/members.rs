//! What an attempt's members report: that they are prepared, that their servers are ready, and that they have ended.

use crate::leader::Leader;
use crate::leader::jobs::{Circumstances, Group, RunningMember, Verdict};
use berth_model::{
    Action, Actor, AllocationId, Attempt, AttemptId, Endpoint, Limit, NodeName, Outcome, PointId, PointRecord, Reason,
    State, Stopping, Usage, Warning,
};
use berth_proto::v1::{self, cue::Stage, order};
use berth_scheduler::Input;
use std::time::Duration;

/// After an election, the nodes of a group that is yet to start get this long to connect.
const TIME_TO_RETURN: Duration = Duration::from_secs(10);

/// What a group's members have been told.
struct Told {
    stages: Vec<Stage>,
    to_stop: bool,
}

impl From<Group<'_>> for Told {
    fn from(group: Group<'_>) -> Told {
        Told { stages: group.stages(), to_stop: group.is_broken() }
    }
}

impl Leader {
    /// Tells the members what has changed for them since `before`.
    fn tell_members(&mut self, id: AttemptId, before: Told) {
        let Some(RunningMember { group, .. }) = self.jobs.member(id) else { return };
        let now = Told::from(group);
        let mut roster = None;
        for (position, member) in group.attempt.members.iter().enumerate() {
            let is_held = member.end.as_ref().is_none_or(|end| end.keeps_server);
            if now.to_stop && !before.to_stop && is_held {
                self.nodes.order_stop(&member.node, group.attempt.allocation.of_member(position));
            } else if now.stages[position] > before.stages[position] && !now.to_stop && member.end.is_none() {
                let cue = group.cue(roster.get_or_insert_with(|| group.roster()), position, now.stages[position]);
                self.nodes.order(&member.node, order::Kind::Cue(cue));
            }
        }
    }

    pub(super) fn prepared(&mut self, node: &str, v1::Prepared { attempt, host, master_port, port }: v1::Prepared) {
        let Some(running) = self.jobs.running_on(node, AttemptId(attempt)) else { return };
        if running.member().endpoint.is_none() && !running.group.is_broken() {
            let (id, before) = (running.group.attempt.id, running.group.into());
            self.jobs.set_endpoint(running.point, id, running.position, Endpoint { host, master_port, port });
            self.tell_members(id, before);
        }
    }

    pub(super) fn server_ready(&mut self, node: &str, v1::ServerReady { attempt, address }: v1::ServerReady) {
        let Some(running) = self.jobs.running_on(node, AttemptId(attempt)) else { return };
        let Attempt { id, allocation, .. } = *running.group.attempt;
        if running.member().server_address() != Some(&address) {
            let before = running.group.attempt.members.is_group().then(|| running.group.into());
            self.jobs.set_server_address(running.point, id, running.position, address);
            if let Some(before) = before {
                self.tell_members(id, before);
            }
        }
        if self.jobs.member(id).is_some_and(|it| it.group.spec.has_server() && it.group.are_servers_ready()) {
            self.apply(Input::ServerReady(allocation));
        }
    }

    pub(super) fn end_member(&mut self, node: &NodeName, mut report: v1::AttemptEnded, actor: Actor) {
        let member = AttemptId(report.attempt);
        let Some(running) = self.jobs.running_on(node, member) else { return };
        let RunningMember { point, group, position } = running;
        let fault = self.nodes.fault_among(node, &running.member().gpus());
        let fault = fault.map(|fault| Warning::unhealthy_gpu(fault.gpu, &fault.why));
        let before = group.attempt.members.is_group().then(|| Told::from(group));
        let mut attempt = group.attempt.clone();
        let (id, allocation) = (attempt.id, attempt.allocation.of_member(position));
        let stopping = self.scheduler.allocation(allocation).and_then(|held| held.stopping);

        if let Some(timing) = report.timing.take().filter(|timing| self.nodes.is_on_boot(node, &timing.boot_id))
            && let Some(offset_ms) = self.live.clock_offset_ms(node)
        {
            self.jobs.note_timing(member, timing, offset_ms);
        }
        let keeps_server = report.keeps_server;
        let known = Circumstances { position, fault, now_ms: self.now.unix_ms };
        if self.jobs.take_report(point, &mut attempt, report, known) {
            self.jobs.change_record(point.job).overrides.max_parallel = Some(Limit::AtMost(1));
            self.apply_settings(point.job);
        }
        if before.is_some() && !keeps_server {
            self.apply(Input::Released(allocation));
        }
        match before.filter(|_| attempt.members.iter().any(|member| member.end.is_none())) {
            Some(before) => {
                self.jobs.change_attempt(point, id, |stored| *stored = attempt);
                self.tell_members(id, before);
            }
            None => self.end_attempt(point, attempt, stopping, actor),
        }
    }

    fn end_attempt(&mut self, point: PointId, attempt: Attempt, stopping: Option<Stopping>, actor: Actor) {
        let Verdict { attempt, end, energy_j } = self.jobs.judge(point, attempt, stopping);
        let record = self.jobs.change_record(point.job);
        let usage = match end.outcome {
            Outcome::Declined => Usage { owner: record.owner.clone(), ..Usage::default() },
            _ => self.users.charge(record, &attempt, energy_j, self.now.unix_ms),
        };
        let id = attempt.id;
        let ended = self.event(actor, Action::AttemptEnded { point, attempt: id, state: attempt.state, usage });
        self.jobs.end_attempt(point, attempt, ended);
        self.apply_all(Vec::from_iter(self.jobs.get(point.job).and_then(|job| job.evidence(point.point))));
        self.apply(Input::AttemptEnded(end));
        if self.scheduler.point_state(point) == Some(State::Pending)
            && self.jobs.get(point.job).and_then(|job| job.point(point.point)).is_some_and(PointRecord::is_full)
        {
            self.apply(Input::Cancel(point.job, Some(point.point)));
            self.jobs.change_attempt(point, id, |last| last.warnings.push(Warning::last_attempt()));
        }
    }

    /// A member's server has stopped. That may be news of an earlier attempt, if the member is running.
    pub(super) fn release(&mut self, allocation: AllocationId) {
        let attempt = self.scheduler.allocation(allocation).and_then(|held| held.attempt);
        if let Some(running) = attempt.and_then(|member| self.jobs.member(member)) {
            if running.member().end.is_none() {
                return;
            }
            // The next leader must know that its GPUs may have gone to others.
            let RunningMember { point, position, group } = running;
            self.jobs.change_attempt(point, group.attempt.id, |attempt| {
                attempt.members[position].end.iter_mut().for_each(|end| end.keeps_server = false);
            });
        }
        self.apply(Input::Released(allocation));
    }

    /// A group that has yet to start doesn't wait for a node that is out of contact, which can't start by itself.
    pub(in crate::leader) fn give_up_on_absent_members(&mut self) {
        let is_absent = |node: &NodeName| {
            self.nodes.session(node).is_none()
                && (self.nodes.was_connected(node) || self.now.since_election >= TIME_TO_RETURN)
        };
        let absent = self.jobs.gathering().filter(|(_, member)| is_absent(&member.node));
        for allocation in Vec::from_iter(absent.map(|(allocation, _)| allocation)) {
            if let Some(held) = self.scheduler.allocation(allocation) {
                self.declare_gone(&held, Outcome::Declined, Reason::Cancelled);
            }
        }
    }

    /// Says when [`Leader::give_up_on_absent_members`] must be called though nothing has happened.
    pub(in crate::leader) fn deadline_of_absent_members(&self) -> Option<Duration> {
        let mut members = self.jobs.gathering();
        members.any(|(_, member)| self.nodes.session(&member.node).is_none()).then_some(TIME_TO_RETURN)
    }
}
