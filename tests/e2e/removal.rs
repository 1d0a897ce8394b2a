//! `ctl rm`: all of a job goes, from everywhere, whatever fails meanwhile.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Etcd, FakeS3, Mood, Shell, files_under, files_with, wait_until};

/// In every job's name, command, variables, synced files, log and outputs.
const MARK: &str = "xyzzy-plugh";

/// Each has a definition, an environment and a synced directory of its own.
fn run_jobs(cluster: &Cluster, count: u32) {
    cluster.ok(&format!(
r#"set -e; mkdir -p code; cd code
        for job in $(seq {count}); do
          (echo {MARK}; head -c 200k /dev/urandom) > .env
          LARGE=$(head -c 75k /dev/urandom | base64 -w0) ctl submit --sync true --name {MARK} --sweep n=1,2,3 --metric '{MARK}=(\d+)' \
            --run "echo {MARK} $job | tee \$BERTH_OUTPUT_DIR/{MARK} made"
        done
        for job in $(seq {count}); do ctl wait $job; done"#
));
}

fn has_mark(bytes: &[u8]) -> bool {
    bytes.windows(MARK.len()).any(|part| part == MARK.as_bytes())
}

/// Everything that still holds something of a job, wherever it is.
fn traces(cluster: &Cluster, s3: Option<&FakeS3>) -> Vec<String> {
    let mut found = Vec::new();
    for directory in ["controller", "a", "b"].map(|name| cluster.state(name)) {
        found.extend(files_with(&directory, MARK));
        for folder in ["objects", "staging", "outputs", "tasks", "shipments", "snapshots"] {
            found.extend(files_under(&directory.join(folder)).iter().map(|file| file.display().to_string()));
        }
    }
    let objects = s3.map(FakeS3::objects).unwrap_or_default();
    found.extend(objects.into_iter().filter(|(_, contents)| !is_only_events(contents)).map(|(name, _)| name));
    found.retain(|name| !name.ends_with("cluster.id"));
    if let Some(etcd) = &cluster.etcd {
        let keys = etcd.ctl(&["get", "--prefix", "--keys-only", "/berth/records/"]).unwrap();
        let stays = |key: &&str| {
            ["cluster", "nodes", "requests", "usage"].iter().any(|kind| key.split('/').nth(3) == Some(kind))
                || key.starts_with("/berth/records/segments/events/")
        };
        found.extend(keys.lines().filter(|key| !key.is_empty() && !stays(key)).map(str::to_owned));
    }
    found
}

/// The log of who did what outlives the jobs, and has nothing that a user wrote.
fn is_only_events(object: &[u8]) -> bool {
    let entries = <berth_proto::store::v1::Segment as prost::Message>::decode(object).unwrap_or_default().entries;
    !entries.is_empty() && entries.iter().all(|entry| entry.key.starts_with("events/")) && !has_mark(object)
}

#[track_caller]
fn await_no_traces(cluster: &Cluster, s3: Option<&FakeS3>) {
    let began = std::time::Instant::now();
    wait_until("nothing is left", || {
        let left = traces(cluster, s3);
        assert!(left.is_empty() || began.elapsed().as_secs() < 80, "{left:#?}");
        left.is_empty()
    });
}

#[track_caller]
fn assert_a_backup_is_clean(cluster: &Cluster, flags: &str) {
    cluster.ok(&format!("rm -f file; ctl backup file {flags}"));
    let backup = std::fs::read(cluster.path("file")).unwrap();
    assert!(!has_mark(&backup) && backup.len() < 20_000, "{} bytes", backup.len());
}

fn nothing_is_left_after_random_faults(etcd: Option<Etcd>, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut shell = Shell::default();
    let s3 = FakeS3::start(&mut shell);
    let mut cluster = Cluster::in_shell(shell, etcd);
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    cluster.add_agent("b", &["--simulate-gpus", "2"]);
    run_jobs(&cluster, 8);
    assert!(traces(&cluster, Some(&s3)).len() > 50);
    for job in 1..=8 {
        s3.set(random.choice([Mood::Flaky, Mood::RefusesDeletes, Mood::Works]).unwrap());
        let _removing = cluster.spawn("rm.log", &format!("ctl rm {job}"));
        wait_until("it is removed", || cluster.run(&format!("ctl show {job}")).stderr.contains("there is no job"));
        // Only the moment of the fault is chosen by time.
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..150)));
        cluster.controller.kill();
        if random.bool() {
            cluster.agents[random.usize(..2)].restart();
        }
        s3.set(Mood::Works);
        cluster.controller.restart();
        wait_until("it answers", || cluster.run("ctl jobs").status == 0);
    }
    assert_a_backup_is_clean(&cluster, "");
    await_no_traces(&cluster, Some(&s3));
    cluster.await_node("a", "ready");
    cluster.ok("cd code; ctl submit --sync true --wait -- test -s .env");
}

#[test]
fn nothing_is_left_in_the_embedded_store_after_kills_and_a_failing_object_store() {
    nothing_is_left_after_random_faults(None, 1);
}

