//! Drives the agent's real machine on made-up tasks, one step at a time, so that a crash can fall between any two.

use crate::node::{CARD_MIB, Gpus, Hardware, Holder, Record};
use crate::task::{Task, TaskId};
use crate::world::Common;
use berth_agent::fence::{Fence, Phase};
use berth_agent::ledger::{Ledger, Stop};
use berth_agent::machine::{AttemptStep, Machine, Seen, Step, TaskEnd};
use berth_agent::occupancy::{GpuVerdict, has_room};
use berth_agent::{Failure, StopCause};
use berth_model::{AllocationId, AttemptId, Outcome};
use berth_proto::v1::{self, cue::Stage, report};
use std::collections::VecDeque;
use std::time::Duration;

pub struct Worker {
    pub orders: VecDeque<v1::Start>,
    pub stop: Stop,
    pub lease: Duration,
    pub cue: v1::Cue,
    id: AllocationId,
    machine: Machine,
    record: Option<Record>,
    start: v1::Start,
    report: v1::AttemptEnded,
    retimed: Option<(AttemptId, Option<Duration>)>,
    was_unwatched: bool,
    has_said_prepared: bool,
    /// This is when the present step was first tried.
    step_began: Option<Duration>,
}

/// What a worker acts on.
pub struct Surroundings<'a> {
    pub ledger: &'a mut Ledger,
    pub gpus: &'a mut Gpus,
    pub hardware: &'a mut Hardware,
    pub common: &'a mut Common,
}

impl Surroundings<'_> {
    fn send(&mut self, report: report::Kind) {
        self.ledger.report(report, self.hardware.clock.read(self.common));
    }

    /// Says whether the task is gone, or never was.
    fn is_over(&mut self, id: TaskId, must_stop: bool) -> bool {
        let Some(task) = self.hardware.tasks.get_mut(&id) else { return true };
        if must_stop {
            task.stop(StopCause::Asked, self.common);
        }
        task.exit.is_some()
    }

    fn end_of(&self, id: TaskId) -> Option<TaskEnd> {
        self.hardware.tasks[&id].end()
    }
}

impl Worker {
    pub fn new(id: AllocationId, record: Option<Record>) -> Worker {
        Worker {
            orders: VecDeque::new(),
            stop: Stop::No,
            lease: Duration::ZERO,
            cue: v1::Cue::default(),
            id,
            machine: Machine::new(record.as_ref().map(|record| record.attempt)),
            record,
            start: v1::Start::default(),
            report: v1::AttemptEnded::default(),
            retimed: None,
            was_unwatched: false,
            has_said_prepared: false,
            step_began: None,
        }
    }

    pub fn retime(&mut self, attempt: AttemptId, timeout: Option<Duration>) {
        self.retimed = Some((attempt, timeout));
    }

    /// Says whether it goes on.
    pub fn step(&mut self, node: &mut Surroundings) -> bool {
        if *self.machine.step() == Step::Close {
            node.hardware.records.remove(&self.id);
            node.hardware.tasks.retain(|_, task| task.allocation != self.id);
            node.ledger.close(self.id);
            return false;
        }
        self.step_began.get_or_insert(node.common.now);
        if let Some(seen) = self.try_step(node) {
            node.common.tell(|| {
                format!("on {}, {} has done {:?}: {seen:?}", node.hardware.name, self.id, self.machine.step())
            });
            self.machine.advance(seen, self.stop);
            self.step_began = None;
        }
        true
    }

    fn run(&self) -> TaskId {
        TaskId::Run(self.start.attempt_id())
    }

    fn server(&self) -> TaskId {
        TaskId::Server(self.id)
    }

    fn is_cancelled(&self) -> bool {
        self.stop == Stop::Now
    }

