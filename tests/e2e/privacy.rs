//! What must stay with its owner: through a change of tokens or users, in telemetry, and at rest.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Shell, files_with, free_address, wait_until};

#[test]
fn a_name_that_is_added_again_is_a_new_person_and_a_removed_users_sweep_starts_nothing_more() {
    let Some(mut cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok(&format!("bob submit --name old --sweep n=1,2 --run 'echo > begun; {AWAIT_GO}'"));
    cluster.await_line("begun");
    assert_has(cluster.ok("ctl users remove bob 2>&1"), "nothing more starts");
    let token = cluster.ok("ctl users add bob --unix berth-ann");
    cluster.export("BOB", token);
    for command in ["logs 1.1", "results 1", "show 1 --spec", "exec 1 -- id", "cancel 1", "pull 1", "release 1"] {
        assert_has(cluster.fails(1, &format!("bob {command}")), "belongs to an earlier user of your name");
    }
    cluster.fails(2, "bob show last");
    cluster.fails(2, "bob show old");

    cluster.ok("touch go; ctl wait 1.1");
    cluster.controller.restart();
    cluster.await_node("a", "ready");
    assert_eq!(cluster.ok("bob submit --wait -- id -un >&2; bob logs last"), "berth-ann");
    assert_eq!(cluster.show("1.2")["state"], "pending");
    assert_has(&cluster.show("1")["reason"], "its user has been removed");
    assert_has(cluster.fails(1, "ctl cancel 1; ctl wait 1; ctl retry 1"), "has been removed, so it can't run again");
    assert_eq!(column(cluster.json("ctl usage --json").as_array().unwrap(), "/user"), "ann bob bob (removed)");
}

#[test]
fn a_users_token_is_replaced_and_their_jobs_stay_theirs() {
    let Some(mut cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok(&format!("bob submit --run 'echo mine; {AWAIT_GO}'"));
    let mut follower = cluster.spawn("followed", "bob logs -f 1");
    wait_until("it follows", || follower.log().contains("mine"));
    let token = cluster.ok("ctl users rotate bob");
    assert_eq!(follower.wait(), Some(1));
    assert_has(cluster.fails(1, "bob jobs"), "doesn't accept this token");
    cluster.export("BOB", token);
    assert_eq!(cluster.ok("bob logs 1; bob cancel 1"), "mine");
    assert_has(cluster.fails(1, "ctl users rotate eve"), "there is no user eve");
    assert_has(cluster.fails(1, "ann users rotate bob"), "only the admin");
}

#[test]
fn the_admin_token_is_replaced_for_good_and_a_saved_login_follows() {
    let mut cluster = Cluster::simulated(1);
    let logged_in = "env -u BERTH_TOKEN -u BERTH_ADDR ctl";
    let token = cluster.ok(&format!("ctl login $BERTH_ADDR; {logged_in} users rotate-admin-token"));
    for _ in 0..2 {
        assert_eq!(cluster.ok("cat ../controller/admin.token"), token);
        cluster.ok(&format!("{logged_in} submit --wait -- true"));
        assert_has(cluster.fails(1, "ctl jobs"), "doesn't accept this token");
        cluster.controller.restart();
    }
}

#[test]
fn telemetry_has_jobs_results_only_without_users_or_when_the_admin_asks() {
    let (mut shell, address) = (Shell::default(), free_address());
    shell.export("BERTH_METRICS_LISTEN", &address);
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.variables.remove("BERTH_METRICS_LISTEN");
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    let run = "submit --wait --metric 'accuracy=(\\d+)' -- echo 77";
    let page = |cluster: &Cluster| cluster.run(&format!("curl -fsS http://{address}/metrics")).stdout;
    cluster.ok(&format!("ctl {run}"));
    wait_until("the admin's are there", || page(&cluster).contains("accuracy"));

    let Some(mut cluster) = cluster.with_users() else { return };
    cluster.ok(&format!("ann {run} && ann submit --wait --name public -- true"));
    wait_until("her jobs are there", || page(&cluster).contains(r#"berth_job_name="public""#));
    assert!(!page(&cluster).contains("accuracy") && !page(&cluster).contains("berth_job_energy"));

    cluster.controller.restart_with(&["--export-job-metrics"]);
    cluster.ok(&format!("ann {run}"));
    wait_until("her results are there", || page(&cluster).contains("accuracy"));
}

#[test]
fn a_synced_directory_is_in_the_clear_only_where_the_job_runs() {
    let cluster = Cluster::simulated(1);
    cluster.ok("mkdir code; cd code; echo KEY=hunter2 > .env; ctl submit --sync true --wait -- grep -q hunter .env; ctl backup ../file");
    for place in [cluster.state("controller"), cluster.state("a"), cluster.path("file")] {
        assert_eq!(files_with(&place, "hunter2"), [""; 0]);
    }
}

#[test]
fn one_that_an_earlier_release_stored_in_the_clear_is_encrypted_and_still_runs() {
    let mut cluster = Cluster::new(None);
    cluster.ok("mkdir code; cd code; echo KEY=hunter2 > .env; ctl submit --allow-unplaceable --sync true -- grep -q hunter .env");
    cluster.controller.kill();
    cluster.ok(r#"for sealed in ../controller/objects/snapshots/*; do rm $sealed; tar -C code -cf ${sealed%.sealed}.tar .env; done"#);
    cluster.controller.restart();
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.ok("ctl wait 1");
    assert_eq!(files_with(&cluster.state("controller"), "hunter2"), [""; 0]);
}

#[test]
fn a_secret_that_begins_with_another_is_masked_whole_in_warnings_and_reasons() {
    let mut cluster = Cluster::simulated(1);
    cluster.export("SHORT", "hunter-two");
    cluster.export("LONG", "hunter-two-and-three");
    cluster.submit("secrets: [SHORT, LONG]\nenv: {F: $LONG}\nmetrics: {m: {file: $F.json, key: m}}\nrun: $LONG");
    let row = cluster.results("1").remove(0).to_string();
    assert_has(&row, "***.json");
    assert!(!row.contains("hunter") && !row.contains("-and-three"), "{row}");
}
