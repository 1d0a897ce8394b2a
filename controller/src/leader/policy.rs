//! The limits on how long users' jobs may run, and may leave their GPUs idle.

use crate::error::{Answer, Error};
use berth_model::JobRecord;
use berth_proto::store::v1::Policy;
use berth_proto::v1;
use berth_spec::units::MAX_DURATION;
use std::time::Duration;

/// What holds for one user.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rules {
    pub default_timeout: Option<Duration>,
    pub max_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
}

pub fn to_store(v1::Policy { default_timeout_ms, max_timeout_ms, idle_timeout_ms }: v1::Policy) -> Policy {
    Policy { default_timeout_ms, max_timeout_ms, idle_timeout_ms }
}

pub fn to_wire(Policy { default_timeout_ms, max_timeout_ms, idle_timeout_ms }: Policy) -> v1::Policy {
    v1::Policy { default_timeout_ms, max_timeout_ms, idle_timeout_ms }
}

/// What `over` lacks is taken from `base`.
pub fn merged(base: Option<Policy>, over: Option<Policy>) -> Policy {
    let (base, over) = (base.unwrap_or_default(), over.unwrap_or_default());
    Policy {
        default_timeout_ms: over.default_timeout_ms.or(base.default_timeout_ms),
        max_timeout_ms: over.max_timeout_ms.or(base.max_timeout_ms),
        idle_timeout_ms: over.idle_timeout_ms.or(base.idle_timeout_ms),
    }
}

pub fn checked(policy: Policy) -> Answer<Policy> {
    match (policy.default_timeout_ms, policy.max_timeout_ms) {
        (Some(default), Some(most @ 1..)) if default > most => Err(Error::DefaultOverMaximum),
        _ => Ok(policy),
    }
}

impl From<Policy> for Rules {
    fn from(policy: Policy) -> Rules {
        let limit = |ms: Option<u64>| ms.filter(|ms| *ms > 0).map(|ms| Duration::from_millis(ms).min(MAX_DURATION));
        let max_timeout = limit(policy.max_timeout_ms);
        let default_timeout = limit(policy.default_timeout_ms).into_iter().chain(max_timeout).min();
        Rules { default_timeout, max_timeout, idle_timeout: limit(policy.idle_timeout_ms) }
    }
}

impl Rules {
    pub fn impose_on(self, job: &mut JobRecord) {
        job.default_timeout = self.default_timeout;
        job.max_timeout = self.max_timeout;
    }
}

#[test]
fn a_users_own_limits_win_and_the_maximum_bounds_the_default() {
    let cluster = Policy { default_timeout_ms: Some(5000), max_timeout_ms: Some(9000), idle_timeout_ms: Some(1000) };
    let own = Policy { default_timeout_ms: None, max_timeout_ms: Some(2000), idle_timeout_ms: Some(0) };
    let two_seconds = Some(Duration::from_secs(2));
    assert_eq!(
        Rules::from(merged(Some(cluster), Some(own))),
        Rules { default_timeout: two_seconds, max_timeout: two_seconds, idle_timeout: None }
    );
}
