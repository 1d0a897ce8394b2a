//! `requeue_after`: the leader's half of the leases under which such allocations run.
//!
//! A node counts a lease from when it asked, and the leader from when the request had arrived, so the node's ends
//! first whatever the two clocks read. A renewal is sent only after leadership is confirmed, so every lease that an
//! earlier leader gave was asked for before this one was elected.

use super::Leader;
use berth_proto::v1::{self, attempt_ended::Outcome, order};
use berth_scheduler::{AllocationId, JobId, NodeName};
use berth_spec::units::show_duration;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// For SIGKILL to take effect.
const MARGIN: Duration = Duration::from_secs(1);
/// Two clocks may differ in pace by one part in this many.
const DRIFT: u32 = 50;

/// How long after its request a lease has ended on the node.
fn surely_over(period: Duration) -> Duration {
    period + period / DRIFT + MARGIN
}

#[derive(Default)]
pub(super) struct Leases {
    expiries: BTreeMap<AllocationId, Duration>,
    in_order: BTreeSet<(Duration, AllocationId)>,
}

impl Leases {
    pub fn next_expiry(&self) -> Option<Duration> {
        self.in_order.first().map(|(expiry, _)| *expiry)
    }

    fn set(&mut self, allocation: AllocationId, expiry: Duration) {
        self.expiries.insert(allocation, expiry).map(|earlier| self.in_order.remove(&(earlier, allocation)));
        self.in_order.insert((expiry, allocation));
    }

    fn pop_expired(&mut self, now: Duration) -> Option<AllocationId> {
        self.next_expiry().filter(|expiry| *expiry <= now)?;
        self.in_order.pop_first().map(|(_, allocation)| allocation).inspect(|id| _ = self.expiries.remove(id))
    }
}

impl Leader {
    fn requeue_after(&self, job: JobId) -> Option<Duration> {
        self.jobs.get(&job)?.plan.spec.requeue_after
    }

    /// Gives the allocation a whole period from now, if its job has `requeue_after`.
    pub(super) fn extend_lease(&mut self, job: JobId, allocation: AllocationId) {
        if let Some(period) = self.requeue_after(job) {
            self.leases.set(allocation, self.now.since_election + surely_over(period));
        }
    }

    pub(super) fn renew(&mut self, node: &NodeName, mut renewal: v1::Renewal) {
        renewal.allocations.retain(|id| {
            let held = self.scheduler.holding(AllocationId(*id)).filter(|held| held.node == *node);
            held.inspect(|held| self.extend_lease(held.point.job, held.allocation)).is_some()
        });
        self.batch.orders.push((node.clone(), order::Kind::Renewed(renewal)));
    }

    pub(super) fn give_up_on_silent_allocations(&mut self) {
        while let Some(allocation) = self.leases.pop_expired(self.now.since_election) {
            let Some(held) = self.scheduler.holding(allocation) else { continue };
            let period = show_duration(self.requeue_after(held.point.job).unwrap_or_default());
            let reason = format!("node {} was out of contact for its `requeue_after` of {period}", held.node);
            self.batch.stop(&held.node, allocation.0, false);
            self.declare_gone(&held, Outcome::Fenced, reason);
        }
    }
}

#[test]
fn the_leader_allows_for_drift_and_for_the_kill() {
    assert_eq!(surely_over(Duration::from_secs(1000)), Duration::from_secs(1021));
}
