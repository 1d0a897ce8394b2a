//! What the agent holds, what it still has to tell the controller, and what it makes of each order.
//!
//! No I/O: times are arguments, on the clock that counts from boot, so the simulation drives it as the agent does.

use berth_proto::v1::{self, AttemptEnded, order, report};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Renewals are asked for this many times in a period, and at least once a second.
const RENEWALS: u32 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stop {
    #[default]
    No,
    WhenIdle,
    Now,
}

#[derive(Debug)]
pub enum Action {
    /// Give it to its allocation, which is new if there is none.
    Run(Box<v1::Start>),
    /// An allocation, its attempt, and the timeout that that has now.
    Retime(u64, u64, Option<Duration>),
    Stop(u64, Stop),
    /// The controller doesn't know this allocation, so its GPUs must show as busy.
    Disown(u64),
    /// The allocation's tasks may run until then.
    Extend(u64, Duration),
    /// The controller has stored this attempt's report.
    Forget(u64),
}

/// What is left to do for an allocation that an earlier agent recorded.
#[derive(Debug, PartialEq)]
pub enum Leftover {
    /// It was released, and only its record remains.
    Nothing,
    Server,
    Attempt,
}

#[derive(Default)]
struct Held {
    /// The last that it was given.
    attempt: u64,
    /// Whether this process has had that attempt's order.
    has_order: bool,
    stop: Stop,
    requeue_after: Option<Duration>,
}

#[derive(Default)]
pub struct Ledger {
    allocations: BTreeMap<u64, Held>,
    /// Until acknowledged, each with the time that it was made.
    reports: BTreeMap<u64, (AttemptEnded, Duration)>,
    /// By attempt, while it runs.
    addresses: BTreeMap<u64, String>,
    /// Not yet sent on the present connection.
    unsent: Vec<report::Kind>,
    renew_at: Duration,
}

impl Ledger {
    pub fn new(stored_reports: Vec<AttemptEnded>, now: Duration) -> Ledger {
        let reports = stored_reports.into_iter().map(|report| (report.attempt, (report, now))).collect();
        Ledger { reports, ..Default::default() }
    }

    /// `attempt` is the last that the allocation's record names.
    pub fn recover(&mut self, allocation: u64, attempt: u64) -> Leftover {
        let is_latest = |report: &&AttemptEnded| report.allocation == allocation && report.attempt >= attempt;
        let leftover = match self.reports.values().map(|(report, _)| report).rfind(is_latest) {
            Some(report) if report.keeps_server => Leftover::Server,
            Some(_) => return Leftover::Nothing,
            None => Leftover::Attempt,
        };
        self.allocations.insert(allocation, Held { attempt, ..Default::default() });
        leftover
    }

    /// Queues again all that a controller may have missed, and gives the allocations and attempts that are known.
    pub fn begin_connection(&mut self, now: Duration) -> (Vec<u64>, Vec<u64>) {
        let ready = |(attempt, address): (&u64, &String)| {
            report::Kind::ServerReady(v1::ServerReady { attempt: *attempt, address: address.clone() })
        };
        let ended = |(report, made): &(AttemptEnded, Duration)| {
            let age_ms = report.age_ms + now.saturating_sub(*made).as_millis() as u64;
            report::Kind::AttemptEnded(AttemptEnded { age_ms, ..report.clone() })
        };
        self.unsent = self.addresses.iter().map(ready).chain(self.reports.values().map(ended)).collect();
        self.renew_at = now;
        (self.allocations.keys().copied().collect(), self.attempts().into_iter().collect())
    }

    /// Those that run, or whose end the controller doesn't have yet.
    pub fn attempts(&self) -> BTreeSet<u64> {
        self.allocations.values().map(|held| held.attempt).chain(self.reports.keys().copied()).collect()
    }

    pub fn is_unacknowledged(&self, attempt: u64) -> bool {
        self.reports.contains_key(&attempt)
    }

