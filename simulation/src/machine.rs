//! A node: its disk, GPUs and supervisors, and an agent made of the real ledger and the real judge of busy GPUs.

use crate::controller::Controller;
use crate::network::{Connection, Down};
use crate::worker::Worker;
use crate::world::{Clock, Common};
use berth_agent::fence::{Fence, Phase};
use berth_agent::ledger::{Action, Ledger, Leftover};
use berth_agent::occupancy::{GpuProcess, GpuSample, GpuVerdict, Occupancy, Rules};
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{self, attempt_ended::Outcome, report};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const GPUS: usize = 2;

/// A supervisor and its processes while it has no `exit`, and its directory either way.
pub struct Task {
    pub allocation: u64,
    /// `None` for a server.
    pub point: Option<(u64, u32)>,
    pub gpus: Vec<u32>,
    pub fence: Option<Fence>,
    /// When it will end, and how. Some processes ignore the signal to stop.
    pub plan: (Duration, Outcome),
    pub is_stubborn: bool,
    pub exit: Option<Outcome>,
}

#[derive(Clone)]
pub struct Record {
    pub boot: u32,
    pub attempt: u64,
    pub gpus: Vec<u32>,
}

/// All that outlives an agent.
pub struct Hardware {
    pub name: String,
    pub boot: u32,
    pub clock: Clock,
    pub records: BTreeMap<u64, Record>,
    pub reports: BTreeMap<u64, v1::AttemptEnded>,
    /// By attempt or allocation, and whether it is a server.
    pub tasks: BTreeMap<(u64, bool), Task>,
    /// Until when a stranger is on each GPU.
    pub strangers: [Duration; GPUS],
}

/// The agent's view of the GPUs.
pub struct Gpus {
    /// The allocation, and whether the controller has disowned it.
    pub holders: [Option<(u64, bool)>; GPUS],
    occupancy: [Occupancy; GPUS],
    origin: Instant,
}

struct Agent {
    process: u32,
    ledger: Ledger,
    gpus: Gpus,
    workers: BTreeMap<u64, Worker>,
    link: Option<Link>,
}

struct Link {
    connection: usize,
    is_accepted: bool,
    told: Vec<Condition>,
    spoke: Duration,
    /// When the network last let anything through.
    heard: Duration,
}

pub struct Machine {
    pub hardware: Hardware,
    agent: Option<Agent>,
    /// Until then the agent is paused, or isn't started.
    held_up_until: Duration,
    cut_off_until: Duration,
    /// An admin has said that it is gone.
    pub is_switched_off: bool,
}

impl Task {
    pub fn stop(&mut self, cause: Outcome, common: &mut Common) {
        if matches!(self.plan.1, Outcome::Succeeded | Outcome::Failed) {
            let delay = if self.is_stubborn { common.second * 20 } else { common.up_to(1) / 4 };
            self.plan = (self.plan.0.min(common.now + delay), cause);
        }
    }
}

impl Gpus {
    pub fn look(&mut self, index: usize, hardware: &Hardware, common: &Common) -> GpuVerdict {
        let processes = (hardware.strangers[index] > common.now).then_some(GpuProcess { pid: 1, memory_mib: None });
        let sample = GpuSample { processes: processes.into_iter().collect(), ..Default::default() };
        let rules = Rules { threshold_mib: 1024, settle: common.second };
        self.occupancy[index].judge(Ok(sample), &rules, self.origin + hardware.clock.read(common))
    }

    fn conditions(&mut self, hardware: &Hardware, common: &Common) -> Vec<Condition> {
        let condition = |index: usize| {
            let is_free = self.holders[index]
                .map_or_else(|| self.look(index, hardware, common) == GpuVerdict::Free, |(_, disowned)| !disowned);
            Condition { kind: if is_free { Kind::Free } else { Kind::Busy }.into(), reason: String::new() }
        };
        (0..GPUS).map(condition).collect()
    }
}

fn status(name: &str, conditions: Vec<Condition>) -> v1::NodeStatus {
    let gpu = |index: u32| v1::GpuInfo { index, uuid: format!("{name}-{index}"), ..Default::default() };
    let gpus = (0..GPUS as u32).map(gpu).collect();
    let inventory = v1::Inventory { gpus, max_jobs: 8, ..Default::default() };
    v1::NodeStatus { inventory: Some(inventory), conditions, ..Default::default() }
}

