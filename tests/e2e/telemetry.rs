//! Traces, metrics and logs at a real OTLP receiver, and the standard endpoints.

use crate::{AWAIT_GO, assert_has, fake_nodes};
use berth_tests::{Cluster, Collector, Etcd, FakeNvml, Shell, free_address, installed, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::collections::BTreeSet;

const SERVED: &str = "name: served
secrets: [HF_TOKEN]
server: {run: 'echo $TRACEPARENT > server; echo up; sleep 600', ready: up}
run: 'echo $TRACEPARENT > run; sleep 0.3; echo score 7 $HF_TOKEN'
metrics: {score: 'score (\\d+)'}";

fn one_trace_and_the_metrics(protocol: &str) {
    let (mut shell, nvml) = (Shell::default(), FakeNvml::new(2));
    let Some(collector) = Collector::start(&mut shell, protocol) else { return };
    shell.export("BERTH_LOG_FORMAT", "json");
    shell.export("HF_TOKEN", "hf_never_shown");
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.add_nvml_agent("a", &nvml);
    assert_eq!(cluster.results(&cluster.submit(SERVED))[0]["state"], "succeeded");

    let expected = [
        ("berth-ctl", "submit", ""),
        ("berth-controller", "accept", "submit"),
        ("berth-controller", "queue", "accept"),
        ("berth-controller", "placement", "accept"),
        ("berth-agent", "attempt", "accept"),
        ("berth-agent", "server start", "attempt"),
        ("berth-agent", "run", "attempt"),
        ("berth-controller", "result", "accept"),
        ("berth-controller", "job", "accept"),
    ];
    wait_until("all spans have come", || collector.received("span").len() >= expected.len());
    let spans = collector.received("span");
    let (span, text) = (
        |name: &str| spans.iter().find(|span| span["span"] == name).unwrap(),
        |value: &Value| value.as_str().unwrap().to_owned(),
    );
    let trace = text(&span("submit")["trace"]);
    for (service, name, parent) in expected {
        let parent = if parent.is_empty() { json!("") } else { span(parent)["id"].clone() };
        assert_eq!(
            [&span(name)["service"], &span(name)["trace"], &span(name)["parent"]],
            [&json!(service), &json!(trace), &parent],
            "{name}"
        );
    }
    for (file, name) in [("server", "server start"), ("run", "run")] {
        assert_eq!(cluster.await_line(file), format!("00-{trace}-{}-01", text(&span(name)["id"])));
    }
    assert!(span("run")["seconds"].as_f64() >= Some(0.3) && span("job")["seconds"].as_f64() >= Some(0.3));
    assert_eq!([&span("result")["berth.metric.score"], &span("result")["berth.node"]], [&json!(7.0), &json!("a")]);

    for line in ["job 1 is queued", "job 1 succeeded"] {
        wait_until(line, || collector.received("log").iter().any(|log| log["log"] == line && log["trace"] == trace));
        let written: Vec<Value> =
            cluster.controller.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_has(
            written.iter().find(|written| written["message"] == line).unwrap(),
            &format!(r#""trace_id":"{trace}""#),
        );
    }
    let values = [
        ("hw.gpu.utilization", "1", 0.37),
        ("hw.gpu.memory.usage", "By", (4 << 20).into()),
        ("hw.gpu.memory.limit", "By", (80u64 << 30) as f64),
        ("hw.power", "W", 50.0),
        ("berth.gpu.power.limit", "W", 350.0),
        ("hw.temperature", "Cel", 61.0),
        ("berth.job.metric", "", 7.0),
        ("berth.leader", "", 1.0),
        ("berth.attempts", "", 1.0),
        ("berth.queue.wait", "s", 1.0),
    ];
    for (name, unit, value) in values {
        let has_value = |metric: &Value| {
            metric["points"].as_array().unwrap().iter().any(|point| point["value"].as_f64() == Some(value))
        };
        let is_it = |metric: &Value| metric["metric"] == name && metric["unit"] == unit && has_value(metric);
        wait_until(&format!("{name} is {value}"), || collector.received("metric").iter().any(is_it));
    }
    let senders: BTreeSet<String> =
        collector.received("metric").iter().map(|metric| text(&metric["service"])).collect();
    assert_eq!(Vec::from_iter(senders), ["berth-controller"]);
    assert!(!collector.daemon.log().contains("hf_never_shown"));
}

#[test]
fn a_job_is_one_trace_over_grpc() {
    one_trace_and_the_metrics("grpc");
}

#[test]
fn a_job_is_one_trace_over_http() {
    one_trace_and_the_metrics("http/protobuf");
}

/// As many GPUs as 1,000 nodes of 8 have, on fewer connections.
fn a_large_clusters_metrics_come_whole_in_small_requests(protocol: &str) {
    // One export of a debug build takes a core for seconds, and two side by side would run into its timeout.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let mut shell = Shell::default();
    let Some(collector) = Collector::start(&mut shell, protocol) else { return };
    shell.export("OTEL_METRIC_EXPORT_INTERVAL", 5000);
    shell.export("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip");
    shell.export("OTEL_EXPORTER_OTLP_HEADERS", "x-team=lab");
    let cluster = Cluster::in_shell(shell, None);
    let _nodes = fake_nodes::start(&cluster, 125, 64, |_| Vec::new());
    let (mut series, mut lines_read) = (BTreeSet::new(), 0);
    wait_until("each GPU's 16 series have come", || {
        let log = collector.daemon.log();
        for line in log.split_inclusive('\n').skip(lines_read).take_while(|line| line.ends_with('\n')) {
            lines_read += 1;
            let item: Value = serde_json::from_str(line).unwrap_or_default();
            if item["request"].is_string() {
                assert!(item["bytes"].as_u64().unwrap() <= 1 << 20 && item["team"] == "lab", "{item}");
            }
            for point in item["points"].as_array().into_iter().flatten().filter(|point| point["hw.id"].is_string()) {
                assert_eq!(item["service"], "berth-controller");
                let names = [&item["metric"], &point["hw.id"], &point["berth.state"], &point["hw.state"]];
                series.insert(names.map(|name| name.as_str().unwrap_or_default()).join(" "));
            }
        }
        series.len() == 8000 * 16
    });
}

#[test]
fn a_large_clusters_metrics_are_split_over_grpc() {
    a_large_clusters_metrics_come_whole_in_small_requests("grpc");
}

#[test]
fn a_large_clusters_metrics_are_split_over_http() {
    a_large_clusters_metrics_come_whole_in_small_requests("http/protobuf");
}

#[test]
fn a_trace_joins_its_callers_outlives_the_controller_and_shows_a_failure() {
    let mut shell = Shell::default();
    let Some(collector) = Collector::start(&mut shell, "http/protobuf") else { return };
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.export("OTEL_SDK_DISABLED", "true");
    cluster.add_agent("a", &["--simulate-gpus", "1"]);
    cluster.ok("OTEL_TRACES_SAMPLER=always_off ctl submit --wait -- true; ctl rm 1");
    let trace = "0af7651916cd43dd8448eb211c80319c";
    cluster.ok(&format!(
        "TRACEPARENT=00-{trace}-b7ad6b7169203331-01 ctl submit --run 'echo $TRACEPARENT > seen; {AWAIT_GO}; exit 3'"
    ));
    wait_until("it is placed", || collector.received("span").len() == 3);
    cluster.controller.restart();
    cluster.fails(3, "touch go; ctl wait 2");
    wait_until("it has ended", || collector.received("span").len() == 5);
    let spans = collector.received("span");
    assert!(spans.iter().all(|span| span["trace"] == trace && span["service"] == "berth-controller"), "{spans:?}");
    let accept = spans.iter().find(|span| span["span"] == "accept").unwrap();
    assert_eq!(cluster.await_line("seen"), format!("00-{trace}-{}-01", accept["id"].as_str().unwrap()));
    assert_eq!(
        [&spans[3]["failed"], &spans[3]["process.exit.code"], &spans[4]["failed"]],
        [&json!(true), &json!(3), &json!(true)]
    );
}

#[test]
fn a_frozen_or_dead_collector_holds_up_nothing() {
    for protocol in ["grpc", "http/protobuf"] {
        let mut shell = Shell::default();
        let Some(mut collector) = Collector::start(&mut shell, protocol) else { return };
        // Whatever waited for an export would outlast the test's patience.
        shell.export("OTEL_EXPORTER_OTLP_TIMEOUT", 3_600_000);
        shell.export("OTEL_BSP_MAX_QUEUE_SIZE", 8);
        collector.daemon.signal(Signal::STOP);
        let mut cluster = Cluster::in_shell(shell, None);
        cluster.add_agent("a", &["--simulate-gpus", "4"]);
        cluster.ok("ctl wait $(ctl submit --sweep n=$(seq -s, 30) -- true)");
        cluster.controller.signal(Signal::TERM);
        assert_eq!(cluster.controller.wait(), Some(0));
        cluster.controller.restart();
        collector.daemon.kill();
        cluster.await_node("a", "ready");
        cluster.ok("ctl wait $(ctl submit --sweep n=$(seq -s, 30) -- true)");
    }
}

#[test]
fn the_series_dont_grow_with_the_points() {
    let (mut shell, address) = (Shell::default(), free_address());
    shell.export("BERTH_METRICS_LISTEN", &address);
    let mut cluster = Cluster::in_shell(shell, None);
    cluster.variables.remove("BERTH_METRICS_LISTEN");
    cluster.add_agent("a", &["--simulate-gpus", "4"]);
    let series_after = |points: u32| {
        cluster.ok(&format!("ctl submit --wait --name scan --sweep n=$(seq -s, {points}) --max-parallel 1 --metric 'last=(\\d+)' --run 'echo $n'"));
        let page = || cluster.ok(&format!("curl -fsS http://{address}/metrics"));
        let last = format!(r#"berth_metric="last",berth_user="admin"}} {points}"#);
        wait_until("the last value is there", || page().lines().any(|line| line.ends_with(&last)));
        page().lines().count()
    };
    assert_eq!(series_after(2), series_after(60));
}

#[test]
fn probes_health_and_reflection_answer_without_a_token() {
    let (Some(grpcurl), Some(etcd)) = (installed("python/bin/grpcurl"), Etcd::start()) else { return };
    let (mut shell, [of_controller, of_agent]) = (Shell::default(), [free_address(), free_address()]);
    shell.export("BERTH_METRICS_LISTEN", &of_controller);
    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "1", "--metrics-listen", &of_agent]);
    cluster.export("GRPCURL", format!("{} -cacert ../controller/ca.pem -authority berth", grpcurl.display()));
    let probe =
        |address: &str, path: &str| cluster.ok(&format!("curl -sS -w '%{{http_code}}' http://{address}/{path}"));
    let health = || cluster.json("$GRPCURL $BERTH_ADDR grpc.health.v1.Health/Check")["status"].clone();
    wait_until("the agent is ready", || probe(&of_agent, "readyz") == "ready\n200");
    assert_eq!((probe(&of_controller, "readyz"), health()), ("ready\n200".to_owned(), json!("SERVING")));
    assert_has(cluster.ok("$GRPCURL $BERTH_ADDR list"), "berth.v1.Cluster");
    assert_has(cluster.run("$GRPCURL $BERTH_ADDR berth.v1.Cluster/ListNodes").stderr, "Unauthenticated");
    let nodes =
        cluster.json(r#"$GRPCURL -H "authorization: Bearer $BERTH_TOKEN" $BERTH_ADDR berth.v1.Cluster/ListNodes"#);
    assert_eq!(nodes["nodes"][0]["name"], "a");
    assert_has(
        cluster.fails(1, "ctl controller --listen 127.0.0.1:0 --data-dir other"),
        "choose another HOST:PORT with --metrics-listen",
    );
    assert_has(
        cluster.fails(1, "OTEL_TRACES_EXPORTER=otlp OTEL_EXPORTER_OTLP_PROTOCOL=udp ctl controller --listen 127.0.0.1:0 --data-dir other"),
        "use `http/protobuf` or `grpc`",
    );

    cluster.etcd.as_ref().unwrap().daemon.signal(Signal::KILL);
    wait_until("nobody is ready", || {
        [&of_controller, &of_agent].iter().all(|address| probe(address, "readyz").ends_with("503"))
    });
    assert_has(probe(&of_controller, "readyz"), "no controller leads");
    assert_has(
        probe(&of_controller, "metrics"),
        &format!(r#"berth_leader{{berth_controller="{}"}} 0"#, cluster.variables["BERTH_ADDR"]),
    );
    assert_eq!((probe(&of_controller, "healthz"), health()), ("ok\n200".to_owned(), json!("NOT_SERVING")));
}