    /// It gives `None` while the step has to wait.
    fn try_step(&mut self, node: &mut Surroundings) -> Option<Seen> {
        match self.machine.step().clone() {
            Step::AwaitOrder => match self.orders.pop_front() {
                Some(start) => {
                    self.start = start;
                    self.has_said_prepared = false;
                    return Some(Seen::Ordered((&self.start).into()));
                }
                None if self.stop == Stop::No => return None,
                None => {}
            },
            Step::AwaitEarlier(attempt) => {
                let tasks = [TaskId::Reset(attempt), TaskId::Run(attempt)];
                if !tasks.into_iter().all(|task| node.is_over(task, self.is_cancelled())) {
                    return None;
                }
            }
            Step::Survey => {
                let run = node.hardware.tasks.get(&self.run());
                if let Some(draft) = run.and_then(|run| run.draft.clone()) {
                    node.common.count("drafts reported");
                    self.report = draft;
                    return Some(Seen::Draft);
                }
                let has_server = node.hardware.tasks.contains_key(&self.server());
                let supports = self.record.as_ref().and_then(|record| record.supports);
                return Some(Seen::Found {
                    has_server,
                    has_run: run.is_some() || supports == Some(self.start.attempt_id()),
                });
            }
            Step::Attempt(step) => return self.try_attempt_step(step, node),
            Step::RestoreSettings | Step::KeepChanges if node.common.fault(30) => {
                return Some(Seen::Failed(Failure::declined()));
            }
            Step::RestoreSettings | Step::KeepChanges | Step::Close => {}
            Step::SaveDraft => {
                if let Some(run) = node.hardware.tasks.get_mut(&self.run()) {
                    run.draft = Some(self.report.clone());
                }
            }
            Step::Release | Step::ReleaseIdle => {
                let reset = self.record.as_ref().map(|record| TaskId::Reset(record.attempt));
                if !reset.into_iter().chain([self.server()]).all(|task| node.is_over(task, true)) {
                    return None;
                }
                node.gpus.release(self.id);
                self.record = None;
            }
            Step::Report { keeps_server } => {
                let report = v1::AttemptEnded { keeps_server, ..std::mem::take(&mut self.report) };
                node.hardware.reports.insert(self.start.attempt_id(), report.clone());
                node.send(report::Kind::AttemptEnded(report));
                if keeps_server {
                    node.hardware.tasks.remove(&self.run());
                }
            }
        }
        Some(Seen::Done)
    }

    fn try_attempt_step(&mut self, step: AttemptStep, node: &mut Surroundings) -> Option<Seen> {
        use AttemptStep::*;
        match step {
            Acquire | Admit | AwaitReady | RecheckServer | AwaitUser if self.is_cancelled() => {
                return Some(Seen::Failed(Failure::cancelled()));
            }
            Acquire => return Some(self.acquire(node).into()),
            Enter { .. } => {
                let is_same_boot = self.record.as_ref().unwrap().boot == node.hardware.boot;
                return Some(Seen::Entered { is_same_boot, can_start: !node.common.fault(60) });
            }
            Record => {
                let record = self.record.as_mut().unwrap();
                record.attempt = self.start.attempt_id();
                node.hardware.records.insert(self.id, record.clone());
            }
            Prepare { .. } if node.common.fault(60) => {
                return Some(Seen::Failed(Failure::new(Outcome::Failed, "no directory")));
            }
            Admit | Prepare { .. } | ApplySettings | AwaitUser => {}
            LaunchServer => {
                let is_service = self.start.work.as_ref().unwrap().run.is_none() && !self.start.is_support();
                return self.launch(self.server(), if is_service { self.timeout() } else { None }, node);
            }
            AwaitReady | RecheckServer => return self.await_ready(node),
            Reset => return self.reset(node),
            Gather { is_new } => return self.gather(is_new, node),
            Support => return self.await_cue(Stage::Finish, Failure::cancelled, node),
            AwaitServers => return self.await_cue(Stage::Run, Failure::declined, node),
            AdoptRun if self.start.is_support() => node.common.count("supports adopted"),
            AnnounceServer => {
                if self.start.is_support() {
                    let record = self.record.as_mut().unwrap();
                    record.supports = Some(self.start.attempt_id());
                    node.hardware.records.insert(self.id, record.clone());
                }
                let address = node.hardware.name.clone();
                node.send(report::Kind::ServerReady(v1::ServerReady { attempt: self.start.attempt, address }));
            }
            AwaitService => return self.see_through(self.server(), node).map(Seen::Ended),
            LaunchRun => {
                self.was_unwatched = false;
                return self.launch(self.run(), self.timeout(), node);
            }
            AdoptRun => {
                node.common.count("runs adopted");
                self.was_unwatched = node.is_over(self.run(), false);
            }
            AwaitRun => {
                if node.hardware.tasks.get(&self.server()).is_some_and(|server| server.exit.is_some()) {
                    node.is_over(self.run(), true);
                }
                return Some(Seen::RunEnded {
                    run: self.see_through(self.run(), node)?,
                    was_unwatched: self.was_unwatched,
                });
            }
            LookAtServer { .. } => return Some(node.end_of(self.server()).map_or(Seen::Done, Seen::Ended)),
            Conclude(result) => self.conclude(result, node),
        }
        Some(Seen::Done)
    }

