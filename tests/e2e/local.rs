//! The machine's own cluster.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{FakeNvml, Shell, is_running, repository, signal, wait_until};
use rustix::process::Signal;

fn pid(shell: &Shell) -> u32 {
    shell.json("cat $BERTH_HOME/running.json")["pid"].as_u64().unwrap() as u32
}

#[test]
fn the_quickstart_computes_and_measures_within_two_gib_of_address_space() {
    let shell = Shell::default();
    let outcome = shell.run(&format!(
        "ulimit -v 2097152; ctl submit -f {}/examples/quickstart.yaml --simulate-gpus 4 --wait",
        repository().display()
    ));
    assert_eq!((outcome.status, outcome.stdout.lines().count()), (0, 7), "{outcome:?}");
    assert_has(outcome.stderr, "started this machine's own cluster");
    assert_has(outcome.stdout, "Simulated GPU");
    let checksum = |n: u64| {
        (0..n * n * n).map(|i| (i / n / n * n + i % n) % 7 * ((i % n * n + i / n % n) % 5)).sum::<u64>().to_string()
    };
    let rows = shell.results("1");
    assert_eq!(column(&rows, "/metrics/checksum"), [32, 64, 128, 32, 64, 128].map(checksum).join(" "));
    assert!(
        rows.iter()
            .all(|row| row["metrics"]["mflop_per_s"].as_f64() > Some(0.0) && row["metrics"]["energy_j"].is_null())
    );
}

#[test]
fn first_commands_at_once_start_one_cluster() {
    let shell = Shell::default();
    let ids = shell.ok("for n in 1 2 3 4; do ctl submit --simulate-gpus 1 -- true 2>> said & done | sort");
    assert_eq!((ids.as_str(), shell.read("said").matches("started").count()), ("1\n2\n3\n4", 1));
    assert_eq!(shell.ok("stat -c %a $BERTH_HOME $BERTH_HOME/controller/admin.token"), "700\n600");
}

#[test]
fn simulation_is_never_a_fallback() {
    let (mut shell, nvml) = (Shell::default(), FakeNvml::new(0));
    shell.export("BERTH_NVML_LIB", nvml.library());
    assert_has(shell.fails(2, "ctl submit -- true"), "add `--simulate-gpus 4`");
    shell.ok("ctl submit --simulate-gpus 4 --wait -- true; ctl down");
    assert_has(shell.fails(2, "ctl submit -- true"), "has 0 GPUs");
    assert_has(shell.fails(1, "ctl up --nvml-lib ./missing.so"), "can't load NVML");
    assert_eq!(shell.show("1")["state"], "succeeded");
}

#[test]
fn jobs_outlive_a_stop_and_a_crash() {
    let shell = Shell::default();
    shell.ok("ctl up --simulate-gpus 1");
    shell.submit(&format!("sweep: {{n: [1, 2]}}\nrun: echo > started; {AWAIT_GO}; echo $n"));
    shell.await_line("started");
    assert_has(shell.fails(1, "ctl submit --simulate-gpus 2 -- true"), "stop it with `ctl down`");
    assert_has(shell.fails(0, "ctl down"), "1 job left");
    assert_eq!(shell.show("1")["state"], "running");
    signal(pid(&shell), Signal::KILL);
    assert_eq!(shell.ok("touch go; ctl wait 1 && ctl logs 1"), "[1.1] 1\n[1.2] 2");
}

#[test]
fn a_cluster_started_on_demand_exits_when_idle_and_keeps_its_results() {
    let shell = Shell::default();
    shell.ok("BERTH_IDLE_EXIT=1s ctl submit --simulate-gpus 1 --run 'grep PPid /proc/$PPID/status | cut -f2 > daemon; echo kept'");
    let daemon = shell.await_line("daemon").parse().unwrap();
    wait_until("it exits", || !is_running(daemon));
    assert_eq!(shell.ok("BERTH_SIMULATE_GPUS=1 ctl logs 1"), "kept");
}