impl Agent {
    fn start(hardware: &mut Hardware, common: &mut Common) -> Agent {
        let mut ledger = Ledger::new(hardware.reports.values().cloned().collect(), hardware.clock.read(common));
        let mut gpus = Gpus { holders: [None; GPUS], occupancy: Default::default(), origin: Instant::now() };
        hardware.records.retain(|id, record| ledger.recover(*id, record.attempt) != Leftover::Nothing);
        let adopt = |(id, record): (&u64, &Record)| (*id, Worker::adopt(*id, record.clone(), &mut gpus));
        let workers = hardware.records.iter().map(adopt).collect();
        Agent { process: common.random.u32(..), ledger, gpus, workers, link: None }
    }

    fn hang_up(&mut self, common: &mut Common) {
        if let Some(link) = self.link.take() {
            common.connections[link.connection].agent_has_left = true;
        }
    }

    fn dial(&mut self, hardware: &Hardware, controllers: &[Controller], common: &mut Common) {
        let number = common.random.usize(..controllers.len());
        let Some(term) = controllers[number].term() else { return };
        let (allocations, attempts) = self.ledger.begin_connection(hardware.clock.read(common));
        common.tell(|| format!("{} dials controller {number}, with {allocations:?} and {attempts:?}", hardware.name));
        let (mut connection, told) = (Connection::new(number, term), self.gpus.conditions(hardware, common));
        connection.up.push_back(report::Kind::Hello(v1::Hello {
            protocol: berth_proto::PROTOCOL_VERSION,
            name: hardware.name.clone(),
            instance: hardware.name.clone(),
            boot_id: format!("{}-{}", hardware.name, hardware.boot),
            status: Some(status(&hardware.name, told.clone())),
            allocations,
            attempts,
            process: self.process.to_string(),
        }));
        if common.fault(10) {
            connection.up_held_until = common.now + common.up_to(20);
        }
        self.link = Some(Link {
            connection: common.connections.len(),
            is_accepted: false,
            told,
            spoke: Duration::ZERO,
            heard: common.now,
        });
        common.connections.push(connection);
    }

    fn obey(&mut self, order: v1::order::Kind, hardware: &mut Hardware, common: &Common) {
        for action in self.ledger.obey(order, hardware.clock.read(common)) {
            match action {
                Action::Run(start) => self.workers.entry(start.allocation).or_default().orders.push_back(*start),
                Action::Stop(id, how) => self.workers.get_mut(&id).unwrap().stop = how,
                Action::Disown(id) => self
                    .gpus
                    .holders
                    .iter_mut()
                    .flatten()
                    .filter(|(holder, _)| *holder == id)
                    .for_each(|holder| holder.1 = true),
                Action::Extend(id, until) => {
                    self.workers.get_mut(&id).unwrap().lease = until;
                    let fences = hardware
                        .tasks
                        .values_mut()
                        .filter(|task| task.allocation == id)
                        .flat_map(|task| &mut task.fence);
                    fences.for_each(|fence| fence.extend(until));
                }
                Action::Retime(..) => {}
                Action::Forget(attempt) => _ = hardware.reports.remove(&attempt),
            }
        }
    }

    fn converse(&mut self, hardware: &mut Hardware, common: &mut Common) {
        let Some(mut link) = self.link.take() else { return };
        let id = link.connection;
        while common.now >= common.connections[id].down_held_until
            && !common.one_in(4)
            && let Some(message) = common.connections[id].down.pop_front()
        {
            let Down::Order(order) = message else {
                link.is_accepted = true;
                if common.fault(10) {
                    common.connections[id].up_held_until = common.now + common.up_to(20);
                }
                continue;
            };
            if common.fault(30) {
                common.connections[id].down.push_front(Down::Order(order.clone()));
            }
            common.tell(|| format!("{} hears {}", hardware.name, brief(&order)));
            self.obey(order.kind.unwrap(), hardware, common);
        }
        let (reports, conditions) = (
            link.is_accepted.then(|| self.ledger.take_unsent(hardware.clock.read(common))),
            self.gpus.conditions(hardware, common),
        );
        let connection = &mut common.connections[id];
        if let Some(reports) = reports {
            if conditions != link.told {
                link.told = conditions.clone();
                connection.up.push_back(report::Kind::Status(status(&hardware.name, conditions)));
            }
            connection.up.extend(reports);
            if common.now >= link.spoke {
                link.spoke = common.now + common.second;
                connection.up.push_back(report::Kind::Heartbeat(Default::default()));
            }
        }
        let is_clear = common.now >= connection.up_held_until.max(connection.down_held_until);
        if is_clear && connection.up.len() < 2 {
            link.heard = common.now;
        }
        let has_ended = connection.controller_has_left && connection.down.is_empty() && is_clear;
        let is_silent = common.now > link.heard + common.second * 4;
        self.link = Some(link);
        if has_ended || is_silent {
            self.hang_up(common);
        }
    }
}