    fn acquire(&mut self, node: &mut Surroundings) -> Result<(), Failure> {
        let gpus = &self.start.gpu_ids;
        let share_mib = self.start.gpu_share_mib;
        for gpu in gpus.iter().map(|gpu| *gpu as usize) {
            let held = node.gpus.holders[gpu].iter().map(|holder| holder.share_mib);
            if !has_room(held, share_mib, CARD_MIB)
                || node.gpus.look(gpu, node.hardware, node.common) != GpuVerdict::Free
            {
                return Err(Failure::declined());
            }
        }
        node.common.witness.check_no_stranger(node.hardware, gpus, node.common.now);
        for gpu in gpus {
            let holders = &mut node.gpus.holders[*gpu as usize];
            holders.push(Holder { allocation: self.id, share_mib, is_disowned: false });
            if holders.len() > 1 {
                node.common.count("shares placed beside others");
            }
        }
        self.record = Some(Record {
            boot: node.hardware.boot,
            attempt: self.start.attempt_id(),
            gpus: gpus.clone(),
            share_mib,
            supports: None,
        });
        Ok(())
    }

    fn is_cued(&self, stage: Stage) -> bool {
        self.cue.attempt == self.start.attempt && self.cue.stage() >= stage
    }

    fn gather(&mut self, is_new: bool, node: &mut Surroundings) -> Option<Seen> {
        let membership = self.start.membership.as_ref().unwrap();
        let must_reach = is_new && membership.is_across_nodes && membership.position > 0;
        if self.stop != Stop::No {
            return Some(Seen::Failed(Failure::declined()));
        }
        if !self.has_said_prepared && !self.is_cued(Stage::Met) && (!must_reach || self.is_cued(Stage::Reach)) {
            if must_reach && node.common.fault(30) {
                return Some(Seen::Failed(Failure::new(Outcome::Refused, "no route")));
            }
            self.has_said_prepared = true;
            node.common.witness.note_prepared(self.start.attempt);
            let host = node.hardware.name.clone();
            node.send(report::Kind::Prepared(v1::Prepared { attempt: self.start.attempt, host, ..Default::default() }));
        }
        self.is_cued(Stage::Start).then_some(Seen::Done)
    }

    fn await_cue(&self, stage: Stage, if_stopped: fn() -> Failure, node: &Surroundings) -> Option<Seen> {
        if let Some(end) = node.hardware.tasks.get(&self.server()).and_then(Task::end) {
            Some(Seen::Ended(end))
        } else if self.stop != Stop::No {
            Some(Seen::Failed(if_stopped()))
        } else {
            self.is_cued(stage).then_some(Seen::Done)
        }
    }

    fn timeout(&self) -> Option<Duration> {
        match self.retimed {
            Some((attempt, timeout)) if attempt == self.start.attempt_id() => timeout,
            _ => self.start.limits.unwrap().timeout_ms.map(Duration::from_millis),
        }
    }

    fn ready_timeout(&self) -> Duration {
        Duration::from_millis(self.start.limits.unwrap().ready_timeout_ms)
    }

