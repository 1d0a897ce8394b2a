//! The simplest search: each series runs in order, until a point ends it.

use berth_model::State;
use std::collections::BTreeSet;
use std::iter::successors;
use std::num::NonZeroU32;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default)]
struct Link {
    before: Option<NonZeroU32>,
    after: Option<NonZeroU32>,
}

/// Each point's neighbours in its series. Every round of `repeat` has series of its own.
#[derive(Debug)]
pub struct Links(Vec<Link>);

impl Links {
    pub fn new(round_len: u32) -> Links {
        Links(vec![Link::default(); round_len as usize])
    }

    /// Both are points of the first round.
    pub fn join(&mut self, before: u32, after: u32) {
        self.0[before as usize - 1].after = NonZeroU32::new(after);
        self.0[after as usize - 1].before = NonZeroU32::new(before);
    }

    /// Whether every point is a series of its own.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|link| link.after.is_none())
    }

    fn follow(&self, point: u32, way: fn(Link) -> Option<NonZeroU32>) -> impl Iterator<Item = u32> {
        let round_len = self.0.len() as u32;
        let earlier_rounds = (point - 1) / round_len * round_len;
        let next = move |at: &u32| Some(earlier_rounds + way(self.0[(at - earlier_rounds - 1) as usize])?.get());
        successors(next(&point), next)
    }

    pub fn later(&self, point: u32) -> impl Iterator<Item = u32> {
        self.follow(point, |link| link.after)
    }
}

pub struct Cutoff {
    links: Arc<Links>,
    ends: BTreeSet<u32>,
}

impl Cutoff {
    pub fn new(links: Arc<Links>) -> Cutoff {
        Cutoff { links, ends: BTreeSet::new() }
    }

    /// The points for which the condition held.
    pub fn ends(&self) -> &BTreeSet<u32> {
        &self.ends
    }

    pub fn set_end(&mut self, point: u32, is_an_end: bool) {
        if is_an_end {
            self.ends.insert(point);
        } else {
            self.ends.remove(&point);
        }
    }

    pub fn later(&self, point: u32) -> impl Iterator<Item = u32> {
        self.links.later(point)
    }

    /// Gives the pending or running point that this one must wait for.
    pub fn waits_for(&self, point: u32, state: impl Fn(u32) -> State) -> Option<u32> {
        let earlier = self.links.follow(point, |link| link.before);
        earlier.take_while(|at| state(*at) != State::Succeeded).find(|at| !state(*at).has_ended())
    }

    /// Gives the points that lie beyond any of the ends that `counts`.
    pub fn beyond(&self, counts: impl Fn(u32) -> bool) -> BTreeSet<u32> {
        self.ends.iter().filter(|end| counts(**end)).flat_map(|end| self.later(*end)).collect()
    }
}
