//! The cluster that a trace runs on, and the loop of submits and ends.

use berth_model::Link;
use serde::Deserialize;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub const GPUS: u32 = 8;

/// A row of the trace.
#[derive(Clone, Deserialize)]
pub struct Job {
    pub submit_s: u64,
    pub duration_s: u64,
    pub gpus: u32,
    pub user: String,
    #[serde(skip)]
    pub timeout_s: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Start {
    pub job: usize,
    pub at_s: u64,
    pub node: usize,
    /// One bit for each.
    pub gpus: u8,
}

pub trait Policy {
    fn submit(&mut self, job: usize, now: u64);
    fn end(&mut self, start: Start, now: u64);
    fn decide(&mut self, now: u64) -> Vec<Start>;
}

/// A usual PCIe server: bridged pairs, and two pairs to each socket.
pub fn link(a: u32, b: u32) -> Link {
    match a ^ b {
        0 | 1 => Link::Fast,
        2 | 3 => Link::Numa,
        _ => Link::System,
    }
}

pub fn is_on_best_links(gpus: u8) -> bool {
    let count = gpus.count_ones().next_power_of_two();
    gpus.trailing_zeros() / count == gpus.ilog2() / count
}

/// Gives each job's start. `jobs` are in the order of their submits.
pub fn replay(jobs: &[Job], nodes: usize, mut policy: impl Policy) -> Vec<Start> {
    let (mut starts, mut used) = (vec![None::<Start>; jobs.len()], vec![0u8; nodes]);
    let (mut ends, mut arrivals) = (BinaryHeap::<Reverse<(u64, usize)>>::new(), jobs.iter().enumerate().peekable());
    while let Some(now) =
        arrivals.peek().map(|(_, job)| job.submit_s).into_iter().chain(ends.peek().map(|end| end.0.0)).min()
    {
        while let Some(start) = ends.peek().filter(|end| end.0.0 == now).and_then(|end| starts[end.0.1]) {
            ends.pop();
            used[start.node] &= !start.gpus;
            policy.end(start, now);
        }
        while let Some((job, _)) = arrivals.next_if(|(_, job)| job.submit_s == now) {
            policy.submit(job, now);
        }
        for start in policy.decide(now) {
            assert!(used[start.node] & start.gpus == 0 && start.gpus.count_ones() == jobs[start.job].gpus);
            assert!(starts[start.job].replace(start).is_none());
            used[start.node] |= start.gpus;
            ends.push(Reverse((now + jobs[start.job].duration_s, start.job)));
        }
    }
    starts.into_iter().map(|start| start.expect("every job fits an empty node")).collect()
}
