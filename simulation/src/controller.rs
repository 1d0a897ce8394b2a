//! A controller: the real leader, and around it what the services and the housekeeping do.

use crate::network::Down;
use crate::store::{at_once, poll};
use crate::world::{Clock, Common};
use anyhow::Result;
use berth_controller::kv::Store;
use berth_controller::leader::{Command, Leader, Live, Now, Session};
use berth_controller::{Error, Move, Storage};
use berth_model::JobId;
use berth_proto::v1::{self, report};
use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};

pub struct Controller {
    number: usize,
    term: Option<Term>,
    paused_until: Duration,
}

type Answer = oneshot::Receiver<Result<(), Error>>;

enum Activity {
    Idle(Box<Leader>),
    Busy(Pin<Box<dyn Future<Output = Result<Box<Leader>>>>>),
}

struct Term {
    number: u64,
    clock: Clock,
    /// Each controller's wall clock is off by up to a year.
    wall_clock_ms: u64,
    storage: Arc<Storage>,
    activity: Option<Activity>,
    inbox: Vec<Command>,
    /// By connection.
    streams: BTreeMap<usize, Stream>,
    sessions: u64,
    /// What is under way, with the segments to delete if it succeeds.
    chore: Option<(Answer, BTreeSet<String>)>,
}

struct Stream {
    node: Arc<str>,
    session: u64,
    /// Until the agent has spoken again.
    hello: Option<v1::Hello>,
    orders: Option<mpsc::Receiver<Box<v1::Order>>>,
    heard: Duration,
}

impl Term {
    fn now(&self, common: &Common) -> Now {
        let since_election = self.clock.read(common);
        Now { since_election, unix_ms: self.wall_clock_ms + since_election.as_millis() as u64 }
    }

    fn receive(&mut self, id: usize, report: report::Kind, now: Duration) -> Option<Down> {
        let Some(stream) = self.streams.get_mut(&id) else {
            let report::Kind::Hello(hello) = report else { return None };
            self.sessions += 1;
            let node = hello.name.as_str().into();
            let session = self.sessions;
            self.streams.insert(id, Stream { node, session, hello: Some(hello), orders: None, heard: now });
            return Some(Down::Accepted);
        };
        stream.heard = now;
        if let Some(hello) = stream.hello.take() {
            let (orders, to_send) = mpsc::channel(64);
            stream.orders = Some(to_send);
            self.inbox.push(Command::Connect(
                hello.into(),
                Session { id: stream.session, orders },
                oneshot::channel().0,
            ));
        }
        if !matches!(report, report::Kind::Heartbeat(_)) {
            self.inbox.push(Command::Report {
                node: stream.node.clone(),
                session: stream.session,
                report: report.into(),
            });
        }
        None
    }

    fn serve_agents(&mut self, number: usize, common: &mut Common) {
        for id in 0..common.connections.len() {
            let connection = &common.connections[id];
            if (connection.controller, connection.term) != (number, self.number) || connection.controller_has_left {
                continue;
            }
            while common.now >= common.connections[id].up_held_until
                && !common.one_in(4)
                && let Some(report) = common.connections[id].up.pop_front()
            {
                if !matches!(report, report::Kind::Hello(_)) && common.fault(30) {
                    common.connections[id].up.push_front(report.clone());
                }
                let answer = self.receive(id, report, common.now);
                common.connections[id].down.extend(answer);
            }
            let (Some(stream), connection) = (self.streams.get_mut(&id), &mut common.connections[id]) else { continue };
            while let Some(order) = stream.orders.as_mut().and_then(|orders| orders.try_recv().ok()) {
                connection.down.push_back(Down::Order(order));
            }
            let has_ended =
                connection.agent_has_left && connection.up.is_empty() && common.now >= connection.up_held_until;
            let is_silent = common.now > stream.heard + common.second * 10;
            if has_ended || is_silent || stream.orders.as_ref().is_some_and(mpsc::Receiver::is_closed) {
                connection.controller_has_left = true;
                self.inbox.push(Command::Disconnect { node: stream.node.clone(), session: stream.session });
            }
        }
    }

    fn keep_house(&mut self, common: &mut Common) {
        let db = &self.storage.db;
        if let Some((answer, unused)) = &mut self.chore {
            if let Ok(answer) = answer.try_recv() {
                if answer.is_ok() {
                    // What isn't deleted now is found again.
                    let _ = at_once(db.objects.delete_all(std::mem::take(unused)));
                }
                self.chore = None;
            }
        } else if common.one_in(40) {
            let (reply, answer) = oneshot::channel();
            let chore = match Move::PREFIXES.get(common.random.usize(..=Move::PREFIXES.len())) {
                Some(prefix) => at_once(db.prepare_move(prefix, "", |_, _| false))
                    .ok()
                    .filter(|moved| !moved.is_empty())
                    .map(|moved| {
                        common.count("moves out of the store");
                        (Command::MoveOut(moved, reply), BTreeSet::new())
                    }),
                None => at_once(db.unused_segments()).ok().map(|unused| (Command::Confirm(reply), unused)),
            };
            if let Some((command, unused)) = chore {
                self.inbox.push(command);
                self.chore = Some((answer, unused));
            }
        }
    }

