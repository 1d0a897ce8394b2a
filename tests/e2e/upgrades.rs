//! Other releases: what they stored, and their daemons beside this one's.

use crate::{AWAIT_GO, assert_has, column};
use berth_controller::kv::{EtcdConfig, EtcdStore, RedbStore, Store};
use berth_controller::records::{CLUSTER, FORMAT, put};
use berth_proto::store::v1::ClusterRecord;
use berth_tests::{Cluster, Daemon, Etcd, Shell, binary, free_address, repository, wait_until};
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

fn with_fixture(script: &str) -> Shell {
    let (shell, fixtures) = (Shell::default(), repository().join("tests/fixtures"));
    shell.ok(&format!(
        "set -e; cd ..; fixtures='{}'; tar --no-same-owner -xzf \"$fixtures/format-1.tar.gz\"; {script}",
        fixtures.display()
    ));
    shell
}

#[test]
fn a_store_and_an_agents_directory_of_format_1_open_whole() {
    opens_whole(with_fixture("mv controller/cluster.key ."), "4");
}

#[test]
fn a_backup_of_format_2_with_moved_records_opens_whole() {
    let restore =
        "rm -r controller; ctl restore \"$fixtures/format-2.backup\" --data-dir controller --key-file cluster.key";
    opens_whole(with_fixture(restore), "1000004");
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

/// Replaces the file that the daemons were started from, and restarts them in that order, under a shared server.
fn upgrade(from: &Path, order: [usize; 2], store: &str) {
    let mut shell = Shell::default();
    let install = |shell: &Shell, binary: &Path| shell.ok(&format!("cp '{}' new && mv new bin/ctl", binary.display()));
    install(&shell, from);
    shell.export("BERTH_ADDR", free_address());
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
    shell.submit(&format!(
        "sweep: {{n: [1, 2]}}\nserver: {{run: echo $$ >> servers; exec sleep 600, per: []}}\nmax_parallel: 1\nrun: seq 1000; echo > started; {AWAIT_GO}; seq 1001 2000"
    ));
    shell.await_line("started");
    let mut follower = shell.spawn("followed", "ctl logs -f 1.1 2>/dev/null");
    install(&shell, &binary());
    for daemon in order {
        // Daemons of two releases may speak different protocols, and then start nothing until they agree.
        if from == binary() || daemon == order[0] {
            let sweep = "ctl submit --follow --repeat 3 --run 'echo > $BERTH_OUTPUT_DIR/f; echo hi' | grep -c hi";
            assert_eq!(shell.ok(sweep), "3");
        }
        daemons[daemon].restart();
        if from != binary() && daemon == order[0] {
            wait_until("the two have met", || {
                daemons[1].log().contains("speaks protocol") || daemons[1].log().matches("connected to").count() > 1
            });
        }
    }
    shell.ok("touch go; ctl wait 1 && test $(wc -l < servers) = 1 && ctl submit --wait --requeue-after 1m -- true");
    assert_eq!((follower.wait(), follower.log().trim_end()), (Some(0), shell.ok("seq 2000").as_str()));
    assert_eq!(shell.show("1.1")["attempts"].as_array().unwrap().len(), 1);
}

fn upgrade_in_every_way(from: &Path) {
    for order in [[0, 1], [1, 0]] {
        upgrade(from, order, "");
        Etcd::start().inspect(|etcd| upgrade(from, order, &format!("--etcd {}", etcd.url)));
    }
}

#[test]
fn replacing_the_binary_and_restarting_in_any_order_disturbs_no_job() {
    upgrade_in_every_way(&binary());
}

#[test]
#[ignore = "needs an earlier release's binary in BERTH_EARLIER_CTL"]
fn an_upgrade_from_an_earlier_release_disturbs_no_job() {
    upgrade_in_every_way(std::env::var_os("BERTH_EARLIER_CTL").unwrap().as_ref());
}
