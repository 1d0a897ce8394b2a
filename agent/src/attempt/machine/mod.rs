//! The life of an allocation and of its attempts, as a state machine with no I/O.
//!
//! A driver asks for the [`Step`], carries it out, and tells the machine what it has [`Seen`]. The agent drives it on
//! real tasks, and the simulation on made-up ones. An agent may be killed between any two steps. The next one begins
//! again at [`Step::AwaitOrder`], and [`Step::Survey`] finds how far the last had come.

mod exits;

pub use exits::TaskEnd;

use crate::control::ledger::Stop;
use crate::failure::Failure;
use crate::supervisor::StopCause;
use berth_model::{AllocationId, AttemptId, Outcome, WARMUP_POINT};
use berth_proto::v1;

/// The part of a start order that decides the way through the steps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    attempt: AttemptId,
    opens_allocation: bool,
    is_warmup: bool,
    is_interactive: bool,
    has_run: bool,
    has_server: bool,
    shares_server: bool,
    has_reset: bool,
    is_member: bool,
    is_support: bool,
}

impl From<&v1::Start> for Order {
    fn from(start: &v1::Start) -> Order {
        let work = start.work.as_ref();
        let server = work.and_then(|work| work.server.as_ref());
        Order {
            attempt: start.attempt_id(),
            opens_allocation: start.allocation_id() == AllocationId::opened_by(start.attempt_id()),
            is_warmup: start.point == WARMUP_POINT,
            is_interactive: start.interactive,
            has_run: work.is_some_and(|work| work.run.is_some()),
            has_server: server.is_some(),
            shares_server: server.is_some_and(|server| server.shared),
            has_reset: server.is_some_and(|server| server.reset.is_some()),
            is_member: start.membership.is_some(),
            is_support: start.is_support(),
        }
    }
}

/// Unless it says otherwise, a step ends in [`Seen::Done`] or [`Seen::Failed`].
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// It ends in [`Seen::Ordered`], or once the allocation is told to stop in [`Seen::Done`].
    AwaitOrder,
    /// Wait for an attempt that an earlier agent left, and that the controller doesn't ask about.
    AwaitEarlier(AttemptId),
    /// Look for what the ordered attempt has already. It ends in [`Seen::Found`] or [`Seen::Draft`].
    Survey,
    Attempt(AttemptStep),
    /// Put the GPUs' settings back, or the next point would take this one's limit for the earlier one.
    RestoreSettings,
    /// Stopping a server can take its whole grace, so a draft of the report covers a restart meanwhile.
    SaveDraft,
    /// Move what the run has changed in a synced directory to its outputs, before the next point runs there.
    KeepChanges,
    /// Stop the server, and give back the GPUs, the ports and the scratch directory.
    Release,
    /// Store the report, and then send it.
    Report {
        keeps_server: bool,
    },
    /// It is as `Release`, when there is no report to make.
    ReleaseIdle,
    /// Delete the allocation's record. Nothing follows.
    Close,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttemptStep {
    /// Wait until the GPUs are free, and take them.
    Acquire,
    /// Work out the account and the variables. It ends in [`Seen::Entered`] unless it fails.
    Enter {
        has_run: bool,
    },
    /// Write the attempt into the allocation's record, which must come before any task.
    Record,
    /// Ask the runtime whether anything may start here.
    Admit,
    /// Make its directories and limits, and in a new allocation its synced copy.
    Prepare {
        is_new: bool,
    },
    ApplySettings,
    /// Get the first task ready to launch, tell the group, and wait until this member may start. Any stop declines it.
    Gather {
        is_new: bool,
    },
    LaunchServer,
    /// It ends in [`Seen::Ended`] if the server ends first.
    AwaitReady,
    /// Make sure that the last point's server still answers. It too may end in [`Seen::Ended`].
    RecheckServer,
    /// Launch the reset unless it is there, and wait for it. It ends in [`Seen::ResetEnded`] unless it fails.
    Reset,
    /// For a support, this is where its part in the run begins, which [`Step::Survey`] then finds as a run.
    AnnounceServer,
    /// It ends in [`Seen::Ended`].
    AwaitService,
    /// Serve the first member's run until that has ended. It ends in [`Seen::Ended`] if the server ends first.
    Support,
    /// Wait until all the group's servers are ready. It too may end in [`Seen::Ended`].
    AwaitServers,
    AwaitUser,
    LaunchRun,
    /// Take over the run that an earlier agent launched.
    AdoptRun,
    /// The run is stopped if its server ends. It ends in [`Seen::RunEnded`].
    AwaitRun,
    /// It ends in [`Seen::Ended`] if the server has ended. A client often notices that before the supervisor does.
    LookAtServer {
        is_patient: bool,
    },
    /// Make the report: read the metrics, and look for a cause that the exit status doesn't show.
    Conclude(Result<(), Failure>),
}

