//! Users: what they see and change, and the Unix accounts under which their jobs run.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Daemon, Etcd, Image, Terminal, files_under, free_address, wait_until};

#[test]
fn a_user_logs_in_and_sees_the_whole_queue_but_only_their_own_jobs() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    assert_eq!(
        column(cluster.json("ctl users list --json").as_array().unwrap(), "/unix_account"),
        "berth-ann berth-bob"
    );
    assert_has(cluster.fails(1, "ctl users add ann"), "already");
    assert_has(cluster.run("ctl users add admin").stderr, "admin");
    let login = "unset BERTH_TOKEN; address=$BERTH_ADDR; unset BERTH_ADDR; echo $ANN | ctl login $address";
    cluster.ok(&format!("{login} && ctl submit --wait --name public --sweep x=private --run 'echo $x'"));
    assert_eq!(cluster.show("1")["user"], "ann");
    assert_eq!(cluster.ok("stat -c %a .config/berth/login.json"), "600");
    cluster.ok("ann submit --run 'false private'; ann wait 2 || true");

    let seen = cluster
        .ok("bob jobs --all; bob jobs --all --json; bob show 1; bob show 1 --json; bob show 2; bob show 2 --json");
    assert!(seen.contains("public") && !seen.contains("private"), "{seen}");
    for command in [
        "logs 1.1",
        "results 1",
        "metrics 1.1",
        "pull 1",
        "report 1 -o r.html",
        "cancel 1",
        "retry 2",
        "rm 1",
        "hold 1",
        "update 1 --priority 1",
        "exec 1.1 -- true",
        "port-forward 1.1",
        "submit --reuse 1 -- true",
    ] {
        assert_has(cluster.run(&format!("bob {command}")).stderr, "belongs to ann");
    }
    assert_eq!(cluster.ok("ann logs 1.1; ctl logs 1.1"), "private\nprivate");
}

#[test]
fn removing_a_user_ends_their_open_streams_and_lasts_through_a_restart() {
    let Some(mut cluster) = Cluster::simulated(1).with_users() else { return };
    let mut follower = cluster.spawn("followed", &format!("ann submit --follow --run 'echo begun; {AWAIT_GO}'"));
    wait_until("the job runs", || cluster.read("followed").contains("begun"));
    assert_has(cluster.run("ctl users remove ann").stderr, "1 live job");
    assert_eq!(follower.wait(), Some(1));
    assert_has(cluster.read("followed"), "revoked");
    cluster.controller.restart();
    assert_has(cluster.fails(1, "bob jobs && ann jobs"), "doesn't accept this token");
    cluster.ok("touch go; ctl wait 1");
}

#[test]
fn a_rotated_join_token_shuts_out_agents_until_they_have_the_new_one() {
    let mut cluster = Cluster::new(None);
    let printed = cluster.controller.log().lines().find(|line| line.contains("ctl agent")).unwrap().to_owned();
    let line = printed.replace("/var/lib/berth-agent", "../a").replace("controller/join.token", "copy.token");
    cluster.ok("cp -p ../controller/join.token ../copy.token");
    cluster.agents.push(cluster.spawn("a.log", &format!("{line} --name a --simulate-gpus 1")));
    cluster.await_node("a", "ready");
    cluster.ok(&format!("ctl submit --run 'echo > begun; {AWAIT_GO}'"));
    cluster.await_line("begun");

    let new = cluster.ok("ctl users rotate-join-token");
    cluster.await_node("a", "unreachable");
    wait_until("the agent says why", || cluster.read("a.log").contains("doesn't accept this token"));
    assert_eq!(cluster.ok("cat ../controller/join.token"), new);
    cluster.ok("cp ../controller/join.token ../copy.token; touch go; ctl wait 1");
}

#[test]
fn on_a_terminal_the_line_that_adds_a_node_has_the_token() {
    let cluster = Cluster::new(None);
    let Some(terminal) = Terminal::open(&cluster) else { return };
    terminal.enter(&format!("ctl controller --listen {} --data-dir other", free_address()));
    terminal.await_text("listening on");
    terminal.await_text(&format!("BERTH_JOIN_TOKEN={} ctl agent --controller", cluster.ok("cat other/join.token")));
}

