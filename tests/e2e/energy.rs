//! Energy over the right stretch of time, on GPUs whose power changes and whose counter loses energy when it is read.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, FakeNvml, Image, wait_until};
use serde_json::{Value, json};

/// `draw WATTS` makes the job's GPUs draw that much from now on.
const DRAW: &str = "#!/bin/sh\nfor gpu in $BERTH_GPU_IDS; do echo $(date +%s%N) $1 >> $NVML/$gpu/power; done";

fn cluster_on(nvml: &FakeNvml) -> Cluster {
    let cluster = Cluster::on_nvml(nvml);
    cluster.write("bin/draw", DRAW);
    cluster
}

/// Each stretch between two changes of a GPU's power, as seconds and watts.
fn stretches(nvml: &FakeNvml, gpu: u32) -> Vec<(f64, f64)> {
    let numbers: Vec<f64> = nvml.get(gpu, "power").split_whitespace().map(|number| number.parse().unwrap()).collect();
    numbers.windows(3).step_by(2).map(|change| ((change[2] - change[0]) / 1e9, change[1])).collect()
}

/// What a GPU drew during a run that began and ended at 50 W.
fn true_joules(nvml: &FakeNvml, gpu: u32, duration_s: f64) -> f64 {
    50.0 * duration_s + stretches(nvml, gpu).iter().map(|(seconds, watts)| seconds * (watts - 50.0)).sum::<f64>()
}

#[track_caller]
fn assert_within(percent: f64, measured: &Value, truth: f64) {
    let error = measured.as_f64().map(|measured| (measured / truth - 1.0).abs() * 100.0);
    assert!(error.is_some_and(|error| error < percent), "{measured} isn't within {percent}% of {truth}");
}

#[test]
fn three_seconds_are_within_five_percent_and_leave_out_the_servers_start() {
    let nvml = FakeNvml::new(2);
    let cluster = cluster_on(&nvml);
    let job = "gpus: 2\nserver: {run: sleep 1; echo up; sleep 600, ready: up}\nrun: draw 300; sleep 1; draw 120; sleep 1; draw 380; sleep 1; draw 50";
    let metrics = &cluster.results(&cluster.submit(job))[0]["metrics"];
    let duration = metrics["duration_s"].as_f64().unwrap();
    let truth = true_joules(&nvml, 0, duration) + true_joules(&nvml, 1, duration);
    assert_within(5.0, &metrics["energy_j"], truth);
    assert_within(5.0, &metrics["avg_power_w"], truth / duration);
}

#[test]
fn twenty_seconds_are_within_two_percent_and_the_driver_is_read_sparingly_even_while_someone_watches() {
    let nvml = FakeNvml::new(1);
    let cluster = cluster_on(&nvml);
    cluster.submit(
        "run: touch $NVML/0/calls; for watts in 100 390 220 330 150; do draw $watts; sleep 4; done; draw 50; mv $NVML/0/calls .",
    );
    let _watchers = ["a", "b"].map(|log| cluster.spawn(log, "ctl metrics 1 -f"));
    let row = &cluster.results("1")[0];
    let duration = row["metrics"]["duration_s"].as_f64().unwrap();
    assert_within(2.0, &row["metrics"]["energy_j"], true_joules(&nvml, 0, duration));
    assert_eq!(row["warnings"], json!([]));
    for (call, most) in [("counter", duration + 1.0), ("processes", duration + 1.0), ("power", 10.0 * duration)] {
        let calls = cluster.read("calls").lines().filter(|line| *line == call).count();
        assert!(calls as f64 <= most && (calls > 0 || call == "counter"), "{calls} calls for {call} in {duration} s");
    }
}

#[test]
fn a_counter_that_someone_else_reads_down_is_not_believed() {
    let nvml = FakeNvml::new(1);
    let cluster = cluster_on(&nvml);
    let row = &cluster.results(&cluster.submit("run: echo $(date +%s%N) 100000 >> $NVML/0/losses; sleep 4"))[0];
    assert_within(2.0, &row["metrics"]["avg_power_w"], 50.0);
    assert_has(&row["warnings"], "the energy counter of GPU 0 gave");
}

#[test]
fn energy_comes_from_whichever_sensor_there_is_and_is_null_with_none() {
    let nvml = FakeNvml::new(3);
    for (gpu, missing) in [(0, "no_counter"), (1, "no_power"), (2, "no_counter"), (2, "no_power")] {
        nvml.set(gpu, missing, 1);
    }
    nvml.set(2, "used_mib", -1);
    let cluster = Cluster::on_nvml(&nvml);
    let rows = cluster.results(&cluster.submit("sweep: {gpu: [0, 1, 2]}\ngpu_ids: $gpu\nrun: sleep 3"));
    rows[..2].iter().for_each(|row| assert_within(5.0, &row["metrics"]["avg_power_w"], 50.0));
    assert_eq!(["energy_j", "avg_power_w", "peak_memory_mib"].map(|name| &rows[2]["metrics"][name]), [&Value::Null; 3]);
}

