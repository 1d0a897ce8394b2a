//! A row's conditions and its metrics.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, has_program, wait_until};
use serde_json::{Value, json};

/// Lets a job's change to a GPU be seen before the job goes on: two readings later, it surely has been.
fn await_two_readings(cluster: &Cluster, nvml: &FakeNvml) {
    for used in [60_000, 70_000, 60_001] {
        nvml.set(0, "used_mib", used);
        wait_until("a heartbeat has the reading", || {
            cluster.json("ctl nodes --json")[0]["gpus"][0]["memory_used_mib"] == used
        });
    }
    nvml.set(0, "used_mib", 4);
}

#[test]
fn a_row_records_its_conditions_and_blames_only_strangers() {
    if !has_program("git") {
        return;
    }
    let nvml = FakeNvml::new(2);
    let cluster = Cluster::on_nvml(&nvml);
    let commit = cluster.ok("git init -q . && git -c user.name=t -c user.email=t@localhost commit -qm first --allow-empty && git gc -q && git rev-parse HEAD");
    // A process that a container engine started has the engine's shim as an ancestor, and not the job.
    cluster.ok("cp /bin/bash containerd-shim-runc-v2");
    let _engine = cluster
        .spawn("engine.log", &format!("./containerd-shim-runc-v2 -c '({AWAIT_GO}) & echo $! > container; wait'"));
    let container = cluster.await_line("container");
    cluster.submit(&format!(
        "gpus: 2\nrun: printf '%s 9\\n' $$ {container} > $NVML/0/processes; echo > started; {AWAIT_GO}"
    ));
    cluster.await_line("started");
    nvml.set(1, "processes", format!("{} 100", std::process::id()));
    nvml.set(1, "throttle", 0x20);
    await_two_readings(&cluster, &nvml);
    cluster.write("go", "");

    let row = &cluster.results("1")[0];
    let stranger = format!("a stranger (pid {}) used GPU 1 during the run", std::process::id());
    assert_eq!(row["warnings"], json!([stranger, "GPU 1 was thermally throttled"]));
    let facts = [
        "node",
        "gpu_model",
        "gpu_ids",
        "driver",
        "power_limit_w",
        "peak_temperature_c",
        "mean_clock_mhz",
        "git_commit",
    ];
    assert_eq!(
        json!(facts.map(|fact| &row[fact])),
        json!(["a", "Fake A100", [0, 1], "550.00.fake", 350, 61, 1410, commit])
    );
    assert_eq!(row["metrics"]["peak_memory_mib"], 70_004);
}

#[test]
fn metrics_come_from_regexes_files_and_expressions() {
    let cluster = Cluster::simulated(1);
    let rows = cluster.results(&cluster.submit(
        r#"
sweep: {n: '[2]'}
run: |
  printf 'speed 1\rspeed \033[32m1,234.5\033[0m\n'
  echo '{"a": {"b": [7, 1e3]}, "bad": NaN}' > "$BERTH_OUTPUT_DIR/result-1.json"
  printf '{"loss": 9}\n{"loss": 0.5}\n' > "steps-$n.jsonl"
  echo '{"auto": 3, "deep": {"x": -1}, "text": "no", "speed": 0}' > "$BERTH_OUTPUT_DIR/metrics.json"
metrics:
  speed: 'speed (\S+)'
  never: 'absent (\d+)'
  picked: {file: result-*.json, key: a.b.1}
  bad: {file: result-*.json}
  loss: {file: steps-$n.jsonl, key: loss}
  ratio: {expr: picked / auto / loss * 3}
  by_zero: {expr: speed / 0}
"#,
    ));
    let mut metrics = rows[0]["metrics"].clone();
    assert!(metrics["duration_s"].take().as_f64() > Some(0.0));
    let expected = json!({
        "speed": 1234.5, "never": null, "picked": 1000, "bad": null, "loss": 0.5, "ratio": 2000, "by_zero": null, "auto": 3,
        "deep.x": -1, "duration_s": null, "energy_j": null, "avg_power_w": null, "peak_memory_mib": null,
    });
    assert_eq!(metrics, expected);
    assert_eq!(
        rows[0]["warnings"],
        json!([
            "metric `never`: its regex `absent (\\d+)` never matched",
            "metric `bad`: `bad` in result-1.json isn't a number"
        ])
    );
    assert_eq!(cluster.json(r"ctl results 1 --json --metric 'never=speed (\d)$'")[0]["metrics"]["never"], 1);
    assert_eq!(cluster.json(r"ctl results 1 --json --metric 'picked=speed (\d)$'")[0]["metrics"]["ratio"], 2);
}