    /// Any order may come twice.
    pub fn obey(&mut self, order: order::Kind, now: Duration) -> Vec<Action> {
        match order {
            order::Kind::Start(start) => self.start(start, now).into_iter().collect(),
            order::Kind::Stop(stop) => self.stop(stop),
            order::Kind::Acknowledged(attempt) => {
                self.reports.remove(&attempt);
                vec![Action::Forget(attempt)]
            }
            order::Kind::Renewed(v1::Renewal { sent_at_ms, allocations }) => {
                let extend = |id| {
                    let period = self.allocations.get(&id)?.requeue_after?;
                    Some(Action::Extend(id, Duration::from_millis(sent_at_ms) + period))
                };
                allocations.into_iter().filter_map(extend).collect()
            }
            order::Kind::HeartbeatAck(_)
            | order::Kind::ClearFaults(_)
            | order::Kind::OpenTunnel(_)
            | order::Kind::Purge(_) => Vec::new(),
        }
    }

    fn start(&mut self, start: v1::Start, now: Duration) -> Option<Action> {
        if self.reports.contains_key(&start.attempt) {
            return None;
        }
        let held = self.allocations.entry(start.allocation).or_default();
        if held.has_order && held.attempt >= start.attempt {
            let timeout = start.limits.and_then(|limits| limits.timeout_ms).map(Duration::from_millis);
            return (held.attempt == start.attempt).then_some(Action::Retime(start.allocation, start.attempt, timeout));
        }
        (held.attempt, held.has_order) = (start.attempt, true);
        held.requeue_after = start.limits.and_then(|limits| limits.requeue_after_ms).map(Duration::from_millis);
        if held.requeue_after.is_some() {
            self.renew_at = now;
        }
        Some(Action::Run(Box::new(start)))
    }

    fn stop(&mut self, v1::Stop { allocation, when_idle }: v1::Stop) -> Vec<Action> {
        let Some(held) = self.allocations.get_mut(&allocation) else {
            self.unsent.push(report::Kind::Released(allocation));
            return Vec::new();
        };
        // Nobody will renew the lease of an allocation that the controller doesn't know.
        let wanted = if when_idle && held.requeue_after.is_none() { Stop::WhenIdle } else { Stop::Now };
        let stop = (held.stop < wanted).then(|| held.stop = wanted).map(|()| Action::Stop(allocation, wanted));
        when_idle.then_some(Action::Disown(allocation)).into_iter().chain(stop).collect()
    }

    pub fn report(&mut self, report: report::Kind, now: Duration) {
        match &report {
            report::Kind::ServerReady(ready) => _ = self.addresses.insert(ready.attempt, ready.address.clone()),
            report::Kind::AttemptEnded(end) => {
                self.addresses.remove(&end.attempt);
                self.reports.insert(end.attempt, (end.clone(), now));
            }
            _ => {}
        }
        self.unsent.push(report);
    }

    /// Its last attempt must have been reported, or a new connection would have it started again.
    pub fn close(&mut self, allocation: u64) {
        if self.allocations.remove(&allocation).is_some_and(|held| held.stop != Stop::No) {
            self.unsent.push(report::Kind::Released(allocation));
        }
    }

    fn leased(&self) -> impl Iterator<Item = (u64, Duration)> {
        self.allocations.iter().filter_map(|(id, held)| Some((*id, held.requeue_after?)))
    }

    /// When [`Ledger::take_unsent`] has a renewal to give.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.leased().next().map(|_| self.renew_at)
    }

    pub fn take_unsent(&mut self, now: Duration) -> Vec<report::Kind> {
        if let Some(period) = self.leased().map(|(_, period)| period).min().filter(|_| self.renew_at <= now) {
            self.renew_at = now + (period / RENEWALS).min(Duration::from_secs(1));
            let allocations = self.leased().map(|(id, _)| id).collect();
            self.unsent.push(report::Kind::Renew(v1::Renewal { sent_at_ms: now.as_millis() as u64, allocations }));
        }
        std::mem::take(&mut self.unsent)
    }
}

#[test]
fn a_lease_counts_from_its_request_however_late_it_arrives() {
    let held = Held { requeue_after: Some(Duration::from_secs(60)), ..Default::default() };
    let mut ledger = Ledger { allocations: [(7, held)].into(), ..Default::default() };
    let renewal = order::Kind::Renewed(v1::Renewal { sent_at_ms: 1000, allocations: vec![7] });
    let actions = ledger.obey(renewal, Duration::from_secs(50));
    assert!(matches!(actions[..], [Action::Extend(7, until)] if until == Duration::from_secs(61)), "{actions:?}");
}