/// Loads at 390 W with much memory, works at 200 and 300 W, and cleans up at 100 W.
const PHASES: &str = r#"
run: |
  echo 70000 > $NVML/0/used_mib; draw 390; sleep 2; echo 900 > $NVML/0/used_mib
  draw 200; echo begin; sleep 2; echo end 1; echo begin; draw 300; sleep 2; echo end 2
  draw 100; sleep 2; echo 4 > $NVML/0/used_mib; draw 50; echo tokens 100
measure: {from: begin, to: '^end \d'}
metrics: {tokens: 'tokens (\d+)', j_per_token: {expr: energy_j / tokens}}
"#;

fn assert_only_the_work_is_measured(nvml: &FakeNvml, row: &Value) {
    let work = &stretches(nvml, 0)[1..3];
    let seconds: f64 = work.iter().map(|(seconds, _)| seconds).sum();
    let joules: f64 = work.iter().map(|(seconds, watts)| seconds * watts).sum();
    for (metric, truth) in [
        ("measured_s", seconds),
        ("energy_j", joules),
        ("avg_power_w", joules / seconds),
        ("j_per_token", joules / 100.0),
    ] {
        assert_within(5.0, &row["metrics"][metric], truth);
    }
    assert!(row["metrics"]["duration_s"].as_f64() > Some(8.0));
    assert_eq!((&row["metrics"]["peak_memory_mib"], &row["warnings"]), (&900.into(), &json!([])));
}

#[test]
fn measure_narrows_energy_and_peaks_to_the_first_from_and_the_last_to() {
    let nvml = FakeNvml::new(1);
    let cluster = cluster_on(&nvml);
    let row = &cluster.results(&cluster.submit(PHASES))[0];
    assert_only_the_work_is_measured(&nvml, row);
    let whole_run = true_joules(&nvml, 0, row["metrics"]["duration_s"].as_f64().unwrap());
    assert_within(5.0, &cluster.json("ctl usage --json")[0]["energy_j"], whole_run);
}

#[test]
fn a_window_with_one_end_runs_to_the_runs_own_and_a_line_that_never_comes_gives_null() {
    let nvml = FakeNvml::new(4);
    let cluster = Cluster::on_nvml(&nvml);
    for flags in ["from=mark", "to=mark", "from=absent", "from=mark --measure to=early"] {
        cluster.ok(&format!("ctl submit --measure {flags} --run 'echo early; sleep 2; echo mark; sleep 4'"));
    }
    for (id, seconds) in [("1", 4.0), ("2", 2.0)] {
        assert_within(10.0, &cluster.results(id)[0]["metrics"]["measured_s"], seconds);
    }
    for (id, cause) in [("3", "no line matched `absent`"), ("4", "no line matched `early` after `from`")] {
        let row = &cluster.results(id)[0];
        let measured = ["measured_s", "energy_j", "avg_power_w", "peak_memory_mib"].map(|name| &row["metrics"][name]);
        assert_eq!(measured, [&Value::Null; 4]);
        assert!(row["metrics"]["duration_s"].is_number());
        assert_has(&row["warnings"], cause);
    }
}

#[test]
fn a_window_in_a_container_is_as_long_as_its_lines_are_apart() {
    let mut cluster = Cluster::simulated(1);
    let Some(_image) = Image::build(&mut cluster) else { return };
    let id = cluster.ok(
        "ctl submit --image $IMAGE --measure from=a --measure to=b --run 'sleep 1; echo a; sleep 3; echo b; sleep 1'",
    );
    assert_within(10.0, &cluster.results(&id)[0]["metrics"]["measured_s"], 3.0);
}

#[test]
fn a_window_goes_on_through_a_restart_of_the_agent_unless_it_ends_meanwhile() {
    let nvml = FakeNvml::new(2);
    let mut cluster = Cluster::on_nvml(&nvml);
    let job = |wait: &str| {
        format!("run: echo from; {wait}; echo to; echo > ended; {AWAIT_GO}\nmeasure: {{from: from, to: to}}")
    };
    cluster.submit(&job(&format!("{AWAIT_GO}; sleep 3")));
    cluster.submit(&job("until [ -e away ]; do sleep 0.02; done"));
    wait_until("both windows have begun", || {
        cluster.run("cat $(find ../a -name window.json) | grep -o marks | wc -l").stdout.trim() == "2"
    });
    cluster.agents[0].kill();
    cluster.write("away", "");
    cluster.await_line("ended");
    cluster.agents[0].restart();
    cluster.await_node("a", "ready");
    cluster.write("go", "");
    assert_within(5.0, &cluster.results("1")[0]["metrics"]["avg_power_w"], 50.0);
    let row = &cluster.results("2")[0];
    assert_eq!(row["metrics"]["energy_j"], Value::Null);
    assert_has(&row["warnings"], "the agent restarted");
}
