//! A job opens only its own GPUs. The device nodes are real and have no driver, so one that may be opened says ENXIO.

use crate::{AWAIT_GO, allocate, assert_has, may_unshare};
use berth_tests::{Cluster, FakeNvml, Terminal, wait_until};

/// Prints the nodes that the filter lets it open.
const OPENS: &str = r#"#!/bin/sh
export CUDA_VISIBLE_DEVICES=0,1,2
for node in nodes/*; do
  head -c 0 $node 2>&1 | grep -q 'Operation not permitted' || printf '%s ' ${node#nodes/}
done
echo"#;

/// Their minors are the reverse of their indexes.
fn three_gpus() -> Option<(FakeNvml, Cluster)> {
    let mut cluster = may_unshare().then(|| Cluster::new(None).with_users())??;
    let nvml = FakeNvml::new(3);
    cluster.ok("mkdir nodes; mknod -m 666 nodes/ctl c 195 255; mknod -m 666 nodes/null c 1 3");
    for gpu in 0..3 {
        nvml.set(gpu, "minor", 2 - gpu);
        cluster.ok(&format!("mknod -m 666 nodes/gpu{gpu} c 195 {}", 2 - gpu));
    }
    cluster.write("bin/opens", OPENS);
    cluster.export("NVML", nvml.path().display());
    Some((nvml, cluster))
}

fn assert_users_are_kept_to_their_gpus(mounts: &str) {
    let Some((nvml, mut cluster)) = three_gpus() else { return };
    cluster.add_unshared_agent(&[], mounts, &["--nvml-lib", &nvml.library()]);
    assert_has(&cluster.json("ctl nodes --json")[0]["enforced"], "gpus");
    assert_eq!(cluster.ok("bob submit --follow --gpus 0 -- opens"), "ctl null");
    assert_eq!(cluster.ok("ctl submit --follow -- opens"), "ctl gpu0 gpu1 gpu2 null", "the admin's jobs are free");

    let names = "echo $CUDA_VISIBLE_DEVICES / $BERTH_GPU_IDS / $BERTH_GPU_UUIDS";
    cluster.ok(&format!("ann submit --gpus 2 --gpu-ids 1,2 --run '{names}; opens; echo > begun; {AWAIT_GO}; opens'"));
    cluster.await_line("begun");
    let names_then = format!("0,1 / 1 2 / {},{}", nvml.get(1, "uuid"), nvml.get(2, "uuid"));
    let own = "ctl gpu1 gpu2 null";
    let exec = format!("ann exec 3 -- sh -c '{names}; opens'");
    assert_eq!(cluster.ok(&exec), format!("{names_then}\n{own}"));

    cluster.agents[0].restart_with(&["--isolate-gpus", "none"]);
    wait_until("the agent is back", || cluster.run("ann exec 3 -- true").status == 0);
    assert_eq!(cluster.ok(&exec), format!("{names_then}\n{own}"));
    assert_eq!(cluster.ok("bob submit --follow -- opens"), "ctl gpu0 gpu1 gpu2 null");
    let cgroup = cluster.ok("ann exec 3 -- printenv BERTH_ALLOCATION");
    cluster.agents[0].kill();
    cluster.write("go", "");
    wait_until("it ends with no agent", || {
        cluster.run("cat ../a/tasks/*.run/log | grep -cx 'ctl gpu1 gpu2 null '").stdout == "2\n"
    });
    cluster.agents[0].restart();
    cluster.ok("ann wait 3");
    assert_eq!(cluster.ok(&format!("find /sys/fs/cgroup -name berth-{cgroup} 2>/dev/null || true")), "");
}

#[test]
fn a_users_job_opens_only_its_own_gpus_also_through_exec_and_after_a_restart() {
    assert_users_are_kept_to_their_gpus("");
}

#[test]
fn the_same_holds_with_cgroup_v2_on_a_machine_that_has_v1_too() {
    assert_users_are_kept_to_their_gpus("umount -l /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup");
}

#[test]
fn with_isolate_gpus_all_the_admins_shared_server_and_its_points_are_kept_to_theirs() {
    let Some((nvml, mut cluster)) = three_gpus() else { return };
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--isolate-gpus", "all"]);
    cluster.submit("gpu_ids: [2]\nrepeat: 2\nserver: {run: opens; sleep 600, ready: 'null', per: []}\nrun: opens");
    let seen = cluster.ok("ctl wait 1; ctl logs 1.1 --server; ctl logs 1.2");
    assert_eq!(seen, "ctl gpu2 null \nctl gpu2 null");

    let agent = "ctl agent --name b --controller $BERTH_ADDR --token-file ../controller/join.token --data-dir ../b";
    let without_cgroups = format!("unshare --mount sh -c 'umount -l /sys/fs/cgroup; {agent} --isolate-gpus all'");
    assert_has(cluster.fails(1, &without_cgroups), "needs a device filter");
}

#[test]
fn an_amd_job_opens_only_its_own_render_nodes_and_counts_them_from_0() {
    let Some(cluster) = crate::amd::cluster("0x1002").with_users() else { return };
    cluster.ok("mkdir nodes; for minor in 128 129 130 131; do mknod -m 666 nodes/$minor c 226 $minor; done");
    cluster.write("bin/opens", OPENS);
    let seen = cluster.ok("ann submit --follow --gpus 2 --gpu-ids 1,3 --run 'echo $HIP_VISIBLE_DEVICES; opens'");
    assert_eq!(seen, "1,0\n128 130");
}

#[test]
fn without_a_filter_a_job_on_another_gpu_is_named_on_both_jobs_and_in_top() {
    let nvml = FakeNvml::new(3);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.submit(&format!("gpu_ids: [0]\nrun: echo > begun; {AWAIT_GO}"));
    cluster.await_line("begun");
    cluster.submit(&format!("gpu_ids: [1]\nrun: {}; {}; {AWAIT_GO}", allocate("0", 500), allocate("2", 500)));
    let trespass = "job 2 has used GPU 0, which isn't its own";
    for job in ["1", "2"] {
        wait_until("the job is told", || cluster.show(job)["warnings"].to_string().contains(trespass));
    }
    cluster.await_gpus("allocated allocated busy");
    assert_eq!(cluster.gpu_reason(0), format!("job 1; {trespass}"));
    assert_eq!(cluster.gpu_reason(2), "job 2 has used GPU 2, which isn't its own");
    if let Some(terminal) = Terminal::open(&cluster) {
        terminal.enter("ctl top");
        terminal.await_text("job 2 has used GPU 0");
    }
    cluster.write("go", "");
    for job in ["1", "2"] {
        assert_has(&cluster.results(job)[0]["warnings"], trespass);
    }
    assert!(cluster.results("1")[0]["metrics"]["energy_j"].is_null());
}