#[test]
fn nothing_is_left_in_etcd_after_kills_and_a_failing_object_store() {
    if let Some(etcd) = Etcd::start() {
        nothing_is_left_after_random_faults(Some(etcd), 2);
    }
}

#[test]
fn when_rm_returns_all_has_gone_but_what_another_job_shares_and_what_is_on_an_absent_node() {
    let mut cluster = Cluster::simulated(2);
    run_jobs(&cluster, 2);
    cluster.ok("cd code; for _ in 3 4; do SAME=1 ctl submit --sync true --wait --run 'test -s .env; echo $SAME; false'; done; true");
    cluster.agents[0].kill();
    cluster.await_node("a", "unreachable");
    assert_eq!(cluster.ok("ctl rm 1 2 3 2>&1"), "");
    assert_eq!(files_with(&cluster.state("controller"), MARK), [""; 0]);
    assert_eq!(cluster.ok("ls ../controller/objects/snapshots | wc -l; ls ../a/outputs | xargs"), "1\n1 2 3 4");

    cluster.controller.restart();
    cluster.agents[0].restart();
    assert_eq!(cluster.ok("ctl retry 4; ctl wait 4; ctl logs 4 --attempt 2; ctl rm 4"), "1");
    await_no_traces(&cluster, None);
    assert_eq!(cluster.ok("ls ../a/outputs"), "");
    assert_a_backup_is_clean(&cluster, "");
}

#[test]
fn a_removal_that_the_object_store_holds_up_says_so_and_is_in_no_backup() {
    let mut shell = Shell::default();
    let s3 = FakeS3::start(&mut shell);
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    run_jobs(&cluster, 2);
    s3.set(Mood::RefusesDeletes);
    assert_has(
        cluster.ok("ctl rm 1 2 2>&1"),
        "goes on deleting their data until it has all gone; so far the object store",
    );
    assert_has(cluster.ok("ctl nodes 2>&1"), "warning: the object store s3://berth failed");
    cluster.controller.kill();
    assert_a_backup_is_clean(&cluster, "--data-dir ../controller --key-file ../cluster.key");
    s3.set(Mood::Works);
    cluster.controller.restart();
    await_no_traces(&cluster, Some(&s3));
}

#[test]
fn what_is_on_its_way_at_the_removal_does_not_stay() {
    let mut shell = Shell::default();
    let s3 = FakeS3::start(&mut shell);
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.submit(&format!("run: {AWAIT_GO}; echo {MARK} | tee $BERTH_OUTPUT_DIR/f"));
    s3.set(Mood::Hangs);
    cluster.ok("touch go; ctl wait 1");
    wait_until("both are being stored", || s3.waiting() >= 2);
    let _removing = cluster.spawn("rm.log", "ctl rm 1");
    wait_until("it is removed", || cluster.run("ctl show 1").status == 1);
    s3.set(Mood::Works);
    await_no_traces(&cluster, Some(&s3));

    cluster.ok("ctl submit --wait --run 'head -c 250M /dev/zero > $BERTH_OUTPUT_DIR/f'; ctl rm 2");
    await_no_traces(&cluster, Some(&s3));
}

#[test]
fn part_of_a_log_that_a_dead_controller_still_holds_does_not_come_back() {
    let mut cluster = Cluster::simulated(1);
    cluster.submit(&format!("run: echo {MARK}; {AWAIT_GO}"));
    wait_until("the log has arrived", || cluster.ok("ctl logs 1") == MARK);
    cluster.ok("cp -a ../controller/staging held; touch go; ctl wait 1; ctl rm 1");
    await_no_traces(&cluster, None);
    cluster.controller.kill();
    cluster.ok("touch -d '1 hour ago' held/*/*; cp -a held/. ../controller/staging");
    cluster.controller.restart();
    await_no_traces(&cluster, None);
}

#[test]
fn jobs_that_are_submitted_while_equal_ones_are_removed_keep_their_definitions_and_directories() {
    let mut cluster = Cluster::simulated(2);
    cluster.write("code", "");
    let submit = "job=$(ctl submit --sync true -- test -e ../workdir/code); ctl wait $job";
    let removing = format!("for _ in $(seq 15); do {submit}; ctl rm $job; done");
    cluster
        .ok(&format!("set -e; ({removing}) & first=$!; ({removing}) & second=$!; wait $first; wait $second; {submit}"));
    cluster.controller.restart();
    assert_eq!(column(&cluster.results("31"), "/state"), "succeeded");
}

#[test]
fn files_that_a_node_cannot_delete_are_named_until_they_have_gone() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster
        .ok("ann submit --wait --run 'touch $BERTH_OUTPUT_DIR/own'; cd ../a/outputs/1/*; mkdir roots; touch roots/f");
    assert_has(cluster.ok("ann rm 1 2>&1"), "node a hasn't deleted all files");
    assert_eq!(cluster.ok("cd ../a/outputs/1/*; ls; rm roots/f"), "roots");
    wait_until("all has gone", || {
        !cluster.state("a/outputs/1").exists() && !cluster.run("ctl nodes").stderr.contains("warning")
    });
}
