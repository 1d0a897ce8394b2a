//! The shape of `examples/power-sweep.yaml`, with a stand-in that sleeps: 120 s to load, and 500/rate s to run.

use berth_tests::{Cluster, Shell};
use std::time::Instant;

/// One real second stands for this many.
const SCALE: f64 = 500.0;
const LOAD_S: f64 = 120.0 / SCALE;
const WATTS: [u32; 4] = [175, 150, 125, 100];
const LAYOUTS: [(usize, &[f64]); 3] = [
    (4, &[5.0, 4.5, 4.0, 3.5, 3.0, 2.5, 2.0, 1.5, 1.0, 0.75, 0.5, 0.25]),
    (2, &[2.5, 2.25, 2.0, 1.75, 1.5, 1.25, 1.0, 0.75, 0.5, 0.25]),
    (1, &[1.25, 1.125, 1.0, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125]),
];

/// Each point's GPUs and running time, in point order.
fn points() -> Vec<(usize, f64)> {
    let round = || LAYOUTS.iter().flat_map(|(tp, rates)| rates.iter().map(|rate| (*tp, 500.0 / rate / SCALE)));
    WATTS.iter().flat_map(|_| round()).collect()
}

fn timed(shell: &Shell, script: &str) -> f64 {
    let began = Instant::now();
    shell.ok(script);
    began.elapsed().as_secs_f64()
}

/// What the script does: a warm-up, then a load and a run for each point, one after another.
fn serial_loop_s() -> f64 {
    let runs: String = points().iter().map(|(_, seconds)| format!("sleep {LOAD_S}; sleep {seconds}\n")).collect();
    timed(&Shell::default(), &format!("sleep {LOAD_S}\n{runs}"))
}

/// Computed, with no overhead: after the warm-up, whenever GPUs are free, the first waiting point that fits takes the
/// tightest node. It pays `load_s` unless it follows a point of its own size there, whose server it then shares.
fn greedy_packing_s(nodes: usize, load_s: f64) -> f64 {
    let (mut waiting, mut free, mut now) = (points(), vec![4; nodes], LOAD_S);
    let mut running: Vec<(f64, usize, usize)> = Vec::new();
    let mut idle_servers: Vec<(usize, usize)> = (0..nodes).map(|node| (node, 4)).collect();
    loop {
        waiting.retain(|(gpus, seconds)| {
            let Some(node) = (0..nodes).filter(|node| free[*node] >= *gpus).min_by_key(|node| free[*node]) else {
                return true;
            };
            let shared =
                idle_servers.iter().position(|server| *server == (node, *gpus)).map(|at| idle_servers.remove(at));
            free[node] -= gpus;
            running.push((now + seconds + if shared.is_some() { 0.0 } else { load_s }, node, *gpus));
            false
        });
        let Some(next) = running.iter().map(|(end, ..)| *end).min_by(f64::total_cmp) else { return now };
        now = next;
        idle_servers =
            running.extract_if(.., |(end, ..)| *end <= now + 1e-9).map(|(_, node, gpus)| (node, gpus)).collect();
        idle_servers.iter().for_each(|(node, gpus)| free[*node] += gpus);
    }
}

/// The time, and how many servers were started.
fn berth(nodes: usize) -> (f64, usize) {
    let mut cluster = Cluster::new(None);
    (0..nodes).for_each(|node| cluster.add_agent(&format!("n{node}"), &["--simulate-gpus", "4"]));
    let layouts: Vec<String> = LAYOUTS.iter().map(|(tp, rates)| format!("{{tp: {tp}, rate: {rates:?}}}")).collect();
    let job = format!(
        "gpus: $tp\npower_limit: $watts\nsweep: {{watts: {WATTS:?}, layout: [{}]}}\nderive: {{seconds: 500 / rate / {SCALE}}}\n\
         warmup: {{with: {{watts: 300}}, timeout: {LOAD_S}}}\nrun: sleep $seconds\n\
         server: {{run: 'echo $tp >> loads; sleep {LOAD_S}; echo ready; exec sleep 9999', ready: ready, per: [tp]}}",
        layouts.join(", ")
    );
    cluster.write("job.yaml", &job);
    (timed(&cluster, "ctl submit -f job.yaml --wait"), cluster.read("loads").lines().count())
}

pub fn run() {
    // The loop only sleeps, so it can run beside the rest.
    let serial = std::thread::spawn(serial_loop_s);
    let measured = [1, 4].map(|nodes| (nodes, berth(nodes)));
    let serial = serial.join().unwrap();
    println!(
        "| nodes | Berth s | loads | serial loop s | speed-up | greedy s | ratio | greedy with free loads s | ratio |"
    );
    println!("| ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |");
    for (nodes, (seconds, loads)) in measured {
        let (greedy, ideal) = (greedy_packing_s(nodes, LOAD_S), greedy_packing_s(nodes, 0.0));
        let (speed_up, ratio, ideal_ratio) = (serial / seconds, seconds / greedy, seconds / ideal);
        println!(
            "| {nodes} | {seconds:.1} | {loads} | {serial:.1} | {speed_up:.2} | {greedy:.1} | {ratio:.2} | {ideal:.1} | {ideal_ratio:.2} |"
        );
    }
}
