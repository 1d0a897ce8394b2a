//! Logs, outputs and checkpoints that must outlast a power cut, `sync`, `--retain` and `ctl pull`.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Etcd, Shell, files_under, free_address, signal, wait_until};
use rustix::process::Signal;

fn stored(cluster: &Cluster, folder: &str) -> usize {
    files_under(&cluster.state("controller/objects").join(folder)).len()
}

/// Kills the node's agent and the job's supervisor, and damages its files as `script` does.
fn cut_the_power(cluster: &mut Cluster, script: &str) {
    cluster.agents[0].kill();
    signal(cluster.await_line("supervisor").parse().unwrap(), Signal::KILL);
    cluster
        .ok("sed -i s/$(cat /proc/sys/kernel/random/boot_id)/earlier/ ../a/allocations/*.json ../a/tasks/*/task.json");
    cluster.ok(script);
}

#[test]
fn a_power_cut_takes_nothing_that_the_controller_has_of_a_running_job() {
    let damages = [
        "truncate -s 0 ../a/allocations/*.json ../a/tasks/*/*.json ../a/tasks/*/log",
        "truncate -s 10 ../a/tasks/*/log",
    ];
    for damage in damages {
        let mut cluster = Cluster::simulated(1);
        cluster.submit("run: seq 9999; echo kept > $BERTH_OUTPUT_DIR/ckpt; echo $PPID > supervisor; exec sleep 600");
        cluster.await_line("supervisor");
        wait_until("the controller has the log", || cluster.ok("ctl logs 1").ends_with("9999"));
        cut_the_power(&mut cluster, damage);
        cluster.agents[0].restart();
        assert_eq!(column(&cluster.results("1"), "/state"), "lost");
        wait_until("the node has handed in everything", || cluster.ok("ls ../a/tasks").is_empty());
        assert_eq!(cluster.ok("ctl logs 1 | cmp - <(seq 9999) && ctl pull 1 >&2 && cat outputs-1/ckpt"), "kept");
    }
}

