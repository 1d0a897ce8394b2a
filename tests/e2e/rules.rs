//! A lab's limits on time, and its named admins.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, wait_until};
use serde_json::json;

#[test]
fn users_jobs_keep_to_the_clusters_timeouts_or_their_own_also_after_a_restart() {
    let Some(mut cluster) = Cluster::simulated(4).with_users() else { return };
    assert_has(cluster.fails(1, "ann policy --max-timeout 1h"), "admin");
    assert_has(cluster.fails(2, "ctl policy --default-timeout 2h --max-timeout 1h"), "maximum");
    assert_has(cluster.fails(2, "ctl policy --max-timeout soon"), "such as `12h`");
    cluster.ok("ctl policy --default-timeout 1s --max-timeout 1h; ctl users update bob --max-timeout 3h");
    cluster.controller.restart();
    cluster.await_node("a", "ready");
    assert_eq!(
        cluster.json("bob policy --json"),
        json!({"default_timeout_s": 1, "max_timeout_s": 3600, "idle_timeout_s": null, "own": {"max_timeout_s": 10800}})
    );

    cluster.fails(124, "ann submit --wait -- sleep 600");
    assert_has(cluster.fails(2, "ann submit --timeout 2h -- true"), "at most 1h");
    cluster.ok(&format!("bob submit --timeout 2h --run 'echo > begun; {AWAIT_GO}'; ctl submit --run '{AWAIT_GO}'"));
    cluster.await_line("begun");
    wait_until("its node has said when it began", || !cluster.show("2")["time_left_s"].is_null());
    assert_has(cluster.run("bob update 2 --timeout 4h").stderr, "3h");
    let (limited, of_admin) = (cluster.show("2"), cluster.show("3"));
    assert_eq!((limited["timeout_s"].as_f64(), of_admin["timeout_s"].as_f64()), (Some(7200.0), None));
    assert!((6900.0..=7200.0).contains(&limited["time_left_s"].as_f64().unwrap()), "{limited}");
    assert_has(cluster.ok("ctl jobs"), "time left");

    // Only the ends of a sweep are checked at submit.
    cluster.ok("ctl users update ann --max-timeout 1s");
    cluster.write("job.yaml", "sweep: {t: [1s, 9h, 0.9s]}\ntimeout: $t\nrun: sleep 600");
    let id = cluster.ok("ann submit -f job.yaml");
    assert_eq!(column(&cluster.results(&id), "/state"), "timed_out timed_out timed_out");
}

#[test]
fn a_job_whose_gpus_all_do_nothing_is_warned_and_then_cancelled() {
    let nvml = FakeNvml::new(4);
    (0..3).for_each(|gpu| nvml.set(gpu, "utilization", 0));
    let Some(cluster) = Cluster::on_nvml(&nvml).with_users() else { return };
    cluster.ok("ctl policy --idle-timeout 4s");
    for submit in ["ctl submit --gpu-ids 0", "bob submit --gpus 2 --gpu-ids 2,3", "ann submit --gpu-ids 1"] {
        cluster.ok(&format!("{submit} --run '{AWAIT_GO}'"));
    }
    wait_until("it is cancelled", || cluster.show("3")["state"] == "cancelled");
    assert_has(&cluster.show("3")["reason"], "did nothing for the idle timeout of 4s");
    let events =
        cluster.ok("ctl events | grep -w 'job 3' | grep -ow -e idle_warned -e 'controller *cancelled' | xargs");
    assert_eq!(events, "idle_warned controller cancelled");
    // The admin's job has no limit, and one of the other's GPUs works.
    assert!(cluster.show("1")["idle_s"].as_f64() >= Some(4.0));
    assert_eq!(column(cluster.json("ctl jobs --json").as_array().unwrap(), "/state"), "running running");
}

#[test]
fn a_named_admin_has_the_admins_rights_until_they_are_taken_away() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok(&format!("bob submit --run 'echo private; echo > begun; {AWAIT_GO}'"));
    cluster.await_line("begun");
    cluster.fails(1, "ann cancel 1");
    cluster.ok("ctl users update ann --admin; ann users add carl; ann cancel 1; ann wait 1; true");
    assert_eq!(cluster.ok("ann logs 1"), "private");
    let mut events = cluster.json("ann events --json").as_array().unwrap().clone();
    events.retain(|event| event["actor"] == "ann");
    assert_eq!(
        (column(&events, "/kind"), column(&events, "/subject")),
        ("user_added cancelled".into(), "user carl job 1".into())
    );
    cluster.ok("ctl users update ann --admin=false");
    cluster.fails(1, "ann logs 1");
    cluster.fails(1, "ann users add dora");
}
