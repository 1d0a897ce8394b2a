//! Ordinary input is taken, and a mistake in it is named.

use crate::results::{check_report, has_browser};
use crate::{assert_has, column};
use berth_tests::{Cluster, Shell};

fn dry_run(shell: &Shell, flags: &str, param: &str) -> String {
    column(
        shell.json(&format!("ctl submit --dry-run --json {flags} -- true")).as_array().unwrap(),
        &format!("/params/{param}"),
    )
}

#[test]
fn values_of_a_flag_are_split_as_a_row_of_csv() {
    assert_eq!(dry_run(&Shell::default(), r#"--sweep 'v="[8,16]","[32,64]"'"#, "v"), "[8,16] [32,64]");
}

#[test]
fn inf_is_a_number() {
    let cluster = Cluster::simulated(1);
    assert_eq!(dry_run(&cluster, "--sweep rate=1,4,inf --where 'rate > 2'", "rate"), "4 inf");
    assert_eq!(dry_run(&cluster, "--sweep rate=1,4,inf --derive 'n=min(rate * 10, 99)'", "n"), "10 40 99");
    let rows = cluster.results(
        &cluster.submit("sweep: {rate: [1, 10, 4, inf, 2]}\nrun: 'true'\ncutoff: {axis: rate, when: rate > 99}"),
    );
    assert_eq!(column(&rows, "/state"), "succeeded succeeded succeeded succeeded skipped");
    assert_eq!(
        cluster.ok("ctl results 1 --where 'rate > 2' --sort -rate --columns rate --format csv"),
        "rate\ninf\n10\n4"
    );
}

#[test]
fn any_name_of_a_metric_can_be_chosen() {
    let cluster = Cluster::simulated(1);
    cluster.results(&cluster.submit(
        r#"
sweep: {acc: [2, 1, 3]}
run: |
  echo "{\"acc,none\": $acc, \"pass@1\": -$acc}" > $BERTH_OUTPUT_DIR/metrics.json
metrics: {twice: {expr: '`acc,none` * 2'}}"#,
    ));
    let rows = |flags: &str| cluster.ok(&format!("ctl results 1 --format csv {flags} | tail -n +2 | xargs"));
    assert_eq!(rows("--columns acc,acc,none,twice --sort -acc,none,id"), "3,3,6 2,2,4 1,1,2");
    assert_eq!(rows("--columns pass@1 --where 'acc,none > 1 && `pass@1` > -3'"), "-2");
    assert_eq!(rows("--columns acc,none --summary --pareto max:acc,none,min:pass@1"), "3");
    assert_eq!(rows("--metric 'half={expr: twice / 4}' --columns half"), "1 0.5 1.5");
}

#[test]
fn a_finer_range_reuses_the_points_that_it_shares_and_otherwise_says_why_not() {
    let cluster = Cluster::simulated(2);
    let submit = |flags: &str| cluster.fails(0, &format!("ctl submit --wait --run 'echo $r' {flags}"));
    submit("--sweep 'r={from: 1, to: 3, step: 1}'");
    assert_has(submit("--sweep 'r={from: 1, to: 3, step: 0.5}' --reuse 1"), "reused 3 of 5 points");
    assert_has(
        submit("--sweep r=1 --env A=b --reuse 1"),
        "0 of 1 point from job 1: even the points most alike differ in `env`",
    );
    assert_has(submit("--sweep r=9 --reuse 1"), "differ in the parameters");
    assert_has(submit("--sweep r=9.0 --reuse last"), "reused 0 of 1");
}

#[test]
fn a_result_file_may_be_huge_or_csv_and_a_key_may_count_from_the_end() {
    let cluster = Cluster::simulated(1);
    let rows = cluster.results(&cluster.submit(
        r#"
run: |
  { echo '{"requests": ['; (yes "{\"text\": \"$(printf %01000d 0)\"}," || true) | head -100000; echo '{"x": 7}], "tps": 5}'; } > big.json
  printf 'step;loss\r\n1;0.9\r\n2;0.25\r\n\r\n' > $BERTH_OUTPUT_DIR/log.csv
  echo '[{"x": 1}, {"x": 2}]' > list.json
metrics:
  tps: {file: big.json}
  deep: {file: big.json, key: requests.-1.x}
  loss: {file: log.csv}
  last: {file: list.json, key: -1.x}"#,
    ));
    assert_eq!(
        ["tps", "deep", "loss", "last"].map(|name| column(&rows, &format!("/metrics/{name}"))),
        ["5", "7", "0.25", "2"]
    );
    cluster.ok("test $(stat -c %s big.json) -gt 100000000");
}

#[test]
fn a_new_file_metric_is_read_from_the_stored_outputs() {
    let cluster = Cluster::simulated(2);
    cluster.write(
        "job.yaml",
        "sweep: {n: [1, 2]}\nrun: |\n  echo '{\"a\": {\"b\":' $n }} | tee outside.json > $BERTH_OUTPUT_DIR/r-$n.json",
    );
    cluster.ok("ctl submit -f job.yaml --wait");
    let new = "--json --metric 'b={file: r-$n.json, key: a.b}' --metric 'c={file: outside.json, key: a.b}'";
    for command in ["results 1", "submit -f job.yaml --reuse 1 --wait", "results 2"] {
        let rows = cluster.json(&format!("ctl {command} {new}")).as_array().unwrap().clone();
        assert_eq!([column(&rows, "/metrics/b"), column(&rows, "/metrics/c")], ["1 2", "null null"], "{command}");
        assert_has(&rows[0]["warnings"], "no file matches `outside.json` in the stored output directory");
    }
}

#[test]
fn a_missing_interpreter_and_a_broken_pipe_are_named() {
    let cluster = Cluster::simulated(1);
    cluster.write("bench", "#!/gone/venv/bin/python3\nprint(1)\n");
    assert_has(cluster.fails(127, "ctl submit --wait -- ./bench"), "/gone/venv/bin/python3");
    let said = cluster.fails(141, "ctl submit --wait --run 'x=$(seq 200000 | head -1)'");
    assert_has(&said, "broken pipe");
    assert_has(&said, "pipefail");
}

#[test]
fn checkpoints_come_in_natural_order_and_a_report_labels_them_by_what_differs() {
    let cluster = Cluster::simulated(2);
    cluster.ok("mkdir ckpt; touch ckpt/step-{500,1000,1500,2000,10000}.pth");
    let paths = [500, 1000, 1500, 2000, 10000].map(|step| format!("ckpt/step-{step}.pth"));
    assert_eq!(dry_run(&cluster, "--sweep 'c={glob: ckpt/*}'", "c"), paths.join(" "));
    cluster.ok(r"ctl submit --wait --sweep c=$(LC_ALL=C ls ckpt/* | paste -sd,) --metric 'step=(\d+)' -- echo {c}");
    assert_eq!(cluster.ok("ctl results 1 --sort c --columns c --format csv | tail -n +2"), paths.join("\n"));
    if has_browser() {
        check_report(&cluster, "--expect-plots step --expect-ticks 500,1000,1500,2000,10000");
    }
}

#[test]
fn common_mistakes_name_their_cause() {
    let cluster = Cluster::simulated(1);
    let refusal = |job: &str| {
        cluster.write("job.yaml", job);
        cluster.run("ctl submit -f job.yaml --dry-run").stderr
    };
    assert_has(refusal("run: x\nmetrics: {p99: 'P99 TTFT (ms): (\\S+)'}"), r"\(ms\)");
    let beside = "run: x\nsweep: {rate: [1, 2]}\nmetrics: {p99_ms: '(\\d+)'}\ncutoff: {axis: rate, when: p99 > 5}";
    assert_has(refusal(beside), "did you mean `p99_ms`?");
    assert_has(refusal("run: x $n\nsweep: {n: [1]}\nmetrics: {m: {file: 'r-{n}.json'}}"), "write `${n}`");
    assert_has(refusal("run: x\nserver:\n  run: serve &"), "`&`");
    let job = "run: |\n  echo '{\"latency\": {\"p99\": 1}}' > r.json\nmetrics: {p99: {file: r.json}}";
    assert_has(&cluster.results(&cluster.submit(job))[0]["warnings"], "did you mean `latency.p99`?");
}