    fn lead(&mut self, common: &mut Common) -> Result<()> {
        let now = self.now(common);
        let is_due = |leader: &Leader| leader.next_deadline().is_some_and(|deadline| deadline <= now.since_election);
        let mut step = match self.activity.take().unwrap() {
            Activity::Busy(step) => step,
            Activity::Idle(mut leader) if !self.inbox.is_empty() || is_due(&leader) => {
                let commands = std::mem::take(&mut self.inbox);
                Box::pin(async move { leader.step(commands, now).await.map(|()| leader) })
            }
            idle => {
                self.activity = Some(idle);
                return Ok(());
            }
        };
        self.activity = Some(match (0..common.random.u32(1..6)).map(|_| poll(step.as_mut())).find(Poll::is_ready) {
            Some(Poll::Ready(leader)) => {
                Activity::Idle(leader.inspect(|leader| leader.scheduler().check_invariants())?)
            }
            _ => Activity::Busy(step),
        });
        Ok(())
    }
}

impl Controller {
    pub fn new(number: usize) -> Controller {
        Controller { number, term: None, paused_until: Duration::ZERO }
    }

    pub fn term(&self) -> Option<u64> {
        self.term.as_ref().map(|term| term.number)
    }

    pub fn leads(&self, common: &Common) -> bool {
        self.term() == Some(common.store.term()) && common.now >= self.paused_until
    }

    pub fn stand_for_election(&mut self, common: &mut Common) {
        if common.now < self.paused_until {
            return;
        }
        self.end_term(common);
        let storage = common.storage();
        let right_to_write = at_once(common.store.lead(&|_| {})).unwrap();
        let mut term = Term {
            number: common.store.term(),
            clock: Clock::start(common),
            wall_clock_ms: 1_800_000_000_000 + common.random.u64(..32_000_000_000),
            storage: storage.clone(),
            activity: None,
            inbox: Vec::new(),
            streams: BTreeMap::new(),
            sessions: 0,
            chore: None,
        };
        // A leader must also do without knowing a node's clock.
        let live = Arc::<Live>::default();
        for node in ["n0", "n1", "n2"] {
            live.note_clock(node, Duration::ZERO, Duration::ZERO, !common.one_in(3));
        }
        let load = Leader::load(storage, live, right_to_write, term.now(common));
        term.activity = Some(Activity::Busy(Box::pin(async { load.await.map(Box::new) })));
        common.tell(|| format!("controller {} is elected for term {}", self.number, term.number));
        common.count("elections");
        self.term = Some(term);
    }

    fn end_term(&mut self, common: &mut Common) {
        self.term = None;
        let own = common.connections.iter_mut().filter(|connection| connection.controller == self.number);
        for connection in own {
            connection.controller_has_left = true;
        }
    }

    pub fn strike(&mut self, common: &mut Common) {
        if common.one_in(2) {
            common.tell(|| format!("controller {} crashes", self.number));
            self.end_term(common);
        } else {
            self.paused_until = common.now + common.up_to(12);
            common.tell(|| format!("controller {} is paused until {:?}", self.number, self.paused_until));
        }
    }

    pub fn act(&mut self, common: &mut Common) {
        let Some(term) = self.term.as_mut().filter(|_| common.now >= self.paused_until) else { return };
        term.serve_agents(self.number, common);
        term.keep_house(common);
        // One that is deposed takes its time to notice.
        let notices = term.number != common.store.term() && common.one_in(if common.is_stormy { 200 } else { 10 });
        if let Err(error) = term.lead(common) {
            common.tell(|| format!("controller {} stops leading: {error:#}", self.number));
            self.end_term(common);
        } else if notices {
            self.end_term(common);
        }
    }

    /// Whether it took the call. `command` gets the storage, for what the services do beforehand.
    pub fn call(&mut self, command: impl FnOnce(&Storage) -> Option<Command>) -> bool {
        let Some(term) = &mut self.term else { return false };
        command(&term.storage).map(|command| term.inbox.push(command)).is_some()
    }

    pub fn waits(&self, jobs: Vec<JobId>) -> Vec<String> {
        let Some(Activity::Idle(leader)) = self.term.as_ref().and_then(|term| term.activity.as_ref()) else {
            return Vec::new();
        };
        jobs.into_iter()
            .filter_map(|job| Some(format!("job {job}: {}", leader.why_waiting(job.into(), &mut Default::default())?)))
            .collect()
    }
}
