//! `ctl shell`, `ctl exec` and `ctl port-forward`.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{Cluster, Image, Terminal, has_program, wait_until};
use std::io::{Read, Write};

fn use_a_shell(cluster: &Cluster, flags: &str) {
    let Some(terminal) = Terminal::open(cluster) else { return };
    cluster.ok(&format!("ctl submit --run '{AWAIT_GO}'"));
    terminal.enter(&format!("SHELL=/bin/bash ann shell --gpus 2 {flags}; echo status $?"));
    terminal.await_text("needs 2 GPUs");
    cluster.ok("touch go");
    terminal.enter("echo GPUs $BERTH_GPU_IDS as $(id -u) at $(stty size)");
    terminal.await_text(&format!("GPUs 0 1 as {} at 24 80", cluster.ok("id -u berth-ann")));
    terminal.enter("until [ \"$(stty size)\" = '30 100' ]; do sleep 0.02; done; sh -c 'echo re$0; sleep 600' sized");
    terminal.tmux(&["resize-window", "-x", "100", "-y", "30"]);
    terminal.await_text("resized");
    terminal.tmux(&["send-keys", "C-c"]);
    terminal.await_text("^C");
    terminal.enter("exit $(($? - 123))");
    terminal.await_text("status 7");
    assert_eq!(cluster.gpu_states(), "free free");
    terminal.enter("stty -a | grep -o ' icanon'; echo the $? end");
    terminal.await_text("the 0 end");

    terminal.enter(&format!("SHELL=/bin/bash ann shell {flags}"));
    terminal.enter("echo > begun; sleep 600");
    cluster.await_line("begun");
    drop(terminal);
    cluster.await_gpus("free free");
}

#[test]
fn a_shell_waits_for_gpus_behaves_as_a_terminal_and_frees_them() {
    let Some(cluster) = Cluster::simulated(2).with_users() else { return };
    use_a_shell(&cluster, "");
}

#[test]
fn a_shell_in_a_container_does_too() {
    let Some(mut cluster) = Cluster::simulated(2).with_users() else { return };
    let Some(image) = Image::build(&mut cluster) else { return };
    use_a_shell(&cluster, "--image $IMAGE");
    assert_eq!(image.containers(), [""; 0]);
}

#[test]
fn a_shell_whose_user_goes_while_it_waits_is_cancelled() {
    let cluster = Cluster::simulated(1);
    cluster.ok(&format!("ctl submit --run '{AWAIT_GO}'"));
    let mut waiting = cluster.spawn("said", "ctl shell");
    wait_until("it waits", || cluster.read("said").contains("needs 1 GPU"));
    waiting.kill();
    wait_until("it is cancelled", || cluster.show("2")["state"] == "cancelled");
    assert_eq!(cluster.ok("touch go; echo 'echo $BERTH_JOB_ID' | ctl shell"), "3");
}

#[test]
fn exec_runs_beside_a_job_and_ends_with_it() {
    let nvml = berth_tests::FakeNvml::new(2);
    let Some(cluster) = Cluster::on_nvml(&nvml).with_users() else { return };
    cluster
        .ok(&format!("ann submit --gpu-ids 1 --run 'echo $BERTH_GPU_IDS $CUDA_VISIBLE_DEVICES > begun; {AWAIT_GO}'"));
    // Under isolation CUDA counts only the job's own GPUs.
    let is_isolated = cluster.json("ctl nodes --json")[0]["enforced"].to_string().contains("gpus");
    let gpus = if is_isolated { "1 0" } else { "1 1" };
    assert_eq!(cluster.await_line("begun"), gpus);
    let outcome = cluster
        .run("echo in | ann exec 1 -- sh -c 'cat; id -un; echo $BERTH_GPU_IDS $CUDA_VISIBLE_DEVICES >&2; exit 5'");
    assert_eq!((outcome.status, &*outcome.stdout, outcome.stderr.trim_end()), (5, "in\nberth-ann\n", gpus));
    cluster.ok("head -c 5M /dev/urandom > data; ann exec 1 -- cat < data | cmp - data");
    assert_has(cluster.fails(127, "ann exec 1 ./nothing -l"), "can't run `./nothing`");

    let mut guest = cluster.spawn("guest", "ann exec 1 -- sh -c 'echo $$ > pid; exec sleep 600'");
    let pid = cluster.await_line("pid").parse().unwrap();
    cluster.ok("touch go; ctl wait 1");
    assert_eq!((berth_tests::is_running(pid), guest.wait()), (false, Some(143)));
    assert_has(cluster.fails(1, "ann exec 1 -- true"), "isn't running");
}

