//! What the agent holds, what it still has to tell the controller, and what it makes of each order.
//!
//! No I/O: times are arguments, on the clock that counts from boot, so the simulation drives it as the agent does.

use berth_model::{AllocationId, AttemptId};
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
    /// The attempt has this timeout now.
    Retime {
        allocation: AllocationId,
        attempt: AttemptId,
        timeout: Option<Duration>,
    },
    Stop(AllocationId, Stop),
    /// The member may go that far.
    Cue(AllocationId, v1::Cue),
    /// The controller doesn't know this allocation, so its GPUs must show as busy.
    Disown(AllocationId),
    /// The allocation's tasks may run until then.
    Extend(AllocationId, Duration),
    /// The controller has stored this attempt's report.
    Forget(AttemptId),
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
    attempt: AttemptId,
    /// Whether this process has had that attempt's order.
    has_order: bool,
    /// The attempt and the stage of the furthest cue.
    cued: (u64, i32),
    stop: Stop,
    requeue_after: Option<Duration>,
}

#[derive(Default)]
pub struct Ledger {
    allocations: BTreeMap<AllocationId, Held>,
    /// Until acknowledged, each with the time that it was made.
    reports: BTreeMap<AttemptId, (AttemptEnded, Duration)>,
    /// What each attempt that runs has said of itself.
    announcements: BTreeMap<AttemptId, Vec<report::Kind>>,
    /// Not yet sent on the present connection.
    unsent: Vec<report::Kind>,
    renew_at: Duration,
}

impl Ledger {
    pub fn new(stored_reports: Vec<AttemptEnded>, now: Duration) -> Ledger {
        let reports = stored_reports.into_iter().map(|report| (AttemptId(report.attempt), (report, now))).collect();
        Ledger { reports, ..Default::default() }
    }

    /// `attempt` is the last that the allocation's record names.
    pub fn recover(&mut self, allocation: AllocationId, attempt: AttemptId) -> Leftover {
        let is_latest = |report: &&AttemptEnded| report.allocation == allocation.0 && report.attempt >= attempt.0;
        let leftover = match self.reports.values().map(|(report, _)| report).rfind(is_latest) {
            Some(report) if report.keeps_server => Leftover::Server,
            Some(_) => return Leftover::Nothing,
            None => Leftover::Attempt,
        };
        self.allocations.insert(allocation, Held { attempt, ..Default::default() });
        leftover
    }

    /// Queues again all that a controller may have missed, and gives a Hello with the allocations and attempts that are known.
    pub fn begin_connection(&mut self, now: Duration) -> v1::Hello {
        let ended = |(report, made): &(AttemptEnded, Duration)| {
            let age_ms = report.age_ms + now.saturating_sub(*made).as_millis() as u64;
            report::Kind::AttemptEnded(AttemptEnded { age_ms, ..report.clone() })
        };
        self.unsent = self.announcements.values().flatten().cloned().chain(self.reports.values().map(ended)).collect();
        self.renew_at = now;
        v1::Hello {
            protocol: berth_proto::PROTOCOL_VERSION,
            allocations: self.allocations.keys().map(|id| id.0).collect(),
            attempts: self.attempts().into_iter().map(|id| id.0).collect(),
            ..Default::default()
        }
    }

    /// Those that run, or whose end the controller doesn't have yet.
    pub fn attempts(&self) -> BTreeSet<AttemptId> {
        self.allocations.values().map(|held| held.attempt).chain(self.reports.keys().copied()).collect()
    }

    pub fn is_unacknowledged(&self, attempt: AttemptId) -> bool {
        self.reports.contains_key(&attempt)
    }

    /// Any order may come twice.
    pub fn obey(&mut self, order: order::Kind, now: Duration) -> Vec<Action> {
        match order {
            order::Kind::Start(start) => {
                let cue = start.membership.as_ref().and_then(|membership| membership.cue.clone());
                self.start(start, now).into_iter().chain(cue.and_then(|cue| self.cue(cue))).collect()
            }
            order::Kind::Cue(cue) => self.cue(cue).into_iter().collect(),
            order::Kind::Stop(stop) => self.stop(stop),
            order::Kind::Acknowledged(attempt) => {
                self.reports.remove(&AttemptId(attempt));
                vec![Action::Forget(AttemptId(attempt))]
            }
            order::Kind::Renewed(v1::Renewal { sent_at_ms, allocations }) => {
                let extend = |id| {
                    let period = self.allocations.get(&id)?.requeue_after?;
                    Some(Action::Extend(id, Duration::from_millis(sent_at_ms) + period))
                };
                allocations.into_iter().map(AllocationId).filter_map(extend).collect()
            }
            order::Kind::HeartbeatAck(_)
            | order::Kind::ClearFaults(_)
            | order::Kind::Drained(_)
            | order::Kind::OpenTunnel(_)
            | order::Kind::Purge(_) => Vec::new(),
        }
    }

