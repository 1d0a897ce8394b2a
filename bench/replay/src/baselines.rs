//! The two policies to compare with. Both go by age alone, and take a node's lowest free GPUs.

use crate::cluster::{GPUS, Job, Policy, Start};
use std::collections::VecDeque;

#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    /// Nothing passes the oldest job, which takes the first node with room.
    FirstFit,
    /// Each takes the fullest nodes with room. The oldest that finds too few reserves nodes, which others may use only
    /// if they can't delay it.
    EasyBackfill,
}

pub struct Baseline<'a> {
    rule: Rule,
    jobs: &'a [Job],
    queue: VecDeque<usize>,
    running: Vec<Vec<Start>>,
    free: Vec<u32>,
}

struct Reservation {
    node: usize,
    /// When it is sure to have room, by the timeouts.
    at_s: Option<u64>,
    /// The GPUs that it won't need then.
    spare: u32,
}

impl<'a> Baseline<'a> {
    pub fn new(rule: Rule, jobs: &'a [Job], nodes: usize) -> Self {
        Baseline { rule, jobs, queue: VecDeque::new(), running: vec![Vec::new(); nodes], free: vec![GPUS; nodes] }
    }

    /// On the nodes that are sure to have room first or, with no timeouts, on those that lack the fewest GPUs.
    fn reserve(&self, gpus: u32, nodes: usize, now: u64) -> Vec<Reservation> {
        let on = |node: usize| {
            let deadline =
                |start: &Start| Some((start.at_s + self.jobs[start.job].timeout_s?, start.gpus.count_ones()));
            let (mut ends, mut free) =
                (Vec::from_iter(self.running[node].iter().filter_map(deadline)), self.free[node]);
            ends.sort_unstable();
            ends.insert(0, (now, 0));
            let enough = ends.into_iter().find(|(_, freed)| {
                free += freed;
                free >= gpus
            });
            Reservation { node, at_s: enough.map(|(at_s, _)| at_s), spare: free.saturating_sub(gpus) }
        };
        let mut chosen = Vec::from_iter((0..self.free.len()).map(on));
        chosen.sort_by_key(|it| (it.at_s.unwrap_or(u64::MAX), GPUS - self.free[it.node]));
        chosen.truncate(nodes);
        // The job can't start before its last node has room.
        let at_s = chosen.last().and_then(|last| last.at_s);
        chosen.into_iter().map(|it| Reservation { at_s, ..it }).collect()
    }

    fn start(&mut self, job: usize, node: usize, at_s: u64) -> Start {
        let used = self.running[node].iter().fold(0, |used, start| used | start.gpus);
        let free = (0..GPUS).map(|gpu| 1u8 << gpu).filter(|gpu| used & gpu == 0);
        let start = Start { job, at_s, node, gpus: free.take(self.jobs[job].gpus as usize).sum() };
        self.running[node].push(start);
        self.free[node] -= self.jobs[job].gpus;
        start
    }
}

impl Policy for Baseline<'_> {
    fn submit(&mut self, job: usize, _: u64) {
        self.queue.push_back(job);
    }

    fn end(&mut self, members: &[Start], _: u64) {
        for ended in members {
            self.running[ended.node].retain(|start| start.job != ended.job);
            self.free[ended.node] += ended.gpus.count_ones();
        }
    }

    fn decide(&mut self, now: u64) -> Vec<Start> {
        let (mut starts, mut reserved, mut position) = (Vec::new(), Vec::<Reservation>::new(), 0);
        while let Some(&job) = self.queue.get(position).filter(|_| self.free.iter().any(|free| *free > 0)) {
            let Job { gpus, timeout_s, nodes, .. } = self.jobs[job];
            let ends_before =
                |it: &Reservation| timeout_s.zip(it.at_s).is_some_and(|(timeout_s, at_s)| now + timeout_s <= at_s);
            let is_open =
                |node: usize| reserved.iter().all(|it| it.node != node || ends_before(it) || gpus <= it.spare);
            let mut with_room =
                Vec::from_iter((0..self.free.len()).filter(|node| self.free[*node] >= gpus && is_open(*node)));
            if self.rule == Rule::EasyBackfill {
                with_room.sort_by_key(|node| self.free[*node]);
            }
            match with_room.get(..nodes) {
                Some(taken) => {
                    for it in reserved.iter_mut().filter(|it| taken.contains(&it.node) && !ends_before(it)) {
                        it.spare -= gpus;
                    }
                    starts.extend(taken.iter().map(|node| self.start(job, *node, now)));
                    self.queue.remove(position);
                }
                None if self.rule == Rule::FirstFit => break,
                None => {
                    if reserved.is_empty() {
                        reserved = self.reserve(gpus, nodes, now);
                    }
                    position += 1;
                }
            }
        }
        starts
    }
}
