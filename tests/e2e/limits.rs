//! `cpus` and `memory`, where the agent has cgroups.

use crate::assert_has;
use berth_tests::{Cluster, FakeNvml, has};

fn enforces(cluster: &Cluster, limit: &str) -> bool {
    let enforced = cluster.json("ctl nodes --json")[0]["enforced"].clone();
    has(&format!("cgroups that enforce `{limit}`"), enforced.as_array().unwrap().contains(&limit.into()))
}

#[test]
fn a_job_that_needs_more_than_its_memory_is_killed_and_told_so() {
    let cluster = Cluster::simulated(1);
    if enforces(&cluster, "memory") {
        let hold = "--memory 64M --run 'head -c $n /dev/zero | tail > /dev/null'";
        let rows = cluster.results(&cluster.ok(&format!("ctl submit --sweep n=200M,10M {hold}")));
        assert_eq!(crate::column(&rows, "/state"), "failed succeeded");
        assert_has(&cluster.show("1.1")["reason"], "out of memory: it needed more than its `memory` of 64");
        assert_has(cluster.run("ctl nodes").stderr, "memory");
    }
}

#[test]
fn a_job_gets_no_more_than_its_cpus_and_those_are_near_its_gpus() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let near = (0..64).rfind(|cpu| allowed.is_set(*cpu)).unwrap();
    let nvml = FakeNvml::new(1);
    nvml.set(0, "cpus", 1u64 << near);
    let cluster = Cluster::on_nvml(&nvml);
    if enforces(&cluster, "cpus") {
        let run = r#"grep Cpus_allowed_list /proc/self/status | cut -f2; TIMEFORMAT=%P; time { timeout 2 sh -c "while :; do :; done" || true; }"#;
        let said = cluster.ok(&format!("ctl submit --follow --cpus 0.1 --run '{run}'"));
        let (cpus, percent) = said.split_once('\n').unwrap();
        assert!(cpus == near.to_string() && percent.parse::<f64>().unwrap() < 15.0, "{said}");
    }
}
