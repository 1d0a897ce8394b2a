//! From a submit to the job's start, and from one job's exit to the next one's start, with the embedded store.

use crate::samples::{now_ms, percentile};
use berth_tests::{Cluster, FakeNvml, binary};
use std::fs::File;
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

const SAMPLES: usize = 200;
/// Long enough for the cluster to be idle again, and for a job to outlast the start of the next supervisor.
const PAUSE: Duration = Duration::from_millis(50);

fn stamps_ms(text: &str) -> Vec<f64> {
    text.split_whitespace().map(|seconds| seconds.parse::<f64>().unwrap() * 1e3).collect()
}

/// `bash -c true` and one fsync of an append, on the store's disk, after the same pause as a sample.
fn floor_ms(cluster: &Cluster, file: &mut File) -> f64 {
    std::thread::sleep(PAUSE);
    let began = Instant::now();
    assert!(cluster.command("/bin/bash").args(["-c", "true"]).status().unwrap().success());
    file.write_all(&[0; 4096]).unwrap();
    file.sync_all().unwrap();
    began.elapsed().as_secs_f64() * 1e3
}

fn measure(gpus: &str, cluster: &Cluster) {
    let mut file = File::create(cluster.state("floor")).unwrap();
    let (mut floors, mut starts) = (Vec::new(), Vec::new());
    for _ in 0..SAMPLES {
        floors.push(floor_ms(cluster, &mut file));
        std::thread::sleep(PAUSE);
        let mut submit = cluster.command(binary());
        submit.args(["submit", "--run", "echo $EPOCHREALTIME > started"]).stdout(Stdio::null());
        let submitted = now_ms();
        assert!(submit.status().unwrap().success());
        starts.push(stamps_ms(&cluster.await_line("started"))[0] - submitted);
        std::fs::remove_file(cluster.path("started")).unwrap();
    }

    // Separate jobs, queued behind one that holds the only GPU. Each prints a line, so each has a log to store.
    let job = format!(
        "began=$EPOCHREALTIME; echo working; sleep {}; echo $began $EPOCHREALTIME >> stamps",
        PAUSE.as_secs_f64()
    );
    cluster.ok("ctl submit --run 'until [ -e go ]; do sleep 0.02; done'");
    cluster
        .ok(&format!("for n in $(seq 0 {SAMPLES}); do id=$(ctl submit --run '{job}'); done; touch go; ctl wait $id"));
    let gaps: Vec<f64> =
        stamps_ms(&cluster.read("stamps"))[1..].chunks_exact(2).map(|pair| pair[1] - pair[0]).collect();

    let floor = percentile(&floors, 0.5);
    for (what, samples) in [("floor", floors), ("submit to start", starts), ("exit to next start", gaps)] {
        let (median, p99) = (percentile(&samples, 0.5), percentile(&samples, 0.99));
        println!("| {gpus} | {what} | {median:.1} | {p99:.1} | {:+.1} | {:.2} |", median - floor, median / floor);
    }
}

pub fn run() {
    println!(
        "| GPU | {SAMPLES} samples | median ms | p99 ms | over the floor, ms | ratio |\n| --- | --- | ---: | ---: | ---: | ---: |"
    );
    measure("simulated", &Cluster::simulated(1));
    let nvml = FakeNvml::new(1);
    measure("fake NVML", &Cluster::on_nvml(&nvml));
    println!();
}
