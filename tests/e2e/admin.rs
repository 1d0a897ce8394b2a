//! The admin's limits hold, whatever users ask for.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, FakeNvml, Shell};

#[test]
fn an_exclusive_job_counts_and_is_charged_as_all_of_its_nodes_gpus() {
    let Some(mut cluster) = Cluster::simulated(4).with_users() else { return };
    let exclusive = format!("ann submit --gpus 0 --exclusive true --run '{AWAIT_GO}'");
    cluster.ok("ctl users update ann --max-gpus 1");
    assert_has(
        cluster.fails(2, &exclusive),
        "needs 4 GPUs at once, as `exclusive` counts all of a node's, but ann may hold only 1",
    );

    cluster.add_agent("b", &["--simulate-gpus", "2"]);
    cluster.ok(&format!("ctl users update ann --max-gpus 5; ctl drain b; {exclusive}; {exclusive}; ctl undrain b"));
    cluster.await_gpus("allocated allocated allocated allocated");
    cluster.controller.restart();
    cluster.await_node("b", "ready");
    cluster.await_reason("2", "needs 2 GPUs, as `exclusive` counts all of a node's, but ann has 4 of the 5 allowed");
    assert_eq!(cluster.json("ctl usage --json")[0]["gpus_now"], 4);
    cluster.ok("touch go; ann wait 1 && ann wait 2");
    assert!(cluster.json("ctl usage --json")[0]["gpu_hours"].as_f64() > Some(0.0));
}

#[test]
fn what_the_admin_has_set_a_user_can_tighten_but_not_lift() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok(&format!(
        "ann submit --repeat 3 --run '{AWAIT_GO}'; ctl update 1 --timeout 1h --priority -5 --max-parallel 2"
    ));
    for change in ["--timeout 2h", "--timeout none", "--priority 0", "--max-parallel 3", "--max-parallel none"] {
        assert_has(cluster.fails(1, &format!("ann update 1 {change}")), "only the admin can raise it");
    }
    cluster.ok("ann update 1 --timeout 30m --priority -9 --max-parallel 1 && ann update 1 --timeout 1h --priority -5");
    cluster.ok("ctl update 1 --timeout none && ann update 1 --timeout 2h");
}

#[test]
fn a_job_that_a_reservation_waits_for_cannot_extend_itself() {
    let Some(cluster) = Cluster::simulated(2).with_users() else { return };
    cluster.ok(&format!(
        "ann submit --timeout 1h --run '{AWAIT_GO}' && ann update 1 --timeout 2h && bob submit --gpus 2 -- true"
    ));
    for timeout in ["3h", "none"] {
        assert_has(
            cluster.fails(1, &format!("ann update 1 --timeout {timeout}")),
            "job 2 has reserved the GPUs of job 1",
        );
    }
    cluster.ok("ann update 1 --timeout 1h && ctl update 1 --timeout 3h && touch go && bob wait 2");
}

#[test]
fn on_a_shared_clusters_node_ctl_says_how_to_log_in_unless_a_cluster_of_ones_own_is_asked_for() {
    let nvml = FakeNvml::new(1);
    let _cluster = Cluster::on_nvml(&nvml);
    let mut newcomer = Shell::default();
    newcomer.export("BERTH_NVML_LIB", nvml.library());
    for command in ["ctl submit -- true", "ctl jobs"] {
        assert_has(
            newcomer.fails(1, command),
            "belong to a shared cluster: get its address and a token from its admin, and run `ctl login",
        );
    }
    newcomer.ok("ctl submit --simulate-gpus 1 --wait -- true && ctl down && ctl up && ctl submit --wait -- true");
}
