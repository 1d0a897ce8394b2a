//! Lays a request over several nodes: one member on each of `nodes`, or servers that are `spread`.

use super::fit::{Fit, Need, When};
use super::gpu_set::GpuSet;
use super::{Cluster, Node};
use berth_model::Site;
use berth_spec::Request;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Nodes with the same value of this label are taken together where they can be.
const RACK: &str = "rack";

/// What a request gets on one node.
pub struct Seat<'a> {
    pub node: &'a Node,
    pub gpus: GpuSet,
    /// For `spread`, the positions of the members that have these GPUs.
    members: Vec<usize>,
}

/// What a node would give.
#[derive(Clone, Copy)]
pub struct Offer {
    pub fit: Fit,
    /// Whether it is to be taken only if the others aren't enough.
    pub is_last_resort: bool,
}

/// A node's GPUs of one model, with the most that it would give of them.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    node: &'a Node,
    pool: GpuSet,
    offer: Offer,
}

impl<'a> Seat<'a> {
    pub fn alone(node: &'a Node, gpus: GpuSet) -> Seat<'a> {
        Seat { node, gpus, members: Vec::new() }
    }

    /// Gives the part of the need that lies on this node.
    pub fn part_of(&self, need: &Need) -> Need {
        need.with_gpus(self.gpus.count_ones())
    }

    pub fn is_free_for(&self, request: &Arc<Request>) -> bool {
        let here = self.part_of(&request.clone().into());
        self.gpus & self.node.used.gpus == 0 && self.node.fit(&here, When::Given(&self.node.used)).is_ok()
    }
}

impl Need {
    fn with_gpus(&self, gpus: u32) -> Need {
        Need { request: Arc::new(Request { gpus, ..Request::clone(&self.request) }), ..self.clone() }
    }

    /// Gives what some node must have at the least. Of servers that are spread, that is the largest.
    pub fn of_one_node(&self) -> Need {
        match self.request.copies.iter().map(|copy| copy.gpus).max() {
            Some(largest) if self.request.spread => self.with_gpus(largest),
            _ => self.clone(),
        }
    }

    /// Gives what a node must have in order to be of any use.
    pub fn of_least_server(&self) -> Need {
        match self.request.copies.iter().map(|copy| copy.gpus).filter(|gpus| *gpus > 0).min() {
            Some(smallest) if self.request.spread => self.with_gpus(smallest),
            _ => self.clone(),
        }
    }
}

impl Cluster {
    /// Whether the need fits the nodes that `is_allowed`, on as many of them as it takes.
    pub fn has_room(&self, need: &Need, when: When, is_allowed: impl Fn(&Node) -> bool) -> bool {
        let mut nodes = self.nodes().filter(|node| is_allowed(node));
        if !need.request.is_wide() {
            return nodes.any(|node| node.fit(need, when).is_ok());
        }
        let offer = |node: &Node, need: &Need, pool: GpuSet| {
            Some(Offer { fit: node.fit_among(need, when, 0, |other| other == pool).ok()?, is_last_resort: false })
        };
        lay_out(need, nodes, 0, offer).is_some()
    }
}

/// Gives those of `waiting` whose GPUs come closest to filling `room`, the larger ones by preference.
fn fill(waiting: &[(usize, u32)], room: u32) -> Vec<(usize, u32)> {
    let mut by_sum = BTreeMap::from([(0, Vec::new())]);
    for piece in waiting {
        for (sum, chosen) in by_sum.clone().into_iter().filter(|(sum, _)| sum + piece.1 <= room) {
            by_sum.entry(sum + piece.1).or_insert_with(|| [&chosen[..], &[*piece]].concat());
        }
    }
    by_sum.pop_last().unwrap_or_default().1
}

/// Takes from the `candidates` in their order, until all members have a place.
fn seat<'a>(
    need: &Need,
    candidates: &[Candidate<'a>],
    offer: &impl Fn(&Node, &Need, GpuSet) -> Option<Offer>,
) -> Option<Vec<Seat<'a>>> {
    let request = &need.request;
    if request.nodes > 1 {
        let chosen = candidates.get(..request.nodes as usize)?;
        return Some(chosen.iter().map(|it| Seat::alone(it.node, it.offer.fit.gpus)).collect());
    } else if candidates.iter().map(|it| it.offer.fit.gpus.count_ones()).sum::<u32>() < request.gpus {
        return None;
    }
    let mut waiting = Vec::from_iter(request.copies.iter().map(|copy| copy.gpus).enumerate());
    waiting.retain(|(_, gpus)| *gpus > 0);
    waiting.sort_by_key(|(_, gpus)| Reverse(*gpus));
    let mut seats = Vec::new();
    for Candidate { node, pool, offer: most } in candidates {
        let (members, sizes): (Vec<_>, Vec<_>) = fill(&waiting, most.fit.gpus.count_ones()).into_iter().unzip();
        if !members.is_empty()
            && let Some(taken) = offer(node, &need.with_gpus(sizes.iter().sum()), *pool)
        {
            waiting.retain(|(position, _)| !members.contains(position));
            seats.push(Seat { node, gpus: taken.fit.gpus, members });
        }
        if waiting.is_empty() {
            return Some(seats);
        }
    }
    None
}