fn brief(order: &v1::Order) -> String {
    match &order.kind {
        Some(v1::order::Kind::Start(start)) => {
            format!(
                "start {}.{} as {} in {} on {:?}",
                start.job, start.point, start.attempt, start.allocation, start.gpu_ids
            )
        }
        other => format!("{other:?}"),
    }
}

impl Machine {
    pub fn new(number: usize, common: &mut Common) -> Machine {
        let (records, reports, tasks, strangers) = Default::default();
        let hardware = Hardware {
            name: format!("n{number}"),
            boot: 0,
            clock: Clock::start(common),
            records,
            reports,
            tasks,
            strangers,
        };
        Machine {
            hardware,
            agent: None,
            held_up_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            is_switched_off: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        let Hardware { records, reports, tasks, .. } = &self.hardware;
        records.is_empty() && reports.is_empty() && tasks.values().all(|task| task.exit.is_some())
    }

    pub fn supervise(&mut self, common: &mut Common) {
        let (now, name) = (self.hardware.clock.read(common), &self.hardware.name);
        for ((id, _), task) in self.hardware.tasks.iter_mut().filter(|(_, task)| task.exit.is_none()) {
            let phase = task.fence.map_or(Phase::Run, |fence| fence.phase(now));
            if phase != Phase::Run && common.now < task.plan.0 {
                task.stop(Outcome::Fenced, common);
            }
            if phase == Phase::Kill || common.now >= task.plan.0 {
                task.exit = Some(task.plan.1);
                common.tell(|| format!("on {name}, {:?} as {id} ends: {:?}", task.point, task.plan.1));
                match task.plan.1 {
                    Outcome::Succeeded => common.witness.note_success(*id),
                    Outcome::Fenced => common.count("tasks stopped by their lease"),
                    _ => {}
                }
            }
        }
    }

    fn kill_agent(&mut self, common: &mut Common) {
        self.agent.take().iter_mut().for_each(|agent| agent.hang_up(common));
        self.held_up_until = common.now + common.up_to(6);
    }

    /// Nothing on the disk is synced, so any file may be gone.
    pub fn cut_power(&mut self, common: &mut Common) {
        common.tell(|| format!("{} loses power", self.hardware.name));
        common.count("reboots");
        self.kill_agent(common);
        let hardware = &mut self.hardware;
        (hardware.boot, hardware.clock) = (hardware.boot + 1, Clock::start(common));
        hardware.tasks.values_mut().for_each(|task| _ = task.exit.get_or_insert(Outcome::Rebooted));
        hardware.tasks.retain(|_, _| !common.one_in(3));
        hardware.records.retain(|_, _| !common.one_in(3));
        hardware.reports.retain(|_, _| !common.one_in(3));
    }

    pub fn strike(&mut self, common: &mut Common) {
        let (until, name) = (common.now + common.up_to(12), self.hardware.name.clone());
        let connection = self.agent.as_ref().and_then(|agent| agent.link.as_ref()).map(|link| link.connection);
        let (fault, direction) = (common.random.u32(..12), common.random.u32(..3));
        let what = match (fault, connection.map(|id| &mut common.connections[id])) {
            (0, _) => return self.cut_power(common),
            (1..=3, _) => {
                self.kill_agent(common);
                "agent crashes"
            }
            (4, _) => {
                self.held_up_until = until;
                "agent pauses"
            }
            (5..=8, Some(connection)) => {
                let (held, what) = if fault <= 6 { (until, "delays") } else { (Duration::MAX, "partitions") };
                connection.up_held_until =
                    connection.up_held_until.max(if direction != 0 { held } else { Duration::ZERO });
                connection.down_held_until =
                    connection.down_held_until.max(if direction != 1 { held } else { Duration::ZERO });
                self.cut_off_until = if fault > 6 { until } else { self.cut_off_until };
                what
            }
            _ => {
                self.hardware.strangers[common.random.usize(..GPUS)] = until;
                "strangers"
            }
        };
        common.count(what);
        common.tell(|| format!("{name}: {what}, until {until:?}"));
    }

    pub fn act(&mut self, common: &mut Common, controllers: &[Controller]) {
        if common.now < self.held_up_until || self.is_switched_off {
            return;
        }
        let hardware = &mut self.hardware;
        let agent = self.agent.get_or_insert_with(|| Agent::start(hardware, common));
        if agent.link.is_none() && common.now >= self.cut_off_until {
            agent.dial(hardware, controllers, common);
        }
        agent.converse(hardware, common);
        let Agent { workers, ledger, gpus, .. } = agent;
        workers.retain(|id, worker| common.one_in(4) || worker.step(*id, ledger, gpus, hardware, common));
    }
}