#[test]
fn a_bad_metrics_json_gives_a_warning_and_costs_no_other_metric() {
    let cluster = Cluster::simulated(4);
    cluster.write("outside.json", r#"{"leak": 1}"#);
    let rows = cluster.results(&cluster.submit(
        r#"
sweep: {how: ['echo { >', 'truncate -s 5G', mkfifo, 'ln -s $OLDPWD/outside.json', mkdir]}
run: cd "$BERTH_OUTPUT_DIR"; eval "$how metrics.json"; echo speed 5
metrics: {speed: 'speed (\d+)'}
"#,
    ));
    assert_eq!(column(&rows, "/metrics/speed"), "5 5 5 5 5");
    let causes = [
        "isn't valid JSON",
        "isn't valid JSON",
        "isn't a regular file",
        "is a link out of the output directory",
        "isn't a regular file",
    ];
    rows.iter().zip(causes).for_each(|(row, cause)| assert_has(&row["warnings"], cause));
    assert!(rows[3]["metrics"].get("leak").is_none());
    cluster.ok("rm ../a/outputs/1/2-*/metrics.json");
}

#[test]
fn readings_and_metrics_stream_while_the_job_runs() {
    let nvml = FakeNvml::new(2);
    let cluster = Cluster::on_nvml(&nvml);
    cluster
        .submit(&format!("gpu_ids: [1]\nrun: echo step 1; {AWAIT_GO}; echo step 2\nmetrics: {{step: 'step (\\d+)'}}"));
    let mut follower = cluster.spawn("stream", "ctl metrics 1 -f --json");
    wait_until("the first value shows", || follower.log().contains(r#""metrics":{"step":1}"#));
    cluster.write("go", "");
    assert_eq!(follower.wait(), Some(0));
    let lines: Vec<Value> = follower.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(json!([lines[0]["gpus"][0]["index"], lines[0]["gpus"][0]["power_w"]]), json!([1, 50]));
    assert_eq!(
        json!([lines[lines.len() - 1]["state"], lines[lines.len() - 1]["metrics"]["step"]]),
        json!(["succeeded", 2])
    );
}

#[test]
fn check_fails_a_point_and_cutoff_ends_its_series() {
    let cluster = Cluster::simulated(4);
    let id = cluster.submit(
        r#"
sweep: {size: [1, 2], batch: [1, 2, 3, 4]}
run: echo served $((size * batch < 4))
metrics: {served: 'served (\d+)'}
check: served > 0
cutoff: {axis: batch, when: failed || batch == 3}
"#,
    );
    assert_eq!(
        column(&cluster.results(&id), "/state"),
        "succeeded succeeded succeeded skipped succeeded failed skipped skipped"
    );
    assert_eq!(cluster.show("1.6")["reason"], "the check failed: `served > 0` with served = 0");
    cluster.ok("ctl wait 1");
}

#[test]
fn reuse_runs_only_the_points_that_are_new_or_differ() {
    let cluster = Cluster::simulated(1);
    cluster.write(
        "job.yaml",
        "sweep: {n: [1, 2]}\nrun: echo $n >> ran; echo a $n b ${n}0; [ $n != 2 -o -e fixed ]\nmetrics: {a: 'a (\\d+)'}",
    );
    cluster.fails(1, "ctl submit -f job.yaml --wait");
    let rows = cluster
        .results(&cluster.ok(r"touch fixed; ctl submit -f job.yaml --reuse 1 --sweep n=3,1,2 --metric 'b=b (\d+)'"));
    assert_eq!((cluster.read("ran").as_str(), column(&rows, "/metrics/b").as_str()), ("1\n2\n3\n2\n", "30 10 20"));
    assert_eq!(
        (column(&rows, "/reused_from").as_str(), cluster.ok("ctl logs 2.2").as_str()),
        ("null 1.1 null", "a 1 b 10")
    );
    assert_has(cluster.fails(1, "ctl submit -f job.yaml --reuse 2 --sweep n=1,9 --after 1 --wait"), "skipped");
    assert_has(cluster.fails(0, "ctl submit -f job.yaml --reuse 2 --wait"), "reused 2 of 2");
    assert_has(cluster.fails(0, "ctl submit -f job.yaml --reuse 2 --repeat 2 --wait"), "reused 2 of 4");
    assert_has(cluster.fails(0, "ctl submit -f job.yaml --reuse 2 --env FAST=1 --wait"), "reused 0 of 2");
}
