//! Time, faults, and whose turn it is. First faults rain down; then they stop, and all work must finish.

use crate::Tally;
use crate::clients::Clients;
use crate::controller::Controller;
use crate::network::Connection;
use crate::node::Node;
use crate::objects::FailingObjects;
use crate::promises::Witness;
use crate::store::SimulatedStore;
use berth_controller::{Database, Keys, Objects, Storage};
use std::sync::Arc;
use std::time::Duration;

const STORMY_TICKS: u32 = 800;
const CALM_TICKS: u32 = 20_000;

/// What every part of the world may use.
pub struct Common {
    pub random: fastrand::Rng,
    /// The true time, which no part of Berth sees.
    pub now: Duration,
    /// One second, or many, so that long leases meet long outages.
    pub second: Duration,
    pub is_stormy: bool,
    pub connections: Vec<Connection>,
    pub witness: Witness,
    pub store: Arc<SimulatedStore>,
    objects: Arc<FailingObjects>,
    keys: Arc<Keys>,
    tally: Tally,
    tells_story: bool,
}

/// Runs up to 0.9% fast or slow.
#[derive(Clone, Copy)]
pub struct Clock {
    start: Duration,
    pace: f64,
}

impl Clock {
    pub fn start(common: &mut Common) -> Clock {
        Clock { start: common.now, pace: [0.991, 1.0, 1.009][common.random.usize(..3)] }
    }

    pub fn read(&self, common: &Common) -> Duration {
        (common.now - self.start).mul_f64(self.pace)
    }
}

impl Common {
    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    pub fn fault(&mut self, times: u32) -> bool {
        self.is_stormy && self.one_in(times)
    }

    pub fn up_to(&mut self, seconds: u32) -> Duration {
        (self.second * seconds).mul_f64(self.random.f64())
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn tell(&self, what: impl FnOnce() -> String) {
        if self.tells_story {
            println!("{:>9.3}  {}", self.now.as_secs_f64(), what());
        }
    }

    /// With empty caches, as a controller has when it starts.
    pub fn storage(&self) -> Arc<Storage> {
        Arc::new(Storage::new(
            Database::new(self.store.clone(), Objects::without_timers(self.objects.clone()), true),
            self.keys.clone(),
        ))
    }
}

/// Two stories that differ anywhere are all but sure to end differently.
#[derive(Debug, PartialEq)]
pub struct Ending {
    pub tally: Tally,
    time: Duration,
    random: fastrand::Rng,
}

pub struct World {
    common: Common,
    controllers: Vec<Controller>,
    nodes: Vec<Node>,
    clients: Clients,
    /// One tick in this many brings a fault.
    quiet: u32,
}

/// Blobs are named, and so ordered, by the secret. A random one would give a seed several stories.
pub fn fixed_keys() -> Arc<Keys> {
    let generated = Keys::generate().unwrap().file_contents().unwrap();
    let mut file: serde_json::Value = serde_json::from_slice(&generated).unwrap();
    file["secret"] = "simulation".into();
    Arc::new(Keys::parse(file.to_string().as_bytes(), "the simulation's key file".as_ref()).unwrap())
}

impl World {
    pub fn new(seed: u64, keys: Arc<Keys>, tells_story: bool) -> World {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut common = Common {
            store: Arc::new(SimulatedStore::new(random.fork())),
            objects: Arc::new(FailingObjects::new(random.fork())),
            second: Duration::from_secs([1, 1, 100][random.usize(..3)]),
            random,
            now: Duration::ZERO,
            is_stormy: true,
            connections: Vec::new(),
            witness: Witness::default(),

            keys,
            tally: Tally::new(),
            tells_story,
        };
        let nodes = (0..common.random.usize(2..=3)).map(|number| Node::new(number, &mut common)).collect();
        let quiet = [8, 25, 60][common.random.usize(..3)];
        World { controllers: (0..3).map(Controller::new).collect(), nodes, clients: Clients::default(), quiet, common }
    }

