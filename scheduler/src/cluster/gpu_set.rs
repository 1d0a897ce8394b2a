//! Sets of one node's GPUs, and the choice of the best-linked set.

use berth_model::{GpuInfo, Link};

/// Bits are positions in the node's inventory, which aren't the GPUs' indexes.
pub type GpuSet = u64;

pub const MAX_GPUS_PER_NODE: usize = GpuSet::BITS as usize;
/// Up to this many candidates, every subset is tried.
pub const EXHAUSTIVE: u32 = 8;

pub fn members(set: GpuSet) -> impl Iterator<Item = usize> + Clone {
    let rest = std::iter::successors(Some(set), |rest| Some(rest & rest.wrapping_sub(1)));
    rest.take_while(|rest| *rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

pub fn set_of(positions: impl IntoIterator<Item = usize>) -> GpuSet {
    positions.into_iter().fold(0, |set, position| set | 1 << position)
}

#[derive(Debug, Default)]
pub struct Topology {
    /// For each GPU, the GPUs that it reaches by at least a fast link, a switch, and a NUMA node.
    neighbours: Vec<[GpuSet; 3]>,
    /// By the number of GPUs: the worst link within the best such set.
    best_links: Vec<Link>,
}

/// Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quality {
    pub worst_link: Link,
    slow_pairs: u32,
    /// Good links to GPUs that stay free, which a later wide job can no longer use.
    links_broken: u32,
}

impl Topology {
    pub fn new(gpus: &[GpuInfo]) -> Self {
        let count = gpus.len();
        let link = |a: usize, b: usize| gpus[a].links.get(b).copied().unwrap_or(Link::System);
        let within = |a, level| set_of((0..count).filter(|b| a == *b || link(a, *b).max(link(*b, a)) <= level));
        let neighbours = (0..count).map(|a| [Link::Fast, Link::Switch, Link::Numa].map(|l| within(a, l))).collect();
        let bare = Self { neighbours, best_links: Vec::new() };
        let best = |size| Some(bare.best(set_of(0..count), size, |set| Some(bare.quality(set, 0).worst_link))?.0);
        Self { best_links: (0..=EXHAUSTIVE).map_while(best).collect(), ..bare }
    }

    /// No set of that many GPUs has a better worst link than this. `None` if there is no such set.
    pub fn best_link(&self, count: u32) -> Option<Link> {
        self.best_links.get(count.min(EXHAUSTIVE) as usize).copied()
    }

    pub fn quality(&self, set: GpuSet, free: GpuSet) -> Quality {
        let mut slow = [0; 3];
        let mut links_broken = 0;
        for position in members(set) {
            for (level, near) in self.neighbours[position].iter().enumerate() {
                slow[level] += (set & !near).count_ones();
                links_broken += (free & !set & near).count_ones();
            }
        }
        let worst_link = [Link::Fast, Link::Switch, Link::Numa, Link::System][slow.iter().filter(|n| **n > 0).count()];
        Quality { worst_link, slow_pairs: slow.iter().sum(), links_broken }
    }

    /// The `count` GPUs of `from` with the lowest score. `score` gives `None` for a set that won't do.
    pub fn best<S: Ord>(&self, from: GpuSet, count: u32, score: impl Fn(GpuSet) -> Option<S>) -> Option<(S, GpuSet)> {
        let scored = |set| Some((score(set)?, set));
        if count == 0 {
            scored(0)
        } else if from.count_ones() < count {
            None
        } else if from.count_ones() <= EXHAUSTIVE && count > 1 {
            let subsets = std::iter::successors(Some(from), |set| (*set != 0).then(|| (set - 1) & from));
            subsets.filter(|set| set.count_ones() == count).filter_map(scored).min()
        } else {
            members(from).map(|seed| self.grow(seed, from, count)).filter_map(scored).min()
        }
    }

    fn grow(&self, seed: usize, from: GpuSet, count: u32) -> GpuSet {
        (1..count).fold(1 << seed, |set: GpuSet, _| {
            let distance =
                |gpu: &usize| self.neighbours[*gpu].iter().map(|near| (set & !near).count_ones()).sum::<u32>();
            set | set_of(members(from & !set).min_by_key(distance))
        })
    }
}
