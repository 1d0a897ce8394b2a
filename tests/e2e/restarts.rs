//! `kill -9` of a daemon in the middle of a job, with either store.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Daemon, Etcd, is_running, signal, wait_until};
use rustix::process::Signal;

fn with_either_store(test: impl Fn(Cluster)) {
    for etcd in [None].into_iter().chain(Etcd::start().map(Some)) {
        let mut cluster = Cluster::new(etcd);
        cluster.add_agent("a", &["--simulate-gpus", "2"]);
        test(cluster);
    }
}

/// The job prints before the kill, and prints more and exits either while the daemon is down or after it is back.
fn survives_the_death_of(daemon: fn(&mut Cluster) -> &mut Daemon) {
    with_either_store(|mut cluster| {
        for ends_while_down in [true, false] {
            cluster.ok("rm -f go pid followed");
            let id = cluster.submit(&format!(
                "run: seq 50000; echo $$ > pid; {AWAIT_GO}; seq 50001 99999; exit 42\nmetrics: {{n: '(\\d+)'}}"
            ));
            let mut follower = cluster.spawn("follower.log", &format!("ctl logs -f {id} > followed"));
            let pid = cluster.await_line("pid").parse().unwrap();
            wait_until("the first half is through", || cluster.read("followed").ends_with("\n50000\n"));
            daemon(&mut cluster).kill();
            if ends_while_down {
                cluster.write("go", "");
                wait_until("the job exits", || !is_running(pid));
            }
            daemon(&mut cluster).restart();
            wait_until("the node is back", || cluster.json("ctl nodes --json")[0]["state"] == "ready");
            cluster.fails(42, &format!("touch go; ctl wait {id}"));
            assert_eq!(follower.wait(), Some(0));
            cluster.ok(&format!("seq 99999 | cmp - followed && ctl logs {id} | cmp - followed"));
            let attempts = &cluster.show(&id)["attempts"];
            assert_eq!((attempts.as_array().unwrap().len(), &attempts[0]["metrics"]["n"]), (1, &99999.into()));
        }
    });
}

#[test]
fn a_job_survives_the_controller() {
    survives_the_death_of(|cluster| &mut cluster.controller);
}

#[test]
fn a_job_survives_the_agent() {
    survives_the_death_of(|cluster| &mut cluster.agents[0]);
}

#[test]
fn each_point_runs_once_and_alone_on_its_gpu_while_the_daemons_keep_dying() {
    with_either_store(|mut cluster| {
        let id = cluster.submit("sweep: {n: {from: 1, to: 120}}\nrun: mkdir gpu$BERTH_GPU_IDS; echo $n | tee -a ran; rmdir gpu$BERTH_GPU_IDS");
        for round in 1..=10 {
            wait_until("more points have run", || cluster.read("ran").lines().count() >= round * 10);
            if round % 2 == 0 { &mut cluster.controller } else { &mut cluster.agents[0] }.restart();
        }
        cluster.ok(&format!(
            "ctl wait {id} && sort -n ran | cmp - <(seq 120) && ctl logs {id} | cut -d' ' -f2 | cmp - <(seq 120)"
        ));
    });
}

#[test]
fn a_cancel_reaches_a_node_that_was_away_even_through_a_new_controller() {
    let mut cluster = Cluster::simulated(2);
    cluster.submit("sweep: {n: [1]}\nrun: echo $$ $n > started; sleep 600");
    cluster.await_line("started");
    cluster.agents[0].kill();
    wait_until("the node shows as gone", || cluster.json("ctl nodes --json")[0]["state"] == "unreachable");
    assert_has(&cluster.show("1.1")["reason"], "node a is unreachable");
    cluster.ok("ctl cancel 1.1; ctl submit -- true");
    assert_eq!(cluster.show("2")["reason"], "needs 1 GPU; node a is unreachable");
    cluster.controller.restart();
    cluster.agents[0].restart();
    assert_eq!(column(&cluster.results("1"), "/state"), "cancelled");
    cluster.ok("ctl wait 2");
}

#[test]
fn a_job_that_a_new_cluster_does_not_know_keeps_its_gpu_until_it_ends() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit(&format!("run: echo > started; {AWAIT_GO}; echo > finished"));
    cluster.await_line("started");
    cluster.controller.kill();
    cluster.ok("rm ../controller/store.redb");
    cluster.controller.restart();
    wait_until("the node is back", || cluster.json("ctl nodes --json")[0]["gpus"][0]["state"] == "busy");
    cluster.ok("ctl submit -- test -e finished && touch go && ctl wait 1");
}

#[test]
fn a_service_that_ends_while_the_agent_is_away_keeps_its_status() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit(&format!("server: {{run: 'echo $$ > pid; echo up; {AWAIT_GO}', ready: up}}"));
    wait_until("it is ready", || cluster.show("1")["address"].is_string());
    cluster.agents[0].kill();
    cluster.write("go", "");
    wait_until("it exits", || !is_running(cluster.await_line("pid").parse().unwrap()));
    cluster.agents[0].restart();
    cluster.ok("ctl wait 1");
}

#[test]
fn a_restart_while_the_server_is_stopping_keeps_the_points_own_result() {
    let mut cluster = Cluster::simulated(1);
    cluster.write("bin/serve", &format!("#!/bin/bash\ntrap 'echo > stopping' TERM; echo up; {AWAIT_GO}"));
    cluster.submit("stop_grace: 5m\nserver: {run: [serve], ready: up}\nrun: exit 7");
    cluster.await_line("stopping");
    cluster.agents[0].restart();
    cluster.fails(7, "touch go; ctl wait 1");
}

#[test]
fn a_reset_that_an_earlier_agent_left_does_not_outlive_its_job() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit("repeat: 2\nrun: 'true'\nserver: {run: echo $$ > server; exec sleep 600, per: [], reset: echo $$ > reset; sleep 600}");
    let [reset, server] = ["reset", "server"].map(|file| cluster.await_line(file).parse().unwrap());
    cluster.agents[0].kill();
    signal(server, Signal::KILL);
    wait_until("the server's end is on disk", || cluster.run("ls ../a/tasks/*.server/exit.json").status == 0);
    cluster.agents[0].restart();
    cluster.ok("ctl wait 1");
    assert!(!is_running(reset));
}

#[test]
fn a_crash_between_a_report_and_the_removal_of_its_allocation_holds_no_gpu() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit(&format!("run: cp ../a/allocations/*.json .; echo > started; {AWAIT_GO}"));
    cluster.await_line("started");
    cluster.controller.kill();
    cluster.write("go", "");
    wait_until("the report is on disk", || cluster.run("ls ../a/reports/*.pb").status == 0);
    cluster.agents[0].kill();
    cluster.ok("cp *.json ../a/allocations");
    cluster.controller.restart();
    cluster.agents[0].restart();
    cluster.ok("ctl wait 1 && ctl submit --wait -- true");
}
