//! `requeue_after`: the leader's half of the leases under which such allocations run.
//!
//! A node counts a lease from when it asked, and the leader from when the request had arrived, so the node's ends
//! first whatever the two clocks read. A renewal is sent only after leadership is confirmed, so every lease that an
//! earlier leader gave was asked for before this one was elected.

use berth_model::AllocationId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// SIGKILL gets this long to take effect.
const MARGIN: Duration = Duration::from_secs(1);
/// Two clocks may differ in pace by one part in this many.
const DRIFT: u32 = 50;

/// Gives how long after its request a lease has ended on the node.
fn surely_over(period: Duration) -> Duration {
    period + period / DRIFT + MARGIN
}

#[derive(Default)]
pub struct Leases {
    expiries: BTreeMap<AllocationId, Duration>,
    in_order: BTreeSet<(Duration, AllocationId)>,
}

impl Leases {
    pub fn next_expiry(&self) -> Option<Duration> {
        self.in_order.first().map(|(expiry, _)| *expiry)
    }

    pub fn extend(&mut self, allocation: AllocationId, period: Duration, now: Duration) {
        let expiry = now + surely_over(period);
        if let Some(earlier) = self.expiries.insert(allocation, expiry) {
            self.in_order.remove(&(earlier, allocation));
        }
        self.in_order.insert((expiry, allocation));
    }

    pub fn pop_expired(&mut self, now: Duration) -> Option<AllocationId> {
        if self.next_expiry()? > now {
            return None;
        }
        let (_, allocation) = self.in_order.pop_first()?;
        self.expiries.remove(&allocation);
        Some(allocation)
    }
}

#[test]
fn a_lease_outlasts_that_of_a_node_whose_clock_is_slow_and_only_its_last_renewal_counts() {
    let period = Duration::from_secs(1000);
    let mut leases = Leases::default();
    leases.extend(AllocationId(1), period, Duration::ZERO);
    leases.extend(AllocationId(1), period, period);
    assert_eq!(leases.pop_expired(period + period.mul_f64(1.02)), None);
    assert_eq!([leases.pop_expired(period * 3), leases.pop_expired(period * 3)], [Some(AllocationId(1)), None]);
}
