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
    /// `gpus` is for each of them.
    #[serde(default = "one")]
    pub nodes: usize,
}

fn one() -> usize {
    1
}

/// A job has one on each of its nodes.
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
    fn end(&mut self, members: &[Start], now: u64);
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

/// Gives each job's start on its first node. `jobs` are in the order of their submits.
pub fn replay(jobs: &[Job], nodes: usize, mut policy: impl Policy) -> Vec<Start> {
    let (mut starts, mut used) = (vec![Vec::<Start>::new(); jobs.len()], vec![0u8; nodes]);
    let (mut ends, mut arrivals) = (BinaryHeap::<Reverse<(u64, usize)>>::new(), jobs.iter().enumerate().peekable());
    while let Some(now) =
        arrivals.peek().map(|(_, job)| job.submit_s).into_iter().chain(ends.peek().map(|end| end.0.0)).min()
    {
        while let Some(&Reverse((_, job))) = ends.peek().filter(|end| end.0.0 == now) {
            ends.pop();
            for start in &starts[job] {
                used[start.node] &= !start.gpus;
            }
            policy.end(&starts[job], now);
        }
        while let Some((job, _)) = arrivals.next_if(|(_, job)| job.submit_s == now) {
            policy.submit(job, now);
        }
        for members in policy.decide(now).chunk_by(|one, other| one.job == other.job) {
            let job = members[0].job;
            assert!(starts[job].is_empty() && members.len() == jobs[job].nodes);
            for start in members {
                assert!(used[start.node] & start.gpus == 0 && start.gpus.count_ones() == jobs[job].gpus);
                used[start.node] |= start.gpus;
            }
            starts[job] = members.to_vec();
            ends.push(Reverse((now + jobs[job].duration_s, job)));
        }
    }
    starts.iter().map(|members| *members.first().expect("every job fits an empty cluster")).collect()
}
