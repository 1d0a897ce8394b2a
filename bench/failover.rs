//! From the leader's end until a job that is submitted at that moment starts, with three controllers on etcd.

use crate::samples::{now_ms, percentile};
use berth_tests::{Replicas, Shell};
use rustix::process::Signal;
use std::time::Duration;

const SAMPLES: u64 = 20;

pub fn run() {
    let Some(mut cluster) = Replicas::start(Shell::default(), None) else { return };
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    println!("| the leader gets | {SAMPLES} samples: median ms | longest ms | ratio |\n| --- | ---: | ---: | ---: |");
    let mut baseline = None;
    for (what, signal) in [
        ("nothing", None),
        ("SIGTERM", Some(Signal::TERM)),
        ("SIGKILL", Some(Signal::KILL)),
        ("SIGSTOP", Some(Signal::STOP)),
    ] {
        let mut samples = Vec::new();
        for sample in 0..SAMPLES {
            let leader = cluster.await_all_candidates()[0];
            cluster.ok("ctl submit --wait -- true");
            // So that the signal falls at each point of the lease's renewals.
            std::thread::sleep(Duration::from_millis(1000 * sample / SAMPLES));
            let began = now_ms();
            signal.inspect(|signal| cluster.controllers[leader].daemon.signal(*signal));
            let started: f64 = cluster.ok("ctl submit --follow --run 'echo $EPOCHREALTIME'").parse().unwrap();
            samples.push(started * 1e3 - began);
            signal.inspect(|_| cluster.controllers[leader].daemon.restart());
            signal.inspect(|_| {
                berth_tests::wait_until("it stands by", || {
                    cluster.candidate_addresses().last() == Some(&cluster.controllers[leader].address)
                })
            });
        }
        let (median, longest) = (percentile(&samples, 0.5), percentile(&samples, 1.0));
        println!("| {what} | {median:.0} | {longest:.0} | {:.1} |", median / *baseline.get_or_insert(median));
    }
    println!();
}
