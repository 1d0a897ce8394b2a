//! Containers through a restart of the Docker engine.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, Engine, Image, Shell, has_program, installed, wait_until};
use std::path::Path;

/// The engine comes last, so that it stops before the cluster takes its directory away.
fn start(dockerd: &Path, has_live_restore: bool) -> Option<(Cluster, Engine)> {
    let mut shell = Shell::default();
    let engine = Engine::start(&mut shell, dockerd, has_live_restore)?;
    // It goes with the engine.
    std::mem::forget(Image::build(&mut shell)?);
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    Some((cluster, engine))
}

/// An engine that lists no container yet stops those that are starting, even with `live-restore`.
fn await_listing(cluster: &Cluster, containers: usize) {
    wait_until("the engine lists them", || cluster.ok("docker ps -q").lines().count() == containers);
}

fn jobs_go_on(dockerd: &Path) {
    let Some((cluster, mut engine)) = start(dockerd, true) else { return };
    let print = "for ((n = 1; n <= 30000; n++)); do echo $n; done";
    cluster.submit(&format!(
        "image: $IMAGE\nrun: echo > begun1; {AWAIT_GO}; {print}; echo > printed; until [ -e end ]; do sleep 0.02; done"
    ));
    cluster.ok(&format!("ctl submit --image $IMAGE -- bash -c 'echo > begun2; {AWAIT_GO}; echo last words; exit 7'"));
    cluster.await_line("begun1");
    cluster.await_line("begun2");
    await_listing(&cluster, 2);
    engine.stop();
    cluster.write("go", "");
    cluster.await_line("printed");
    engine.restart();
    cluster.fails(7, "ctl wait 2");
    cluster.ok("touch end; ctl wait 1 && ctl logs 1 | cmp - <(seq 30000)");
    assert_eq!(cluster.ok("ctl logs 2; docker ps -aq"), "last words");
}

#[test]
fn with_live_restore_jobs_go_on_and_lose_no_output_or_status() {
    if has_program("dockerd") {
        jobs_go_on("dockerd".as_ref());
    }
}

#[test]
fn so_they_do_on_a_newer_engine() {
    if let Some(dockerd) = installed("newer/usr/sbin/dockerd") {
        jobs_go_on(&dockerd);
    }
}

#[test]
fn without_it_a_job_is_lost_by_dockers_doing_even_if_it_ends_well_on_the_signal() {
    let Some((cluster, mut engine)) = has_program("dockerd").then(|| start("dockerd".as_ref(), false)).flatten() else {
        return;
    };
    cluster.submit(&format!("image: $IMAGE\nrun: trap 'exit 0' TERM; echo > begun; {AWAIT_GO}"));
    cluster.await_line("begun");
    await_listing(&cluster, 1);
    engine.stop();
    engine.restart();
    let rows = cluster.results("1");
    assert_eq!(column(&rows, "/state"), "lost");
    assert_has(&rows[0]["reason"], "Docker stopped its container");
    wait_until("the container is gone", || cluster.ok("docker ps -aq").is_empty());
}