#[test]
fn a_job_has_its_accounts_rights_and_no_more() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster
        .ok("mkdir -m 700 closed; echo '{\"leak\": 4711}' | tee closed/file > lab; chgrp berth-lab lab; chmod 640 lab");
    let run =
        "id -un; id -Gn; cat lab; touch $BERTH_OUTPUT_DIR/a $BERTH_SCRATCH/b; env | grep -c ^BERTH.*TOKEN || true";
    assert_eq!(
        cluster.ok(&format!("ann submit --follow --run '{run}'")),
        "berth-ann\nberth-ann berth-lab\n{\"leak\": 4711}\n0"
    );
    let output = cluster.show("1")["attempts"][0]["output_dir"].as_str().unwrap().to_owned();
    cluster.ok("ctl submit --wait -- true");
    let admins = cluster.show("2")["attempts"][0]["output_dir"].as_str().unwrap().to_owned();
    for forbidden in [
        &format!("ls {admins}"),
        "cat lab",
        &format!("ls {output}"),
        "cat ../controller/join.token",
        "ls ../a/tasks",
        "cat /proc/$PPID/environ",
        "kill $PPID",
    ] {
        let said = cluster.run(&format!("bob submit --follow --run '{forbidden}'")).stdout;
        assert!(said.contains("Permission denied") || said.contains("not permitted"), "{forbidden}: {said}");
    }
    assert_has(cluster.fails(1, "cd closed; bob submit --wait -- true"), "Permission denied");

    // What the agent reads for a job, it reads as the job.
    let run = "ln -s $PWD/closed/file $BERTH_OUTPUT_DIR/metrics.json; ln -s $PWD/closed $BERTH_OUTPUT_DIR/all";
    let id = cluster.ok(&format!("bob submit --run '{run}'"));
    assert!(cluster.results(&id)[0]["metrics"].get("leak").is_none());
    assert_eq!(
        cluster.ok(&format!("bob pull {id} -o got >/dev/null; find got -type f; find got -type l | wc -l")),
        "2"
    );
}

#[test]
fn a_users_scratch_is_removed_with_their_rights_however_deep_it_is() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok("mkdir -m 777 shared shared/moved; mkdir shared/moved/roots; touch shared/moved/roots/kept");
    let run = "echo $BERTH_SCRATCH; mkdir -p $BERTH_SCRATCH/$(printf a/%.0s {1..500}); chmod 0 $BERTH_SCRATCH/a";
    let scratch = cluster.ok(&format!("bob submit --follow --run '{run}'"));
    cluster.ok(&format!("bob submit --wait -- test ! -e {scratch}"));
    let scratch = cluster.ok("bob submit --follow --run 'echo $BERTH_SCRATCH; mv shared/moved $BERTH_SCRATCH'");
    cluster.ok(&format!("bob submit --wait -- true && test -e {scratch}/moved/roots/kept && rm -r {scratch}"));
}

#[test]
fn a_root_agent_refuses_a_user_without_an_account() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    let run = "ann submit --wait -- touch ran";
    cluster.ok("ctl users update ann --unix berth-nobody");
    assert_has(cluster.fails(1, run), "the node has no Unix account `berth-nobody`");
    assert_has(cluster.fails(1, &format!("ANN=$(ctl users add eve) {run}")), "eve has no Unix account");
    assert!(!cluster.path("ran").exists());
    cluster.ok("ctl users update ann --unix berth-ann && ann retry 1 && ann wait 1 && test -e ran");
}

#[test]
fn no_secret_is_in_the_clear_in_any_file_in_etcd_or_in_a_command_line() {
    for etcd in [None].into_iter().chain(Etcd::start().map(Some)) {
        let Some(mut cluster) = Cluster::new(etcd).with_users() else { return };
        cluster.add_agent("a", &["--simulate-gpus", "2"]);
        let Some(_image) = Image::build(&mut cluster) else { return };
        let secrets = ["declared", "inherited"].map(|kind| format!("{kind}-{}", berth_host::random_id().unwrap()));
        cluster.write("variables", &format!("export KEY={} OTHER={}", secrets[0], secrets[1]));
        let run = format!("echo $KEY; echo > begun-$BERTH_JOB_ID; {AWAIT_GO}");
        cluster.ok(&format!(
            ". variables; ann submit --secret KEY --run '{run}'; ann submit --secret KEY --image $IMAGE --run '{run}'
            ann submit --secret KEY --run 'echo $KEY'"
        ));
        cluster.await_line("begun-1");
        cluster.await_line("begun-2");
        let join_token = cluster.ok("cat ../controller/join.token");
        let tokens = ["ANN", "BOB", "BERTH_TOKEN"].map(|name| cluster.variables[name].clone());

        let search = || {
            let directories = ["controller", "a"]
                .map(|name| cluster.state(name))
                .into_iter()
                .chain(cluster.etcd.iter().map(|etcd| etcd.dir.path().into()));
            let logs = cluster.agents.iter().chain([&cluster.controller]).map(Daemon::log);
            let files: Vec<_> =
                directories.flat_map(|directory| files_under(&directory)).filter(|file| file.is_file()).collect();
            cluster.write("sought", &[&secrets[..], &tokens, std::slice::from_ref(&join_token)].concat().join("\n"));
            cluster.write(
                "said",
                &logs
                    .chain(cluster.etcd.iter().flat_map(|etcd| etcd.ctl(&["get", "", "--prefix"])))
                    .collect::<String>(),
            );
            cluster.ok("ps -eww -o args >> said; grep -q 'ctl agent' said");
            let found = cluster.command("grep").args(["-lFf", "sought", "said"]).args(files).output().unwrap().stdout;
            let mut names: Vec<_> = String::from_utf8_lossy(&found)
                .lines()
                .map(|path| path.rsplit('/').next().unwrap().to_owned())
                .collect();
            names.sort();
            assert_eq!(names, ["admin.token", "join.token"]);
        };
        search();
        cluster.ok("touch go; for id in 1 2 3; do ann wait $id; done");
        search();
        assert_eq!(cluster.ok("for id in 1 2 3; do ann logs $id; done"), "***\n***\n***");
    }
}
