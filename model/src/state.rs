//! Where a point stands, and how an attempt has ended.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    TimedOut,
    Cancelled,
    Skipped,
    Lost,
}

impl State {
    pub const ALL: [State; 8] = [
        State::Pending,
        State::Running,
        State::Succeeded,
        State::Failed,
        State::TimedOut,
        State::Cancelled,
        State::Skipped,
        State::Lost,
    ];

    pub fn has_ended(self) -> bool {
        !matches!(self, State::Pending | State::Running)
    }

    pub fn is_failure(self) -> bool {
        matches!(self, State::Failed | State::TimedOut | State::Lost)
    }

    /// JSON, tables and telemetry all spell it so.
    pub fn word(self) -> &'static str {
        match self {
            State::Pending => "pending",
            State::Running => "running",
            State::Succeeded => "succeeded",
            State::Failed => "failed",
            State::TimedOut => "timed_out",
            State::Cancelled => "cancelled",
            State::Skipped => "skipped",
            State::Lost => "lost",
        }
    }
}

/// How many of a job's points are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts([u32; State::ALL.len()]);

impl Counts {
    pub fn all_pending(total: u32) -> Counts {
        let mut counts = Counts::default();
        counts[State::Pending] = total;
        counts
    }

    pub fn total(&self) -> u32 {
        self.0.iter().sum()
    }

    pub fn unfinished(&self) -> u32 {
        self[State::Pending] + self[State::Running]
    }

    pub fn failures(&self) -> u32 {
        self[State::Failed] + self[State::TimedOut] + self[State::Lost]
    }
}

impl Index<State> for Counts {
    type Output = u32;

    fn index(&self, state: State) -> &u32 {
        &self.0[state as usize]
    }
}

impl IndexMut<State> for Counts {
    fn index_mut(&mut self, state: State) -> &mut u32 {
        &mut self.0[state as usize]
    }
}

/// How an attempt ended. It says more than the state does, since it decides whether the point runs again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    Failed,
    TimedOut,
    Cancelled,
    /// Its supervisor died, so its exit status is unknown.
    Lost,
    /// Its node no longer knows it, and it may still be running, so it isn't retried.
    Forgotten,
    /// Its node restarted or was removed, or its Pod was taken away. That isn't the point's fault.
    NodeLost,
    /// Its node was out of contact for `requeue_after`, so it has been stopped.
    Fenced,
    ServerExitedEarly,
    ServerNeverReady,
    /// It never started, because its GPUs weren't free after all.
    Declined,
    /// It never started, because the node couldn't get its image or its account, or apply its settings.
    Refused,
    /// Another attempt may have written the file of its metrics, which is no fault of its GPUs.
    Contested,
}

impl Outcome {
    /// The state in which it leaves the attempt.
    pub fn state(self) -> State {
        match self {
            Outcome::Succeeded => State::Succeeded,
            Outcome::TimedOut => State::TimedOut,
            Outcome::Cancelled => State::Cancelled,
            Outcome::Declined => State::Pending,
            Outcome::Lost | Outcome::Forgotten | Outcome::NodeLost | Outcome::Fenced => State::Lost,
            Outcome::Failed
            | Outcome::ServerExitedEarly
            | Outcome::ServerNeverReady
            | Outcome::Refused
            | Outcome::Contested => State::Failed,
        }
    }
}
