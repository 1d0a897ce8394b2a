//! Stands in for an allocation's task in the agent, one write at a time, so that a crash can fall between any two.

use crate::machine::{Gpus, Hardware, Record, Task};
use crate::world::Common;
use berth_agent::fence::{Fence, Phase};
use berth_agent::ledger::{Ledger, Stop};
use berth_agent::occupancy::GpuVerdict;
use berth_proto::v1::{self, attempt_ended::Outcome, report};
use std::collections::VecDeque;
use std::time::Duration;

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Attempt(Box<v1::Start>),
    /// With the report to store afterwards, if there is one.
    Release(Option<v1::AttemptEnded>),
    Store(v1::AttemptEnded),
    Send(v1::AttemptEnded),
    Close,
}

#[derive(Default)]
pub struct Worker {
    pub orders: VecDeque<v1::Start>,
    pub stop: Stop,
    pub lease: Duration,
    holding: Option<Record>,
    stage: Stage,
}

impl Worker {
    pub fn adopt(id: u64, record: Record, gpus: &mut Gpus) -> Worker {
        record.gpus.iter().for_each(|gpu| _ = gpus.holders[*gpu as usize].get_or_insert((id, false)));
        Worker { holding: Some(record), ..Default::default() }
    }

    /// Whether it goes on.
    pub fn step(
        &mut self,
        id: u64,
        ledger: &mut Ledger,
        gpus: &mut Gpus,
        hardware: &mut Hardware,
        common: &mut Common,
    ) -> bool {
        let mut runs = hardware
            .tasks
            .values_mut()
            .filter(|task| task.allocation == id && task.point.is_some() && task.exit.is_none());
        let is_running =
            runs.next().map(|run| (self.stop == Stop::Now).then(|| run.stop(Outcome::Cancelled, common))).is_some();
        self.stage = match std::mem::take(&mut self.stage) {
            stage if is_running => stage,
            Stage::Idle => match self.orders.pop_front() {
                Some(start) => Stage::Attempt(start.into()),
                None if self.stop != Stop::No => Stage::Release(None),
                None => Stage::Idle,
            },
            Stage::Attempt(start) => match self.attempt(&start, gpus, hardware, common) {
                None => Stage::Attempt(start),
                Some(outcome) => self.conclude(&start, outcome, hardware, common),
            },
            Stage::Release(report) => {
                match hardware.tasks.get_mut(&(id, true)).filter(|server| server.exit.is_none()) {
                    Some(server) => {
                        server.stop(Outcome::Cancelled, common);
                        Stage::Release(report)
                    }
                    None => {
                        gpus.holders.iter_mut().for_each(|holder| _ = holder.take_if(|(holder, _)| *holder == id));
                        report.map_or(Stage::Close, Stage::Store)
                    }
                }
            }
            Stage::Store(report) => {
                hardware.reports.insert(report.attempt, report.clone());
                Stage::Send(report)
            }
            Stage::Send(report) => {
                common.tell(|| format!("{} reports {} as {:?}", hardware.name, report.attempt, report.outcome()));
                let next = if report.keeps_server { Stage::Idle } else { Stage::Close };
                hardware.tasks.retain(|key, _| *key != (report.attempt, false) || !report.keeps_server);
                ledger.report(report::Kind::AttemptEnded(report), hardware.clock.read(common));
                next
            }
            Stage::Close => {
                hardware.records.remove(&id);
                hardware.tasks.retain(|_, task| task.allocation != id);
                ledger.close(id);
                return false;
            }
        };
        true
    }

    fn conclude(&self, start: &v1::Start, outcome: Outcome, hardware: &Hardware, common: &mut Common) -> Stage {
        if outcome == Outcome::Declined {
            common.count("declines");
        }
        let has_server = hardware.tasks.get(&(start.allocation, true)).is_some_and(|server| server.exit.is_none());
        let keeps_server =
            has_server && self.stop == Stop::No && matches!(outcome, Outcome::Succeeded | Outcome::Failed);
        let report = v1::AttemptEnded {
            attempt: start.attempt,
            allocation: start.allocation,
            outcome: outcome.into(),
            keeps_server,
            ..Default::default()
        };
        if keeps_server { Stage::Store(report) } else { Stage::Release(Some(report)) }
    }

    /// Takes one step, and gives the outcome after the last.
    fn attempt(
        &mut self,
        start: &v1::Start,
        gpus: &mut Gpus,
        hardware: &mut Hardware,
        common: &mut Common,
    ) -> Option<Outcome> {
        let (id, is_first) = (start.allocation, start.attempt == start.allocation);
        if let Some(run) = hardware.tasks.get(&(start.attempt, false)).filter(|_| self.holding.is_some()) {
            return run.exit;
        }
        let Some(holding) = &mut self.holding else {
            let mut is_free = |gpu: &u32| {
                gpus.holders[*gpu as usize].is_none() && gpus.look(*gpu as usize, hardware, common) == GpuVerdict::Free
            };
            if !is_first || !start.gpu_ids.iter().all(&mut is_free) {
                return Some(Outcome::Declined);
            }
            common.witness.check_no_stranger(hardware, &start.gpu_ids, common.now);
            start.gpu_ids.iter().for_each(|gpu| gpus.holders[*gpu as usize] = Some((id, false)));
            self.holding = Some(Record { boot: hardware.boot, attempt: 0, gpus: start.gpu_ids.clone() });
            return None;
        };
        if holding.boot != hardware.boot {
            return Some(Outcome::Rebooted);
        } else if std::mem::replace(&mut holding.attempt, start.attempt) != start.attempt {
            hardware.records.insert(id, holding.clone());
            return None;
        } else if self.stop == Stop::Now {
            return Some(Outcome::Cancelled);
        }
        let wants_server = start.work.as_ref().is_some_and(|work| work.server.is_some());
        let is_server = match hardware.tasks.get(&(id, true)).map(|server| server.exit) {
            None if wants_server && is_first => true,
            None if wants_server => return Some(Outcome::Declined),
            Some(Some(_)) => return Some(Outcome::Declined),
            _ => false,
        };
        let limits = start.limits.unwrap();
        let grace = Duration::from_millis(limits.stop_grace_ms);
        let fence = limits.requeue_after_ms.map(|period| Fence::new(self.lease, Duration::from_millis(period), grace));
        if fence.is_some_and(|fence| fence.phase(hardware.clock.read(common)) != Phase::Run) {
            return None;
        }
        let duration = if common.one_in(3) { common.up_to(25) } else { common.up_to(2) };
        let outcome = if common.one_in(8) { Outcome::Failed } else { Outcome::Succeeded };
        let task = Task {
            allocation: id,
            point: (!is_server).then_some((start.job, start.point)),
            gpus: start.gpu_ids.clone(),
            fence,
            plan: if is_server { (Duration::MAX, Outcome::Failed) } else { (common.now + duration, outcome) },
            is_stubborn: common.one_in(2),
            exit: None,
        };
        common.tell(|| format!("on {}, {:?} as {} is launched", hardware.name, task.point, start.attempt));
        if !is_server {
            common.count("attempts run");
            common.witness.check_first_launch(start.attempt);
        }
        hardware.tasks.insert((start.attempt, is_server), task);
        None
    }
}
