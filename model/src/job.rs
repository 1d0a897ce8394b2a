//! What is kept of a job and of its points.

use crate::{Action, Actor, Attempt, AttemptId, Counts, Event, JobId, News, Owner, Place, Reason, Site, State};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// Past this size, a point's earlier attempts are held and shown without their details.
const DETAILED_BYTES: usize = 512 << 10;
/// Even without their details, no more fit in one message.
const MAX_ATTEMPTS: usize = 2000;
/// Of the warm-ups of servers, only this many of the latest are held and shown.
const MAX_WARMUPS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRecord {
    pub id: JobId,
    pub name: String,
    /// Several people may share the admin's token, so the admin's jobs have a label here. A user's have the user's name.
    pub submitter: String,
    pub owner: Owner,
    pub unix_account: Option<String>,
    /// A live job has none.
    pub final_state: Option<State>,
    pub submitted_at_ms: u64,
    pub started_at_ms: Option<u64>,
    pub finished_at_ms: Option<u64>,
    pub progress: Progress,
    pub is_sweep: bool,
    pub has_server: bool,
    pub is_service: bool,
    pub has_warmup: bool,
    pub is_interactive: bool,
    pub is_search: bool,
    /// These three are the names under which its definition, its environment and its synced directory are stored.
    pub definition: String,
    pub environment: String,
    pub snapshot: Option<String>,
    /// What `ctl update` has changed.
    pub overrides: Overrides,
    /// What the admin has set, which the job's user can't exceed.
    pub admins_overrides: Overrides,
    /// How long its ended attempts took, and how many they were, for the estimate of its finish.
    pub run_ms: u64,
    pub runs: u32,
    /// The span that accepted it, if it is traced.
    pub traceparent: Option<String>,
    /// The unit that each metric was first printed with.
    pub metric_units: BTreeMap<String, String>,
    pub notify: Option<Notify>,
    /// These two were its user's limits when it was submitted, or last retried.
    pub default_timeout: Option<Duration>,
    pub max_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Notify {
    /// The name of a destination.
    pub to: Arc<str>,
    pub is_only_for_failure: bool,
}

/// What the scheduler has settled about a job, besides its points.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    pub counts: Counts,
    pub halt: Option<Box<Halt>>,
    /// The model that a sweep keeps to.
    pub gpu_model: Option<String>,
    pub pin: Option<Site>,
    /// The places where its points fail at once.
    pub suspects: Vec<Place>,
    /// The points that `ctl retry` has named in a search, which run whether it needs them or not.
    pub demanded: Vec<u32>,
    /// A search has one once nothing more of it will run.
    pub answer: Option<Box<Answer>>,
}

/// What a search has found, and what that took.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// The best point, or else the last point within of each series that has one.
    pub points: Vec<u32>,
    /// Reused points don't count.
    pub runs: u32,
    pub gpu_seconds: f64,
    /// For each series that could still change the answer, this is the point that would have run next.
    pub open: Vec<u32>,
    pub is_over_budget: bool,
}

/// The state of every point that hadn't started when a job was stopped. They get no records of their own.
#[derive(Clone, Debug, PartialEq)]
pub struct Halt {
    pub state: State,
    pub reason: Reason,
}

/// No limit is higher than any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit<T> {
    AtMost(T),
    Unlimited,
}

impl<T> Limit<T> {
    pub fn most(self) -> Option<T> {
        match self {
            Limit::AtMost(most) => Some(most),
            Limit::Unlimited => None,
        }
    }
}

impl<T> From<Option<T>> for Limit<T> {
    fn from(most: Option<T>) -> Limit<T> {
        most.map_or(Limit::Unlimited, Limit::AtMost)
    }
}

/// Settings that count in place of the job file's. What is absent stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Overrides {
    pub is_held: Option<bool>,
    pub priority: Option<i32>,
    pub timeout: Option<Limit<Duration>>,
    pub max_parallel: Option<Limit<u32>>,
}

impl Overrides {
    pub fn apply(&mut self, newer: Overrides) {
        self.is_held = newer.is_held.or(self.is_held);
        self.priority = newer.priority.or(self.priority);
        self.timeout = newer.timeout.or(self.timeout);
        self.max_parallel = newer.max_parallel.or(self.max_parallel);
    }

    pub fn holds(&self) -> bool {
        self.is_held == Some(true)
    }
}

impl JobRecord {
    pub fn has_ended(&self) -> bool {
        self.final_state.is_some()
    }

