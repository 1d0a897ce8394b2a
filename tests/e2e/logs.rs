//! Output: live, and byte for byte.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, files_under, has_program, wait_until};

#[test]
fn binary_output_progress_bars_and_a_100_mb_line_arrive_unchanged() {
    let cluster = Cluster::simulated(1);
    cluster.ok(r"{ head -c 300000 /dev/urandom; printf '10%%\r20%%\r\033[0m\n'; head -c 100000000 /dev/zero | tr '\0' x; } > expected");
    cluster.ok("ulimit -v 2097152; ctl submit --follow -- cat expected | cmp - expected");
    cluster.ok("ctl logs 1 | cmp - expected");
    assert_eq!(cluster.ok("ctl logs 1 | head -c 3 | wc -c"), "3");
    wait_until("the node has let go of the log", || files_under(&cluster.state("a/tasks")).is_empty());
}

#[test]
fn python_output_shows_as_it_is_written() {
    if !has_program("python3") {
        return;
    }
    let cluster = Cluster::simulated(1);
    cluster.write("job.py", "import os, sys, time\nprint('out')\nprint('err', file=sys.stderr)\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint('end')");
    cluster.ok("ctl submit -- python3 job.py");
    let mut follower = cluster.spawn("followed", "ctl logs -f 1");
    wait_until("both lines show", || follower.log() == "out\nerr\n");
    cluster.write("go", "");
    assert_eq!((follower.wait(), follower.log().as_str()), (Some(0), "out\nerr\nend\n"));
}

#[test]
fn a_reader_that_reads_nothing_does_not_hold_up_the_job() {
    let cluster = Cluster::simulated(1);
    cluster.submit("run: echo first; until [ -e reading ]; do sleep 0.02; done; head -c 50000000 /dev/zero");
    let script =
        format!("ctl logs -f 1 | {{ read -r first; touch reading; {AWAIT_GO}; wc -c; }} & ctl wait 1; touch go; wait");
    let rest: u64 = cluster.ok(&script).parse().unwrap();
    assert_eq!(rest, 50_000_000);
}

#[test]
fn a_sweeps_lines_name_their_point_and_tail_takes_the_last() {
    let cluster = Cluster::simulated(2);
    let followed = cluster.ok(r#"ctl submit --follow --sweep n=a,b --run 'printf "1$n\n2$n\n3$n"' | sort"#);
    assert_eq!(followed, "[1.1] 1a\n[1.1] 2a\n[1.1] 3a\n[1.2] 1b\n[1.2] 2b\n[1.2] 3b");
    assert_eq!(cluster.ok("ctl logs 1"), followed);
    assert_eq!(cluster.ok("ctl logs -f 1 --tail 1"), "[1.1] 3a\n[1.2] 3b");
    assert_eq!(cluster.ok("ctl logs 1.2 --tail 2; ctl logs 1.2 --tail 0"), "2b\n3b");
}

#[test]
fn small_and_large_logs_of_many_points_come_in_order_and_give_each_point_its_own_metric() {
    let cluster = Cluster::simulated(8);
    let is_large = "(( BERTH_POINT % 16 == 5 ))";
    cluster
        .ok(&format!("ctl submit --wait --repeat 70 --run 'if {is_large}; then seq 60000; fi; echo n=$BERTH_POINT'"));
    let lines_of = |point| {
        let numbers = (1..=if point % 16 == 5 { 60_000 } else { 0 }).map(|number| number.to_string());
        numbers.chain([format!("n={point}")]).map(move |line| format!("[1.{point}] {line}"))
    };
    assert!(cluster.ok("ctl logs 1").lines().eq((1..=70).flat_map(lines_of)));
    let rows = cluster.json(r"ctl results 1 --json --metric 'n=n=(\d+)'").as_array().unwrap().clone();
    assert!(
        rows.iter().map(|row| row["metrics"]["n"].as_f64()).eq((1..=70).map(|point| Some(point.into()))),
        "{rows:?}"
    );
}

#[test]
fn a_log_over_the_cap_keeps_its_head_and_tail_and_the_metric_at_its_end() {
    let mut cluster = Cluster::new(None);
    cluster.add_agent("a", &["--simulate-gpus", "1", "--log-cap", "1MiB"]);
    let rows = cluster.results(&cluster.submit("run: seq 1000000\nmetrics: {last: '^(\\d+)$'}"));
    assert_eq!(rows[0]["metrics"]["last"], 1_000_000);
    assert_has(&rows[0]["warnings"], "to keep the log within 1 MiB");
    assert_eq!(cluster.ok("ctl logs 1 | sed -n '1p;$p'"), "1\n1000000");
    assert!(cluster.ok("ctl logs 1").len() < (1 << 20) + 200);
}
