//! `search`, on jobs whose right answer is known.

use crate::results::{check_report, has_browser};
use crate::{assert_has, column};
use berth_tests::{Cluster, Etcd, Shell, wait_until};
use serde_json::{Value, json};

/// Each size keeps its bound up to a rate of 11, 26 and 41, and so serves 11, 13 and 10.25 for each GPU.
const JOB: &str = r#"
gpus: $tp
sweep:
  tp: [1, 2, 4]
  rate: {from: 1, to: 64, step: 1}
run: |
  echo $tp:$rate >> ran-$BERTH_JOB_ID
  while [ -e pause ] && [ $(wc -l < ran-$BERTH_JOB_ID) = 4 ]; do sleep 0.02; done
  [ ! -e broken-$tp ]
  edge=$((tp == 1 ? 11 : tp == 2 ? 26 : 41))
  echo "latency $((100 * rate * rate / edge / edge)) served $((rate < edge ? rate : edge))"
metrics: {p99_ms: 'latency (\d+)', served_per_s: 'served (\d+)'}
search:
  axis: rate
  within: p99_ms <= 100
"#;
const BEST: &str = "  best: max:served_per_s / tp\n";

/// Waits for the job, and gives the parameters of its answer.
fn answer(shell: &Shell, id: &str) -> String {
    shell.run(&format!("ctl wait {id}"));
    let describe = |point: &Value| {
        let params = &shell.show(point.as_str().unwrap())["params"];
        format!("{}:{}", params["tp"].as_str().unwrap(), params["rate"].as_str().unwrap())
    };
    Vec::from_iter(shell.show(id)["answer"].as_array().unwrap().iter().map(describe)).join(" ")
}

fn runs(shell: &Shell, id: &str) -> usize {
    shell.read(&format!("ran-{id}")).lines().count()
}

#[test]
fn a_search_states_the_best_point_and_its_cost_and_leaves_out_the_rest() {
    let cluster = Cluster::simulated(8);
    cluster.write("job.yaml", &format!("{JOB}{BEST}"));
    let said = cluster.ok("ctl submit -f job.yaml --wait");
    let ran = runs(&cluster, "1");
    // How many it takes depends on which series ends a point first.
    assert!(ran < 192 / 4, "{said}");
    for statement in [said, cluster.ok("ctl show 1"), cluster.run("ctl wait 1").stderr] {
        assert_has(&statement, "tp=2 rate=26 gives served_per_s=26 p99_ms=100 (1.90)");
        assert_has(&statement, &format!("{ran} of 192 points"));
    }
    assert_eq!((cluster.show("1")["answer"].clone(), cluster.results("1").len()), (json!(["1.90"]), ran));
    let all = cluster.json("ctl results 1 --all --json");
    assert_eq!(column(all.as_array().unwrap(), "/state").matches("skipped").count(), 192 - ran);
    if has_browser() {
        check_report(&cluster, "--expect-plots p99_ms --expect-answer 'tp=2 rate=26'");
    }

    assert_eq!(answer(&cluster, &cluster.submit(JOB)), "1:11 2:26 4:41");
    assert_eq!(answer(&cluster, &cluster.ok("ctl submit -f job.yaml --reuse 2")), "1:11 2:26 4:41");
    assert_eq!(runs(&cluster, "3"), 0);
}

#[test]
fn killing_the_controller_changes_no_choice() {
    for etcd in [None, Etcd::start()] {
        let mut cluster = Cluster::new(etcd);
        cluster.add_agent("a", &["--simulate-gpus", "4"]);
        let job = format!("{JOB}{BEST}max_parallel: 1");
        assert_eq!(answer(&cluster, &cluster.submit(&job)), "2:26");
        cluster.write("pause", "");
        cluster.submit(&job);
        wait_until("the fourth point runs", || runs(&cluster, "2") == 4);
        cluster.controller.kill();
        cluster.ok("rm pause");
        cluster.controller.restart();
        assert_eq!(answer(&cluster, "2"), "2:26");
        assert_eq!(cluster.read("ran-2"), cluster.read("ran-1"));
    }
}

#[test]
fn a_point_that_fails_is_outside_and_a_retry_takes_the_search_further() {
    let cluster = Cluster::simulated(8);
    cluster.write("broken-2", "");
    assert_eq!(answer(&cluster, &cluster.submit(&format!("{JOB}{BEST}"))), "1:11");
    assert_has(cluster.ok("ctl wait 1 2>&1"), "failed, which counts as outside");
    cluster.ok("rm broken-2; ctl retry 1");
    assert_eq!(answer(&cluster, "1"), "2:26");

    let said = cluster.fails(1, "ctl submit -f job.yaml --search 'within=p99_ms < 0' --wait 1>&2");
    assert_has(said, "none, since no point that ran is within");
    assert_eq!((&cluster.show("2")["state"], &cluster.show("2")["answer"]), (&json!("failed"), &json!([])));
}

#[test]
fn a_budget_ends_a_search_which_says_what_is_open_and_repeats_go_to_the_winner() {
    let cluster = Cluster::simulated(8);
    cluster.write("job.yaml", &format!("{JOB}{BEST}"));
    assert_has(cluster.ok("ctl submit -f job.yaml --search budget=4 --wait"), "open: the budget has run out");
    assert_eq!(runs(&cluster, "1"), 4);
    assert_eq!(answer(&cluster, &cluster.ok("ctl submit -f job.yaml --repeat 3")), "2:26");
    assert!(cluster.read("ran-2").matches("2:26\n").count() == 3 && runs(&cluster, "2") < 192 / 2);
}

#[test]
fn a_search_that_cant_work_is_refused_at_submit() {
    let shell = Shell::default();
    let refusal = |job: &str, flags: &str| {
        shell.write("job.yaml", job);
        shell.fails(2, &format!("ctl submit -f job.yaml --dry-run {flags}"))
    };
    assert_has(refusal(JOB, "--search 'within=p99_msec < 5'"), "p99_ms`");
    assert_has(refusal(JOB, "--search axis=rates"), "`rate`");
    assert_has(refusal(JOB, "--search best=served_per_s"), "write `max:EXPR` or `min:EXPR`");
    assert_has(refusal(JOB, "--search budget=0"), "a number of points");
    assert_has(refusal(JOB, "--sweep rate=low,high"), "number");
    let load = "sweep: {rate: [1, 2]}\nserver: {run: serve $BERTH_PORT}\nload: {rate: $rate}\nsearch: {axis: rate}";
    assert_has(refusal(load, "--search 'within=p99_ttft < 5'"), "p99_ttft_ms");
    assert_has(refusal(load, "--search best=max:goodput_per_s"), "give `load` an `slo`");
}