    /// Gives the events that tell of its end.
    pub fn ending(&self, state: State, time_ms: u64) -> Vec<Event> {
        let has_failed = !matches!(state, State::Succeeded | State::Cancelled);
        let notify = self.notify.as_ref().filter(|notify| has_failed || !notify.is_only_for_failure);
        let message =
            notify.map(|notify| Action::MessageDue { to: notify.to.clone(), news: News::JobEnded(self.id, state) });
        let actions = [Action::JobEnded(self.id, state)].into_iter().chain(message);
        actions.map(|action| Event { time_ms, actor: Actor::Controller, action }).collect()
    }

    /// Whether it ended more than `period` before `now_ms`.
    pub fn has_expired(&self, period: Duration, now_ms: u64) -> bool {
        let age = Duration::from_millis(now_ms.saturating_sub(self.finished_at_ms.unwrap_or(now_ms)));
        self.has_ended() && age > period
    }
}

/// A point to which nothing has happened has no record. All of a job's warm-ups share one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PointRecord {
    pub state: State,
    pub reason: Option<String>,
    /// The oldest is first.
    pub attempts: Vec<Attempt>,
    /// The attempts that counted against `retries`.
    pub failures: u32,
    /// Whether `cutoff` held for it.
    pub ends_series: bool,
    pub stopping: Option<Stopping>,
    /// Whether its last attempt was let onto GPUs that were reserved for another job.
    pub fills_in: bool,
    /// Those of its running attempt.
    pub rivals: Vec<Rival>,
}

/// Why an attempt has been told to stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stopping {
    ForGood,
    PreemptedBy(JobId),
}

/// Files that another attempt may have written while this one ran.
#[derive(Clone, Debug, PartialEq)]
pub struct Rival {
    /// An absolute pattern.
    pub glob: String,
    /// It is false if the other writes its own matches by name, and so leaves alone those that this one names.
    pub takes_named_files: bool,
    pub job: JobId,
    /// Whether it ran under another user's account.
    pub is_another_users: bool,
}

impl PointRecord {
    /// Gives the attempt with its number within the point, from 1.
    pub fn attempt(&self, id: AttemptId) -> Option<(u32, &Attempt)> {
        let position = self.attempts.iter().rposition(|attempt| attempt.id == id)?;
        Some((position as u32 + 1, &self.attempts[position]))
    }

    fn size(&self) -> usize {
        self.attempts.iter().map(Attempt::size).sum()
    }

    /// Whether it can have no further attempt.
    pub fn is_full(&self) -> bool {
        self.attempts.len() >= MAX_ATTEMPTS || self.size() > 2 * DETAILED_BYTES
    }

    /// Keeps it small enough for memory and for one message. The attempts' own records stay whole.
    pub fn abridge(&mut self) {
        let mut surplus = self.attempts.len().saturating_sub(MAX_WARMUPS);
        self.attempts.retain(|attempt| {
            let is_spare = surplus > 0 && attempt.warms_for.is_some() && !attempt.is_running();
            surplus -= usize::from(is_spare);
            !is_spare
        });
        if self.attempts.len() > 1 && self.size() > DETAILED_BYTES {
            for earlier in self.attempts.iter_mut().rev().skip(1).filter(|attempt| !attempt.is_running()) {
                earlier.drop_details();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AllocationId, Member, Members, Warning};

    fn ended(id: u64) -> Attempt {
        let attempt = Attempt::begin(AttemptId(id), AllocationId(id), Members::one(Member::default()), 0);
        Attempt { state: State::Failed, warnings: vec![Warning::Other("w".repeat(1000))], ..attempt }
    }

    #[test]
    fn a_point_with_many_attempts_keeps_them_all_and_the_details_of_the_last() {
        let mut point = PointRecord { attempts: (0..1500).map(ended).collect(), ..PointRecord::default() };
        point.abridge();
        let detailed = point.attempts.iter().filter(|attempt| !attempt.warnings.is_empty());
        assert_eq!(Vec::from_iter(detailed.map(|attempt| attempt.id.0)), [1499]);
        assert!(point.attempts.len() == 1500 && !point.is_full());
    }

    #[test]
    fn only_the_latest_warm_ups_of_servers_are_held() {
        let warmup = |id| Attempt { warms_for: (id > 0).then_some(1), ..ended(id) };
        let mut point = PointRecord { attempts: (0..1200).map(warmup).collect(), ..PointRecord::default() };
        point.abridge();
        assert_eq!((point.attempts.len(), point.attempts[0].id.0, point.attempts[1].id.0), (1000, 0, 201));
    }
}
