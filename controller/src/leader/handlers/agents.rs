//! Agents: reconciling when one connects, its reports, and its silence.

use crate::error::Answer;
use crate::leader::{Leader, Session};
use anyhow::Result;
use berth_model::{Actor, AllocationId, Explanation, Inventory, NodeName, NodeRecord, Outcome, Reason};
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
        // A member that is gone stops its group. An agent that hears that before a member's order never reports its end.
        let mut allocations = self.scheduler.allocations_on(&name);
        allocations.sort_by_key(|held| !held.attempt.is_some_and(|attempt| hello.attempts.contains(&attempt.0)));
        for held in allocations {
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
        let member = held.attempt.and_then(|attempt| self.jobs.member(attempt));
        let must_stop = held.stopping.is_some() || member.as_ref().is_some_and(|it| it.group.is_broken());
        let running = member.filter(|it| it.member().end.is_none()).map(|it| (it.group.attempt.id, Some(it.position)));
        if let Some((attempt, (id, position))) = held.attempt.zip(running) {
            if hello.attempts.contains(&attempt.0) {
                // A restarted agent needs the order, since it stores none.
                self.order_start(held.point, id, position)?;
            } else if earlier.instance != hello.instance {
                self.declare_gone(held, Outcome::Forgotten, Reason::NodeForgot(name.clone()));
            } else if earlier.boot_id != hello.boot_id {
                self.declare_gone(held, Outcome::NodeLost, Reason::NodeRestarted(name.clone()));
            } else if attempt.0 < self.cluster.restored_below {
                self.declare_gone(held, Outcome::NodeLost, Reason::NotInBackup);
            } else if must_stop {
                self.declare_gone(held, Outcome::Cancelled, Reason::Cancelled);
            } else {
                tracing::debug!(node = %name, "the order of attempt {attempt} never arrived");
                self.order_start(held.point, id, position)?;
            }
        }
        if must_stop {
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
            self.end_member(&held.site.node, report, Actor::Controller);
        }
        self.release(held.allocation);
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
                self.end_member(name, end, Actor::Node(name.clone()));
            }
            report::Kind::Released(allocation) => self.release(AllocationId(allocation)),
            report::Kind::Prepared(prepared) => self.prepared(name, prepared),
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
