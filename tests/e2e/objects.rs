//! What goes to the object store, and what leaves it again: ended jobs, logs and outputs.

use crate::{assert_has, column};
use berth_tests::{Cluster, Etcd, Replicas, S3, Shell, files_under, free_address, wait_until};
use rustix::process::Signal;

const SWEEP: &str = "sweep: {n: {from: 1, to: 6}}\nmetrics: {m: 'm=(\\d+)'}
run: echo m=$n; echo $n > $BERTH_OUTPUT_DIR/n; [ $n != 2 ] || [ -e mended ]";

fn records_in_etcd(cluster: &Shell) -> String {
    cluster.ok("etcdctl get --prefix --keys-only /berth/records/ | cut -d/ -f4 | grep . | uniq | xargs")
}

fn everything_is_there_from_every_replica(shell: Shell) {
    let Some(mut cluster) = Replicas::start(shell, None) else { return };
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    cluster.submit(SWEEP);
    cluster.ok("head -c 12000000 /dev/urandom > large; ctl submit --wait --run 'cat large; cp large $BERTH_OUTPUT_DIR'; ctl wait 1; true");
    let before = cluster.ok("ctl jobs --all --json; ctl results 1 --json; ctl logs 1");
    wait_until("the jobs have left etcd", || records_in_etcd(&cluster) == "cluster nodes requests segments usage");
    wait_until("etcd's history is gone", || cluster.run("etcdctl get --rev 2 anything").stderr.contains("compacted"));
    wait_until("the node has handed in everything", || {
        ["a/tasks", "a/shipments"].iter().all(|dir| cluster.ok(&format!("ls ../{dir}")).is_empty())
    });

    for number in cluster.await_all_candidates() {
        cluster.controllers[number].daemon.kill();
        cluster.ok(&format!("rm -r ../controller{number}/staging"));
        cluster.controllers[number].daemon.restart();
        assert_eq!(cluster.ok("ctl jobs --all --json; ctl results 1 --json; ctl logs 1"), before);
        cluster
            .ok("rm -rf outputs-*; ctl logs 2 | cmp - large && ctl pull 2 && cmp large outputs-2/large && ctl pull 1");
        assert_eq!(cluster.ok("cat outputs-1/*/n | xargs; ctl logs 1.5 --tail 1"), "1 2 3 4 5 6\nm=5");
    }

    cluster.ok("touch mended; ctl retry 1; ctl wait 1; ctl rm 2");
    wait_until("the jobs have left etcd", || records_in_etcd(&cluster) == "cluster nodes requests segments usage");
    assert_eq!(column(&cluster.results("1"), "/metrics/m"), "1 2 3 4 5 6");
    assert_eq!(column(cluster.json("ctl jobs --all --json").as_array().unwrap(), "/state"), "succeeded");
}

#[test]
fn with_a_shared_directory_everything_is_there_from_every_replica() {
    everything_is_there_from_every_replica(Shell::default());
}

#[test]
fn with_s3_a_controller_starts_through_an_outage_and_everything_is_there_from_every_replica() {
    let (Some(s3), mut shell) = (S3::start(), Shell::default()) else { return };
    s3.export(&mut shell);
    let alone = "ctl controller --listen 127.0.0.1:0 --data-dir alone --object-store s3://berth/alone";
    let refusal = shell.fails(1, &format!("AWS_SECRET_ACCESS_KEY=wrong {alone}"));
    assert!(refusal.contains("403") && !refusal.contains("waiting"), "{refusal}");
    let nowhere = format!("AWS_ENDPOINT_URL=http://{} {alone}", free_address());
    assert_has(shell.fails(1, &nowhere), "check the server, and AWS_ENDPOINT_URL");

    s3.daemon.signal(Signal::STOP);
    let controller = shell.spawn("alone.log", alone);
    wait_until("it waits", || controller.log().contains("waiting for the object store"));
    s3.daemon.signal(Signal::CONT);
    wait_until("it leads", || controller.log().contains("leading"));

    everything_is_there_from_every_replica(shell);
}

#[test]
fn an_etcd_that_others_share_keeps_its_history_and_replaced_segments_are_deleted() {
    let (Some(etcd), mut shell) = (Etcd::start(), Shell::default()) else { return };
    shell.export("ETCDCTL_ENDPOINTS", &etcd.url);
    shell.export("BERTH_ETCD_COMPACT", "false");
    shell.export("BERTH_OBJECT_STORE", shell.state("objects").display());
    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    for _ in 0..2 {
        cluster.ok("ctl submit --wait -- true");
        wait_until("the job has left etcd", || records_in_etcd(&cluster) == "cluster nodes requests segments usage");
    }
    wait_until("one segment is left", || files_under(&cluster.state("objects/segments")).len() == 1);
    cluster.ok("etcdctl get --rev 2 anything; ctl show 1; ctl backup file");

    let other = "--data-dir other --key-file ../cluster.key --etcd $ETCDCTL_ENDPOINTS --etcd-prefix /other";
    assert_has(cluster.fails(1, &format!("ctl controller --listen 127.0.0.1:0 {other}")), "holds a cluster's history");
    cluster.ok("ctl submit --wait -- true");
    wait_until("the job has left etcd", || records_in_etcd(&cluster) == "cluster nodes requests segments usage");
    cluster.controller.kill();
    cluster.ok(&format!("ctl restore file {other}"));
    let restored = cluster.spawn("restored.log", &format!("ctl controller --listen $BERTH_ADDR {other}"));
    for _ in 0..3 {
        cluster.ok("ctl submit --wait -- true");
        wait_until("it has moved", || cluster.ok("etcdctl get --prefix --keys-only /other/records/ended/").is_empty());
    }
    drop(restored);
    cluster.controller.restart();
    cluster.ok("ctl show 3");
    assert_has(cluster.fails(1, "rm ../objects/segments/*; ctl backup file"), "damaged or missing");
}