#[derive(Debug)]
pub enum Seen {
    Done,
    Failed(Failure),
    Ordered(Order),
    Found {
        has_server: bool,
        has_run: bool,
    },
    /// An earlier agent had concluded the attempt.
    Draft,
    /// It can't start if a GPU has gone, or the disk is full.
    Entered {
        is_same_boot: bool,
        can_start: bool,
    },
    Ended(TaskEnd),
    ResetEnded {
        reset: TaskEnd,
        has_server_ended: bool,
    },
    /// It was unwatched if it ended while no agent was there.
    RunEnded {
        run: TaskEnd,
        was_unwatched: bool,
    },
}

impl From<Result<(), Failure>> for Seen {
    fn from(result: Result<(), Failure>) -> Seen {
        result.map_or_else(Seen::Failed, |()| Seen::Done)
    }
}

pub struct Machine {
    step: Step,
    holds_resources: bool,
    /// The attempt that an earlier agent recorded, until an order takes it up.
    inherited: Option<AttemptId>,
    has_server: bool,
    order: Option<Order>,
    /// What is known of the ordered attempt.
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    has_run: bool,
    /// The run's own failure, if it had one.
    failure: Option<Failure>,
    was_unwatched: bool,
    keeps_server: bool,
}

fn fail(failure: Failure) -> AttemptStep {
    AttemptStep::Conclude(Err(failure))
}

impl Machine {
    /// An allocation that an earlier agent recorded has an `inherited` attempt, and holds its resources already.
    pub fn new(inherited: Option<AttemptId>) -> Machine {
        Machine {
            step: Step::AwaitOrder,
            holds_resources: inherited.is_some(),
            inherited,
            has_server: false,
            order: None,
            progress: Progress::default(),
        }
    }

    pub fn step(&self) -> &Step {
        &self.step
    }

    /// `stop` is what the controller has asked for by now.
    pub fn advance(&mut self, seen: Seen, stop: Stop) {
        self.step = match (self.step.clone(), seen) {
            (Step::AwaitOrder, seen) => {
                self.order = if let Seen::Ordered(order) = seen { Some(order) } else { None };
                self.progress = Progress::default();
                let ordered = self.order.map(|order| order.attempt);
                match self.inherited.take() {
                    Some(earlier) if Some(earlier) != ordered => Step::AwaitEarlier(earlier),
                    _ => self.take_up_order(),
                }
            }
            (Step::AwaitEarlier(_), _) => self.take_up_order(),
            (Step::Survey, Seen::Found { has_server, has_run }) => {
                self.has_server = has_server;
                self.progress.has_run = has_run;
                Step::Attempt(self.first_step())
            }
            (Step::Survey, _) => Step::Release,
            (Step::Attempt(AttemptStep::Conclude(_)), _) if self.progress.keeps_server && stop == Stop::No => {
                Step::RestoreSettings
            }
            (Step::RestoreSettings, Seen::Done) => Step::KeepChanges,
            (Step::Attempt(AttemptStep::Conclude(_)) | Step::RestoreSettings, _) => {
                if self.has_server {
                    Step::SaveDraft
                } else {
                    Step::Release
                }
            }
            (Step::Attempt(step), seen) => Step::Attempt(self.after(step, seen, stop)),
            (Step::KeepChanges, Seen::Done) => Step::Report { keeps_server: true },
            (Step::KeepChanges | Step::SaveDraft, _) => Step::Release,
            (Step::Release, _) => Step::Report { keeps_server: false },
            (Step::Report { keeps_server: true }, _) => Step::AwaitOrder,
            (Step::Report { keeps_server: false } | Step::ReleaseIdle | Step::Close, _) => Step::Close,
        };
    }

    fn take_up_order(&self) -> Step {
        if self.order.is_some() { Step::Survey } else { Step::ReleaseIdle }
    }

    fn order(&self) -> Order {
        self.order.unwrap_or_default()
    }

