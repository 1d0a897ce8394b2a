//! An index of the nodes by their free GPUs, so that a search needn't ask each of a large cluster's.

use super::gpu_set::EXHAUSTIVE;
use super::node::Node;
use berth_model::{Link, NodeName};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Vacancies {
    /// It holds the nodes that take work.
    nodes: BTreeSet<(u32, NodeName)>,
    gaps: BTreeSet<NodeName>,
    /// For each number of GPUs, no node has ever had a better worst link than this.
    best_links: [Option<Link>; EXHAUSTIVE as usize + 1],
}

impl Vacancies {
    /// The fullest come first.
    pub fn with_at_least(&self, gpus: u32) -> impl DoubleEndedIterator<Item = &NodeName> {
        self.nodes.range((gpus, NodeName::default())..).map(|(_, name)| name)
    }

    pub fn with_gaps(&self) -> impl Iterator<Item = &NodeName> {
        self.gaps.iter()
    }

    pub fn best_link(&self, gpus: u32) -> Option<Link> {
        self.best_links[gpus.min(EXHAUSTIVE) as usize]
    }

    pub(super) fn insert(&mut self, node: &Node) {
        if let Some(free) = node.vacancy() {
            self.nodes.insert((free, node.name.clone()));
        }
        if node.has_gaps() {
            self.gaps.insert(node.name.clone());
        }
    }

    pub(super) fn remove(&mut self, node: &Node) {
        if let Some(free) = node.vacancy() {
            self.nodes.remove(&(free, node.name.clone()));
        }
        self.gaps.remove(&node.name);
    }

    pub(super) fn note_links(&mut self, node: &Node) {
        for (best, count) in self.best_links.iter_mut().zip(0..) {
            *best = best.iter().copied().chain(node.topology.best_link(count)).min();
        }
    }

    pub(super) fn are_those_of<'a>(&self, nodes: impl Iterator<Item = &'a Node> + Clone) -> bool {
        self.gaps.iter().eq(nodes.clone().filter(|node| node.has_gaps()).map(|node| &node.name))
            && self.nodes == nodes.filter_map(|node| Some((node.vacancy()?, node.name.clone()))).collect()
    }
}
