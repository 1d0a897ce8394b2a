//! The parts of an attempt. Each is run by one agent, with GPUs, ports, logs and outputs of its own.

use crate::text::{shorten, shorten_lines};
use crate::{Charge, Explanation, Metric, NodeName, Outcome, Site, Telemetry};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};

const PATH_BYTES: usize = 4 << 10;
const NAME_BYTES: usize = 512;
/// In an attempt of many members, the later ones' texts are cut to this.
const BRIEF_BYTES: usize = 256;
const DETAILED_MEMBERS: usize = 4;

/// An attempt's members. There is always a first, whose metrics are the attempt's.
#[derive(Clone, Debug, PartialEq)]
pub struct Members(Vec<Member>);

/// The part of an attempt that is on one of its `nodes`, or that is one copy of one of its `servers`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub node: NodeName,
    pub grants: Vec<Grant>,
    pub gpu_model: String,
    /// An exclusive job keeps others from all of the node's GPUs, and is charged for this many.
    pub node_gpus: Option<u32>,
    /// Those of which something is known.
    pub tasks: Vec<Task>,
    pub outputs: Outputs,
    /// Whether its readings over time go to the object store.
    pub has_history: bool,
    /// Whether its outputs hold a checkpoint. It is absent until it has ended, and if it never had that directory.
    pub has_checkpoint: Option<bool>,
    /// Its name among `servers`.
    pub server: Option<String>,
    /// Whether it only serves the first member's run, and has none of its own.
    pub is_support: bool,
    /// In a group, it has one from when it is prepared until the attempt ends.
    pub endpoint: Option<Box<Endpoint>>,
    /// In a group, it has one from its own end until the attempt's.
    pub end: Option<Box<MemberEnd>>,
}

/// Where the other members find one.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub host: String,
    pub master_port: u32,
    /// The one that its server is to listen on.
    pub port: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MemberEnd {
    pub outcome: Outcome,
    pub reason: Option<Explanation>,
    pub exit_code: Option<i32>,
    /// Whether its server still holds its GPUs.
    pub keeps_server: bool,
    pub finished_at_ms: u64,
    pub metrics: Vec<Metric>,
    pub telemetry: Option<Telemetry>,
    /// Of its whole run, whatever `measure` says.
    pub run_energy_j: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    /// The index on its node.
    pub gpu: u32,
    pub share: Share,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Whole,
    Part { mib: u64, card_mib: u64 },
}

/// Each task is one command under its own supervisor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskName {
    #[default]
    Run,
    Server,
    Reset,
    Exec,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub name: TaskName,
    /// A server has its `host:port` here once it is ready.
    pub address: Option<String>,
    /// The length of its log, once it has ended.
    pub log_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outputs {
    /// The path on the node.
    pub directory: Option<String>,
    /// Whether the directory goes to the object store.
    pub is_shipped: bool,
    /// What of it is only on the node, and why.
    pub left_out: Vec<String>,
}

impl Members {
    pub fn one(member: Member) -> Members {
        Members(vec![member])
    }

    /// Gives `None` if there is no member.
    pub fn new(members: Vec<Member>) -> Option<Members> {
        (!members.is_empty()).then_some(Members(members))
    }

    pub fn first(&self) -> &Member {
        &self.0[0]
    }

    /// Gives the rank of each member's node. Nodes count from 0, in the order of their first members.
    pub fn ranks(&self) -> Vec<u32> {
        let mut by_node = BTreeMap::new();
        let mut rank_of = |node| {
            let next = by_node.len() as u32;
            *by_node.entry(node).or_insert(next)
        };
        self.iter().map(|member| rank_of(&member.node)).collect()
    }

    /// Gives the first member on each node, in the order of their ranks.
    pub fn one_on_each_node(&self) -> impl Iterator<Item = &Member> {
        let mut seen = BTreeSet::new();
        self.iter().filter(move |member| seen.insert(&member.node))
    }

    /// Whether they start in two phases, and are told of each other.
    pub fn is_group(&self) -> bool {
        self.len() > 1 || self.first().server.is_some()
    }

