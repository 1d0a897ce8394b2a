//! Servers, services and warm-ups.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, has_program, is_running, wait_until};

/// Notes its start in `events`, and lives until it is stopped.
const SERVER: &str = "echo start $m >> events; echo $$ > server; echo listening; sleep 600";

#[test]
fn points_share_one_server_with_a_reset_between_them_and_each_has_its_own_limit() {
    let nvml = FakeNvml::new(1);
    let cluster = Cluster::on_nvml(&nvml);
    let id = cluster.submit(&format!(
        "
sweep: {{w: [100, 200], m: [x, y]}}
power_limit: $w
server: {{run: '{SERVER}', ready: listen.ng, reset: echo reset >> events, per: [m]}}
run: kill -0 $(cat server); echo run $m $(cat $NVML/0/limit_mw) >> events"
    ));
    cluster.ok(&format!("ctl wait {id}"));
    assert_eq!(
        cluster.read("events"),
        "start x\nrun x 100000\nreset\nrun x 200000\nstart y\nrun y 100000\nreset\nrun y 200000\n"
    );
    assert!(!is_running(cluster.await_line("server").parse().unwrap()));
    assert_eq!(
        (cluster.ok("ctl logs 1 --server").as_str(), nvml.get(0, "limit_mw").as_str()),
        ("[1.1] listening\n[1.2] listening", "350000")
    );
}

#[test]
fn without_per_each_point_gets_a_fresh_server() {
    let cluster = Cluster::simulated(1);
    cluster.results(
        &cluster.submit(&format!("repeat: 2\nserver: {{run: '{SERVER}', ready: listening}}\nrun: echo run >> events")),
    );
    assert_eq!(cluster.read("events"), "start\nrun\nstart\nrun\n");
}

#[test]
fn a_line_that_a_server_prints_at_once_is_never_missed() {
    let cluster = Cluster::simulated(8);
    let job =
        "repeat: 200\nstop_grace: 0\nserver: {run: echo up; sleep 600, ready: up, ready_timeout: 30s}\nrun: 'true'";
    cluster.ok(&format!("ctl wait {}", cluster.submit(job)));
}

