//! A node: its disk, GPUs and supervisors, and an agent made of the real ledger, machines and judge of busy GPUs.

use crate::controller::Controller;
use crate::network::{Connection, Down};
use crate::task::{Task, TaskId};
use crate::worker::{Surroundings, Worker};
use crate::world::{Clock, Common};
use berth_agent::{End, Exit, StopCause};
use berth_model::{AllocationId, AttemptId};

use berth_agent::ledger::{Action, Ledger, Leftover};
use berth_agent::occupancy::{GpuProcess, GpuSample, GpuVerdict, Occupancy, Rules};
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{self, report};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const GPUS: usize = 2;
pub const CARD_MIB: u64 = 12 << 10;

#[derive(Clone)]
pub struct Record {
    pub boot: u32,
    pub attempt: AttemptId,
    pub gpus: Vec<u32>,
    pub share_mib: Option<u64>,
    /// The attempt whose run it has begun to support.
    pub supports: Option<AttemptId>,
}

/// All that outlives an agent.
pub struct Hardware {
    pub name: String,
    pub boot: u32,
    pub clock: Clock,
    pub records: BTreeMap<AllocationId, Record>,
    pub reports: BTreeMap<AttemptId, v1::AttemptEnded>,
    pub tasks: BTreeMap<TaskId, Task>,
    /// Until when a stranger is on each GPU.
    pub strangers: [Duration; GPUS],
}

#[derive(Clone, Copy)]
pub struct Holder {
    pub allocation: AllocationId,
    pub share_mib: Option<u64>,
    pub is_disowned: bool,
}

/// The agent's view of the GPUs.
pub struct Gpus {
    pub holders: [Vec<Holder>; GPUS],
    occupancy: [Occupancy; GPUS],
    origin: Instant,
}

struct Agent {
    process: u32,
    ledger: Ledger,
    gpus: Gpus,
    workers: BTreeMap<AllocationId, Worker>,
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

pub struct Node {
    pub hardware: Hardware,
    agent: Option<Agent>,
    /// Until then the agent is paused, or isn't started.
    held_up_until: Duration,
    cut_off_until: Duration,
    /// An admin has said that it is gone.
    pub is_switched_off: bool,
}

impl Gpus {
    pub fn release(&mut self, allocation: AllocationId) {
        for holders in &mut self.holders {
            holders.retain(|holder| holder.allocation != allocation);
        }
    }

    pub fn look(&mut self, index: usize, hardware: &Hardware, common: &Common) -> GpuVerdict {
        let processes = (hardware.strangers[index] > common.now).then_some(GpuProcess { pid: 1, ..Default::default() });
        let sample = GpuSample { processes: processes.into_iter().collect(), ..Default::default() };
        let rules = Rules { threshold_mib: 1024, settle: common.second };
        self.occupancy[index].judge(Ok(sample), &rules, self.origin + hardware.clock.read(common))
    }