    fn first_step(&self) -> AttemptStep {
        if self.holds_resources {
            AttemptStep::Enter { has_run: self.progress.has_run }
        } else if self.order().opens_allocation {
            AttemptStep::Acquire
        } else {
            // The server that it was meant for has gone.
            fail(Failure::declined())
        }
    }

    fn after(&mut self, step: AttemptStep, seen: Seen, stop: Stop) -> AttemptStep {
        use AttemptStep::*;
        let order = self.order();
        let is_new = !self.has_server;
        let next = match (step, seen) {
            // A server that has gone since the last point is no fault of this one, which gets a new server.
            (RecheckServer, Seen::Failed(failure)) if failure.outcome != Outcome::Cancelled => {
                fail(Failure::declined())
            }
            (RecheckServer, Seen::Ended(_)) => fail(Failure::declined()),
            (_, Seen::Failed(failure)) => fail(failure),

            (Acquire, _) => {
                self.holds_resources = true;
                self.first_step()
            }
            // A run may have ended before the reboot, but a support has no end of its own that would show that.
            (Enter { .. }, Seen::Entered { is_same_boot: false, .. }) if order.is_support => fail(Failure::rebooted()),
            (Enter { has_run: true }, _) => AdoptRun,
            (Enter { .. }, Seen::Entered { is_same_boot: false, .. }) => fail(Failure::rebooted()),
            (Enter { .. }, Seen::Entered { can_start: false, .. }) if is_new => fail(Failure::declined()),
            (Enter { .. }, _) => Record,
            // A server that an earlier agent started for this attempt has been admitted already.
            (Record, _) if is_new || !order.opens_allocation => Admit,
            (Record | Admit, _) => Prepare { is_new },
            (Prepare { .. }, _) => ApplySettings,

            (ApplySettings, _) if order.is_member && (order.opens_allocation || self.has_server) => Gather { is_new },
            (ApplySettings | Gather { .. }, _) if !order.has_server => self.first_step_of_run(),
            (ApplySettings | Gather { .. }, _) => match (order.opens_allocation, self.has_server) {
                (true, false) => LaunchServer,
                (true, true) => AwaitReady,
                (false, true) => RecheckServer,
                (false, false) => fail(Failure::declined()),
            },
            (LaunchServer, _) => {
                self.has_server = true;
                AwaitReady
            }
            (AwaitReady, Seen::Ended(server)) if server.exit.stopped.is_some() => Conclude(server.judge()),
            (AwaitServers, Seen::Ended(server)) if server.exit.stopped.is_some() => Conclude(server.judge()),
            (AwaitServers, Seen::Ended(server)) => {
                fail(server.blame(Outcome::ServerExitedEarly, "the server exited before the others were ready"))
            }
            (AwaitReady, Seen::Ended(server)) => {
                fail(server.blame(Outcome::ServerExitedEarly, "the server exited before it was ready"))
            }
            (RecheckServer, _) if order.has_reset => Reset,
            (Reset, Seen::ResetEnded { reset, has_server_ended }) => after_reset(&reset, has_server_ended),
            (AwaitReady | RecheckServer | Reset, _) => AnnounceServer,
            (AnnounceServer, _) if order.has_run => self.first_step_of_run(),
            (AnnounceServer, _) if order.is_support => Support,
            (AnnounceServer, _) => AwaitService,
            (Support, Seen::Ended(server)) if server.exit.stopped.is_some() => Conclude(server.judge()),
            (Support, Seen::Ended(server)) => fail(server.blame(Outcome::Failed, "the server died")),
            (Support, _) => {
                self.progress.keeps_server = order.shares_server;
                Conclude(Ok(()))
            }
            (AdoptRun, _) if order.is_support => AnnounceServer,
            (AwaitServers, _) if order.is_interactive => AwaitUser,
            (AwaitService, Seen::Ended(service)) => Conclude(judge_service(&service)),

            (AwaitServers | AwaitUser, _) => LaunchRun,
            (LaunchRun | AdoptRun, _) => AwaitRun,
            (AwaitRun, Seen::RunEnded { run, .. }) if !self.has_server => Conclude(run.judge()),
            (AwaitRun, Seen::RunEnded { run, was_unwatched }) => {
                self.progress.failure = run.judge().err();
                self.progress.was_unwatched = was_unwatched;
                LookAtServer { is_patient: self.outcome_of_run() == Outcome::Failed }
            }
            (LookAtServer { .. }, Seen::Ended(server)) => Conclude(self.judge_with_server(Some(&server), stop)),
            (LookAtServer { .. }, _) => Conclude(self.judge_with_server(None, stop)),
            (step @ (AwaitService | AwaitRun | Conclude(_)), seen) => unreachable!("{step:?} can't end in {seen:?}"),
        };
        if stop == Stop::Now && matches!(next, LaunchServer | LaunchRun) { fail(Failure::cancelled()) } else { next }
    }