#[test]
fn a_complete_log_and_outputs_are_not_replaced_by_what_a_power_cut_left_of_them() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit(&format!("run: seq 9999 | tee $BERTH_OUTPUT_DIR/f; echo > begun; {AWAIT_GO}"));
    cluster.await_line("begun");
    cluster.ok("cp -r ../a/tasks earlier; touch go; ctl wait 1");
    wait_until("all is stored", || {
        stored(&cluster, "") == 2 && cluster.ok("find ../a/tasks ../a/shipments -mindepth 1").is_empty()
    });
    cluster.agents[0].kill();
    // The deletions hadn't reached the disk, nor had most of the data.
    cluster.ok(r#"cp -r earlier/* ../a/tasks; cd ../a; truncate -s 10 tasks/*/log outputs/1/*/f; echo > tasks/$(ls tasks)/task.json
        ln -s $PWD/outputs/1/* shipments/$(basename tasks/* .run).outputs"#);
    cluster.agents[0].restart();
    wait_until("it has sent them again", || cluster.ok("find ../a/tasks ../a/shipments -mindepth 1").is_empty());
    cluster.ok("ctl logs 1 | cmp - <(seq 9999) && ctl pull 1 && cmp outputs-1/f <(seq 9999)");
}

#[test]
fn what_a_run_makes_or_changes_in_its_synced_directory_is_kept() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok("mkdir code; cd code; echo old | tee same edited moved");
    let run = "echo x > ckpt.pt; echo new > edited; mkdir -p a/b __pycache__; mv moved a/b; touch __pycache__/c";
    for (job, (who, end)) in (1..).zip([("ctl", "true"), ("ann", "exit 3"), ("ann", "sleep 600")]) {
        cluster.run(&format!("cd code; {who} submit --sync true --timeout 2s --wait --run '{run}; {end}'"));
        assert_eq!(
            cluster.ok(&format!("{who} pull {job} >&2; cd outputs-{job}; grep -r . | sort")),
            "workdir/a/b/moved:old\nworkdir/ckpt.pt:x\nworkdir/edited:new"
        );
    }
}

#[test]
fn points_that_share_a_server_and_its_synced_directory_each_keep_their_own_changes() {
    let cluster = Cluster::simulated(1);
    cluster.write(
        "job.yaml",
        "sync: true\nsweep: {n: [1, 2]}\nserver: {run: exec sleep 600, per: []}\nrun: echo $n | tee last own-$n",
    );
    cluster.ok("ctl submit --wait -f job.yaml");
    assert_eq!(
        cluster.ok("ctl pull 1 >&2; cd outputs-1; grep -r . | sort"),
        "1/workdir/last:1\n1/workdir/own-1:1\n2/workdir/last:2\n2/workdir/own-2:2"
    );
}

#[test]
fn a_checkpoint_that_the_outputs_have_no_room_for_stays_where_it_is_until_the_job_is_removed() {
    let mut cluster = Cluster::new(None);
    let Some(_disk) = berth_tests::SmallDisk::mount(cluster.state("a"), "8m") else { return };
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    let workdir = cluster.ok(
        "mkdir code; cd code; ctl submit --sync true --wait --run 'head -c 20M /dev/zero > ckpt; pwd' >&2; ctl logs 1",
    );
    assert_has(cluster.fails(1, "ctl pull 1"), &format!("stays in {workdir} (ckpt: No space left"));
    cluster.ok(&format!("test $(stat -c %s {workdir}/ckpt) = $((20 << 20)); ctl submit --wait -- true; ctl rm 1"));
    wait_until("it has gone", || !std::path::Path::new(&workdir).exists());
}

#[test]
fn retain_spares_the_only_copy_and_a_running_sweeps_early_points_and_show_says_what_is_there() {
    let mut shell = Shell::default();
    shell.export("BERTH_RETAIN", "1s");
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "2", "--output-cap", "1MiB"]);
    cluster.submit(&format!("sweep: {{n: [1, 2]}}\nrun: echo $n | tee $BERTH_OUTPUT_DIR/n; [ $n = 1 ] || {AWAIT_GO}"));
    cluster.submit("run: cd $BERTH_OUTPUT_DIR; head -c 2M /dev/zero > big; echo 1 > small");
    cluster.ok("ctl wait 1.1; ctl wait 2");
    assert_has(cluster.fails(1, "ctl pull 2"), "big is over the `--output-cap` of 1 MiB");
    assert_eq!(cluster.ok("ls outputs-2"), "small");

    // Once a later job's files have gone, the earlier ones have been looked at too.
    cluster.ok("ctl submit --wait --run 'echo 3 | tee $BERTH_OUTPUT_DIR/n'");
    wait_until("job 3 is pruned", || {
        files_under(&cluster.state("a/outputs/3")).is_empty() && cluster.run("ctl logs 3").stderr.contains("isn't kept")
    });
    assert!(cluster.show("3")["attempts"][0]["output_dir"].is_null());
    let kept = cluster.show("2")["attempts"][0]["output_dir"].as_str().unwrap().to_owned();
    assert_eq!(
        cluster.ok(&format!("ls {kept}; ctl logs 1.1; ctl pull 1.1 >&2; cat outputs-1.1/n ../a/outputs/1/1-*/n")),
        "big\nsmall\n1\n1\n1"
    );

    cluster.ok("touch go; ctl wait 1; ctl rm 2");
    wait_until("all has gone", || {
        files_under(&cluster.state("a/outputs")).is_empty()
            && stored(&cluster, "logs") + stored(&cluster, "outputs") == 0
    });
}

