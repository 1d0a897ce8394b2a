//! Full disks, and jobs that print without end.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Shell, SmallDisk, wait_until};

#[test]
fn a_node_with_a_full_disk_says_so_starts_nothing_and_loses_no_output_or_status() {
    let mut cluster = Cluster::new(None);
    let Some(disk) = SmallDisk::mount(cluster.state("a"), "16m") else { return };
    cluster.add_agent("a", &["--simulate-gpus", "3"]);
    cluster.submit(&format!(
        "run: echo > started1; {AWAIT_GO}; seq 99999; echo > printed; until [ -e end ]; do sleep 0.02; done"
    ));
    cluster.submit(&format!("run: echo > started2; {AWAIT_GO}; seq 9; exit 7"));
    ["started1", "started2"].into_iter().for_each(|file| _ = cluster.await_line(file));
    disk.fill();
    cluster.submit("repeat: 20\nrun: 'true'");
    cluster.await_reason("3", "node a has a full disk");
    assert_has(&cluster.json("ctl nodes --json")[0]["reason"], "has a full disk");

    cluster.fails(7, "touch go; ctl wait 2");
    assert_has(&cluster.results("2")[0]["warnings"], "18 bytes of output are missing from the log: No space left");
    cluster.await_line("printed");
    disk.make_room();
    wait_until("the output is there", || cluster.ok("ctl logs 1").ends_with("\n99999"));
    cluster.ok("touch end; ctl wait 1 && ctl wait 3 && ctl logs 1 | cmp - <(seq 99999)");
    assert_eq!(column(&cluster.results("1"), "/warnings"), "[]");
}

#[test]
fn a_job_that_fills_the_nodes_disk_with_its_own_log_still_ends() {
    let mut cluster = Cluster::new(None);
    let Some(_disk) = SmallDisk::mount(cluster.state("a"), "8m") else { return };
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.fails(5, "ctl submit --wait --run 'head -c 50000000 /dev/zero; exit 5'");
    assert_has(&cluster.results("1")[0]["warnings"], "missing from the log");
    cluster.ok("ctl submit --wait -- true");
}

#[test]
fn a_controller_with_a_full_disk_refuses_clearly_and_recovers_with_everything() {
    let shell = Shell::default();
    let Some(disk) = SmallDisk::mount(shell.state("controller"), "32m") else { return };
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.submit(&format!(
        "run: echo > started; {AWAIT_GO}; seq 99999; echo > printed; until [ -e end ]; do sleep 0.02; done; exit 3"
    ));
    cluster.await_line("started");
    disk.fill();
    cluster.write("go", "");
    wait_until("a reader is told", || cluster.run("ctl logs 1").stderr.contains("can't store logs and outputs"));
    cluster.ok("seq 200000 > values");
    let refusal = cluster.fails(1, "ctl submit --sweep 'n={lines: values}' --where 'n == 1' --after 1 -- true");
    assert_has(refusal, "No space left on device");
    cluster.write("end", "");
    disk.make_room();
    cluster.fails(3, "ctl wait 1");
    cluster.ok("ctl logs 1 | cmp - <(seq 99999)");
    cluster.controller.restart();
    cluster.ok("ctl submit --wait -- true");
}

#[test]
fn logs_cannot_crowd_out_the_store() {
    let shell = Shell::default();
    let Some(_disk) = SmallDisk::mount(shell.state("controller"), "64m") else { return };
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.ok("ctl submit --wait -- head -c 100000000 /dev/zero");
    wait_until("the controller says so", || cluster.controller.log().contains("can't store logs"));
    cluster.ok("ctl submit --wait --repeat 20 -- true");
}

#[test]
fn a_job_that_prints_without_end_hits_the_cap_and_holds_up_nobody() {
    let mut cluster = Cluster::new(None);
    cluster.add_agent("a", &["--simulate-gpus", "2", "--log-cap", "8MiB"]);
    cluster.submit("run: yes");
    wait_until("the head is full", || cluster.ok("ctl logs 1 | wc -c") == (4 << 20).to_string());
    assert_eq!(cluster.ok("ctl submit --follow --repeat 30 -- echo hello | grep -c hello"), "30");
    cluster.ok("ctl cancel 1");
    assert_has(&cluster.results("1")[0]["warnings"], "to keep the log within 8 MiB");
    assert_eq!(cluster.agents[0].log().matches("connected to").count(), 1);
}
