//! Who goes first: fair share, caps, changes of mind, backfill and preemption.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, wait_until};

#[test]
fn a_large_sweep_does_not_hold_up_another_users_job_whatever_its_priority() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.write(
        "sweep.yaml",
        &format!("sweep: {{n: {{from: 1, to: 10000}}}}\npriority: 9\nrun: echo ann >> order; {AWAIT_GO}"),
    );
    cluster.ok("ann submit -f sweep.yaml");
    cluster.await_line("order");
    cluster.ok(
        "chmod 666 order; bob submit --run 'echo bob >> order'; ctl submit --priority 1 --run 'echo admin >> order'",
    );
    assert_eq!(["1", "2", "3"].map(|id| cluster.show(id)["queue_position"].clone()), [3, 2, 1]);
    cluster.ok("touch go; ctl wait 2; ctl cancel 1");
    assert_eq!(cluster.ok("head -3 order"), "ann\nadmin\nbob");
}

#[test]
fn a_cap_holds_and_usage_is_counted_through_a_restart() {
    let nvml = FakeNvml::new(4);
    let Some(mut cluster) = Cluster::on_nvml(&nvml).with_users() else { return };
    cluster.ok("ctl users update ann --max-gpus 2");
    assert_has(cluster.fails(2, "ann submit --gpus 3 -- true"), "may hold only 2");
    cluster.ok(&format!("ann submit --sweep n=1,2,3 --run '{AWAIT_GO}; sleep 0.3'"));
    cluster.await_reason("1.3", "ann has 2 of the 2 allowed");
    cluster.ok("bob submit --gpus 2 --wait -- true; touch go");
    let rows = cluster.results("1");
    let sum = |name: &str| rows.iter().map(|row| row["metrics"][name].as_f64().unwrap()).sum::<f64>();
    cluster.controller.restart();
    let usage =
        cluster.json("bob usage --json").as_array().unwrap().iter().find(|row| row["user"] == "ann").unwrap().clone();
    assert!((usage["energy_j"].as_f64().unwrap() / sum("energy_j") - 1.0).abs() < 1e-3, "{usage}");
    assert!(usage["gpu_hours"].as_f64().unwrap() * 3600.0 >= 0.9, "{usage}");
    assert_eq!((&usage["gpus_now"], &usage["max_gpus"]), (&0.into(), &2.into()));
}

#[test]
fn jobs_are_held_released_and_changed() {
    let mut cluster = Cluster::simulated(2);
    cluster.ok(&format!("ctl submit --gpus 2 --run 'echo > begun; sleep 600'; ctl submit --sweep n=1,2 --max-parallel 1 --run '{AWAIT_GO}'; ctl hold 2"));
    cluster.await_line("begun");
    cluster.fails(124, "ctl update 1 --timeout 1s; ctl wait 1");
    cluster.controller.restart();
    cluster.ok("ctl submit --wait --gpus 2 -- true");
    cluster.await_reason("2", "held until `ctl release 2`");
    cluster.ok("ctl release 2");
    cluster.await_reason("2.2", "`max_parallel` is 1");
    cluster.ok("ctl update 2 --max-parallel none --priority -3");
    cluster.await_gpus("allocated allocated");
    assert_eq!(cluster.show("2")["priority"], -3);
    assert_has(cluster.fails(1, "touch go; ctl wait 2; ctl hold 2"), "has ended");
}

#[test]
fn only_what_cannot_delay_a_wide_job_fills_in() {
    let cluster = Cluster::simulated(2);
    cluster.ok(&format!(
        "ctl submit --timeout 1h --run '{AWAIT_GO}'; ctl submit --gpus 2 --run 'echo wide >> order'
        ctl submit --run 'echo endless >> order'; ctl submit --timeout 2h --run 'echo long >> order'
        ctl submit --wait --timeout 10m --run 'echo short >> order'"
    ));
    cluster.await_reason("4", "kept for job 2");
    assert_eq!(["2", "3", "4"].map(|id| cluster.show(id)["queue_position"].clone()), [1, 2, 3]);
    assert_eq!(cluster.ok("touch go; ctl wait 3; ctl wait 4; head -2 order"), "short\nwide");
}

#[test]
fn a_sweep_has_an_estimated_finish_once_a_point_has_run() {
    let cluster = Cluster::simulated(1);
    cluster.ok(&format!("ctl submit --sweep n=1,2,3 --run 'test $n = 1 || {AWAIT_GO}'; ctl wait 1.1"));
    let job = cluster.show("1");
    assert!(job["estimated_finish_at"].as_str() > job["started_at"].as_str(), "{job}");
    assert_has(cluster.ok("ctl show 1"), "ends in about");
}

#[test]
fn a_preemptible_job_gives_way_with_its_signal_and_runs_again_without_a_retry() {
    let cluster = Cluster::simulated(1);
    cluster.submit(&format!(
        "preemptible: true\nstop_signal: USR1\nstop_grace: 5m\nrun: |
  trap 'echo saving > stopped; until [ -e saved ]; do sleep 0.02; done; exit 1' USR1
  echo $BERTH_ATTEMPT >> order; set +e; {AWAIT_GO}"
    ));
    cluster.await_line("order");
    cluster.ok("ctl submit --run 'echo equal >> order'; ctl submit --priority 1 --run 'echo urgent >> order'");
    cluster.await_line("stopped");
    cluster.await_reason("3", "waits for job 1, which it has preempted");
    cluster.ok("touch saved; ctl wait 3");
    wait_until("it runs again", || cluster.read("order").lines().count() == 3);
    assert_eq!(cluster.ok("touch go; ctl wait 1; ctl wait 2; cat order"), "1\nurgent\n2\nequal");
    assert_has(column(cluster.show("1")["attempts"].as_array().unwrap(), "/reason"), "preempted by job 3");
}

#[test]
fn a_user_can_neither_raise_a_timeout_that_let_a_job_in_nor_lift_the_admins_hold() {
    let Some(mut cluster) = Cluster::simulated(2).with_users() else { return };
    cluster.ok(&format!("ann submit --timeout 1h --run '{AWAIT_GO}'; ctl submit --priority 1 --gpus 2 -- true; bob submit --timeout 10m --run '{AWAIT_GO}'"));
    cluster.await_gpus("allocated allocated");
    cluster.controller.restart();
    assert_has(
        cluster.fails(1, "bob hold 3 && bob release 3 && ctl hold 3 && bob hold 3 && bob release 3"),
        "the admin has held",
    );
    assert_has(cluster.fails(1, "bob update 3 --timeout none"), "only the admin");
    cluster.ok("bob update 3 --timeout 5m && ann update 1 --timeout 30m && ctl update 3 --timeout 3h");
}