#[test]
fn a_controller_that_gets_an_object_store_brings_its_logs_along_and_then_insists_on_it() {
    let mut cluster = Cluster::simulated(1);
    cluster.ok("ctl submit --wait -- echo kept");
    wait_until("the log is stored", || !files_under(&cluster.state("controller/objects")).is_empty());
    cluster.controller.restart_with(&["--object-store", "file-store"]);
    assert_eq!(cluster.ok("ctl logs 1; ls file-store/logs/*/ | wc -l"), "kept\n1");
    cluster.controller.kill();
    let without = "ctl controller --listen 127.0.0.1:0 --data-dir ../controller --key-file ../cluster.key";
    assert_has(cluster.fails(1, without), "give every controller the same --object-store");
}

#[test]
fn retain_prunes_logs_and_outputs_everywhere_and_results_stay() {
    let mut cluster = Cluster::simulated(2);
    cluster.submit(SWEEP);
    cluster.submit("run: echo live; echo > $BERTH_OUTPUT_DIR/live; sleep 600");
    cluster.ok("ctl wait 1; ctl pull 1; rm $(ls ../controller/objects/outputs/*/* | head -1)");
    assert_eq!(cluster.run("ctl pull 1").stdout.lines().count(), 5, "one that is missing doesn't stop the rest");
    cluster.ok("touch -d 2020-01-01 ../controller/objects/logs/train.log");
    cluster.controller.restart_with(&["--retain", "1s"]);
    let left = || {
        [
            cluster.state("controller/objects/logs"),
            cluster.state("controller/objects/outputs"),
            cluster.state("a/outputs/1"),
        ]
    };
    wait_until("all is pruned", || left().iter().flat_map(|dir| files_under(dir)).eq([left()[0].join("train.log")]));
    assert_eq!(cluster.ok("ctl logs 1 2>&1"), "note: the log isn't kept, since `--retain` is 1s");
    assert_has(cluster.fails(1, "ctl pull 1.1"), "isn't kept");
    assert_eq!(column(&cluster.results("1"), "/metrics/m"), "1 2 3 4 5 6");
    assert_eq!(cluster.ok("ctl logs 2; ls ../a/outputs/2/*[0-9]"), "live\nlive");
}

#[test]
fn rm_deletes_only_ended_jobs_and_spares_the_logs_that_another_has_reused() {
    let cluster = Cluster::simulated(2);
    cluster.ok("ctl submit --wait --sweep n=1,2 --run 'echo $n'; ctl submit --wait --reuse 1 --sweep n=2 --run 'echo $n'; ctl submit -- sleep 600");
    let logs = || files_under(&cluster.state("controller/objects/logs")).len();
    wait_until("the logs are stored", || logs() == 2);
    assert_has(cluster.fails(1, "ctl rm 1 3"), "job 3 hasn't ended");
    assert_has(cluster.fails(1, "ctl rm 1 9"), "there is no job 9");
    cluster.ok("ctl show 1 && ctl rm 1");
    assert_has(cluster.fails(1, "ctl results 1"), "there is no job 1");
    assert_eq!((cluster.ok("ctl logs 2").as_str(), logs()), ("[2.1] 2", 1));
    cluster.ok("ctl rm 2");
    assert_eq!(logs(), 0);
}

#[test]
fn pull_keeps_modes_and_links_and_says_what_stayed_on_the_node() {
    let mut cluster = Cluster::new(None);
    cluster.add_agent("a", &["--simulate-gpus", "1", "--output-cap", "1MiB"]);
    cluster.submit("workdir: .\nrun: cd $BERTH_OUTPUT_DIR; mkdir -p 'a b/c'; echo x > 'a b/c/f'; chmod 4750 'a b/c/f'; ln -s /etc/passwd link; mkfifo pipe");
    cluster.submit("run: head -c 2000000 /dev/zero > $BERTH_OUTPUT_DIR/big");
    cluster.ok("ctl wait 1 && ctl wait 2 && ctl submit --wait -- true");
    assert_eq!(
        cluster.ok("ctl pull 1 -o out; ctl pull 1 -o out; cd out; ls; stat -c %a 'a b/c/f'; readlink link"),
        "out\nout\na b\nlink\n750\n/etc/passwd"
    );
    assert_has(cluster.fails(1, "ctl pull 2"), "over the `--output-cap` of 1 MiB");
    assert_has(cluster.ok("ctl pull 3 2>&1"), "has no outputs");
}

#[test]
fn of_waiting_jobs_only_small_definitions_stay_in_etcd() {
    let (Some(etcd), mut shell) = (Etcd::start(), Shell::default()) else { return };
    shell.export("ETCDCTL_ENDPOINTS", &etcd.url);
    shell.export("BERTH_OBJECT_STORE", shell.state("objects").display());
    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.ok(
        "seq 300000 > n; for n in 1 '{lines: n}'; do ctl submit --allow-unplaceable --sweep \"n=$n\" -- echo {n}; done",
    );
    let bytes_in_etcd = || cluster.ok("etcdctl get --prefix /berth/records/blobs/ | wc -c").parse::<u32>().unwrap();
    wait_until("the large definition has left etcd", || (1..4096).contains(&bytes_in_etcd()));
    cluster.controller.restart();
    assert_eq!(cluster.ok("ctl show 2 --json | grep total"), "    \"total\": 300000");
    assert_eq!(cluster.show("1")["state"], "pending");
}
