//! Other releases: what they stored, and their daemons beside this one's.

use crate::{AWAIT_GO, assert_has, column};
use berth_controller::kv::{EtcdConfig, EtcdStore, RedbStore, Store};
use berth_controller::records::{CLUSTER, FORMAT, put};
use berth_proto::store::v1::ClusterRecord;
use berth_tests::{Cluster, Daemon, Etcd, Shell, binary, free_address, installed, repository, wait_until};
use std::path::Path;

/// The fixture has a sweep that ended, a job that waits for a label, and one that ended while both daemons were down.
fn opens_whole(shell: Shell, next_job: &str) {
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "2", "--label", "new=yes"]);
    let rows = cluster.results("1");
    assert_eq!(
        (column(&rows, "/metrics/twice"), column(&rows, "/state")),
        ("2 4 6".into(), "succeeded succeeded failed".into())
    );
    cluster.fails(7, "ctl wait 3");
    assert_eq!(cluster.ok("ctl wait 2; ctl logs 1.2; ctl logs 2; ctl logs 3"), "twice 4\nhello\nbefore\nafter");
    assert_eq!(cluster.ok("ctl retry 1; ctl wait 1; ctl logs 1.3 --attempt 2"), "twice 6");
    assert_eq!(cluster.ok("ctl submit -- true"), next_job);
}

fn with_fixture(format: u32, script: &str) -> Shell {
    let (shell, fixtures) = (Shell::default(), repository().join("tests/fixtures"));
    shell.ok(&format!(
        "set -e; cd ..; fixtures='{}'; tar --no-same-owner -xzf \"$fixtures/format-{format}.tar.gz\"; {script}",
        fixtures.display()
    ));
    shell
}

#[test]
fn a_store_and_an_agents_directory_of_every_format_open_whole() {
    for format in 1..=FORMAT {
        opens_whole(with_fixture(format, "mv controller/cluster.key ."), "4");
    }
}

#[test]
fn a_backup_of_format_2_with_moved_records_opens_whole() {
    let restore =
        "rm -r controller; ctl restore \"$fixtures/format-2.backup\" --data-dir controller --key-file cluster.key";
    opens_whole(with_fixture(1, restore), "1000004");
}

#[tokio::test]
async fn a_store_of_a_newer_format_is_refused_untouched() {
    let shell = Shell::default();
    let make_newer = async |store: &dyn Store| {
        let cluster = ClusterRecord { format: FORMAT + 1, ..Default::default() };
        store.lead(&|_| {}).await.unwrap().commit(vec![vec![put(CLUSTER.to_owned(), &cluster)]]).await.unwrap();
        store.resign().await;
    };
    let is_refused_untouched = |flags: &str, state: &str| {
        let before = shell.ok(state);
        assert_has(shell.fails(1, &format!("ctl controller --listen 127.0.0.1:0 {flags}")), "upgrade this controller");
        assert_eq!(shell.ok(state), before);
    };
    shell.ok("mkdir d");
    make_newer(&RedbStore::open(&shell.path("d/store.redb")).unwrap()).await;
    is_refused_untouched("--data-dir d", "ls d | grep -v lock");
    shell.write("d/store.format", &(FORMAT + 1).to_string());
    is_refused_untouched("--data-dir d", "sha256sum d/*");

    let Some(etcd) = Etcd::start() else { return };
    let config = EtcdConfig { endpoints: vec![etcd.url.clone()], prefix: "/berth".to_owned(), ..Default::default() };
    make_newer(&EtcdStore::connect(&config, &shell.path(""), "").await.unwrap()).await;
    let everything = format!("etcdctl --endpoints {} get --prefix / -w json", etcd.url);
    is_refused_untouched(&format!("--data-dir e --etcd {}", etcd.url), &everything);
}

const CONTROLLER: usize = 0;
const AGENT: usize = 1;

/// Each point prints and stores a value of its own, in its log, in a metric and in its outputs.
const OWN_VALUE: &str = "echo value ${n}7; echo file ${n}8 > $BERTH_OUTPUT_DIR/f";
const OWN_METRIC: &str = r"metrics: {value: 'value (\d+)'}";

fn assert_all_is_there(shell: &Shell, job: u32, points: u32) {
    let each = |line: fn(u32) -> String| Vec::from_iter((1..=points).map(line));
    let rows = shell.results(&job.to_string());
    assert_eq!(column(&rows, "/metrics/value"), each(|n| format!("{n}7")).join(" "), "job {job}");
    assert_eq!(column(&rows, "/state"), each(|_| "succeeded".into()).join(" "), "job {job}");
    let found = shell.ok(&format!(
        "for n in $(seq {points}); do ctl logs {job}.$n | grep value; rm -rf o; ctl pull {job}.$n -o o >&2; cat $(find o -name f); done"
    ));
    assert_eq!(found, each(|n| format!("value {n}7\nfile {n}8")).join("\n"), "job {job}");
}

