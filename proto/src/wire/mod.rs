//! Between the messages of `berth.v1` and the model. Here alone, an empty text or a 0 stands for something absent.

mod attempts;
mod nodes;

use crate::v1;
use berth_model::{AllocationId, Answer, AttemptId, Counts, JobId, Limit, LogId, Overrides, State, Target};
use std::fmt;
use std::time::Duration;

/// Gives `None` for the empty text that proto3 has in place of none.
pub fn present(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

impl From<State> for v1::State {
    fn from(state: State) -> v1::State {
        match state {
            State::Pending => v1::State::Pending,
            State::Running => v1::State::Running,
            State::Succeeded => v1::State::Succeeded,
            State::Failed => v1::State::Failed,
            State::TimedOut => v1::State::TimedOut,
            State::Cancelled => v1::State::Cancelled,
            State::Skipped => v1::State::Skipped,
            State::Lost => v1::State::Lost,
        }
    }
}

impl From<v1::State> for State {
    fn from(wire: v1::State) -> State {
        State::ALL.into_iter().find(|state| v1::State::from(*state) == wire).unwrap_or_default()
    }
}

impl v1::State {
    pub fn word(self) -> String {
        State::from(self).word().to_owned()
    }

    pub fn has_ended(self) -> bool {
        State::from(self).has_ended()
    }
}

impl v1::destination::Kind {
    /// JSON and tables spell it so.
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("KIND_").to_lowercase()
    }
}

impl From<Counts> for v1::PointCounts {
    fn from(counts: Counts) -> v1::PointCounts {
        let [pending, running, succeeded, failed, timed_out, cancelled, skipped, lost] =
            State::ALL.map(|state| counts[state]);
        v1::PointCounts { pending, running, succeeded, failed, timed_out, cancelled, skipped, lost }
    }
}

impl v1::PointCounts {
    pub fn by_state(&self) -> [(v1::State, u32); 8] {
        use v1::State::*;
        [
            (Pending, self.pending),
            (Running, self.running),
            (Succeeded, self.succeeded),
            (Failed, self.failed),
            (TimedOut, self.timed_out),
            (Cancelled, self.cancelled),
            (Skipped, self.skipped),
            (Lost, self.lost),
        ]
    }

    pub fn ended(&self) -> u32 {
        self.total() - self.pending - self.running
    }

    pub fn total(&self) -> u32 {
        self.by_state().iter().map(|(_, count)| count).sum()
    }
}

impl From<Answer> for v1::Answer {
    fn from(Answer { points, runs, gpu_seconds, open, is_over_budget }: Answer) -> v1::Answer {
        v1::Answer { points, runs, gpu_seconds, open, is_over_budget }
    }
}

impl From<v1::Target> for Target {
    fn from(target: v1::Target) -> Target {
        Target { job: JobId(target.job), point: target.point }
    }
}

impl From<Target> for v1::Target {
    fn from(target: Target) -> v1::Target {
        v1::Target { job: target.job.0, point: target.point }
    }
}

impl fmt::Display for v1::Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Target::from(*self).fmt(f)
    }
}

impl v1::LogId {
    pub fn run(attempt: u64) -> Self {
        Self { owner: attempt, kind: v1::log_id::Kind::Run.into() }
    }

    pub fn server(allocation: u64) -> Self {
        Self { owner: allocation, kind: v1::log_id::Kind::Server.into() }
    }
}

impl From<LogId> for v1::LogId {
    fn from(log: LogId) -> v1::LogId {
        match log {
            LogId::Run(attempt) => v1::LogId::run(attempt.0),
            LogId::Server(allocation) => v1::LogId::server(allocation.0),
        }
    }
}

impl From<v1::LogId> for LogId {
    fn from(log: v1::LogId) -> LogId {
        match log.kind() {
            v1::log_id::Kind::Run => LogId::Run(AttemptId(log.owner)),
            v1::log_id::Kind::Server => LogId::Server(AllocationId(log.owner)),
        }
    }
}

impl From<v1::frame::Kind> for v1::Frame {
    fn from(kind: v1::frame::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

pub(crate) fn time_limit(ms: u64) -> Limit<Duration> {
    if ms == 0 { Limit::Unlimited } else { Limit::AtMost(Duration::from_millis(ms)) }
}

pub(crate) fn count_limit(most: u32) -> Limit<u32> {
    if most == 0 { Limit::Unlimited } else { Limit::AtMost(most) }
}

impl From<v1::UpdateJobRequest> for Overrides {
    fn from(request: v1::UpdateJobRequest) -> Overrides {
        Overrides {
            is_held: request.held,
            priority: request.priority,
            timeout: request.timeout_ms.map(time_limit),
            max_parallel: request.max_parallel.map(count_limit),
        }
    }
}
