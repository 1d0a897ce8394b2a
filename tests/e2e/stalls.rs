//! One job, one reader or one outside system that must not hold up the rest.

use crate::{AWAIT_GO, assert_has, column};
use berth_client::Dialer;
use berth_proto::v1::{self, cluster_client::ClusterClient};
use berth_tests::{Cluster, Etcd, FakeS3, Mood, Shell, SmallDisk, files_under, memory_mib, wait_until};

fn elections(cluster: &Cluster) -> usize {
    cluster.controller.log().lines().filter(|line| line.ends_with(" leading")).count()
}

#[test]
fn warnings_of_any_size_and_number_fit_a_record_in_etcd() {
    let Some(etcd) = Etcd::start() else { return };
    let mut cluster = Cluster::new(Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    let aliases: String = (1..250).map(|number| format!("  m{number}: *long\n")).collect();
    cluster.submit(&format!("retries: 20\nmetrics:\n  m0: &long '{}(\\d+)'\n{aliases}run: 'false'", "x".repeat(8000)));
    assert_eq!(column(&cluster.results("1"), "/state"), "failed");
    assert_eq!(cluster.show("1")["attempts"].as_array().unwrap().len(), 21);
    cluster.ok("ctl submit --wait -- true");
    assert_eq!(elections(&cluster), 1);
}

#[test]
fn what_is_written_for_retries_grows_in_proportion_to_them() {
    let Some(etcd) = Etcd::start() else { return };
    let mut shell = Shell::default();
    shell.export("BERTH_ETCD_COMPACT", "false");
    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.fails(1, "ctl submit --wait --retries 1000 -- false");
    let database = cluster.etcd.as_ref().unwrap().dir.path().join("data/member/snap/db");
    assert!(database.metadata().unwrap().len() < 20 << 20);
}

#[test]
fn a_job_that_can_no_longer_be_read_fails_alone() {
    let Some(etcd) = Etcd::start() else { return };
    let mut cluster = Cluster::new(Some(etcd));
    cluster.ok("ctl submit --allow-unplaceable -- echo 1");
    cluster.controller.kill();
    cluster.etcd.as_ref().unwrap().ctl(&["del", "--prefix", "/berth/records/blobs/"]).unwrap();
    cluster.ok("rm -rf ../controller/objects/blobs");
    cluster.controller.restart();
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.ok("ctl submit --wait -- true");
    assert_has(cluster.fails(1, "ctl wait 1"), "can't read this job any more");
    cluster.ok("ctl rm 1");
}

#[test]
fn outputs_that_the_controller_has_no_room_for_let_others_pass() {
    let shell = Shell::default();
    let Some(_disk) = SmallDisk::mount(shell.state("controller"), "32m") else { return };
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.ok("ctl submit --wait --repeat 6 --run 'truncate -s 50M $BERTH_OUTPUT_DIR/f'");
    assert_eq!(
        cluster.ok("ctl submit --wait --run 'echo ok > $BERTH_OUTPUT_DIR/f' >&2; ctl pull 2 >&2; cat outputs-2/f"),
        "ok"
    );
    cluster.ok("ctl rm 1");
    wait_until("the node has given up on them", || cluster.ok("ls ../a/shipments; ls ../a/outputs") == "2");
}

#[test]
fn while_the_object_store_hangs_no_request_about_an_ended_job_costs_another_its_lease() {
    let Some(etcd) = Etcd::start() else { return };
    let mut shell = Shell::default();
    let s3 = FakeS3::start(&mut shell);
    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    cluster.fails(1, "ctl submit --wait -- false");
    let keys = || cluster.etcd.as_ref().unwrap().ctl(&["get", "--prefix", "--keys-only", "/berth/records/"]).unwrap();
    wait_until("the job has left etcd", || !keys().contains("records/ended/") && !keys().contains("records/points/"));
    // This empties its cache.
    cluster.controller.restart();
    cluster.await_node("a", "ready");
    cluster.submit(&format!("requeue_after: 6s\nrun: echo > begun; {AWAIT_GO}"));
    cluster.await_line("begun");
    s3.set(Mood::Hangs);
    let requests = ["cancel 1", "rm 1", "retry 1", "hold 1", "submit --after-any 1 -- true"];
    let mut waiting = requests.map(|request| cluster.spawn("said", &format!("ctl {request}")));
    cluster.ok("ctl submit --wait --repeat 20 -- true");
    assert_eq!(waiting.each_mut().map(|request| request.wait()), [Some(1); 5], "{}", cluster.read("said"));
    s3.set(Mood::Works);
    cluster.ok("touch go; ctl wait 2");
    assert_eq!(cluster.show("2")["attempts"].as_array().unwrap().len(), 1);
    assert_eq!(elections(&cluster), 2);
}

#[test]
fn a_job_that_stops_its_supervisor_still_ends_at_its_timeout_or_a_cancel() {
    let cluster = Cluster::simulated(3);
    cluster.submit("run: kill -STOP $PPID; echo > stopped; sleep 600");
    cluster.submit("timeout: 1s\nrun: kill -STOP $PPID; sleep 600");
    cluster.submit("run: trap '' TERM; while :; do kill -STOP $PPID; read -t 0.001 <> <(:) || true; done");
    cluster.await_line("stopped");
    cluster.ok("ctl cancel 1 3");
    assert_eq!([1, 2].map(|job| column(&cluster.results(&job.to_string()), "/state")), ["cancelled", "timed_out"]);
    cluster.await_gpus("free free free");
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_that_stall_take_little_memory_and_hold_up_no_other() {
    let cluster = Cluster::simulated(1);
    cluster.ok("ctl submit --wait -- head -c 30M /dev/zero");
    wait_until("the log is stored", || !files_under(&cluster.state("controller/objects/logs")).is_empty());
    let stored = files_under(&cluster.state("controller/objects/logs")).remove(0);
    let log = v1::LogId::run(stored.file_stem().unwrap().to_str().unwrap().parse().unwrap());
    let before = memory_mib(cluster.controller.pid(), "VmHWM");
    let mut dialer = Dialer::new(&cluster.variables["BERTH_ADDR"], &cluster.variables["BERTH_TOKEN"]).unwrap();
    let mut stalled = Vec::new();
    for _ in 0..150 {
        let request = v1::ReadLogRequest {
            target: Some(v1::Target { job: 1, point: None }),
            log: Some(log),
            follow: true,
            ..Default::default()
        };
        let mut chunks = ClusterClient::new(dialer.dial().await.unwrap()).read_log(request).await.unwrap().into_inner();
        chunks.message().await.unwrap();
        stalled.push(chunks);
    }
    assert_eq!(cluster.ok("ctl logs 1 | wc -c"), (30 << 20).to_string());
    let grown = memory_mib(cluster.controller.pid(), "VmHWM") - before;
    assert!(grown < 100, "{grown} MiB");
    println!("grew by {grown} MiB");
}