    pub(crate) fn charge(&self) -> Charge {
        let granted = self.iter().flat_map(|member| &member.grants).map(|grant| grant.charge()).sum::<Charge>();
        granted.max(Charge::whole(self.one_on_each_node().filter_map(|member| member.node_gpus).sum()))
    }

    pub(crate) fn bound(&mut self) {
        let mut reasons = 0;
        for (position, member) in self.iter_mut().enumerate() {
            let is_detailed = position < DETAILED_MEMBERS;
            let Outputs { directory, left_out, .. } = &mut member.outputs;
            shorten_lines(left_out, |line| line, |more| more);
            if !is_detailed {
                left_out.truncate(1);
                left_out.iter_mut().for_each(|line| shorten(line, BRIEF_BYTES));
            }
            if let Some(directory) = directory {
                shorten(directory, if is_detailed { PATH_BYTES } else { NAME_BYTES });
            }
            for text in member.tasks.iter_mut().flat_map(|task| &mut task.address).chain([&mut member.gpu_model]) {
                shorten(text, NAME_BYTES);
            }
            let Some(end) = &mut member.end else { continue };
            Metric::bound_all(&mut end.metrics);
            if let Some(reason) = &mut end.reason {
                reason.bound();
                reasons += usize::from(end.outcome != Outcome::Cancelled);
                if reasons > DETAILED_MEMBERS {
                    reason.detail = None;
                    shorten(&mut reason.summary, BRIEF_BYTES);
                }
            }
        }
    }

    pub fn on(&self, node: &str) -> Option<&Member> {
        self.0.iter().find(|member| *member.node == *node)
    }
}

impl Deref for Members {
    type Target = [Member];

    fn deref(&self) -> &[Member] {
        &self.0
    }
}

impl DerefMut for Members {
    fn deref_mut(&mut self) -> &mut [Member] {
        &mut self.0
    }
}

impl Grant {
    pub fn whole(gpu: u32) -> Grant {
        Grant { gpu, share: Share::Whole }
    }

    pub fn share_mib(self) -> Option<u64> {
        if let Share::Part { mib, .. } = self.share { Some(mib) } else { None }
    }

    fn charge(self) -> Charge {
        match self.share {
            Share::Whole => Charge::whole(1),
            Share::Part { mib, card_mib } => Charge::share(mib, card_mib),
        }
    }
}

impl TaskName {
    pub fn word(self) -> &'static str {
        match self {
            TaskName::Run => "run",
            TaskName::Server => "server",
            TaskName::Reset => "reset",
            TaskName::Exec => "exec",
        }
    }
}

impl Member {
    pub fn gpus(&self) -> Vec<u32> {
        self.grants.iter().map(|grant| grant.gpu).collect()
    }

    pub fn share_mib(&self) -> Option<u64> {
        self.grants.first()?.share_mib()
    }

    pub fn site(&self) -> Site {
        Site { node: self.node.clone(), gpus: self.gpus() }
    }

    fn task(&self, name: TaskName) -> Option<&Task> {
        self.tasks.iter().find(|task| task.name == name)
    }

    /// The task is added if nothing was known of it.
    pub fn task_mut(&mut self, name: TaskName) -> &mut Task {
        let position = self.tasks.iter().position(|task| task.name == name).unwrap_or(self.tasks.len());
        if position == self.tasks.len() {
            self.tasks.reserve_exact(1);
            self.tasks.push(Task { name, address: None, log_bytes: None });
        }
        &mut self.tasks[position]
    }

    pub fn server_address(&self) -> Option<&str> {
        self.task(TaskName::Server)?.address.as_deref()
    }

    /// Whether its agent has said that no server was launched.
    pub fn has_no_server_log(&self) -> bool {
        self.task(TaskName::Server).is_some_and(|task| task.log_bytes == Some(0))
    }

    pub fn run_log_bytes(&self) -> u64 {
        self.task(TaskName::Run).and_then(|task| task.log_bytes).unwrap_or(0)
    }
}

impl Outputs {
    /// Whether the controller is sent all of the directory.
    pub fn is_shipped_whole(&self) -> bool {
        self.is_shipped && self.left_out.is_empty()
    }
}
