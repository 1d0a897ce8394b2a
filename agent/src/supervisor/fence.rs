//! `requeue_after`: the node's half of the lease under which such a task runs. No I/O: time is an argument.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Times are on the clock that counts from boot, which runs on while the machine is suspended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fence {
    /// By when the task must be gone.
    deadline: Duration,
    grace: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Run,
    Stop,
    Kill,
}

impl Fence {
    /// A task gets its grace before the deadline, but never so much that a short silence would stop it.
    pub fn new(deadline: Duration, period: Duration, stop_grace: Duration) -> Fence {
        Fence { deadline, grace: stop_grace.min(period / 3) }
    }

    pub fn extend(&mut self, deadline: Duration) {
        self.deadline = self.deadline.max(deadline);
    }

    pub fn phase(&self, now: Duration) -> Phase {
        match self.deadline.saturating_sub(now) {
            Duration::ZERO => Phase::Kill,
            left if left <= self.grace => Phase::Stop,
            _ => Phase::Run,
        }
    }

    /// `None` in the last phase.
    pub fn until_next_phase(&self, now: Duration) -> Option<Duration> {
        [self.deadline.saturating_sub(self.grace), self.deadline].into_iter().find(|at| *at > now).map(|at| at - now)
    }
}
