//! `berth-replay TRACE.csv [NODES]`: placement quality, in virtual time, on nodes of eight GPUs.
//!
//! The trace has the columns `submit_s`, `duration_s`, `gpus` and `user`. It is replayed as it is, and then with some
//! of its jobs widened to several nodes.

mod baselines;
mod berth;
mod cluster;

use anyhow::{Context, Result, ensure};
use baselines::{Baseline, Rule};
use berth::Berth;
use cluster::{GPUS, Job, Start, is_on_best_links, replay};
use std::collections::BTreeSet;

const YEAR_S: u64 = 365 * 24 * 3600;

struct Figures {
    /// Of all GPU time between the first submit and the last.
    use_pct: f64,
    best_links_pct: f64,
    /// The mean and the 99th percentile in minutes, of all jobs and then of each size.
    waits: Vec<(f64, f64)>,
}

fn size_of(job: &Job) -> u32 {
    job.gpus * job.nodes as u32
}

fn sizes(jobs: &[Job]) -> BTreeSet<u32> {
    jobs.iter().map(size_of).collect()
}

fn figures(jobs: &[Job], nodes: usize, starts: &[Start]) -> Figures {
    let (first, last, all) = (jobs[0].submit_s, jobs[jobs.len() - 1].submit_s, || jobs.iter().zip(starts));
    let busy = all().map(|(job, start)| job.duration_s.min(last.saturating_sub(start.at_s)) * u64::from(size_of(job)));
    let wide = || starts.iter().filter(|start| start.gpus.count_ones() > 1);
    let waits = |size: Option<u32>| {
        let chosen = all().filter(|(job, _)| size.is_none_or(|size| size_of(job) == size));
        let mut waits: Vec<u64> = chosen.map(|(job, start)| start.at_s - job.submit_s).collect();
        waits.sort_unstable();
        (
            waits.iter().sum::<u64>() as f64 / waits.len() as f64 / 60.0,
            waits[(waits.len() - 1) * 99 / 100] as f64 / 60.0,
        )
    };
    Figures {
        use_pct: 100.0 * busy.sum::<u64>() as f64 / ((last - first) * nodes as u64 * u64::from(GPUS)) as f64,
        best_links_pct: 100.0 * wide().filter(|start| is_on_best_links(start.gpus)).count() as f64
            / wide().count() as f64,
        waits: [None].into_iter().chain(sizes(jobs).into_iter().map(Some)).map(waits).collect(),
    }
}