#[test]
fn pull_names_what_is_missing() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.write(
        "run",
        "cd $BERTH_OUTPUT_DIR; echo 1 | tee fine closed; mkdir shut; touch shut/f; chmod 0 closed shut
        for _ in $(seq 25); do mkdir $(printf %0200d 0); cd 0*; done; touch deep",
    );
    cluster.ok("ann submit --wait -- bash run");
    let said = cluster.fails(1, "ann pull 1");
    for part in ["closed can't be read: Permission denied", "shut can't be read", "File name too long"] {
        assert_has(&said, part);
    }
    assert_eq!(cluster.ok("cat outputs-1/fine"), "1");
}

#[test]
fn pull_never_mixes_attempts_and_replaces_no_file_unless_it_is_forced() {
    let cluster = Cluster::simulated(1);
    cluster.fails(1, "ctl submit --wait --run 'cd $BERTH_OUTPUT_DIR; echo same > both; echo $BERTH_ATTEMPT > of-$BERTH_ATTEMPT; [ $BERTH_ATTEMPT = 2 ]'");
    let files = || cluster.ok("cd outputs-1; grep -r . | sort | xargs");
    cluster.ok("ctl pull 1; echo mine > outputs-1/notes; ctl pull 1; ctl retry 1; ctl wait 1");
    assert_has(cluster.fails(1, "ctl pull 1"), "has files of another attempt (of-1)");
    assert_eq!(files(), "both:same notes:mine of-1:1");
    cluster.ok("ctl pull 1 --force; echo edit > outputs-1/both");
    assert_has(cluster.fails(1, "ctl pull 1"), "has files that differ (both)");
    assert_eq!(files(), "both:edit notes:mine of-2:2");
    cluster.ok("ctl pull 1 --attempt 1 --force");
    assert_eq!(files(), "both:same notes:mine of-1:1");
    assert_has(cluster.fails(2, "ctl pull 1 --attempt 3"), "it has had 2 attempts");
}

#[test]
fn a_store_that_is_emptied_or_gone_is_refused_beside_its_objects() {
    let mut cluster = Cluster::simulated(1);
    cluster.ok("ctl submit --wait -- echo kept; ctl backup file");
    wait_until("the log is stored", || stored(&cluster, "logs") == 1);
    cluster.controller.kill();
    let flags = "--data-dir ../controller --key-file ../cluster.key";
    let start = format!("ctl controller --listen 127.0.0.1:0 {flags}");
    assert_has(
        cluster.fails(1, &format!("truncate -s 0 ../controller/store.redb; {start}")),
        "is empty, but was a cluster's store",
    );
    for _ in 0..2 {
        assert_has(cluster.fails(1, &format!("rm -f ../controller/store.redb; {start}")), "holds a cluster's history");
    }
    cluster.ok(&format!("ctl restore file {flags}"));
    cluster.controller.restart();
    wait_until("it answers", || cluster.run("ctl logs 1").stdout == "kept\n");
}

