//! One job's life: what it sees, how it ends, and what it leaves.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, is_running, signal, wait_until};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_job_sees_its_submitters_world_and_its_own_resources() {
    let nvml = berth_tests::FakeNvml::new(4);
    let cluster = Cluster::on_nvml(&nvml);
    cluster.write("job.yaml", r#"
gpus: 2
gpu_ids: [1, 3]
ports: 2
env: {A: "$MINE-${UNSET:-d}-$BERTH_GPU_COUNT", B: $A$$}
sweep: {odd: '$(touch pwned) "x"', n: 010}
run: |
  echo "$BERTH_JOB_ID $BERTH_POINT $BERTH_ATTEMPT $BERTH_NODE [$BERTH_GPU_IDS] $CUDA_VISIBLE_DEVICES ${ROCR_VISIBLE_DEVICES-unset}"
  echo "$B $odd $n ${BERTH_TOKEN-unset} $PYTHONUNBUFFERED $(umask) $(ulimit -Sn) $(readlink /proc/self/fd/0)"
  printf '%s\n' $BERTH_PORT $BERTH_PORT_2 $MASTER_PORT | sort -u | awk '$1 < 32768' | wc -l
  stat -c %a "$BERTH_SCRATCH"; echo "$BERTH_SCRATCH" > scratch; touch "$BERTH_SCRATCH/x" "$BERTH_OUTPUT_DIR/kept"
"#);
    cluster.ok(
        "umask 027; ulimit -Sn 333; MINE=m CUDA_VISIBLE_DEVICES=7 ROCR_VISIBLE_DEVICES=7 ctl submit -f job.yaml --wait",
    );
    assert_eq!(
        cluster.ok("ctl logs 1.1"),
        "1 1 1 a [1 3] 1,3 unset\nm-d-2$ $(touch pwned) \"x\" 010 unset 1 0027 333 /dev/null\n3\n700"
    );
    let output_dir = cluster.show("1.1")["attempts"][0]["output_dir"].as_str().unwrap().to_owned();
    cluster.ok(&format!("[ -e {output_dir}/kept ] && [ ! -e pwned ] && [ ! -e $(cat scratch) ]"));

    let signals = cluster.ok("ctl submit --follow -- grep -E 'Sig(Blk|Ign)' /proc/self/status");
    assert_eq!(signals, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000");
    let bare = "MINE=m ctl submit --follow --gpus 0 --inherit-env false --run 'echo \"${MINE-unset} [${CUDA_VISIBLE_DEVICES-unset}]\"'";
    assert_eq!(cluster.ok(bare), "unset []");
}

#[test]
fn wait_exits_with_the_jobs_own_status() {
    let cluster = Cluster::simulated(1);
    cluster.fails(7, "ctl submit --wait --run 'exit 7'");
    cluster.fails(1, "ctl submit --follow --run 'false | true; echo not reached'");
    cluster.fails(137, "ctl submit --wait --run 'kill -9 $$'");
    assert_has(cluster.fails(124, "ctl submit --wait --timeout 0.1 -- sleep 600"), "job 4 timed out after 0.1s");
    assert_has(cluster.fails(1, "ctl submit --wait --sweep n=0,5 --run 'exit $n'"), "1 of 2 points failed");
    cluster.fails(5, "ctl wait 5.2");
    cluster.ok("ctl wait 5.1");
    let jobs = cluster.json("ctl jobs --all --json");
    assert_eq!(column(jobs.as_array().unwrap(), "/state"), "failed failed failed timed_out failed");
    assert_eq!(
        jobs[4]["points"],
        json!({"pending": 0, "running": 0, "succeeded": 1, "failed": 1, "timed_out": 0, "cancelled": 0, "skipped": 0, "lost": 0, "total": 2})
    );
    assert_has(cluster.fails(1, "ctl show 5.3"), "there is no point 5.3");
    assert_has(cluster.fails(1, "ctl show 5.0"), "job 5 has no warm-up");
    assert_has(cluster.fails(2, "ctl submit job.yaml"), "needs `-f`");
    assert_has(cluster.fails(1, "ctl logs 99"), "there is no job 99");
}

#[test]
fn a_job_that_cannot_start_fails_with_that_reason_and_frees_its_gpu() {
    let cluster = Cluster::simulated(1);
    assert_has(cluster.fails(127, "ctl submit --wait -- no-such-tool"), "can't run `no-such-tool`: no such command");
    assert_has(cluster.fails(127, "ctl submit --wait --run no-such-tool"), "no-such-tool: command not found");
    assert_has(cluster.fails(1, "ctl submit --wait --workdir nowhere -- true"), "work/nowhere: no such directory");
    assert_eq!(cluster.gpu_states(), "free");
}

#[test]
fn no_process_is_left_however_a_job_ends() {
    let cluster = Cluster::simulated(1);
    let escape = "setsid env -i sh -c 'trap \"\" TERM; echo $$ > escaped; exec sleep 600' & until [ -s escaped ]; do sleep 0.01; done";
    for (ending, action) in [("true", ""), ("sleep 600", "ctl cancel 2")] {
        let id = cluster.submit(&format!("stop_grace: 0.1\nrun: |\n  {escape}; {ending}"));
        let pid = cluster.await_line("escaped").parse().unwrap();
        cluster.run(&format!("{action}\nctl wait {id}; rm escaped"));
        assert!(!is_running(pid), "a process outlived `{ending}`");
    }
    assert_eq!(cluster.show("2")["state"], "cancelled");
}

#[test]
fn a_killed_supervisor_loses_the_job_but_leaves_no_process() {
    let cluster = Cluster::simulated(1);
    cluster.submit("run: (setsid sleep 600 & echo $PPID $! > pids); sleep 600");
    let pids: Vec<u32> = cluster.await_line("pids").split(' ').map(|pid| pid.parse().unwrap()).collect();
    signal(pids[0], Signal::KILL);
    assert_has(cluster.fails(1, "ctl wait 1"), "job 1 lost: its supervisor was killed");
    assert!(!is_running(pids[1]));
}

#[test]
fn every_process_gets_the_stop_signal_and_its_grace() {
    let cluster = Cluster::simulated(1);
    cluster.write(
        "bin/worker",
        "#!/bin/bash\ntrap 'sleep 0.3; echo saved; exit' USR1\necho > ready\nwhile :; do sleep 0.02 & wait; done",
    );
    cluster.submit("stop_signal: SIGUSR1\nstop_grace: 5m\nrun: worker; true");
    cluster.await_line("ready");
    cluster.run("ctl cancel 1; ctl wait 1");
    assert!(cluster.ok("ctl logs 1").ends_with("saved"));
}

#[test]
fn retries_and_retry_run_only_what_did_not_succeed() {
    let cluster = Cluster::simulated(2);
    let flaky = cluster.submit("retries: 2\nrun: echo try $BERTH_ATTEMPT; [ $BERTH_ATTEMPT = 2 ]");
    assert_eq!(
        cluster.ok(&format!("ctl wait {flaky}; ctl logs {flaky} --attempt 1; ctl logs {flaky}")),
        "try 1\ntry 2"
    );
    assert_eq!(column(cluster.show(&flaky)["attempts"].as_array().unwrap(), "/gpu_ids"), "[0] [1]");

    let sweep = cluster.submit(
        "sweep: {n: [1, 2, 3]}\nmax_parallel: 1\non_failure: stop\nrun: echo $n >> ran; [ $n != 2 -o -e fixed ]",
    );
    assert_eq!(column(&cluster.results(&sweep), "/state"), "succeeded failed skipped");
    cluster.ok(&format!("touch fixed; ctl retry {sweep}; ctl wait {sweep}"));
    assert_eq!(cluster.read("ran"), "1\n2\n2\n3\n");
    assert_has(cluster.fails(0, &format!("ctl retry {sweep}; ctl wait {sweep}")), "nothing to run again");
}

#[test]
fn jobs_wait_for_those_they_come_after() {
    let cluster = Cluster::simulated(4);
    cluster.submit(&format!("run: {AWAIT_GO}; [ -e fixed ]"));
    cluster.ok("ctl submit --after 1 -- true; ctl submit --after-any 1 -- true");
    assert_eq!(cluster.show("2")["reason"], "waits for job 1 to end");
    cluster.ok("touch go; ctl wait 3");
    assert_eq!(cluster.show("2")["state"], "skipped");
    assert_has(cluster.fails(1, "ctl retry 2"), "retry that first");
    cluster.ok("touch fixed; ctl retry 1; ctl retry 2; ctl wait 2");
    assert_has(cluster.fails(2, "ctl submit --after 99 -- true"), "there is no job 99");
}

#[test]
fn one_point_can_be_cancelled_and_a_million_at_once() {
    let cluster = Cluster::simulated(1);
    let id = cluster
        .ok("ulimit -v 2097152; ctl submit --sweep 'n={from: 1, to: 1000000}' --run 'echo $n > started; sleep 600'");
    assert_eq!(cluster.await_line("started"), "1");
    cluster.ok("ctl cancel 1.2 1.1");
    wait_until("the third point starts", || cluster.read("started") == "3\n");
    cluster.fails(1, "ctl cancel 1; ctl wait 1");
    assert_eq!(cluster.show(&id)["points"]["cancelled"], 1_000_000);
    assert_eq!(cluster.show("1.999999")["params"]["n"], "999999");
}

#[test]
fn ctrl_c_detaches_and_says_how_to_cancel() {
    let cluster = Cluster::simulated(1);
    let mut attached = cluster.spawn("out", "ctl submit --follow --run 'echo up; sleep 600'");
    wait_until("it prints", || attached.log().contains("up"));
    signal(attached.pid(), Signal::INT);
    assert_eq!(attached.wait(), Some(130));
    assert_has(attached.log(), "ctl cancel 1");
    assert_eq!(cluster.show("1")["state"], "running");
}

#[test]
fn what_no_node_could_run_is_refused_unless_allowed() {
    let mut cluster = Cluster::simulated(2);
    cluster.write("job.yaml", "run: echo $BERTH_NODE\ngpus: $tp\nsweep: {tp: [2, 4]}\n");
    insta::assert_snapshot!(cluster.fails(2, "ctl submit -f job.yaml"));
    cluster.ok("ctl submit --label rack=2 --allow-unplaceable --run 'echo $BERTH_NODE'");
    assert_eq!(cluster.show("1")["reason"], "needs 1 GPU (label rack=2); node a has no labels");
    cluster.add_agent("b", &["--simulate-gpus", "1", "--label", "rack=2"]);
    assert_eq!(cluster.ok("ctl logs -f 1"), "b");
}

#[test]
fn what_is_done_to_one_jobs_process_tree_does_not_reach_the_next() {
    let cluster = Cluster::simulated(1);
    let traits = "ctl submit --follow --run 'nice; nproc; cat /proc/self/oom_score_adj; ulimit -Hn'";
    let before = cluster.ok(traits);
    for change in [
        "renice -n 15 -p $PPID",
        "taskset -pc 0 $PPID",
        "echo 900 > /proc/$PPID/oom_score_adj",
        "prlimit -p $PPID --nofile=99",
    ] {
        cluster.ok(&format!("ctl submit --wait --run '{change}'"));
        assert_eq!(cluster.ok(traits), before, "{change}");
    }
}