    /// It waits for a lease that leaves the task time to run.
    fn launch(&self, id: TaskId, timeout: Option<Duration>, node: &mut Surroundings) -> Option<Seen> {
        if self.is_cancelled() {
            return Some(Seen::Failed(Failure::cancelled()));
        }
        let limits = self.start.limits.unwrap();
        let grace = Duration::from_millis(limits.stop_grace_ms);
        let fence = limits.requeue_after_ms.map(|period| Fence::new(self.lease, Duration::from_millis(period), grace));
        if fence.is_some_and(|fence| fence.phase(node.hardware.clock.read(node.common)) != Phase::Run) {
            return None;
        }
        if !matches!(id, TaskId::Reset(_)) {
            node.common.witness.check_first_launch(id);
        }
        if matches!(id, TaskId::Run(_)) {
            node.common.count("attempts run");
        }
        let task = Task::launch(id, &self.start, fence, timeout, node.common);
        if self.start.membership.is_some() {
            node.common.count("tasks of groups");
            node.common.witness.check_all_are_prepared(&task);
        }
        node.hardware.tasks.insert(id, task);
        Some(Seen::Done)
    }

    fn see_through(&self, id: TaskId, node: &mut Surroundings) -> Option<TaskEnd> {
        let task = node.hardware.tasks.get_mut(&id).unwrap();
        if std::mem::replace(&mut task.timeout, self.timeout()) != self.timeout() {
            node.common.count("timeouts changed");
        }
        node.is_over(id, self.is_cancelled());
        node.end_of(id)
    }

    fn await_ready(&self, node: &Surroundings) -> Option<Seen> {
        let now = node.common.now;
        if let Some(end) = node.end_of(self.server()) {
            Some(Seen::Ended(end))
        } else if now >= node.hardware.tasks[&self.server()].ready_at {
            Some(Seen::Done)
        } else if now >= self.step_began? + self.ready_timeout() {
            Some(Seen::Failed(Failure::new(Outcome::ServerNeverReady, "not ready")))
        } else {
            None
        }
    }

    fn reset(&self, node: &mut Surroundings) -> Option<Seen> {
        let id = TaskId::Reset(self.start.attempt_id());
        if !node.hardware.tasks.contains_key(&id)
            && let failed @ Seen::Failed(_) = self.launch(id, Some(self.ready_timeout()), node)?
        {
            return Some(failed);
        }
        node.is_over(id, self.is_cancelled());
        let reset = node.end_of(id)?;
        node.common.count("resets");
        node.hardware.tasks.remove(&id);
        Some(Seen::ResetEnded { reset, has_server_ended: node.is_over(self.server(), false) })
    }

    /// Its times are true times, which is what a leader makes of the nodes' own.
    fn timing(&self, node: &Surroundings) -> v1::Timing {
        let ends = [self.server(), self.run()].map(|id| node.hardware.tasks.get(&id)?.ended_at);
        v1::Timing {
            boot_id: format!("{}-{}", node.hardware.name, self.record.as_ref().map_or(u32::MAX, |record| record.boot)),
            ended_at_ms: ends.into_iter().flatten().min().unwrap_or(node.common.now).as_millis() as u64,
            ..Default::default()
        }
    }

    fn conclude(&mut self, result: Result<(), Failure>, node: &mut Surroundings) {
        let timing = self.start.membership.is_some().then(|| self.timing(node));
        let common = &mut *node.common;
        let failure = result.err().unwrap_or(Failure { outcome: Outcome::Succeeded, reason: None, exit_code: Some(0) });
        match failure.outcome {
            Outcome::Declined => common.count("declines"),
            Outcome::TimedOut => common.count("timeouts"),
            Outcome::ServerExitedEarly | Outcome::ServerNeverReady => common.count("servers that didn't start"),
            _ => {}
        }
        self.report = v1::AttemptEnded {
            attempt: self.start.attempt,
            allocation: self.start.allocation,
            reason: failure.reason.map(Into::into),
            exit_code: failure.exit_code,
            timing,
            ..Default::default()
        };
        self.report.set_outcome(failure.outcome.into());
    }
}