    fn conditions(&mut self, hardware: &Hardware, common: &Common) -> Vec<Condition> {
        let condition = |index: usize| {
            let holders = &self.holders[index];
            let is_free = holders.iter().all(|holder| !holder.is_disowned)
                && (holders.iter().any(|holder| holder.share_mib.is_none())
                    || self.look(index, hardware, common) == GpuVerdict::Free);
            Condition { kind: if is_free { Kind::Free } else { Kind::Busy }.into(), ..Default::default() }
        };
        (0..GPUS).map(condition).collect()
    }
}

fn status(name: &str, conditions: Vec<Condition>) -> v1::NodeStatus {
    let gpu = |index: u32| v1::GpuInfo {
        index,
        uuid: format!("{name}-{index}"),
        memory_total_mib: Some(CARD_MIB),
        shareable_mib: Some(CARD_MIB),
        ..Default::default()
    };
    let gpus = (0..GPUS as u32).map(gpu).collect();
    let inventory = v1::Inventory { gpus, max_jobs: 8, ..Default::default() };
    v1::NodeStatus { inventory: Some(inventory), conditions, ..Default::default() }
}

impl Agent {
    fn start(hardware: &mut Hardware, common: &mut Common) -> Agent {
        let mut ledger = Ledger::new(hardware.reports.values().cloned().collect(), hardware.clock.read(common));
        let mut gpus = Gpus { holders: Default::default(), occupancy: Default::default(), origin: Instant::now() };
        hardware.records.retain(|id, record| ledger.recover(*id, record.attempt) != Leftover::Nothing);
        let mut workers = BTreeMap::new();
        for (id, record) in &hardware.records {
            for gpu in &record.gpus {
                gpus.holders[*gpu as usize].push(Holder {
                    allocation: *id,
                    share_mib: record.share_mib,
                    is_disowned: false,
                });
            }
            workers.insert(*id, Worker::new(*id, Some(record.clone())));
        }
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
        let hello = self.ledger.begin_connection(hardware.clock.read(common));
        common.tell(|| {
            format!(
                "{} dials controller {number}, with {:?} and {:?}",
                hardware.name, hello.allocations, hello.attempts
            )
        });
        let mut connection = Connection::new(number, term);
        let told = self.gpus.conditions(hardware, common);
        connection.up.push_back(report::Kind::Hello(v1::Hello {
            name: hardware.name.clone(),
            instance: hardware.name.clone(),
            boot_id: format!("{}-{}", hardware.name, hardware.boot),
            status: Some(status(&hardware.name, told.clone())),
            process: self.process.to_string(),
            ..hello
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
                Action::Run(start) => {
                    let id = start.allocation_id();
                    self.workers.entry(id).or_insert_with(|| Worker::new(id, None)).orders.push_back(*start);
                }
                Action::Stop(id, how) => self.workers.get_mut(&id).unwrap().stop = how,
                Action::Cue(id, cue) => self.workers.get_mut(&id).unwrap().cue = cue,
                Action::Disown(id) => {
                    for holder in self.gpus.holders.iter_mut().flatten() {
                        holder.is_disowned |= holder.allocation == id;
                    }
                }
                Action::Extend(id, until) => {
                    self.workers.get_mut(&id).unwrap().lease = until;
                    let fences = hardware
                        .tasks
                        .values_mut()
                        .filter(|task| task.allocation == id)
                        .flat_map(|task| &mut task.fence);
                    for fence in fences {
                        fence.extend(until);
                    }
                }
                Action::Retime { allocation, attempt, timeout } => {
                    self.workers.get_mut(&allocation).unwrap().retime(attempt, timeout)
                }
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
        let reports = link.is_accepted.then(|| self.ledger.take_unsent(hardware.clock.read(common)));
        let conditions = self.gpus.conditions(hardware, common);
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

impl Node {
    pub fn new(number: usize, common: &mut Common) -> Node {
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
        Node {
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
        let clock = self.hardware.clock.read(common);
        for (id, task) in &mut self.hardware.tasks {
            let is_warmup = task.point.is_warmup();
            let Some(exit) = task.supervise(clock, common) else { continue };
            common.tell(|| format!("on {}, {id:?} ends: {:?}, {:?}", self.hardware.name, exit.end, exit.stopped));
            match (id, exit.stopped) {
                (TaskId::Run(attempt), None) if exit.end == End::Exited(0) => {
                    common.witness.note_success(*attempt, common.now)
                }
                // A timeout is the usual end of a warm-up.
                (TaskId::Run(attempt), Some(StopCause::Timeout)) if is_warmup => {
                    common.witness.note_end_of_warmup(*attempt)
                }
                (TaskId::Server(allocation), None) => {
                    common.count("servers that died");
                    common.witness.note_death(*allocation, common.now);
                }
                (_, Some(StopCause::Fenced)) => common.count("tasks stopped by their lease"),
                _ => {}
            }
        }
    }

    fn kill_agent(&mut self, common: &mut Common) {
        if let Some(mut agent) = self.agent.take() {
            agent.hang_up(common);
        }
        self.held_up_until = common.now + common.up_to(6);
    }

    /// Nothing on the disk is synced, so any file may be gone.
    pub fn cut_power(&mut self, common: &mut Common) {
        common.tell(|| format!("{} loses power", self.hardware.name));
        common.count("reboots");
        self.kill_agent(common);
        let hardware = &mut self.hardware;
        hardware.boot += 1;
        hardware.clock = Clock::start(common);
        for task in hardware.tasks.values_mut() {
            task.exit.get_or_insert(Exit::unseen(End::Rebooted, Duration::ZERO));
        }
        hardware.tasks.retain(|_, _| !common.one_in(3));
        hardware.records.retain(|_, _| !common.one_in(3));
        hardware.reports.retain(|_, _| !common.one_in(3));
    }

    pub fn strike(&mut self, common: &mut Common) {
        let until = common.now + common.up_to(12);
        let name = self.hardware.name.clone();
        let connection = self.agent.as_ref().and_then(|agent| agent.link.as_ref()).map(|link| link.connection);
        let fault = common.random.u32(..12);
        let direction = common.random.u32(..3);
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
        let mut node = Surroundings { ledger, gpus, hardware, common };
        workers.retain(|_, worker| (0..node.common.random.u32(..6)).all(|_| worker.step(&mut node)));
    }
}