    pub fn run(mut self) -> Ending {
        for _ in 0..STORMY_TICKS {
            self.tick();
        }
        self.common.is_stormy = false;
        self.common.store.calm_down();
        self.common.objects.calm_down();
        self.common.tell(|| "the faults stop".to_owned());
        for _ in 0..CALM_TICKS {
            self.tick();
            if self.clients.are_done() && !self.common.store.has_live_jobs() && self.nodes.iter().all(Node::is_idle) {
                self.common.witness.check_the_end(&self.common.storage().db);
                self.common.tally.extend(self.common.store.tally());
                self.common.tally.insert("failures of the object store", self.common.objects.failures());
                return Ending { tally: self.common.tally, time: self.common.now, random: self.common.random };
            }
        }
        let stuck: Vec<String> =
            self.controllers.iter().flat_map(|controller| controller.waits(self.common.witness.jobs())).collect();
        panic!("the faults have stopped, but the work doesn't finish: {stuck:?}");
    }

    fn tick(&mut self) {
        let common = &mut self.common;
        let pause = common.up_to(1) / 12;
        common.now += pause;
        // Supervisors go first: `requeue_after` assumes that they get to run.
        for node in &mut self.nodes {
            node.supervise(common);
        }
        if common.fault(self.quiet) {
            self.strike();
        }
        let common = &mut self.common;
        common.store.tick();
        let is_led = self.controllers.iter().any(|controller| controller.leads(common));
        if (!is_led && common.one_in(10)) || common.fault(self.quiet * 12) {
            self.controllers[common.random.usize(..3)].stand_for_election(common);
        }
        for controller in &mut self.controllers {
            controller.act(common);
            common.witness.check_writes(common.store.take_writes());
        }
        for node in &mut self.nodes {
            node.act(common, &self.controllers);
        }
        self.clients.act(common, &mut self.controllers, &mut self.nodes);
        common.witness.check_tasks(&self.nodes);
    }

    fn strike(&mut self) {
        let common = &mut self.common;
        match common.random.u32(..10) {
            0..=2 => self.controllers[common.random.usize(..3)].strike(common),
            _ => {
                let chosen = common.random.usize(..self.nodes.len());
                self.nodes[chosen].strike(common)
            }
        }
    }
}

/// About one seed in 25,000 comes upon this.
#[test]
fn a_deposed_leader_does_not_take_up_a_job_of_its_successor() {
    use crate::store::at_once;
    use berth_controller::leader::submission::{prepare, prepare_retry};
    use berth_controller::leader::{Command, Leader, Now};
    use berth_controller::{Role, kv::Store};
    use berth_model::JobId;
    use berth_proto::v1;
    use tokio::sync::oneshot::channel;

    let common = World::new(0, fixed_keys(), false).common;
    common.store.calm_down();
    common.objects.calm_down();
    let now = Now { since_election: Duration::ZERO, unix_ms: 1 };
    let elect = || {
        at_once(Leader::load(common.storage(), Arc::default(), at_once(common.store.lead(&|_| {})).unwrap(), now))
            .unwrap()
    };
    let submit = |key: &str, job_json: &str| {
        let request = v1::SubmitRequest {
            key: key.into(),
            job_json: job_json.into(),
            allow_unplaceable: true,
            ..Default::default()
        };
        Command::Submit(at_once(prepare(&common.storage(), request, &Role::Admin)).unwrap().into(), channel().0)
    };
    let mut deposed = elect();
    let mut successor = elect();
    at_once(successor.step(vec![submit("request 1", r#"{"run": "x", "sweep": {"n": ["1", "2"]}}"#)], now)).unwrap();
    let retry = at_once(prepare_retry(&common.storage(), Role::Admin, JobId(1).into(), "b".into()));
    let retry = Command::Retry(retry.unwrap().into(), channel().0);
    assert!(at_once(deposed.step(vec![retry], now)).is_err());
    assert_eq!(deposed.scheduler().pending_points(JobId(1)), 0);
}
