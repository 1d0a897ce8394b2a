//! What Berth costs a node: its memory and CPU, the pace of logs, and a job's own speed.

use crate::samples::{cpu_seconds, memory_mib, percentile};
use berth_tests::{Cluster, FakeNvml};
use std::time::{Duration, Instant};

const IDLE: Duration = Duration::from_secs(30);
const LOG_MB: f64 = 900.0;
const ROUNDS: usize = 7;
const SMALL_LOGS: usize = 2000;

fn seconds(cluster: &Cluster, script: &str) -> f64 {
    let began = Instant::now();
    cluster.ok(script);
    began.elapsed().as_secs_f64()
}

pub fn run() {
    let nvml = FakeNvml::new(8);
    let (simulated, cluster) = (Cluster::simulated(8), Cluster::on_nvml(&nvml));
    let agents =
        [("simulated", &simulated), ("fake NVML", &cluster)].map(|(gpus, cluster)| (gpus, cluster.agents[0].pid()));
    println!("| | figure | baseline | ratio |\n| --- | ---: | ---: | ---: |");
    let before = agents.map(|(_, pid)| cpu_seconds(pid));
    std::thread::sleep(IDLE);
    for ((gpus, pid), before) in agents.into_iter().zip(before) {
        let (share, mib) =
            ((cpu_seconds(pid) - before) / IDLE.as_secs_f64() * 100.0, memory_mib(pid, "status", "VmRSS"));
        println!("| an idle agent with 8 {gpus} GPUs: resident MiB, % of a core | {mib:.1}, {share:.2} | | |");
    }
    drop(simulated);

    cluster.ok("ctl submit --run 'echo $PPID $$ > pids; read -t 5 <> <(:) || true'");
    let pids = Vec::from_iter(cluster.await_line("pids").split(' ').map(|pid| pid.parse().unwrap()));
    let [supervisor, bash] = [pids[0], pids[1]].map(|pid| memory_mib(pid, "smaps_rollup", "Anonymous"));
    println!(
        "| a supervisor's own MiB, beside its job's bash | {supervisor:.2} | {bash:.2} | {:.1} |",
        supervisor / bash
    );
    cluster.ok("ctl wait 1");

    let flood = format!("yes $(seq -s x 40) | head -c {LOG_MB}000000 || true");
    let mb_per_s = |script: &str| LOG_MB / percentile(&[(); 3].map(|()| seconds(&cluster, script)), 0.5);
    let pipe = mb_per_s(&format!("({flood}) | tee file | wc -c; sync file; rm file"));
    let logs = mb_per_s(&format!(
        "id=$(ctl submit --run '{flood}'); test $(ctl logs -f $id | wc -c) = {LOG_MB}000000 && ctl wait $id && ctl rm $id"
    ));
    println!(
        "| MB/s from a job to `ctl logs -f`, beside a pipe and a synced file | {logs:.0} | {pipe:.0} | {:.2} |",
        logs / pipe
    );

    cluster.ok(&format!("ctl submit --wait --name small --repeat {SMALL_LOGS} -- echo one line"));
    cluster.ok("ctl logs small | split --lines 1 --suffix-length 3 - small.");
    let read = |command: &str| {
        percentile(&[(); 3].map(|()| seconds(&cluster, &format!("test $({command} | wc -l) = {SMALL_LOGS}"))), 0.5)
    };
    let (logs, files) = (read("ctl logs small"), read("cat small.*"));
    println!(
        "| seconds to print {SMALL_LOGS} points' logs, beside `cat` of as many files | {logs:.2} | {files:.2} | {:.0} |",
        logs / files
    );

    cluster.write("bin/work", "#!/bin/bash\nTIMEFORMAT=%R; time head -c 2G /dev/zero | md5sum >/dev/null");
    let took = |script: &str| cluster.ok(script).parse::<f64>().unwrap();
    let (alone, under): (Vec<f64>, Vec<f64>) =
        (0..ROUNDS).map(|_| (took("work 2>&1"), took("ctl submit --follow -- work"))).unzip();
    let (alone, under) = (percentile(&alone, 0.5), percentile(&under, 0.5));
    println!(
        "| seconds for a job that hashes 2 GiB, beside the same from a shell | {under:.2} | {alone:.2} | {:.3} |\n",
        under / alone
    );
}