fn compare(jobs: &[Job], nodes: usize) -> [(&'static str, Figures); 4] {
    let one_user: Vec<Job> = jobs.iter().map(|job| Job { user: String::new(), ..job.clone() }).collect();
    [
        ("first come, first fit", replay(jobs, nodes, Baseline::new(Rule::FirstFit, jobs, nodes))),
        ("best fit, EASY backfill", replay(jobs, nodes, Baseline::new(Rule::EasyBackfill, jobs, nodes))),
        ("Berth", replay(jobs, nodes, Berth::new(jobs, nodes))),
        ("Berth, all as one user", replay(jobs, nodes, Berth::new(&one_user, nodes))),
    ]
    .map(|(name, starts)| (name, figures(jobs, nodes, &starts)))
}

fn with_timeouts(jobs: &[Job]) -> Vec<Job> {
    jobs.iter().map(|job| Job { timeout_s: Some(2 * job.duration_s), ..job.clone() }).collect()
}

/// Every fifth job that fills a node gets 2, 4 or 8 nodes in turn, for as much less time, so that the load stays the same.
fn widened(jobs: &[Job], most: usize) -> Vec<Job> {
    let mut jobs = jobs.to_vec();
    let chosen = jobs.iter_mut().filter(|job| job.gpus == GPUS).step_by(5);
    for (job, nodes) in chosen.zip([2, 4, 8].into_iter().cycle()) {
        job.nodes = nodes.min(most);
        job.duration_s = job.duration_s.div_ceil(job.nodes as u64);
    }
    jobs
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context("usage: berth-replay TRACE.csv [NODES]")?;
    let nodes = arguments.next().map_or(Ok(128), |count| count.parse()).context("NODES must be a number")?;
    let rows = csv::Reader::from_path(&path).and_then(|mut rows| rows.deserialize().collect());
    let mut jobs: Vec<Job> = rows.with_context(|| format!("can't read {path}"))?;
    let is_possible = |job: &Job| (1..=GPUS).contains(&job.gpus) && (1..YEAR_S).contains(&job.duration_s);
    ensure!(nodes > 0 && !jobs.is_empty(), "there must be a node and a job");
    ensure!(
        jobs.iter().all(is_possible),
        "each job of {path} must have 1 to {GPUS} GPUs, and last from a second to a year"
    );
    jobs.sort_by_key(|job| job.submit_s);
    print_table(&jobs, nodes);
    println!();
    print_table(&widened(&jobs, nodes), nodes);
    Ok(())
}

fn print_table(jobs: &[Job], nodes: usize) {
    let by_size: String =
        sizes(jobs).iter().map(|size| format!(" {size} GPU{} |", if *size > 1 { "s" } else { "" })).collect();
    println!("| timeouts | policy | use % | best links % | all jobs |{by_size}");
    println!("| --- | --- |{}", " ---: |".repeat(sizes(jobs).len() + 3));
    for (timeouts, jobs) in [("none", jobs.to_vec()), ("twice the duration", with_timeouts(jobs))] {
        for (policy, Figures { use_pct, best_links_pct, waits }) in compare(&jobs, nodes) {
            let waits: String = waits.iter().map(|(mean, p99)| format!(" {mean:.0} / {p99:.0} |")).collect();
            println!("| {timeouts} | {policy} | {use_pct:.2} | {best_links_pct:.1} |{waits}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(submit_s: u64, duration_s: u64, gpus: u32) -> Job {
        Job { submit_s, duration_s, gpus, user: String::new(), timeout_s: None, nodes: 1 }
    }

    #[test]
    fn the_baselines_start_jobs_when_their_rules_say() {
        let plain = [job(0, 100, 4), job(1, 100, 8), job(2, 50, 2), job(3, 500, 2)];
        let times = |rule, jobs: &[Job]| {
            Vec::from_iter(replay(jobs, 1, Baseline::new(rule, jobs, 1)).iter().map(|start| start.at_s))
        };
        assert_eq!(times(Rule::FirstFit, &with_timeouts(&plain)), [0, 100, 200, 200]);
        assert_eq!(times(Rule::EasyBackfill, &plain), [0, 100, 200, 200]);
        assert_eq!(times(Rule::EasyBackfill, &with_timeouts(&plain)), [0, 100, 2, 200]);
        assert_eq!([0b1100, 0b0110, 0xf0, 0b1_0111].map(is_on_best_links), [true, false, true, false]);
    }

    #[test]
    fn a_wide_job_holds_its_nodes_against_all_that_could_delay_it() {
        let jobs = with_timeouts(&[job(0, 100, 8), Job { nodes: 2, ..job(1, 100, 8) }, job(2, 500, 1), job(3, 50, 1)]);
        let easy = replay(&jobs, 2, Baseline::new(Rule::EasyBackfill, &jobs, 2));
        for starts in [easy, replay(&jobs, 2, Berth::new(&jobs, 2))] {
            assert_eq!(Vec::from_iter(starts.iter().map(|start| start.at_s)), [0, 100, 200, 3]);
        }
    }

    #[test]
    fn on_a_crowded_cluster_berth_halves_the_wait_of_a_script_and_keeps_to_better_links() {
        let (mut random, mut now) = (fastrand::Rng::with_seed(1), 0);
        let mut next = |_| {
            now += random.u64(..200);
            job(now, 600 << random.u32(..6), [1, 1, 1, 1, 1, 1, 2, 2, 4, 8][random.usize(..10)])
        };
        let plain: Vec<Job> = (0..3000).map(&mut next).collect();
        for jobs in [with_timeouts(&plain), plain] {
            let [(_, script), (_, easy), (_, berth), _] = compare(&jobs, 20);
            assert!(berth.waits[0].0 <= script.waits[0].0 / 2.0, "{:?} {:?}", berth.waits, script.waits);
            assert!(berth.best_links_pct >= script.best_links_pct.max(easy.best_links_pct));
        }
    }
}
