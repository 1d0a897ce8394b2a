//! Jobs of several nodes.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Collector, FakeNvml, Image, Network, Replicas, Shell, Terminal, is_running, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

/// The nodes are `a`, `b` and so on.
pub fn cluster(nodes: usize, gpus: u32) -> Cluster {
    let mut cluster = Cluster::new(None);
    for name in &["a", "b", "c", "d"][..nodes] {
        cluster.add_agent(name, &["--simulate-gpus", &gpus.to_string()]);
    }
    cluster
}

fn attempts(shell: &Shell, id: &str) -> Vec<Value> {
    shell.show(id)["attempts"].as_array().unwrap().clone()
}

#[test]
fn each_node_runs_the_command_with_its_rank_and_the_first_gives_the_metrics() {
    let cluster = cluster(3, 2);
    let rows = cluster.results(&cluster.submit(
        r#"nodes: $n
gpus: 2
ports: 3
sweep: {n: [1, 3]}
run: |
  echo $BERTH_NODE_RANK $NODE_RANK $PET_NODE_RANK of $BERTH_NODE_COUNT $PET_NNODES by $PET_NPROC_PER_NODE at $BERTH_NODE_ADDRS
  echo $MASTER_ADDR:$MASTER_PORT $PET_MASTER_ADDR:$PET_MASTER_PORT | tr ' ' '\n' >> masters$n
  test $BERTH_PORT_3 = $((BERTH_PORT + 2))
  echo $BERTH_NODE > $BERTH_OUTPUT_DIR/node
metrics: {rank: '^(\d) '}"#,
    ));
    assert_eq!([column(&rows, "/state"), column(&rows, "/metrics/rank")], ["succeeded succeeded", "0 0"]);
    let member = |rank: u32, node: &str| json!({"rank": rank, "node": node, "gpu_ids": [0, 1]});
    let nodes = column(rows[1]["members"].as_array().unwrap(), "/node");
    assert_eq!(
        rows[1]["members"],
        Value::from_iter((0..).zip(nodes.split(' ')).map(|(rank, node)| member(rank, node)))
    );
    assert_eq!(attempts(&cluster, "1.2")[0]["members"], rows[1]["members"]);

    let line = |rank| format!("{rank} {rank} {rank} of 3 3 by 2 at 127.0.0.1 127.0.0.1 127.0.0.1");
    assert_eq!(cluster.ok("ctl logs 1.1"), "0 0 0 of 1 1 by 2 at 127.0.0.1");
    assert_eq!(cluster.ok("ctl logs 1.2"), [0, 1, 2].map(|rank| format!("[rank {rank}] {}", line(rank))).join("\n"));
    assert_eq!(cluster.ok("ctl logs 1.2 --rank 2"), line(2));
    assert_has(cluster.fails(2, "ctl logs 1.2 --rank 3"), "rank 3");
    assert_eq!(cluster.ok("sort -u masters3 | wc -l"), "1");
    assert_eq!(cluster.ok("ctl pull 1.2 -o out >&2; cat out/node out/rank-{1,2}/node | xargs"), nodes);
    cluster.ok("ctl rm 1");
    wait_until("all members' files are gone", || cluster.ok("find ../[abc] -name node -type f").is_empty());
}

#[test]
fn the_first_failure_stops_all_and_is_named_and_a_retry_takes_them_together() {
    let cluster = cluster(3, 1);
    // Rank 0 fails too once its peer has gone, as a real one does.
    cluster.submit(
        r#"nodes: 3
retries: 1
run: |
  [ $BERTH_ATTEMPT = 2 ] && exit
  echo $$ > pid$BERTH_NODE_RANK
  case $BERTH_NODE_RANK in
  0) trap '' TERM; until [ -e failed ]; do sleep 0.02; done; sleep 0.3; exit 1;;
  1) exec sleep 600;;
  2) until [ -e pid0 -a -e pid1 ]; do sleep 0.02; done; touch failed; exit 7;;
  esac"#,
    );
    cluster.ok("ctl wait 1");
    let attempts = attempts(&cluster, "1");
    assert_eq!([column(&attempts, "/state"), column(&attempts, "/exit_code")], ["failed succeeded", "7 0"]);
    assert_has(&attempts[0]["reason"], "rank 2 on node c");
    assert!(!is_running(cluster.await_line("pid1").parse().unwrap()));
    cluster.await_gpus("free");
}