#[test]
fn a_server_that_dies_fails_its_point_and_the_next_gets_a_new_one() {
    let cluster = Cluster::simulated(1);
    let rows = cluster.results(&cluster.submit("
sweep: {n: [1, 2, 3]}
server: {run: 'echo start >> events; echo up; until rm crash; do sleep 0.02; done 2>&-; echo out of memory; exit 9', ready: up, per: []}
run: if [ $n = 2 ]; then touch crash; sleep 600; fi"));
    assert_eq!(column(&rows, "/state"), "succeeded failed succeeded");
    assert_eq!(rows[1]["reason"], "the server died during the run (exit status 9); its last lines:\nup\nout of memory");
    assert_eq!(cluster.read("events"), "start\nstart\n");
}

#[test]
fn a_server_that_cannot_start_is_not_tried_for_every_point() {
    let cluster = Cluster::simulated(1);
    for (server, per, starts) in [("sleep 600", ", per: []", 1), ("sleep 600", "", 2), ("exit 3", ", per: []", 2)] {
        let job = format!(
            "repeat: 9\nrun: 'true'\nserver: {{run: 'echo >> starts; echo no weights; {server}', ready: never, ready_timeout: 2s{per}}}"
        );
        let rows = cluster.results(&cluster.submit(&job));
        assert_eq!(column(&rows, "/state"), ["failed"; 9].join(" "));
        assert_has(&rows[0]["reason"], "no weights");
        assert_has(&rows[8]["reason"], "its server didn't start");
        assert_eq!(cluster.ok("wc -l < starts; rm starts"), starts.to_string());
    }
}

#[test]
fn a_shared_server_is_kept_through_restarts_of_both_daemons() {
    let mut cluster = Cluster::simulated(1);
    let run = format!("echo > started; {AWAIT_GO}; echo run >> events");
    cluster.submit(&format!("repeat: 3\nserver: {{run: '{SERVER}', ready: listening, per: []}}\nrun: {run}"));
    cluster.await_line("started");
    cluster.agents[0].restart();
    cluster.controller.restart();
    cluster.ok("touch go; ctl wait 1");
    assert_eq!(cluster.read("events"), "start\nrun\nrun\nrun\n");
    assert!(!is_running(cluster.await_line("server").parse().unwrap()));
}

#[test]
fn idle_gpus_start_a_second_copy_when_points_take_long() {
    let cluster = Cluster::simulated(2);
    // The first point ends only once another has run, which takes a second server.
    let run = format!("if [ $BERTH_POINT = 1 ]; then {AWAIT_GO}; else touch go; fi");
    cluster.submit(&format!("repeat: 4\nserver: {{run: '{SERVER}', ready: listening, per: []}}\nrun: {run}"));
    cluster.ok("ctl wait 1");
    assert_eq!(cluster.read("events"), "start\nstart\n");
}

#[test]
fn a_service_gives_its_address_once_it_is_ready_and_lasts_until_cancelled() {
    if !has_program("python3") {
        return;
    }
    let cluster = Cluster::simulated(1);
    cluster.submit(
        "server:\n  run: python3 -m http.server -b 127.0.0.1 $BERTH_PORT\n  ready: http://127.0.0.1:$BERTH_PORT/go",
    );
    wait_until("it answers 404", || cluster.ok("ctl logs 1").contains("404"));
    assert!(cluster.show("1")["address"].is_null());
    assert_has(&cluster.show("1")["reason"], "its server isn't ready yet");
    cluster.write("go", "");
    wait_until("it is ready", || cluster.show("1")["address"].is_string());
    let port: u16 = cluster.show("1")["address"].as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap();
    assert!(std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    cluster.fails(143, "ctl cancel 1; ctl wait 1");
    assert!(std::net::TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn each_node_warms_up_once_and_the_warm_up_has_no_row() {
    let mut cluster = Cluster::simulated(1);
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    let rows = cluster.results(&cluster.submit("
sweep: {host: [a, b], n: [1, 2]}
node: $host
warmup: {with: {n: warm}, timeout: 2s, stop_signal: SIGINT}
run: if [ $n = warm ]; then trap 'echo warmed >> $BERTH_NODE; exit 1' INT; sleep 600 || true; fi; echo $n >> $BERTH_NODE"));
    assert_eq!(column(&rows, "/warnings"), "[] [] [] []");
    assert_eq!([cluster.read("a"), cluster.read("b")], ["warmed\n1\n2\n"; 2]);
}

#[test]
fn a_warm_up_warms_the_shared_server_and_its_failure_is_a_warning() {
    let cluster = Cluster::simulated(1);
    let job = format!(
        "sweep: {{n: [1]}}\nwarmup: {{with: {{n: 0}}}}\nserver: {{run: '{SERVER}', ready: listening, per: []}}\nrun: echo cold; [ $n = 1 ]"
    );
    let rows = cluster.results(&cluster.submit(&job));
    assert_has(cluster.fails(1, "ctl wait 1.0"), "job 1.0 failed: exit status 1");
    assert_eq!(rows[0]["warnings"][0], "the warm-up on node a failed: exit status 1");
    assert_eq!((cluster.read("events").as_str(), cluster.ok("ctl logs 1.0").as_str()), ("start\n", "cold"));
}

#[test]
fn each_shared_server_is_warmed_up_with_its_own_parameters_before_its_first_point() {
    let cluster = Cluster::simulated(1);
    let rows = cluster.results(&cluster.submit(
        "
sweep: {s: [1, 2], rate: [1, 2]}
server: {run: echo start $s >> events; echo up; sleep 600, ready: up, per: [s]}
warmup: {with: {rate: 9}}
run: echo $BERTH_POINT $s $rate >> events; [ $s$rate != 29 ]",
    ));
    assert_eq!(cluster.read("events"), "start 1\n0 1 9\n1 1 1\n2 1 2\nstart 2\n0 2 9\n3 2 1\n4 2 2\n");
    assert_eq!(column(&rows[..2], "/warnings"), "[] []");
    assert_has(&rows[3]["warnings"], "the warm-up on node a failed");
}

/// As llama-server does, it opens its port at once, and answers 503 while it loads.
const LOADING_SERVER: &str = r#"#!/usr/bin/env python3
import http.server, os, pathlib
class Handler(http.server.BaseHTTPRequestHandler):
    asked = 0
    def do_GET(self):
        Handler.asked += self.path == "/health"
        if Handler.asked == 5:
            pathlib.Path(os.environ["BERTH_SCRATCH"], "loaded").touch()
        self.send_response(503 if Handler.asked < 5 else int(os.environ["STATUS"]))
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(os.environ["BERTH_PORT"])), Handler).serve_forever()
"#;

#[test]
fn a_server_that_answers_503_isnt_ready_and_ready_may_be_a_path() {
    if !has_program("python3") {
        return;
    }
    let cluster = Cluster::simulated(1);
    cluster.write("serve.py", LOADING_SERVER);
    for server in [
        "run: STATUS=404 ./serve.py $BERTH_PORT",
        "run: STATUS=200 ./serve.py",
        "run: STATUS=200 ./serve.py, ready: /health",
    ] {
        let id = cluster.submit(&format!("server: {{{server}}}\nrun: test -e $BERTH_SCRATCH/loaded"));
        assert_eq!(column(&cluster.results(&id), "/state"), "succeeded", "{server}");
    }
}

#[test]
fn repeats_run_in_rounds_even_on_pinned_shared_servers_and_the_rows_show_it() {
    let cluster = Cluster::simulated(2);
    let job = "sweep: {m: [A, B]}\nrepeat: 3\npin: true\nserver: {run: sleep 600, per: [m]}\nrun: printf $m >> order";
    let rows = cluster.results(&cluster.submit(job));
    assert_eq!(cluster.read("order"), "ABABAB");
    assert_eq!(
        ["/job", "/point", "/repeat"].map(|field| column(&rows, field)),
        ["1 1 1 1 1 1", "1 2 3 4 5 6", "1 1 2 2 3 3"]
    );
    assert!(rows.iter().map(|row| row["started_at"].as_str().unwrap()).is_sorted());
    assert_has(cluster.ok("ctl results 1 --format csv | head -1"), ",job,point,repeat,started_at");
}

#[test]
fn a_program_that_already_has_the_servers_port_is_not_measured_in_its_place() {
    let cluster = Cluster::simulated(1);
    let stranger = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = stranger.local_addr().unwrap().port();
    let rows = cluster.results(&cluster.submit(&format!("server: {{run: ': --port {port}; sleep 600'}}\nrun: 'true'")));
    assert_has(&rows[0]["reason"], &format!("another program answers on port {port}"));
}
