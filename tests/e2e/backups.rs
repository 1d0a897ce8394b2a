//! `ctl backup` and `ctl restore`, between the embedded store and etcd.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Daemon, Etcd, wait_until};

const HISTORY: &str = "ctl results 1 --json; ctl logs 1; ctl pull 1.2 -o out; cat out/f";

fn start_controller(cluster: &Cluster, flags: &str) -> Daemon {
    let controller = cluster.spawn("restored.log", &format!("ctl controller --listen $BERTH_ADDR {flags}"));
    wait_until("it answers", || cluster.run("ctl jobs").status == 0);
    controller
}

#[test]
fn a_cluster_moves_to_etcd_and_back_with_its_history_tokens_and_running_job() {
    let Some(etcd) = Etcd::start() else { return };
    let mut cluster = Cluster::simulated(1);
    cluster.ok("ctl submit --wait --sweep n=1,2 --run 'seq ${n}00000; echo $n > $BERTH_OUTPUT_DIR/f'");
    cluster.ok(&format!("ctl submit --run 'echo one; echo > started; {AWAIT_GO}; echo two'; SECRET=hidden ctl submit --run 'echo $SECRET'"));
    cluster.await_line("started");
    let history = cluster.ok(HISTORY);
    cluster.ok("ctl backup first && test $(stat -c %a first) = 600 && ! grep -q hidden first");
    cluster.controller.kill();

    let on_etcd = format!("--data-dir second --etcd {}", etcd.url);
    assert_has(cluster.ok(&format!("ctl restore first {on_etcd} 2>&1")), "takes your word");
    assert_has(cluster.fails(1, &format!("ctl restore first {on_etcd}")), "already holds a cluster");
    let second = start_controller(&cluster, &on_etcd);
    wait_until("ended jobs have left etcd", || {
        etcd.ctl(&["get", "--prefix", "/berth/records/points/"]) == Some(String::new())
    });
    assert_eq!(cluster.ok(HISTORY), history);
    cluster.ok("ctl backup -o live");
    drop(second);

    cluster.ok(&format!(
        "ctl backup stopped {on_etcd} && ctl restore live --data-dir other && ctl restore stopped --data-dir third"
    ));
    let _third = start_controller(&cluster, "--data-dir third");
    assert_eq!(cluster.ok(HISTORY), history);
    assert_eq!(
        cluster.ok("touch go; ctl wait 2 && ctl wait 3 && ctl logs 2 && ctl logs 3; ctl submit -- true"),
        "one\ntwo\nhidden\n2000004"
    );
    assert_has(cluster.fails(1, "ctl rm 1; ctl show 1"), "there is no job 1");
}

#[test]
fn what_ended_after_the_backup_is_lost_and_a_sweep_runs_it_again_as_a_new_attempt() {
    let mut cluster = Cluster::simulated(2);
    cluster
        .ok(&format!("ctl submit --sweep n=1 --run 'echo $BERTH_ATTEMPT; {AWAIT_GO}'; ctl submit --run '{AWAIT_GO}'"));
    cluster.ok("ctl backup file; touch go; ctl wait 1 && ctl wait 2");
    wait_until("the node has forgotten them", || cluster.ok("find ../a/reports ../a/tasks -mindepth 1").is_empty());
    cluster.controller.kill();
    cluster.ok("ctl restore file --data-dir new");
    let _restored = start_controller(&cluster, "--data-dir new");
    assert_eq!(cluster.ok("ctl wait 1 && ctl logs 1.1"), "2");
    assert_eq!(column(&cluster.results("2"), "/reason"), "its result isn't in the backup that was restored");
}

#[test]
fn a_bad_backup_or_target_is_refused_and_changes_nothing() {
    let cluster = Cluster::simulated(1);
    cluster.ok("ctl submit --wait -- seq 1000; ctl backup good; head -c -40 good > short; sed '1s/1/2/' good > newer");
    cluster.ok("sed 's/Simulated/Simulates/' good > changed; echo hello > text");
    for (file, cause) in [
        ("short", "cut short"),
        ("changed", "damaged"),
        ("newer", "newer Berth"),
        ("text", "isn't a Berth backup"),
        ("none", "No such file"),
    ] {
        assert_has(cluster.fails(1, &format!("ctl restore {file} --data-dir new")), cause);
    }
    assert!(!cluster.path("new").exists());
    assert_has(cluster.fails(1, "ctl restore good --data-dir ../controller"), "another controller is using");
    assert_has(cluster.fails(1, "ctl backup good --data-dir nothing"), "holds no cluster");
    assert_has(cluster.fails(1, "ctl backup no/such/file"), "can't write no/such/file");
    assert_has(cluster.fails(1, "env -u BERTH_ADDR -u BERTH_TOKEN ctl backup good"), "has no cluster of its own");
    assert_has(cluster.fails(1, "ctl backup text"), "isn't a backup of this cluster");
    cluster.ok("ctl backup good && ctl restore good --data-dir new");
}