/// Replaces the file that the daemons were started from, and restarts them in that order. Job 1 has ended by then, job 2
/// is at its first point with a shared server, job 3 runs beside it, and job 4 is queued.
fn upgrade(from: &Path, order: [usize; 2], etcd: Option<&Etcd>) {
    let mut shell = Shell::default();
    let install = |shell: &Shell, binary: &Path| shell.ok(&format!("cp '{}' new && mv new bin/ctl", binary.display()));
    install(&shell, from);
    shell.export("BERTH_ADDR", free_address());
    let store = etcd.map_or(String::new(), |etcd| format!("--etcd {}", etcd.url));
    let controller =
        shell.spawn("controller.log", &format!("ctl controller --listen $BERTH_ADDR --data-dir c {store}"));
    wait_until("the controller listens", || controller.log().contains("listening"));
    shell.export("BERTH_TOKEN", shell.read("c/admin.token").trim());
    let agent = shell.spawn(
        "agent.log",
        "ctl agent --controller $BERTH_ADDR --token-file c/join.token --data-dir a --name a --simulate-gpus 2",
    );
    let mut daemons: [Daemon; 2] = [controller, agent];
    shell.await_node("a", "ready");
    let users_token = shell.ok("ctl users add ann --max-gpus 1");

    let fails_at_first = "test $n$BERTH_ATTEMPT != 21";
    shell.submit(&format!("sweep: {{n: [1, 2, 3]}}\nretries: 1\n{OWN_METRIC}\nrun: {OWN_VALUE}; {fails_at_first}"));
    shell.ok("ctl wait 1");
    if let Some(etcd) = etcd {
        let keys =
            |kind: &str| etcd.ctl(&["get", "--prefix", "--keys-only", &format!("/berth/records/{kind}")]).unwrap();
        wait_until("job 1 has moved to a segment", || keys("segments/").contains("points"));
    }
    shell.submit(&format!(
        "sweep: {{n: [1, 2]}}\nserver: {{run: echo $$ >> servers; echo serving; exec sleep 600, per: []}}\nmax_parallel: 1\n\
        {OWN_METRIC}\nrun: seq 1000; echo > started; {AWAIT_GO}; seq 1001 2000; {OWN_VALUE}"
    ));
    shell.await_line("started");
    shell.submit(&format!("sweep: {{n: [1]}}\n{OWN_METRIC}\nrun: {OWN_VALUE}; echo > beside; {AWAIT_GO}"));
    shell.await_line("beside");
    shell.ok("mkdir synced; echo synced > synced/input");
    shell.write(
        "synced/job.yaml",
        &format!("sweep: {{n: [1, 2, 3, 4]}}\nsync: true\n{OWN_METRIC}\nrun: grep synced input; {OWN_VALUE}"),
    );
    shell.ok("cd synced; ctl submit -f job.yaml");
    let mut follower = shell.spawn("followed", "ctl logs -f 2.1 2>/dev/null");
    // The earlier client asks both times, since a later one may print more.
    let ended = |shell: &Shell| {
        let ask = "ctl results 1 --format csv; ctl show 1.2 --json; ctl logs 1.2 --attempt 1; ctl users list";
        shell.ok(&format!("ctl() {{ '{}' \"$@\"; }}; {ask}", from.display()))
    };
    let before = ended(&shell);

    install(&shell, &binary());
    for daemon in order {
        // Daemons of two releases speak different protocols, and start nothing until they agree.
        if from == binary() || daemon == order[0] {
            let sweep =
                "ctl submit --follow --gpus 0 --repeat 3 --run 'echo > $BERTH_OUTPUT_DIR/f; echo hi' | grep -c hi";
            assert_eq!(shell.ok(sweep), "3");
        }
        daemons[daemon].restart();
        if from != binary() && daemon == order[0] {
            wait_until("the agent says why it waits", || daemons[AGENT].log().contains("speaks protocol"));
        }
    }

    shell.ok("touch go; ctl wait 2 && ctl wait 3 && ctl wait 4 && ctl submit --wait --requeue-after 1m -- true");
    for (job, points) in [(1, 3), (2, 2), (3, 1), (4, 4)] {
        assert_all_is_there(&shell, job, points);
    }
    assert_eq!(ended(&shell), before);
    assert_eq!(shell.ok("wc -l < servers; ctl logs 2.2 --server"), "1\nserving");
    assert_eq!((follower.wait(), follower.log().trim_end()), (Some(0), shell.ok("seq 2000; echo value 17").as_str()));
    assert_eq!(shell.show("2.1")["attempts"].as_array().unwrap().len(), 1);
    shell.ok(&format!("BERTH_TOKEN={users_token} ctl usage"));
}

fn upgrade_in_every_way(from: &Path) {
    for order in [[CONTROLLER, AGENT], [AGENT, CONTROLLER]] {
        upgrade(from, order, None);
        if let Some(etcd) = Etcd::start() {
            upgrade(from, order, Some(&etcd));
        }
    }
}

#[test]
fn replacing_the_binary_and_restarting_in_any_order_disturbs_no_job() {
    upgrade_in_every_way(&binary());
}

#[test]
fn an_upgrade_from_the_last_release_keeps_every_job_result_log_and_output() {
    let Some(release) = installed(&format!("releases/{}/ctl", include_str!("../last-release").trim())) else { return };
    upgrade_in_every_way(&release);
}
