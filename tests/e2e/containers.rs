//! Jobs in containers of a real Docker engine.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, Image, signal, wait_until};
use rustix::process::Signal;

fn lab(gpus: u32) -> Option<(Cluster, Image)> {
    let mut cluster = Cluster::simulated(gpus).with_users()?;
    Image::build(&mut cluster).map(|image| (cluster, image))
}

#[test]
fn a_container_has_its_gpus_its_users_ids_and_shared_memory() {
    let Some((cluster, image)) = lab(4) else { return };
    let run = r#"echo $BERTH_GPU_IDS / $CUDA_VISIBLE_DEVICES $FROM_IMAGE ${BOB-not inherited}; id -u; id -G; test ! -e /usr/bin/env
        test $(df -m --output=size /dev/shm | tail -1) -ge 512; touch here; echo {\"score\": 7} > $BERTH_OUTPUT_DIR/metrics.json; exit 3"#;
    let outcome = cluster.run(&format!("ann submit --follow --image $IMAGE --gpus 2 --gpu-ids 1,3 --run '{run}'"));
    let ids = cluster.ok("id -u berth-ann; id -G berth-ann");
    assert_eq!(
        (outcome.status, outcome.stdout),
        (3, format!("1 3 / yes not inherited\n{ids}\n")),
        "{}",
        outcome.stderr
    );
    assert_eq!(cluster.ok("stat -c %U here"), "berth-ann");
    assert_eq!(cluster.results("1")[0]["metrics"]["score"], 7);
    assert_eq!(image.containers(), [""; 0]);
}

#[test]
fn mounts_give_a_user_no_more_than_the_user_has() {
    let Some((cluster, image)) = lab(1) else { return };
    cluster.ok("mkdir -p closed/inner data own; echo weights | tee closed/inner/file > data/file; chmod 700 closed; chown berth-bob own; ln -s closed/inner link");
    let run = |flags: &str| cluster.run(&format!("bob submit --follow --image $IMAGE {flags}"));
    assert_eq!(run("--mount data:/data:ro --mount own:/own --run 'cat /data/file > /own/copy'").status, 0);
    assert_eq!(cluster.read("own/copy"), "weights\n");
    assert_has(run("--mount own:/own:ro -- touch /own/x").stdout, "Read-only");
    for path in ["closed", "closed/inner", "link", "/var/run/docker.sock"] {
        assert_has(
            run(&format!("--mount {path}:/x -- ls /x")).stderr,
            "can't be read as berth-bob on this node: Permission denied",
        );
    }
    assert_has(run("--mount missing:/x -- ls /x").stderr, "No such file");
    // The engine would make the inner mount point as root.
    assert_ne!(run("--mount data:/data --mount own:/data/made -- ls").status, 0);
    assert_has(run("--mount .:/all --mount own:/all/closed/made -- ls").stderr, "can't be made as berth-bob");
    assert!(!cluster.path("data/made").exists() && !cluster.path("closed/made").exists());
    assert_has(run("--mount .:/all --workdir /all/closed/inner -- cat file").stdout, "can't cd");
    let status = run("-- cat /proc/self/status").stdout;
    assert!(status.contains("CapBnd:\t0000000000000000") && status.contains("NoNewPrivs:\t1"), "{status}");
    assert_eq!(image.containers(), [""; 0]);
}

#[test]
fn a_missing_image_or_command_fails_with_its_cause() {
    let Some((cluster, image)) = lab(1) else { return };
    assert_has(
        cluster.fails(1, "ann submit --wait --image localhost:1/none -- ls"),
        "doesn't have the image localhost:1/none",
    );
    cluster.ok("ann submit --wait --image $IMAGE --cpus 0.001 -- ls");
    assert_has(cluster.run("ann submit --follow --image $IMAGE -- nothing").stdout, "not found");
    assert_has(
        cluster.run("ann submit --wait --image $IMAGE --cpus 1 --memory 32M --run 'tail /dev/zero'").stderr,
        "out of memory",
    );
    assert_eq!(image.containers(), [""; 0]);
}

#[test]
fn a_container_is_adopted_after_a_restart_and_never_left_behind() {
    let Some((mut cluster, image)) = lab(1) else { return };
    let start = |cluster: &Cluster, flags: &str| {
        let run = format!(
            "trap \"echo stopped; exit\" USR1; trap : USR2; set +e; echo before; echo > begun; {AWAIT_GO}; echo after"
        );
        cluster.ok(&format!("rm -f go begun; ann submit --image $IMAGE {flags} --run '{run}'"));
        cluster.await_line("begun");
    };
    start(&cluster, "");
    cluster.agents[0].restart();
    wait_until("the agent is back", || cluster.run("ann exec 1 -- ls").status == 0);
    assert_eq!(cluster.ok("ann exec 1 -- sh -c 'echo $FROM_IMAGE $BERTH_JOB_ID'"), "yes 1");
    assert_eq!(cluster.ok("touch go; ctl wait 1; ctl logs 1"), "before\nafter");

    start(&cluster, "--stop-signal USR1");
    assert_has(cluster.ok("ctl cancel 2; ctl wait 2; ctl logs 2"), "stopped");
    start(&cluster, "--stop-signal USR2 --stop-grace 0.2s");
    cluster.run("ctl cancel 3; ctl wait 3");
    assert_eq!(image.containers(), [""; 0]);

    start(&cluster, "");
    let proxies = cluster.ok("for pid in $(pgrep -f '__containe[r]$'); do grep -qsF $IMAGE /proc/$pid/environ && ps -o ppid= $pid; done; true");
    signal(proxies.trim().parse().unwrap(), Signal::KILL);
    wait_until("the job is lost", || cluster.show("4")["state"] == "lost");
    assert_eq!(image.containers(), [""; 0]);
}

#[test]
fn a_server_in_a_container_is_shared_by_points_outside() {
    let Some((cluster, image)) = lab(1) else { return };
    let name = &cluster.variables["IMAGE"];
    cluster.submit(&format!(
        "sweep: {{n: [1, 2]}}\nrun: test -e /usr/bin/env; cat starts
server: {{image: '{name}', per: [], ready: up, run: 'echo $FROM_IMAGE >> starts; echo up; sleep 600'}}"
    ));
    assert_eq!(cluster.ok("ctl wait 1; ctl logs 1.2"), "yes");
    wait_until("the server is removed", || image.containers().is_empty());
}
