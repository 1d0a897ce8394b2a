//! Nodes that go silent, with and without `requeue_after`, and nodes that an admin drains or removes.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, is_running, wait_until};
use rustix::process::Signal;

/// With the node `b` too, which gets no job until `a` is full.
fn two_nodes() -> Cluster {
    let mut cluster = Cluster::simulated(1);
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    cluster
}

#[test]
fn a_frozen_nodes_attempt_runs_on_and_reports_later_while_the_sweep_goes_on_elsewhere() {
    let cluster = two_nodes();
    let script = format!("echo > started$n; {AWAIT_GO}; echo $BERTH_NODE; [ $n != 1 ] || exit 9");
    cluster.submit(&format!("sweep: {{n: [1, 2, 3, 4]}}\nrun: {script}"));
    cluster.await_line("started1");
    cluster.agents[0].signal(Signal::STOP);
    cluster.await_node("a", "unreachable");
    cluster.ok("touch go; ctl wait 1.4");
    assert_eq!(cluster.show("1.1")["state"], "running");
    cluster.agents[0].signal(Signal::CONT);
    assert_eq!(column(&cluster.results("1"), "/node"), "a b b b");
    assert_eq!((cluster.show("1.1")["exit_code"].clone(), cluster.ok("ctl logs 1.1")), (9.into(), "a".to_owned()));
}

#[test]
fn with_requeue_after_a_job_moves_only_once_it_is_dead_even_if_it_ignores_its_signal() {
    for server in ["", "server: {run: exec sleep 600}"] {
        let mut cluster = two_nodes();
        cluster.write("bin/job", "#!/bin/bash\nexec 9> lock; flock -n 9 || exit 3\n[ $BERTH_NODE = b ] && exit\ntrap 'echo > signalled' TERM; echo $$ > pid; while :; do sleep 0.05; done");
        cluster.submit(&format!("requeue_after: 4s\nstop_grace: 10m\nrun: [job]\n{server}"));
        let pid = cluster.await_line("pid").parse().unwrap();
        cluster.agents[0].signal(Signal::STOP);
        // The new leader knows nothing of the last renewal.
        cluster.controller.restart();
        cluster.ok("ctl wait 1 && test -e signalled");
        assert!(!is_running(pid));
        let attempts = cluster.show("1")["attempts"].as_array().unwrap().clone();
        assert_eq!(
            (column(&attempts, "/state").as_str(), column(&attempts, "/node").as_str()),
            ("lost succeeded", "a b")
        );
        cluster.agents[0].signal(Signal::CONT);
        cluster.ok("ctl submit --wait --node a -- true");
    }
}

#[test]
fn a_lease_is_renewed_for_as_long_as_there_is_contact_and_through_restarts() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit("requeue_after: 6s\nrun: echo > started; sleep 13");
    cluster.await_line("started");
    cluster.agents[0].restart();
    cluster.controller.restart();
    cluster.ok("ctl wait 1");
    assert_eq!(cluster.show("1")["attempts"].as_array().unwrap().len(), 1);
    assert_has(cluster.fails(2, "ctl submit --requeue-after 0 -- true"), "`never`, or a duration");
}

#[test]
fn a_removed_nodes_points_run_again_and_are_stopped_if_it_comes_back() {
    let mut cluster = Cluster::simulated(2);
    cluster.submit("sweep: {n: [1]}\nrun: '[ $BERTH_NODE = b ] || { echo seen; echo $$ > pid; sleep 600; }'");
    cluster.submit("run: echo > started; sleep 600");
    let pid = cluster.await_line("pid").parse().unwrap();
    wait_until("both run", || cluster.read("started") == "\n" && cluster.ok("ctl logs 1.1") == "seen");
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    assert_has(cluster.fails(1, "ctl nodes remove a"), "stop its agent first");
    assert_has(cluster.fails(1, "ctl nodes remove nonesuch"), "there is no node `nonesuch`");
    cluster.agents[0].kill();
    cluster.await_node("a", "unreachable");
    assert_has(cluster.ok("ctl nodes remove a 2>&1"), "taking your word");
    cluster.controller.restart();
    assert_eq!(
        (column(&cluster.results("1"), "/state"), column(&cluster.results("2"), "/state")),
        ("succeeded".into(), "lost".into())
    );
    assert_eq!(column(cluster.json("ctl nodes --json").as_array().unwrap(), "/name"), "b");
    wait_until("its log is in the object store", || {
        cluster.run("ls ../controller/objects/logs/*/*.partial").status == 0
    });
    assert_eq!(cluster.ok("ctl logs 1.1 --attempt 1"), "seen");
    cluster.agents[0].restart();
    wait_until("the old attempt is stopped", || !is_running(pid));
    cluster.await_gpus("free free");
}

#[test]
fn draining_lets_work_finish_starts_none_and_survives_restarts() {
    let mut cluster = Cluster::simulated(3);
    cluster.submit(&format!("run: {AWAIT_GO}"));
    cluster.ok("ctl drain a --gpu 1; ctl drain a; ctl submit --gpus 2 --run 'echo $BERTH_GPU_IDS'");
    assert_has(cluster.fails(1, "ctl drain a --gpu 7"), "its GPUs are [0, 1, 2]");
    cluster.controller.restart();
    cluster.agents[0].restart();
    cluster.await_node("a", "draining");
    assert_eq!(cluster.gpu_states(), "allocated drained drained");
    cluster.ok("touch go; ctl wait 1");
    cluster.await_reason("2", "node a is draining");
    assert_eq!(cluster.ok("ctl undrain a 2>&1"), "GPU 1 is still drained: `ctl undrain a --gpu 1`");
    assert_eq!(cluster.ok("ctl wait 2; ctl logs 2; ctl submit --gpus 3 -- true"), "0 2\n3");
    cluster.await_reason("3", "has 2 free, 1 drained");
    cluster.ok("ctl undrain a --gpu 1; ctl wait 3");
}

#[test]
fn a_second_agent_on_the_same_gpus_or_with_a_copied_directory_is_refused() {
    let (nvml, mut cluster) = (FakeNvml::new(2), Cluster::new(None));
    cluster.add_agent("a", &["--nvml-lib", &nvml.library(), "--gpus", "0"]);
    let agent = format!(
        "ctl agent --controller $BERTH_ADDR --token-file ../controller/join.token --nvml-lib {}",
        nvml.library()
    );
    assert_has(cluster.fails(1, &format!("{agent} --name b --data-dir b")), "GPU 0 already belongs to node a");
    cluster.add_agent("b", &["--nvml-lib", &nvml.library(), "--gpus", "1"]);
    assert_has(
        cluster.fails(1, &format!("cp -r ../a copy; {agent} --gpus 0 --name a --data-dir copy")),
        "a copy of this data directory",
    );
    assert_eq!(cluster.agents[0].log().matches("connected to").count(), 1);
}

#[test]
fn output_that_had_arrived_survives_a_power_cut_that_shortens_the_nodes_copy() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit(&format!("run: seq 1000; {AWAIT_GO}"));
    wait_until("it has arrived", || cluster.ok("ctl logs 1").ends_with("1000"));
    cluster.agents[0].kill();
    cluster.write("go", "");
    wait_until("it is in the object store", || cluster.run("ls ../controller/objects/logs/*/*.partial").status == 0);
    cluster.ok("truncate -s 21 ../a/tasks/*.run/log");
    cluster.agents[0].restart();
    wait_until("the log is complete", || cluster.run("ls ../controller/objects/logs/*/*.run").status == 0);
    cluster.ok("ctl logs 1 | cmp - <(seq 1000)");
}
