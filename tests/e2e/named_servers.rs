//! Jobs with `servers`.

use crate::groups::cluster;
use crate::load::stand_in;
use crate::{AWAIT_GO, assert_has, column};
use berth_tests::{Cluster, FakeNvml, has_program, repository, signal, wait_until};
use rustix::process::Signal;

/// It listens on its port only after a moment, and notes what it was given.
const SERVE: &str = r#"#!/bin/bash
echo "$1 $BERTH_COPY on rank $BERTH_NODE_RANK has $BERTH_GPU_COUNT $ROLE" | tee -a starts
echo $$ > pid-$1-$BERTH_COPY
sleep 0.2
exec python3 -m http.server -b 127.0.0.1 $BERTH_PORT 2>/dev/null >&2"#;

#[test]
fn servers_start_in_their_order_with_their_own_gpus_and_are_shared_as_a_group() {
    if !has_program("python3") {
        return;
    }
    let cluster = cluster(2, 2);
    cluster.write("bin/serve", SERVE);
    cluster
        .write("bin/reach", "#!/bin/bash\nfor address; do : < /dev/tcp/${address/://} || exit; done; echo reached $#");
    let rows = cluster.results(&cluster.submit(
        r#"spread: true
sweep: {p: [1, 2], n: [1, 2]}
max_parallel: 1
servers:
  prefill: {gpus: 1, copies: $p, run: serve prefill $BERTH_PORT, env: {ROLE: producer}, per: [p]}
  decode: {gpus: 2, run: serve decode $BERTH_PORT, per: []}
  proxy:
    after: [prefill, decode]
    run: reach $BERTH_PREFILL_ADDRS $BERTH_DECODE_ADDRS && serve proxy $BERTH_PORT
    per: []
run: reach $BERTH_PREFILL_ADDRS $BERTH_DECODE_ADDRS $BERTH_PROXY_ADDRS 127.0.0.1:$BERTH_PORT; echo $n
metrics: {reached: 'reached (\d)'}"#,
    ));
    assert_eq!(column(&rows, "/metrics/reached"), "4 4 5 5", "{rows:#?}");
    let starts = [
        "decode 0 on rank 0 has 2 ",
        "prefill 0 on rank 1 has 1 producer",
        "prefill 1 on rank 1 has 1 producer",
        "proxy 0 on rank 0 has 0 ",
    ];
    assert_eq!(
        (cluster.ok("sort -u starts"), cluster.read("starts").lines().count()),
        (starts.join("\n").trim().to_owned(), 7)
    );
    assert_eq!(cluster.ok("ctl logs 1.3 --server decode"), starts[0].trim());
    assert_eq!(
        cluster.ok("ctl logs 1.3 --server prefill"),
        format!("[prefill 0] {}\n[prefill 1] {}", starts[1], starts[2])
    );
    assert_eq!(cluster.ok("ctl logs 1.4"), "reached 5\n2");
    assert_has(cluster.fails(2, "ctl logs 1.3 --server decoder"), "decode");
    cluster.await_gpus("free free");
}

#[test]
fn one_that_dies_or_never_starts_fails_the_point_and_is_named() {
    if !has_program("python3") {
        return;
    }
    let cluster = cluster(1, 2);
    cluster.write("bin/serve", SERVE);
    let job = |back: &str| {
        format!(
            "servers:\n  back: {{gpus: 1, copies: 2, run: '{back}'}}\n  front: {{after: [back], run: serve front $BERTH_PORT}}\nrun: echo > began; {AWAIT_GO}"
        )
    };
    let rows = cluster.results(
        &cluster.submit(&job("[ $BERTH_COPY = 0 ] && serve back $BERTH_PORT || { echo no weights; exit 3; }")),
    );
    assert_has(&rows[0]["reason"], "copy 1 of `back` on node a");
    assert_has(cluster.ok("ctl show 1"), "no weights");
    assert!(!cluster.read("starts").contains("front"));

    cluster.submit(&job("exec serve back $BERTH_PORT"));
    cluster.await_line("began");
    assert_eq!(cluster.ok("ctl exec 2 --server back -- sh -c 'echo $BERTH_GPU_IDS'"), "0");
    signal(cluster.await_line("pid-back-1").parse().unwrap(), Signal::KILL);
    let rows = cluster.results("2");
    assert_eq!(rows[0]["state"], "failed");
    assert_has(&rows[0]["reason"], "copy 1 of `back` on node a: the server died");
    cluster.await_gpus("free free");
}

#[test]
fn each_has_the_energy_of_its_gpus_and_the_number_of_copies_is_searched() {
    if !has_program("python3") {
        return;
    }
    let nvml = FakeNvml::new(4);
    let cluster = Cluster::on_nvml(&nvml);
    let (server, examples) =
        (stand_in("127.0.0.1:$BERTH_PORT", "--ttft-ms 20 --gap-ms 10"), repository().join("examples"));
    let rows = cluster.results(&cluster.submit(&format!(
        "sweep: {{copies: [1, 2, 3]}}
servers:
  worker: {{gpus: 1, copies: $copies, run: {server}}}
  spare: {{gpus: 1, run: {server}}}
  proxy: {{after: [worker], run: python3 {}/round_robin.py $BERTH_PORT $BERTH_WORKER_ADDRS}}
load: {{concurrency: 2, duration: 3s, input_tokens: 8, output_tokens: 8}}
search: {{axis: copies, within: worker_energy_j < 2.5 * spare_energy_j}}",
        examples.display()
    )));
    let ran = Vec::from_iter(rows.iter().filter(|row| row["state"] == "succeeded"));
    assert!(ran.len() >= 2, "{rows:#?}");
    for row in ran {
        let metric = |name: &str| row["metrics"][name].as_f64().unwrap_or_else(|| panic!("{row:#}"));
        let copies: f64 = row["params"]["copies"].as_str().unwrap().parse().unwrap();
        // Each fake GPU draws 50 W.
        for (name, gpus) in [("worker_energy_j", copies), ("spare_energy_j", 1.0), ("energy_j", copies + 1.0)] {
            assert!((metric(name) / metric("measured_s") / (50.0 * gpus) - 1.0).abs() < 0.1, "{name}: {row:#}");
        }
        let joules = metric("j_per_token") * metric("output_tokens_per_s");
        assert!((joules / (50.0 * (copies + 1.0)) - 1.0).abs() < 0.15, "{row:#}");
    }
    assert_eq!(cluster.show("1")["answer"], serde_json::json!(["1.2"]));
}

#[test]
fn without_a_run_they_are_a_service_until_it_is_cancelled() {
    if !has_program("python3") {
        return;
    }
    let mut cluster = cluster(1, 1);
    cluster.write("bin/serve", SERVE);
    cluster.submit(
        "servers: {back: {gpus: 1, run: exec serve back $BERTH_PORT}, front: {run: exec serve front $BERTH_PORT}}",
    );
    wait_until("it has an address", || cluster.show("1")["address"].is_string());
    cluster.agents[0].restart();
    assert_eq!(column(cluster.show("1")["servers"].as_array().unwrap(), "/name"), "front back");
    cluster.ok("ctl cancel 1");
    assert_eq!(column(&cluster.results("1"), "/state"), "cancelled");
    assert!(
        ["back", "front"]
            .iter()
            .all(|name| !berth_tests::is_running(cluster.await_line(&format!("pid-{name}-0")).parse().unwrap()))
    );
}