#[test]
fn no_member_starts_while_another_cannot_and_no_gpu_stays_held_for_it() {
    let nvml = FakeNvml::new(1);
    let first = FakeNvml::new(1);
    let mut cluster = Cluster::on_nvml(&first);
    cluster.add_nvml_agent("b", &nvml);
    // The controller learns of the stranger only when the agent declines.
    cluster.agents[1].signal(Signal::STOP);
    nvml.set(0, "used_mib", 70_000);
    nvml.set(0, "processes", "4121 70000");
    cluster.submit("nodes: 2\nrun: echo >> started");
    cluster.agents[1].signal(Signal::CONT);
    cluster.await_reason("1", "2 nodes");
    cluster.ok("ctl submit --wait --timeout 10s --node a -- true");
    assert_eq!(cluster.read("started"), "");
    nvml.set(0, "used_mib", 0);
    nvml.set(0, "processes", "");
    cluster.ok("ctl wait 1");
    assert_eq!((cluster.read("started").as_str(), attempts(&cluster, "1").len()), ("\n\n", 1));
}

#[test]
fn a_group_moves_on_from_a_silent_node_even_if_the_leader_dies_between_the_two_phases() {
    let mut cluster = cluster(3, 1);
    cluster.agents[1].signal(Signal::STOP);
    cluster.submit("nodes: 2\nrun: echo $BERTH_NODE >> started");
    assert_eq!(column(attempts(&cluster, "1")[0]["members"].as_array().unwrap(), "/node"), "a b");
    cluster.controller.restart();
    cluster.ok("ctl wait 1");
    cluster.agents[1].signal(Signal::CONT);
    cluster.ok("ctl submit --wait --node b -- true");
    assert_eq!(cluster.ok("sort started | xargs"), "a c");
}

#[test]
fn requeue_after_fences_all_members_before_the_point_runs_again() {
    let cluster = cluster(4, 1);
    cluster.write("bin/job", "#!/bin/bash\nexec 9> lock$BERTH_NODE_RANK; flock -n 9 || exit 3\n[ $BERTH_ATTEMPT = 2 ] && exit\ntrap '' TERM; echo > started$BERTH_NODE_RANK; sleep 600");
    cluster.submit("nodes: 2\nrequeue_after: 4s\nstop_grace: 1s\nrun: [job]");
    cluster.await_line("started0");
    cluster.await_line("started1");
    cluster.agents[1].signal(Signal::STOP);
    cluster.ok("ctl wait 1");
    let attempts = attempts(&cluster, "1");
    assert_eq!(column(&attempts, "/state"), "lost succeeded");
    assert_has(&attempts[0]["reason"], "rank 1 on node b");
}

#[test]
fn a_member_that_cannot_reach_the_first_fails_with_both_addresses_and_the_flag() {
    let Some(mut all) = Network::new().and_then(|network| Replicas::start(Shell::default(), Some(network))) else {
        return;
    };
    all.add_agent("a", &["--simulate-gpus", "1"]);
    all.add_agent("b", &["--simulate-gpus", "1"]);
    all.agents[0].host.block(&[all.agents[1].host.clone()]);
    let rows = all.results(&all.submit("nodes: 2\nrun: touch started"));
    assert_eq!(rows[0]["state"], "failed");
    for part in ["from 10.0.0.9", "at 10.0.0.8", "--advertise"] {
        assert_has(&rows[0]["reason"], part);
    }
    assert!(!all.path("started").exists());
}

