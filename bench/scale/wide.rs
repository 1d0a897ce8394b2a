//! How long a job of many nodes takes to start, beside a job of one.

use super::{Bench, Etcd, v1};
use crate::samples::percentile;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const WIDTHS: [u64; 3] = [1, 8, 64];
const ROUNDS: usize = 100;

/// It counts from the submit until the last member is told to run.
async fn start_ms(bench: &Bench, client: &mut super::ClusterClient<super::Connection>, nodes: u64) -> f64 {
    let request = v1::SubmitRequest {
        key: berth_host::random_id().unwrap(),
        job_json: format!(r#"{{"run": "torchrun train.py", "gpus": "8", "nodes": "{nodes}"}}"#),
        ..Default::default()
    };
    let goal = bench.fleet.started.load(Relaxed) + nodes;
    let began = Instant::now();
    client.submit(request).await.unwrap();
    super::until(|| bench.fleet.started.load(Relaxed) >= goal).await;
    let took = bench.fleet.last_start.lock().unwrap().unwrap() - began;
    bench.fleet.let_end(nodes);
    // The next job must not queue behind these ends.
    tokio::time::sleep(Duration::from_millis(100)).await;
    bench.fleet.let_end(0);
    took.as_secs_f64() * 1e3
}

async fn measure(bench: &mut Bench) {
    let mut client = bench.client().await;
    let mut samples = WIDTHS.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (nodes, samples) in WIDTHS.into_iter().zip(&mut samples) {
            samples.push(start_ms(bench, &mut client, nodes).await);
        }
    }
    let of_one = percentile(&samples[0], 0.5);
    for (nodes, samples) in WIDTHS.into_iter().zip(&samples) {
        let (median, p99) = (percentile(samples, 0.5), percentile(samples, 0.99));
        bench.note(
            &format!("start of `nodes: {nodes}`: median, p99 ms (ratio to one node)"),
            format!("{median:.1}, {p99:.1} ({:.1})", median / of_one),
        );
    }
}

pub fn run() {
    super::run("embedded", None, measure);
    if let Some(etcd) = Etcd::start() {
        super::run("etcd", Some(etcd), measure);
    }
}
