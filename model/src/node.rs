//! What a node has, and places on it.

use crate::{AllocationId, NodeName};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

/// How two GPUs are joined, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    Fast,
    Switch,
    Numa,
    System,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuInfo {
    pub index: u32,
    /// A GPU that can't be read yet has none.
    pub uuid: Option<String>,
    pub model: String,
    pub memory_mib: Option<u64>,
    /// What shares may have together. A GPU that can't be shared has none.
    pub shareable_mib: Option<u64>,
    pub power_range_mw: Option<RangeInclusive<u32>>,
    pub clock_range_mhz: Option<RangeInclusive<u32>>,
    /// Whether the agent has the right to change its settings.
    pub controllable: bool,
    /// There is one for each GPU of the inventory, in order.
    pub links: Vec<Link>,
}

/// What a node keeps its jobs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Enforced {
    Accounts,
    Cpus,
    Memory,
    Gpus,
}

impl Enforced {
    pub fn word(self) -> &'static str {
        match self {
            Enforced::Accounts => "accounts",
            Enforced::Cpus => "cpus",
            Enforced::Memory => "memory",
            Enforced::Gpus => "gpus",
        }
    }

    pub fn from_word(word: &str) -> Option<Enforced> {
        [Enforced::Accounts, Enforced::Cpus, Enforced::Memory, Enforced::Gpus]
            .into_iter()
            .find(|known| known.word() == word)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub labels: BTreeMap<String, String>,
    pub millicpus: u64,
    pub memory_mib: u64,
    /// The most allocations at once, which bounds jobs that reserve nothing.
    pub max_jobs: u64,
    pub gpus: Vec<GpuInfo>,
    pub driver: String,
    pub is_simulated: bool,
    /// Why it may lack GPUs or facts about them. Such a node is no ground for refusing a job.
    pub problem: Option<String>,
    pub enforced: Vec<Enforced>,
}

/// A GPU as its agent sees it, Berth's own jobs aside.
#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Free,
    Busy(String),
    Unknown(String),
    Unhealthy(String),
    Drained,
}

/// One GPU, or a whole node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub node: NodeName,
    pub gpu: Option<u32>,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.gpu {
            Some(gpu) => write!(f, "GPU {gpu} of node {}", self.node),
            None => write!(f, "node {}", self.node),
        }
    }
}

/// Some GPUs of one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub node: NodeName,
    pub gpus: Vec<u32>,
}

impl Site {
    /// Gives each of its GPUs, and then its node.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.gpus.iter().copied().map(Some).chain([None]).map(|gpu| Place { node: self.node.clone(), gpu })
    }
}

/// What is kept of a node from one leader to the next.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeRecord {
    /// This names the agent's directory, which is its memory of attempts.
    pub instance: String,
    pub boot_id: String,
    pub inventory: Option<Arc<Inventory>>,
    pub is_draining: bool,
    /// Each is a UUID, since indexes can change, or the index of a GPU that had none.
    pub drained_gpus: Vec<String>,
    /// A node that was removed keeps its record only for `abandoned`.
    pub is_removed: bool,
    /// An admin has declared these gone. If the node turns out to have them, they are stopped.
    pub abandoned: Vec<AllocationId>,
    /// They go by the entries of `drained_gpus`, and the whole node's is under the empty text.
    pub drain_reasons: BTreeMap<String, String>,
    /// These two are the faults that the events have told of, and that still last.
    pub is_known_unreachable: bool,
    pub known_unhealthy_gpus: Vec<u32>,
}
