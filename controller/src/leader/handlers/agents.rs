//! Agents: reconciling when one connects, its reports, and its silence.

use crate::error::Answer;
use crate::leader::jobs::{Circumstances, Verdict};
use crate::leader::{Leader, Session};
use anyhow::Result;
use berth_model::{
    Action, Actor, AllocationId, AttemptId, Explanation, Inventory, Limit, NodeName, NodeRecord, Outcome, PointRecord,
    Reason, State, Stopping, Usage, Warning,
};
use berth_proto::v1::{self, order, report};
use berth_proto::wire::present;
use berth_scheduler::{AllocationInfo, Input};
use std::sync::Arc;

impl Leader {
    fn has_work(&self, node: &str) -> bool {
        !self.scheduler.allocations_on(node).is_empty()
    }

    pub(crate) fn admit(&self, hello: &v1::Hello, session: u64) -> Answer<()> {
        self.nodes.admit(hello, session, self.now.since_election, |node| self.has_work(node))
    }

    pub(in crate::leader) fn connect(&mut self, mut hello: v1::Hello, session: Session) -> Result<()> {
        let name: NodeName = hello.name.as_str().into();
        let earlier = self.nodes.connect(&name, &hello, session, self.now.unix_ms);
        tracing::info!(node = %name, "connected");
        self.update_status(&name, hello.status.take().unwrap_or_default());
        for held in self.scheduler.allocations_on(&name) {
            self.reconcile(&held, &hello, &earlier)?;
        }
        for id in hello.allocations.into_iter().map(AllocationId) {
            if self.scheduler.allocation(id).is_none() {
                let when_idle = !earlier.abandoned.contains(&id);
                self.nodes.order(&name, order::Kind::Stop(v1::Stop { allocation: id.0, when_idle }));
            }
        }
        Ok(())
    }

    /// An allocation without an attempt that isn't stopping is an idle server, which this step may yet give a point.
    fn reconcile(&mut self, held: &AllocationInfo, hello: &v1::Hello, earlier: &NodeRecord) -> Result<()> {
        let name = &held.site.node;
        if let Some(attempt) = held.attempt {
            if hello.attempts.contains(&attempt.0) {
                // A restarted agent needs the order, since it stores none.
                self.order_start(held.point, attempt)?;
            } else if earlier.instance != hello.instance {
                self.declare_gone(held, Outcome::Forgotten, Reason::NodeForgot(name.clone()));
            } else if earlier.boot_id != hello.boot_id {
                self.declare_gone(held, Outcome::NodeLost, Reason::NodeRestarted(name.clone()));
            } else if attempt.0 < self.cluster.restored_below {
                self.declare_gone(held, Outcome::NodeLost, Reason::NotInBackup);
            } else if held.stopping.is_some() {
                self.declare_gone(held, Outcome::Cancelled, Reason::Cancelled);
            } else {
                tracing::debug!(node = %name, "the order of attempt {attempt} never arrived");
                self.order_start(held.point, attempt)?;
            }
        }
        if held.stopping.is_some() {
            self.nodes.order_stop(name, held.allocation);
        }
        Ok(())
    }

    /// Ends an allocation, and its attempt, without a report from its node.
    pub(super) fn declare_gone(&mut self, held: &AllocationInfo, outcome: Outcome, reason: Reason) {
        if let Some(attempt) = held.attempt {
            let reason = Some(Explanation::from(reason).into());
            let mut report = v1::AttemptEnded { attempt: attempt.0, reason, ..Default::default() };
            report.set_outcome(outcome.into());
            self.end_attempt(&held.site.node, report, Actor::Controller);
        }
        self.apply(Input::Released(held.allocation));
    }

    pub(in crate::leader) fn disconnect(&mut self, name: &NodeName, session: u64) {
        if self.nodes.is_current(name, session) {
            self.drop_session(name);
        }
    }

    fn drop_session(&mut self, name: &NodeName) {
        tracing::warn!(node = %name, "unreachable; its jobs run on");
        self.nodes.disconnect(name);
        self.apply(Input::Unreachable(name.clone()));
    }