#[test]
fn a_server_spans_the_nodes_and_is_shared_and_all_their_gpus_are_limited_and_measured() {
    let nvmls = [FakeNvml::new(1), FakeNvml::new(1)];
    let mut cluster = Cluster::new(None);
    cluster.add_nvml_agent("a", &nvmls[0]);
    cluster.add_nvml_agent("b", &nvmls[1]);
    cluster.submit(&format!(
        r#"nodes: 2
power_limit: 200
sweep: {{n: [1, 2]}}
server:
  run: echo $BERTH_NODE_RANK >> loads; [ $BERTH_NODE_RANK = 0 ] && echo up; exec sleep 600
  ready: ^up
  per: []
run: echo $BERTH_NODE_RANK >> runs; {AWAIT_GO}; sleep 2"#
    ));
    cluster.await_line("runs");
    assert_eq!(nvmls.each_ref().map(|nvml| nvml.get(0, "limit_mw")), ["200000"; 2]);
    assert_eq!(cluster.ok("ctl exec 1.1 --rank 1 -- sh -c 'echo $BERTH_NODE $BERTH_NODE_RANK'"), "b 1");
    cluster.write("go", "");
    for row in cluster.results("1") {
        let metric = |name: &str| row["metrics"][name].as_f64().unwrap_or_else(|| panic!("{row:#}"));
        // Each fake GPU draws 50 W.
        assert!((metric("energy_j") / metric("duration_s") / 100.0 - 1.0).abs() < 0.1, "{row:#}");
    }
    assert_eq!([cluster.ok("sort loads | xargs"), cluster.ok("xargs < runs")], ["0 1", "0 0"]);
    wait_until("the limits are back", || nvmls.iter().all(|nvml| nvml.get(0, "limit_mw") == "350000"));
}

#[test]
fn members_in_containers_each_get_the_synced_directory_and_outlast_restarts() {
    let mut cluster = cluster(2, 1);
    let Some(_image) = Image::build(&mut cluster) else { return };
    cluster.ok(
        r#"mkdir code; cd code; echo synced > file
        ctl submit --nodes 2 --image $IMAGE --sync true --run 'echo $(cat file) $FROM_IMAGE; until [ -e go ]; do sleep 0.05; done'"#,
    );
    let said = "[rank 0] synced yes\n[rank 1] synced yes";
    wait_until("both run", || cluster.ok("ctl logs 1 | sort") == said);
    cluster.agents[1].restart();
    cluster.controller.restart();
    for rank in 0..2 {
        wait_until("the member is back", || {
            cluster.run(&format!("ctl exec 1 --rank {rank} -- touch go")).status == 0
                || cluster.show("1")["state"] != "running"
        });
    }
    assert_eq!((cluster.ok("ctl wait 1; ctl logs 1").as_str(), attempts(&cluster, "1").len()), (said, 1));
}

#[test]
fn each_member_shows_in_top_and_in_the_jobs_trace() {
    let mut shell = Shell::default();
    let Some(collector) = Collector::start(&mut shell, "grpc") else { return };
    let mut cluster = Cluster::in_shell(shell, None);
    for name in ["a", "b"] {
        cluster.add_agent(name, &["--simulate-gpus", "1"]);
    }
    cluster.submit(&format!("name: wide\nnodes: 2\nrun: {AWAIT_GO}"));
    let Some(terminal) = Terminal::open(&cluster) else { return };
    terminal.enter("ctl top");
    terminal.await_text("2 nodes: a, b");
    assert_eq!(terminal.screen().matches("job 1: wide").count(), 2, "{}", terminal.screen());
    cluster.ok("touch go; ctl wait 1");
    let runs = || Vec::from_iter(collector.received("span").into_iter().filter(|span| span["span"] == "run"));
    wait_until("both runs' spans have come", || runs().len() == 2);
    let runs = runs();
    assert!(runs[0]["trace"] == runs[1]["trace"] && runs[0]["parent"] != runs[1]["parent"], "{runs:?}");
}

#[test]
fn more_nodes_than_could_ever_fit_are_refused() {
    let cluster = cluster(2, 2);
    assert_has(cluster.fails(2, "ctl submit --nodes 3 -- true"), "3 nodes");
    assert_has(cluster.fails(2, "ctl submit --nodes 2 --gpus 3 -- true"), "3 GPUs");
    assert_has(cluster.fails(2, "ctl submit --nodes 100000 -- true"), "256");
}