    fn first_step_of_run(&self) -> AttemptStep {
        match self.order() {
            Order { is_member: true, .. } => AttemptStep::AwaitServers,
            Order { is_interactive: true, .. } => AttemptStep::AwaitUser,
            _ => AttemptStep::LaunchRun,
        }
    }

    fn outcome_of_run(&self) -> Outcome {
        self.progress.failure.as_ref().map_or(Outcome::Succeeded, |failure| failure.outcome)
    }

    /// `server` is there if that has ended.
    fn judge_with_server(&mut self, server: Option<&TaskEnd>, stop: Stop) -> Result<(), Failure> {
        let outcome = self.outcome_of_run();
        // After a timeout the server may still be working on the requests of the client that was stopped.
        let is_clean = matches!(outcome, Outcome::Succeeded | Outcome::Failed)
            || (outcome == Outcome::TimedOut && self.order().is_warmup);
        self.progress.keeps_server = is_clean && server.is_none() && self.order().shares_server;
        // A server that died after a good run, while the agent was away, spoiled nothing.
        let was_in_time = self.progress.was_unwatched && outcome == Outcome::Succeeded;
        match server {
            Some(server) if !was_in_time && stop != Stop::Now => {
                Err(server.blame(Outcome::Failed, "the server died during the run"))
            }
            _ => self.progress.failure.take().map_or(Ok(()), Err),
        }
    }
}

fn after_reset(reset: &TaskEnd, has_server_ended: bool) -> AttemptStep {
    match reset.judge() {
        Ok(()) => AttemptStep::AnnounceServer,
        Err(failure) if failure.outcome == Outcome::Cancelled => fail(failure),
        Err(_) if has_server_ended || reset.exit.stopped == Some(StopCause::Evicted) => fail(Failure::declined()),
        Err(_) => fail(reset.blame(Outcome::Failed, "the server's `reset` failed")),
    }
}