#[test]
fn every_exec_that_the_jobs_end_stops_gets_its_own_status() {
    let cluster = Cluster::simulated(1);
    // Many at once, since the status is read while the job's end clears their directories away.
    for job in 1..=10 {
        cluster.ok(&format!("rm -f go in*; ctl submit --run 'echo > in; {AWAIT_GO}'"));
        cluster.await_line("in");
        let enter = |guest| {
            let exec = format!("ctl exec {job} -- sh -c 'echo > in{guest}; exec sleep 600'");
            let daemon = cluster.spawn(&format!("guest{guest}"), &exec);
            cluster.await_line(&format!("in{guest}"));
            daemon
        };
        let mut guests = [0, 1, 2, 3, 4, 5].map(enter);
        cluster.write("go", "");
        assert_eq!(guests.each_mut().map(|guest| guest.wait()), [Some(143); 6]);
    }
}

#[test]
fn a_services_port_comes_to_localhost() {
    if !has_program("python3") {
        return;
    }
    let cluster = Cluster::simulated(1);
    cluster.write("page", &"0123456789".repeat(300_000));
    cluster.submit(
        "server:\n  run: python3 -m http.server --bind 127.0.0.1 $BERTH_PORT\n  ready: http://127.0.0.1:$BERTH_PORT/",
    );
    wait_until("it serves", || cluster.run("ctl logs --server 1").stdout.contains("GET /"));
    let mut forwarder = cluster.spawn("address", "ctl port-forward 1 2>/dev/null");
    let address = cluster.await_line("address");
    for mut connection in [(); 3].map(|()| std::net::TcpStream::connect(&address).unwrap()) {
        let mut answer = String::new();
        connection.write_all(b"GET /page HTTP/1.0\r\n\r\n").unwrap();
        connection.read_to_string(&mut answer).unwrap();
        assert!(answer.ends_with(&cluster.read("page")));
    }
    cluster.ok("ctl cancel 1");
    assert_eq!(forwarder.wait(), Some(0));
}

#[test]
fn a_port_on_which_the_job_does_not_listen_is_refused_also_on_the_node_itself() {
    let cluster = Cluster::simulated(1);
    cluster.ok(&format!("ctl submit --ports 2 --run 'echo $BERTH_PORT_2 > port; {AWAIT_GO}'"));
    let port = cluster.await_line("port");
    let _forwarder = cluster.spawn("said", &format!("ctl port-forward 1 {port}"));
    wait_until("it listens", || cluster.read("said").contains("leads to job 1"));
    let _connection = std::net::TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    wait_until("it says why", || cluster.read("said").contains("nothing listens on port"));
}

#[test]
fn a_shell_lives_through_restarts_of_the_controller_and_the_agent() {
    let mut cluster = Cluster::simulated(1);
    // The terminal borrows the cluster, so the daemons are taken out of it.
    let placeholder = cluster.spawn("none", "true");
    let mut daemons = [cluster.agents.remove(0), std::mem::replace(&mut cluster.controller, placeholder)];
    let Some(terminal) = Terminal::open(&cluster) else { return };
    terminal.enter("SHELL=/bin/bash ctl shell; echo status $?");
    terminal.enter("kept=4; echo in $BERTH_JOB_ID");
    terminal.await_text("in 1");
    for (round, daemon) in [1, 0, 0, 1].into_iter().enumerate() {
        daemons[daemon].restart();
        terminal.await_text("attached again");
        terminal.enter(&format!("printf '\\033[2J\\033[H'; echo round $((kept + {round}))"));
        terminal.await_text(&format!("round {}", 4 + round));
    }
    terminal.enter("exit $kept");
    terminal.await_text("status 4");
    assert_eq!(cluster.gpu_states(), "free");
}

#[test]
fn a_shell_on_pipes_does_too_and_still_sees_the_end_of_its_input() {
    let mut cluster = Cluster::simulated(1);
    let feed = "echo 'echo > begun'; until [ -e go ]; do sleep 0.02; done; echo 'echo after'";
    cluster.write("feed", &format!("({feed}) | SHELL=/bin/sh ctl shell"));
    let mut shell = cluster.spawn("said", "bash feed");
    cluster.await_line("begun");
    cluster.agents[0].restart();
    wait_until("it is back", || cluster.read("said").contains("attached again"));
    cluster.write("go", "");
    assert_eq!(shell.wait(), Some(0));
    assert_has(cluster.read("said"), "after");
}

#[test]
fn a_shell_that_ends_during_a_restart_gives_its_status_and_says_that_output_is_missing() {
    let mut cluster = Cluster::simulated(1);
    let script = format!("echo begun; {AWAIT_GO}; exit 3");
    let mut shell = cluster.spawn("said", &format!("ctl shell -- bash -c '{script}'"));
    wait_until("it has begun", || cluster.read("said").contains("begun"));
    cluster.controller.kill();
    cluster.write("go", "");
    wait_until("it has ended", || !cluster.ok("ls ../a/reports").is_empty());
    cluster.controller.restart();
    assert_eq!(shell.wait(), Some(3));
    assert_has(cluster.read("said"), "what it printed last is missing");
}