#[test]
fn history_leaves_etcd_without_an_object_store_and_a_second_controller_is_told_to_share_one() {
    let Some(etcd) = Etcd::start() else { return };
    let url = etcd.url.clone();
    let mut cluster = Cluster::new(Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.ok("ctl submit --wait --repeat 3 -- echo kept");
    let keys = format!(
        "etcdctl --endpoints {url} get --prefix --keys-only /berth/records/ | grep -e records/points/ -e records/ended/"
    );
    wait_until("the job has left etcd", || cluster.run(&keys).stdout.is_empty());

    let second =
        format!("ctl controller --listen {} --data-dir second --key-file ../cluster.key --etcd {url}", free_address());
    assert_has(cluster.fails(1, &second), "give every controller the same --object-store");
    cluster.controller.restart_with(&["--object-store", "shared"]);
    wait_until("it has moved", || cluster.controller.log().contains("moved the objects"));
    let second = cluster.spawn("second.log", &format!("{second} --object-store shared"));
    wait_until("it stands by", || second.log().contains("standing by"));
    assert_eq!(cluster.ok("ctl logs 1.3"), "kept");
}

#[test]
fn after_a_restore_no_id_comes_again_and_the_users_whose_tokens_work_are_named() {
    let mut cluster = Cluster::simulated(1);
    cluster.ok("ctl users add eve; ctl submit --wait --name first -- true; ctl backup file; ctl users remove eve; ctl submit --wait -- true");
    cluster.controller.kill();
    let said = cluster.ok("ctl restore file --data-dir new 2>&1");
    assert_has(&said, "even if revoked since: eve");
    assert_has(&said, "the next gets the id 1000002");
    let _restored = cluster.spawn("restored.log", "ctl controller --listen $BERTH_ADDR --data-dir new");
    wait_until("it answers", || cluster.run("ctl jobs").status == 0);
    assert_eq!(cluster.show("last")["name"], "first");
    assert_eq!(cluster.ok("ctl submit -- true"), "1000002");
    assert_eq!(cluster.show("first")["id"], "1");
}

#[test]
fn what_a_shared_server_writes_as_it_stops_is_pulled_or_named_and_outlasts_retain() {
    let mut cluster = Cluster::new(None);
    cluster.add_agent("a", &["--simulate-gpus", "1", "--output-cap", "1MiB", "--retain", "1s"]);
    let save = "echo 1 > ../small; head -c 2M /dev/zero > big; exit";
    for run in ["true", "echo > $BERTH_OUTPUT_DIR/f"] {
        let server = format!("{{run: \"trap '{save}' TERM; echo up; sleep 600\", ready: up, per: []}}");
        let job = cluster.submit(&format!("sync: true\nserver: {server}\nrun: '{run}'"));
        let pull = format!("ctl pull {job} -o ../pulled{job}");
        cluster.ok(&format!("ctl wait {job}"));
        wait_until("it is named", || cluster.run(&pull).stderr.contains("workdir/big is over the `--output-cap`"));
        assert_eq!(cluster.ok(&format!("! {pull} >&2 && cat ../pulled{job}/above-workdir/small")), "1");
    }
    cluster.ok("ctl submit --wait --run 'echo > $BERTH_OUTPUT_DIR/f'");
    wait_until("job 3 is pruned", || !cluster.state("a/outputs/3").exists());
    cluster.ok("ls ../a/outputs/1/*/workdir/big ../a/outputs/2/*/workdir/big");
}

#[test]
fn a_lost_attempts_outputs_are_pulled_once_its_node_has_sent_them() {
    let cluster = Cluster::simulated(1);
    cluster.submit(&format!("requeue_after: 3s\nrun: echo kept | tee $BERTH_OUTPUT_DIR/ckpt > begun; {AWAIT_GO}"));
    cluster.await_line("begun");
    cluster.agents[0].signal(Signal::STOP);
    wait_until("it is lost", || cluster.show("1")["attempts"][0]["state"] == "lost");
    assert_has(cluster.fails(1, "ctl pull 1 --attempt 1"), "node a has sent no outputs");
    cluster.agents[0].signal(Signal::CONT);
    wait_until("they are there", || cluster.run("ctl pull 1 --attempt 1").status == 0);
    assert_eq!(cluster.ok("touch go; cat outputs-1/ckpt"), "kept");
}

#[test]
fn a_synced_runs_files_give_new_metrics_and_reuse_says_when_its_code_has_changed() {
    let cluster = Cluster::simulated(1);
    let submit = "ctl submit --sync true --wait --json --run 'bash run'";
    cluster.write("run", r#"echo '{"v": 1}' > r.json"#);
    cluster.ok(submit);
    assert_eq!(cluster.ok("ctl results 1 --metric 'v={file: r.json}' --columns v --format csv"), "v\n1");
    let reuse = || cluster.json(&format!("{submit} --reuse 1 --metric 'v={{file: r.json}}'"))[0].clone();
    assert_eq!((&reuse()["metrics"]["v"], reuse()["warnings"].to_string().as_str()), (&1.into(), "[]"));
    cluster.write("run", r#"echo '{"v": 2}' > r.json"#);
    assert_has(&reuse()["warnings"], "another synced directory");
}