    fn start(&mut self, start: v1::Start, now: Duration) -> Option<Action> {
        if self.reports.contains_key(&start.attempt_id()) {
            return None;
        }
        let held = self.allocations.entry(start.allocation_id()).or_default();
        if held.has_order && held.attempt >= start.attempt_id() {
            let timeout = start.limits.and_then(|limits| limits.timeout_ms).map(Duration::from_millis);
            return (held.attempt == start.attempt_id()).then_some(Action::Retime {
                allocation: start.allocation_id(),
                attempt: held.attempt,
                timeout,
            });
        }
        held.attempt = start.attempt_id();
        held.has_order = true;
        held.requeue_after = start.limits.and_then(|limits| limits.requeue_after_ms).map(Duration::from_millis);
        if held.requeue_after.is_some() {
            self.renew_at = now;
        }
        Some(Action::Run(Box::new(start)))
    }

    fn cue(&mut self, cue: v1::Cue) -> Option<Action> {
        let allocation = AllocationId(cue.allocation);
        let held = self.allocations.get_mut(&allocation).filter(|held| held.cued < (cue.attempt, cue.stage))?;
        held.cued = (cue.attempt, cue.stage);
        Some(Action::Cue(allocation, cue))
    }

    fn stop(&mut self, v1::Stop { allocation, when_idle }: v1::Stop) -> Vec<Action> {
        let allocation = AllocationId(allocation);
        let Some(held) = self.allocations.get_mut(&allocation) else {
            self.unsent.push(report::Kind::Released(allocation.0));
            return Vec::new();
        };
        // Nobody will renew the lease of an allocation that the controller doesn't know.
        let wanted = if when_idle && held.requeue_after.is_none() { Stop::WhenIdle } else { Stop::Now };
        let mut actions = Vec::new();
        if when_idle {
            actions.push(Action::Disown(allocation));
        }
        if held.stop < wanted {
            held.stop = wanted;
            actions.push(Action::Stop(allocation, wanted));
        }
        actions
    }

    pub fn report(&mut self, report: report::Kind, now: Duration) {
        match &report {
            report::Kind::ServerReady(v1::ServerReady { attempt, .. })
            | report::Kind::Prepared(v1::Prepared { attempt, .. }) => {
                self.announcements.entry(AttemptId(*attempt)).or_default().push(report.clone());
            }
            report::Kind::AttemptEnded(end) => {
                self.announcements.remove(&AttemptId(end.attempt));
                self.reports.insert(AttemptId(end.attempt), (end.clone(), now));
            }
            _ => {}
        }
        self.unsent.push(report);
    }

    /// Its last attempt must have been reported, or a new connection would have it started again.
    pub fn close(&mut self, allocation: AllocationId) {
        if self.allocations.remove(&allocation).is_some_and(|held| held.stop != Stop::No) {
            self.unsent.push(report::Kind::Released(allocation.0));
        }
    }

    fn leased(&self) -> impl Iterator<Item = (AllocationId, Duration)> {
        self.allocations.iter().filter_map(|(id, held)| Some((*id, held.requeue_after?)))
    }

    /// When [`Ledger::take_unsent`] has a renewal to give.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.leased().next().map(|_| self.renew_at)
    }

    pub fn take_unsent(&mut self, now: Duration) -> Vec<report::Kind> {
        if let Some(period) = self.leased().map(|(_, period)| period).min()
            && self.renew_at <= now
        {
            self.renew_at = now + (period / RENEWALS).min(Duration::from_secs(1));
            let allocations = self.leased().map(|(id, _)| id.0).collect();
            self.unsent.push(report::Kind::Renew(v1::Renewal { sent_at_ms: now.as_millis() as u64, allocations }));
        }
        std::mem::take(&mut self.unsent)
    }
}

#[test]
fn a_lease_counts_from_its_request_however_late_it_arrives() {
    let held = Held { requeue_after: Some(Duration::from_secs(60)), ..Default::default() };
    let mut ledger = Ledger { allocations: [(AllocationId(7), held)].into(), ..Default::default() };
    let renewal = order::Kind::Renewed(v1::Renewal { sent_at_ms: 1000, allocations: vec![7] });
    let actions = ledger.obey(renewal, Duration::from_secs(50));
    assert!(
        matches!(actions[..], [Action::Extend(AllocationId(7), until)] if until == Duration::from_secs(61)),
        "{actions:?}"
    );
}
