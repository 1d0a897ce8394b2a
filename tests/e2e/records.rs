//! Who did what, who used what, and finding jobs.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Shell, wait_until};

fn ids(shell: &Shell, command: &str) -> String {
    column(shell.json(&format!("{command} --json")).as_array().unwrap(), "/id")
}

#[test]
fn events_and_a_periods_usage_outlast_the_job() {
    let Some(cluster) = Cluster::simulated(2).with_users() else { return };
    let now = || cluster.ok("date -u +%FT%T.%3NZ");
    let hours = |period: &str| {
        let all = cluster.json(&format!("ctl usage --json {period}"));
        all.as_array()
            .unwrap()
            .iter()
            .find(|it| it["user"] == "ann")
            .map_or(0.0, |it| it["gpu_hours"].as_f64().unwrap())
    };
    let before = now();
    cluster.ok(&format!("ann submit --name secret-plan --gpus 2 --run 'sleep 1; echo > begun; {AWAIT_GO}'"));
    cluster.await_line("begun");
    let middle = now();
    assert!(hours(&format!("--since {before}")) >= 2.0 / 3600.0, "what runs is counted too");
    cluster.ok("ctl cancel 1; ctl wait 1; true");
    let seconds = cluster.results("1")[0]["metrics"]["duration_s"].as_f64().unwrap();
    let whole = hours(&format!("--since {before}"));
    assert!(whole * 3600.0 >= 2.0 * seconds * 0.99 && (whole - hours("")).abs() < 1e-4, "{whole} for {seconds} s");
    let parts = hours(&format!("--until {middle}")) + hours(&format!("--since {middle}"));
    assert!((parts - whole).abs() < 1e-9, "{parts} isn't {whole}");

    cluster.ok("ann rm 1");
    assert_eq!([hours(&format!("--since {before}")), hours(&format!("--until {before}"))], [whole, 0.0]);
    let events = cluster.json(&format!("ctl events --since {before} --json"));
    let events = events.as_array().unwrap();
    assert_eq!(column(events, "/kind"), "submitted attempt_began cancelled attempt_ended ended removed");
    assert_eq!([0, 2, 5].map(|at| events[at]["actor"].as_str().unwrap()), ["ann", "admin", "ann"]);
    assert!(!cluster.ok("ctl events").contains("secret-plan"));
    assert_has(cluster.fails(2, "ctl events --since 11/01/2026"), "such as 2026-11-01");
    assert_has(cluster.fails(2, "ctl usage --since 1d --until 2d"), "earlier than");
}

#[test]
fn jobs_are_listed_and_cancelled_by_user_state_and_node() {
    let Some(mut cluster) = Cluster::simulated(2).with_users() else { return };
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    cluster.fails(1, "ann submit --node b --wait -- false");
    for submit in ["ann submit --node a", "bob submit --node a", "bob submit --node b", "ann submit", "bob submit"] {
        cluster.ok(&format!("{submit} --run '{AWAIT_GO}'"));
    }
    wait_until("three run", || ids(&cluster, "ctl jobs --state running") == "2 3 4");
    for (filter, expected) in [
        ("--user ann", "2 5"),
        ("--state FAILED,pending", "1 5 6"),
        ("--node b --all", "1 4"),
        ("--user bob --node a", "3"),
    ] {
        assert_eq!(ids(&cluster, &format!("ann jobs {filter}")), expected, "{filter}");
    }
    assert_has(cluster.fails(2, "ctl jobs --state done"), "the states are");
    cluster.fails(1, "ann cancel --user bob");
    cluster.fails(2, "ctl cancel --user ''");
    cluster.ok("ann cancel --state pending");
    assert_eq!(ids(&cluster, "ctl jobs"), "2 3 4 6");
    assert_has(cluster.ok("ctl drain a --reason 'a new fan'; ann nodes"), "job 2, then drained: a new fan");
    cluster.ok("ctl cancel --node a");
    wait_until("those on the node have ended", || ids(&cluster, "ctl jobs") == "4 6");
    assert_has(cluster.ok("ann nodes"), "a new fan");
}

#[test]
fn a_reserved_gpu_and_a_preempted_attempt_say_so_and_a_reason_counts_jobs() {
    let cluster = Cluster::simulated(3);
    cluster.ok(&format!("ctl submit --gpus 2 --run '{AWAIT_GO}'; ctl submit --gpus 3 -- true"));
    cluster.await_reason("2", "2 held by 1 Berth job");
    cluster.await_gpus("allocated allocated reserved");
    cluster.ok("touch go; ctl wait 2; rm go");

    cluster.ok(&format!("ctl submit --gpus 3 --preemptible --run 'echo > begun; {AWAIT_GO}'"));
    cluster.await_line("begun");
    cluster.ok("ctl submit --priority 1 --wait -- touch go; ctl wait 3");
    assert_has(&cluster.show("3")["attempts"][0]["reason"], "preempted");
}