fn judge_service(service: &TaskEnd) -> Result<(), Failure> {
    match service.judge() {
        Err(Failure { outcome: Outcome::Failed, exit_code, .. }) => {
            Err(Failure { exit_code, ..service.blame(Outcome::Failed, "the server died") })
        }
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervisor::{End, Exit};

    const SHARED: Order = Order {
        attempt: AttemptId(1),
        opens_allocation: true,
        is_warmup: false,
        is_interactive: false,
        has_run: true,
        has_server: true,
        shares_server: true,
        has_reset: true,
        is_member: false,
        is_support: false,
    };

    fn ended(status: i32, stopped: Option<StopCause>) -> TaskEnd {
        TaskEnd {
            exit: Exit { stopped, ..Exit::unseen(End::Exited(status), Default::default()) },
            last_lines: "x".into(),
            timeout: None,
        }
    }

    /// Runs one order, and names the steps. All goes well in those of which `twist` says nothing.
    fn story(machine: &mut Machine, order: Order, twist: impl Fn(&Step) -> Option<Seen>) -> String {
        let mut names = Vec::new();
        machine.advance(Seen::Ordered(order), Stop::No);
        while !matches!(machine.step(), Step::AwaitOrder | Step::Close) {
            let seen = twist(machine.step()).unwrap_or(match machine.step() {
                Step::Survey => Seen::Found { has_server: machine.has_server, has_run: false },
                Step::Attempt(AttemptStep::AwaitRun) => Seen::RunEnded { run: ended(0, None), was_unwatched: false },
                _ => Seen::Done,
            });
            let name = match machine.step() {
                Step::Attempt(AttemptStep::Conclude(result)) => {
                    format!("{:?}", result.as_ref().map_or_else(|failure| failure.outcome, |()| Outcome::Succeeded))
                }
                Step::Attempt(step) => format!("{step:?}"),
                step => format!("{step:?}"),
            };
            names.extend(name.split([' ', '(']).next().map(str::to_owned));
            machine.advance(seen, Stop::No);
        }
        names.join(" ")
    }

    #[test]
    fn a_shared_server_is_started_for_the_first_point_and_reset_for_the_next() {
        let mut machine = Machine::new(None);
        assert_eq!(
            story(&mut machine, SHARED, |_| None),
            "Survey Acquire Enter Record Admit Prepare ApplySettings LaunchServer AwaitReady AnnounceServer LaunchRun \
             AwaitRun LookAtServer Succeeded RestoreSettings KeepChanges Report"
        );
        let next = story(&mut machine, Order { attempt: AttemptId(2), opens_allocation: false, ..SHARED }, |_| None);
        assert!(
            next.starts_with("Survey Enter Record Admit Prepare ApplySettings RecheckServer Reset Announce"),
            "{next}"
        );
    }

    #[test]
    fn a_server_that_has_gone_between_two_points_declines_the_second() {
        let mut machine = Machine::new(None);
        story(&mut machine, SHARED, |_| None);
        let is_gone =
            |step: &Step| (*step == Step::Attempt(AttemptStep::RecheckServer)).then(|| Seen::Ended(ended(1, None)));
        let next = story(&mut machine, Order { opens_allocation: false, ..SHARED }, is_gone);
        assert!(next.ends_with("RecheckServer Declined SaveDraft Release Report"), "{next}");
    }

    #[test]
    fn a_server_is_not_kept_after_a_timeout_unless_that_ended_a_warm_up() {
        for (is_warmup, end) in
            [(false, "TimedOut SaveDraft Release Report"), (true, "TimedOut RestoreSettings KeepChanges Report")]
        {
            let run = || Seen::RunEnded { run: ended(143, Some(StopCause::Timeout)), was_unwatched: false };
            let times_out = |step: &Step| (*step == Step::Attempt(AttemptStep::AwaitRun)).then(run);
            let told = story(&mut Machine::new(None), Order { is_warmup, ..SHARED }, times_out);
            assert!(told.ends_with(end), "{told}");
        }
    }

    #[test]
    fn a_support_whose_node_has_rebooted_never_succeeds() {
        let support = Order { has_run: false, is_member: true, is_support: true, ..SHARED };
        let told = story(&mut Machine::new(Some(AttemptId(1))), support, |step| match step {
            Step::Survey => Some(Seen::Found { has_server: true, has_run: true }),
            Step::Attempt(AttemptStep::Enter { .. }) => Some(Seen::Entered { is_same_boot: false, can_start: true }),
            _ => None,
        });
        assert_eq!(told, "Survey Enter NodeLost SaveDraft Release Report");
    }

    #[test]
    fn after_a_restart_a_run_is_adopted_and_a_server_that_died_later_has_spoiled_nothing() {
        for (was_unwatched, outcome) in [(true, "Succeeded"), (false, "Failed")] {
            let told = story(&mut Machine::new(Some(AttemptId(1))), SHARED, |step| match step {
                Step::Survey => Some(Seen::Found { has_server: true, has_run: true }),
                Step::Attempt(AttemptStep::AwaitRun) => Some(Seen::RunEnded { run: ended(0, None), was_unwatched }),
                Step::Attempt(AttemptStep::LookAtServer { .. }) => Some(Seen::Ended(ended(1, None))),
                _ => None,
            });
            assert_eq!(told, format!("Survey Enter AdoptRun AwaitRun LookAtServer {outcome} SaveDraft Release Report"));
        }
    }

    #[test]
    fn a_support_is_not_reset_again_when_an_agent_takes_it_over() {
        let support = Order { has_run: false, is_member: true, is_support: true, ..SHARED };
        let told = story(&mut Machine::new(None), support, |_| None);
        assert!(
            told.ends_with(
                "Gather LaunchServer AwaitReady AnnounceServer Support Succeeded RestoreSettings KeepChanges Report"
            ),
            "{told}"
        );
        let found = |step: &Step| (*step == Step::Survey).then_some(Seen::Found { has_server: true, has_run: true });
        let told = story(&mut Machine::new(Some(AttemptId(1))), Order { opens_allocation: false, ..support }, found);
        assert!(told.starts_with("Survey Enter AdoptRun AnnounceServer Support Succeeded"), "{told}");
    }

    #[test]
    fn a_draft_is_reported_without_running_anything_once_an_earlier_attempt_has_ended() {
        let told =
            story(&mut Machine::new(Some(AttemptId(0))), SHARED, |step| (*step == Step::Survey).then_some(Seen::Draft));
        assert_eq!(told, "AwaitEarlier Survey Release Report");
    }
}