/// Finds GPUs of one model among `nodes`, which come with the likeliest first. `offer` is asked for one pool at a time.
///
/// It stops at the first rack that has room, and `spare` nodes more to choose from.
pub fn lay_out<'a>(
    need: &Need,
    nodes: impl Iterator<Item = &'a Node>,
    spare: usize,
    offer: impl Fn(&Node, &Need, GpuSet) -> Option<Offer>,
) -> Option<Vec<Seat<'a>>> {
    let request = &need.request;
    let least = need.of_least_server();
    let most_of = |node: &Node, pool: GpuSet| {
        let smallest = offer(node, &least, pool)?;
        let mut larger = (least.request.gpus + 1..=request.gpus.min(pool.count_ones())).rev();
        larger.find_map(|gpus| offer(node, &need.with_gpus(gpus), pool)).or(Some(smallest))
    };
    // Servers that are spread take as few nodes as they can.
    let order = |it: &Candidate| (it.offer.is_last_resort, Reverse(it.offer.fit.gpus.count_ones()), it.offer.fit);

    let mut racks = BTreeMap::<(String, Option<&String>), Vec<Candidate>>::new();
    let mut last_resorts = Vec::new();
    for node in nodes {
        let pools = node.pools(&least).unwrap_or_default();
        for pool in pools.iter().copied().take(if request.gpus == 0 { 1 } else { pools.len() }) {
            let Some(most) = most_of(node, pool) else { continue };
            let model = if request.gpus == 0 { String::new() } else { node.model_of(pool) };
            let candidate = Candidate { node, pool, offer: most };
            if most.is_last_resort {
                last_resorts.push((model, candidate));
                continue;
            }
            let rack = racks.entry((model, node.info.labels.get(RACK))).or_default();
            rack.push(candidate);
            if rack.len() >= request.node_count() as usize + spare {
                rack.sort_by_key(order);
                if let Some(seats) = seat(need, rack, &offer) {
                    return Some(seats);
                }
            }
        }
    }

    let mut racks = Vec::from_iter(racks.into_iter().map(|((model, _), rack)| (model, rack)));
    racks.sort_by_key(|(_, rack)| Reverse(rack.len()));
    racks.iter_mut().for_each(|(_, rack)| rack.sort_by_key(order));
    last_resorts.sort_by_key(|(_, it)| order(it));
    let in_racks = racks.iter().flat_map(|(model, rack)| rack.iter().map(move |it| (model, *it)));
    let all = Vec::from_iter(in_racks.chain(last_resorts.iter().map(|(model, it)| (model, *it))));
    let across_racks = |model: &String| {
        seat(need, &Vec::from_iter(all.iter().filter(|(other, _)| *other == model).map(|(_, it)| *it)), &offer)
    };
    let models = BTreeSet::from_iter(all.iter().map(|(model, _)| *model));
    racks.iter().find_map(|(_, rack)| seat(need, rack, &offer)).or_else(|| models.into_iter().find_map(across_racks))
}

/// Gives each member's node and GPUs. A seat may have more GPUs than the request, as in a job that pins itself.
pub fn sites_of(request: &Request, seats: &[Seat<'_>]) -> Vec<Site> {
    let site = |seat: &Seat<'_>, gpus: Vec<u32>| Site { node: seat.node.name.clone(), gpus };
    if request.copies.is_empty() {
        let gpus = |seat: &Seat<'_>| seat.node.indexes(seat.gpus).into_iter().take(request.gpus as usize).collect();
        return seats.iter().map(|seat| site(seat, gpus(seat))).collect();
    }
    // Those without GPUs lie on the first node.
    let mut sites = vec![site(&seats[0], Vec::new()); request.copies.len()];
    for seat in seats {
        let mut members = if seat.members.is_empty() { Vec::from_iter(0..sites.len()) } else { seat.members.clone() };
        // Neighbours have the best links, and with the largest first each starts at a round index.
        members.sort_by_key(|position| (Reverse(request.copies[*position].gpus), *position));
        let mut indexes = seat.node.indexes(seat.gpus).into_iter();
        for position in members {
            sites[position] = site(seat, indexes.by_ref().take(request.copies[position].gpus as usize).collect());
        }
    }
    sites
}