    pub(in crate::leader) fn report(&mut self, name: &NodeName, session: u64, report: report::Kind) {
        if !self.nodes.is_current(name, session) {
            return;
        }
        match report {
            report::Kind::Status(status) => self.update_status(name, status),
            report::Kind::ServerReady(ready) => self.server_ready(name, ready),
            report::Kind::AttemptEnded(end) => {
                self.nodes.order(name, order::Kind::Acknowledged(end.attempt));
                self.end_attempt(name, end, Actor::Node(name.clone()));
            }
            report::Kind::Released(allocation) => self.apply(Input::Released(AllocationId(allocation))),
            report::Kind::Renew(renewal) => self.renew(name, renewal),
            report::Kind::Hello(_) | report::Kind::Heartbeat(_) | report::Kind::Purged(_) => {}
        }
    }

    fn update_status(&mut self, name: &NodeName, status: v1::NodeStatus) {
        let offered = status.inventory.unwrap_or_default();
        let inventory = Inventory::from(offered.clone());
        if self.nodes.inventory(name) != Some(&inventory) {
            // The agent hears why when it connects again.
            if !self.nodes.may_offer(name, &offered, |node| self.has_work(node)) {
                return self.drop_session(name);
            }
            let inventory = Arc::new(inventory);
            self.nodes.set_inventory(name, inventory.clone());
            self.apply(Input::Inventory(name.clone(), inventory));
        }
        self.nodes.set_status(name, status.conditions, present(status.obstacle));
        self.nodes.tell_drained(name);
        self.apply_all(self.nodes.availability(name));
    }

    fn server_ready(&mut self, node: &str, v1::ServerReady { attempt, address }: v1::ServerReady) {
        let Some((point, known)) = self.jobs.running_on(node, AttemptId(attempt)) else { return };
        let allocation = known.allocation;
        if known.members.on(node).and_then(|member| member.server_address()) != Some(&address) {
            self.jobs.set_server_address(point, known.id, node, address);
        }
        self.apply(Input::ServerReady(allocation));
    }

    fn end_attempt(&mut self, node: &NodeName, report: v1::AttemptEnded, actor: Actor) {
        let Some((point, running)) = self.jobs.running_on(node, AttemptId(report.attempt)) else { return };
        let gpus = running.members.on(node).map(|member| member.gpus()).unwrap_or_default();
        let circumstances = Circumstances {
            node: node.clone(),
            preempted_by: match self.scheduler.allocation(running.allocation).and_then(|held| held.stopping) {
                Some(Stopping::PreemptedBy(job)) => Some(job),
                Some(Stopping::ForGood) | None => None,
            },
            fault: self.nodes.fault_among(node, &gpus).map(|fault| Warning::unhealthy_gpu(fault.gpu, &fault.why)),
            now_ms: self.now.unix_ms,
        };
        let energy_j = report.run_energy_j;
        let Verdict { attempt, end, goes_serial } = self.jobs.judge(point, running.clone(), report, circumstances);
        let record = self.jobs.change_record(point.job);
        let usage = match end.outcome {
            Outcome::Declined => Usage { owner: record.owner.clone(), ..Usage::default() },
            _ => self.users.charge(record, &attempt, energy_j, self.now.unix_ms),
        };
        if goes_serial {
            record.overrides.max_parallel = Some(Limit::AtMost(1));
            self.apply_settings(point.job);
        }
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

    fn renew(&mut self, node: &NodeName, mut renewal: v1::Renewal) {
        for id in std::mem::take(&mut renewal.allocations) {
            if let Some(held) = self.scheduler.allocation(AllocationId(id)).filter(|held| held.site.node == *node) {
                self.extend_lease(held.point.job, held.allocation);
                renewal.allocations.push(id);
            }
        }
        self.nodes.order(node, order::Kind::Renewed(renewal));
    }

    pub(in crate::leader) fn give_up_on_silent_allocations(&mut self) {
        while let Some(allocation) = self.leases.pop_expired(self.now.since_election) {
            if let Some(held) = self.scheduler.allocation(allocation)
                && let Some(requeue_after) = self.jobs.get(held.point.job).and_then(|job| job.plan.spec.requeue_after)
            {
                self.nodes.order_stop(&held.site.node, allocation);
                self.declare_gone(
                    &held,
                    Outcome::Fenced,
                    Reason::NodeSilent { node: held.site.node.clone(), requeue_after },
                );
            }
        }
    }
}
