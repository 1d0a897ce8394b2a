//! A supervisor and its processes while it has no `exit`, and its directory either way.

use crate::world::Common;
use berth_agent::fence::{Fence, Phase};
use berth_agent::machine::TaskEnd;
use berth_agent::{End, Exit, StopCause};
use berth_model::{AllocationId, AttemptId, PointId};
use berth_proto::v1;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskId {
    Run(AttemptId),
    Server(AllocationId),
    Reset(AttemptId),
}

/// Its times are true times.
pub struct Task {
    pub allocation: AllocationId,
    pub point: PointId,
    /// The attempt of its group's first member.
    pub group: u64,
    pub gpus: Vec<u32>,
    pub share_mib: Option<u64>,
    pub fence: Option<Fence>,
    pub timeout: Option<Duration>,
    pub started_at: Duration,
    /// Only a server becomes ready.
    pub ready_at: Duration,
    pub draft: Option<v1::AttemptEnded>,
    pub exit: Option<Exit>,
    pub ended_at: Option<Duration>,
    ends_at: Duration,
    status: i32,
    stopped: Option<StopCause>,
    /// Some processes ignore the signal to stop.
    is_stubborn: bool,
}

impl Task {
    pub fn launch(
        id: TaskId,
        start: &v1::Start,
        fence: Option<Fence>,
        timeout: Option<Duration>,
        common: &mut Common,
    ) -> Task {
        let life = match id {
            TaskId::Server(_) if common.one_in(4) => common.up_to(8),
            TaskId::Server(_) => Duration::MAX,
            TaskId::Run(_) if timeout.is_some() && common.one_in(12) => Duration::MAX,
            TaskId::Run(_) if common.one_in(3) => common.up_to(25),
            TaskId::Run(_) | TaskId::Reset(_) => common.up_to(2),
        };
        Task {
            allocation: start.allocation_id(),
            point: berth_model::JobId(start.job).point(start.point),
            group: start.attempt - start.membership.as_ref().map_or(0, |it| u64::from(it.position)),
            gpus: start.gpu_ids.clone(),
            share_mib: start.gpu_share_mib,
            fence,
            timeout,
            started_at: common.now,
            ready_at: if common.one_in(12) { Duration::MAX } else { common.now + common.up_to(2) },
            draft: None,
            exit: None,
            ended_at: None,
            ends_at: common.now.saturating_add(life),
            status: i32::from(matches!(id, TaskId::Server(_)) || common.one_in(8)),
            stopped: None,
            is_stubborn: common.one_in(2),
        }
    }

    pub fn stop(&mut self, cause: StopCause, common: &mut Common) {
        if self.stopped.is_none() && common.now < self.ends_at {
            let delay = if self.is_stubborn { common.second * 20 } else { common.up_to(1) / 4 };
            self.ends_at = self.ends_at.min(common.now + delay);
            self.stopped = Some(cause);
        }
    }

    /// It gives the exit at the moment that the task ends. `clock` is the node's.
    pub fn supervise(&mut self, clock: Duration, common: &mut Common) -> Option<&Exit> {
        if self.exit.is_some() {
            return None;
        }
        let phase = self.fence.map_or(Phase::Run, |fence| fence.phase(clock));
        if phase != Phase::Run {
            self.stop(StopCause::Fenced, common);
        } else if self.timeout.is_some_and(|timeout| common.now >= self.started_at + timeout) {
            self.stop(StopCause::Timeout, common);
        }
        if phase == Phase::Kill || common.now >= self.ends_at {
            let end = if self.stopped.is_some() { End::Killed(15) } else { End::Exited(self.status) };
            self.exit = Some(Exit { stopped: self.stopped, ..Exit::unseen(end, clock) });
            self.ended_at = Some(common.now);
        }
        self.exit.as_ref()
    }

    pub fn end(&self) -> Option<TaskEnd> {
        Some(TaskEnd { exit: self.exit.clone()?, last_lines: String::new(), timeout: self.timeout })
    }
}
