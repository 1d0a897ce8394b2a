//! The dashboards and alerts, against a Prometheus that scrapes a cluster and a VictoriaMetrics that it pushes to.

use crate::assert_has;
use berth_tests::{Cluster, Etcd, FakeNvml, Shell, free_address, installed, repository, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

fn shell() -> Option<Shell> {
    let mut shell = Shell::default();
    shell.export("PYTHON", installed("python/bin/python")?.display());
    shell.export("TOOLS", installed("metrics/usr/bin")?.display());
    shell.export("REPOSITORY", repository().display());
    Some(shell)
}

#[test]
fn the_files_follow_their_schemas() {
    let Some(shell) = shell() else { return };
    let check = "$PYTHON $REPOSITORY/tests/telemetry/check_schema.py";
    assert_eq!(shell.ok(&format!("{check} $REPOSITORY/helm/dashboards/*.json")), "");
    shell.ok(r#"sed 's/"legendFormat"/"legend"/; s/"multi"/"many"/; s/"x": 0/"x": "0"/' $REPOSITORY/helm/dashboards/node.json > bad.json"#);
    let mistakes = shell.ok(&format!("{check} bad.json"));
    for mistake in ["targets[0]: no field legend", "'many' isn't among the choices", "gridPos.x: '0' isn't"] {
        assert_has(&mistakes, mistake);
    }
    shell.ok("cp $REPOSITORY/{helm/alerts.yaml,deploy/compose/prometheus.yaml} . && $TOOLS/promtool check config prometheus.yaml");
}

/// Over the last 100 minutes.
fn query_of(dashboard: &str, title: &str) -> String {
    let file = std::fs::read(repository().join(format!("helm/dashboards/{dashboard}.json"))).unwrap();
    let board: Value = serde_json::from_slice(&file).unwrap();
    let panel = board["panels"].as_array().unwrap().iter().find(|panel| panel["title"] == title).unwrap();
    let variables = [("$__range", "100m"), ("$node", "a"), ("$user", ".*"), ("$name", ".*")];
    let query = panel["targets"][0]["expr"].as_str().unwrap().to_owned();
    variables.iter().fold(query, |query, (name, value)| query.replace(name, value))
}

#[test]
fn totals_count_once_when_leadership_goes_away_and_comes_back() {
    let Some(shell) = shell() else { return };
    // One kWh and one GPU-hour, in 100 minutes. A leads for 20 of them, B for 60, and A again.
    let (mut series, mut checks) = (Vec::new(), Vec::new());
    for (dashboard, title, metric, labels, per_minute) in [
        ("node", "Energy", "hw_energy_joules_total", r#"berth_node="a", berth_gpu_index="0", hw_id="x""#, 36_000),
        ("jobs", "Energy by user", "berth_user_energy_joules_total", r#"berth_user="ann""#, 36_000),
        ("jobs", "Energy by job", "berth_job_energy_joules_total", r#"berth_user="ann", berth_job_name="j""#, 36_000),
        ("jobs", "GPU-hours by job", "berth_job_gpu_time_seconds_total", r#"berth_user="ann", berth_job_name="j""#, 36),
    ] {
        // A job's figures are each controller's own, and the others are the cluster's.
        let (b_from, a_again_from) = if metric.starts_with("berth_job") { (0, 20) } else { (20, 80) };
        let term = |from: u32, minutes: u32| format!("{}+{per_minute}x{minutes}", from * per_minute);
        for (instance, values) in [
            ("A", format!("{} stale _x58 {}", term(0, 20), term(a_again_from, 20))),
            ("B", format!("_x20 {} stale", term(b_from, 60))),
        ] {
            let name = format!(r#"{metric}{{{labels}, instance="{instance}", pod="{instance}"}}"#);
            series.push(json!({"series": name, "values": values}));
        }
        let expr = format!("round(sum({}), 0.05)", query_of(dashboard, title));
        checks.push(json!({"expr": expr, "eval_time": "100m", "exp_samples": [{"labels": "{}", "value": 1}]}));
    }
    let test = json!({"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]});
    shell.write("test.json", &test.to_string());
    shell.ok("$TOOLS/promtool test rules test.json");
}

#[test]
fn every_panel_has_data_in_both_stores_and_every_alert_holds_when_it_should() {
    let (Some(mut shell), Some(etcd), nvml) = (shell(), Etcd::start(), FakeNvml::new(3)) else { return };
    let [scraped, prometheus, victoria] = [(); 3].map(|()| free_address());
    let targets = format!("[{{job_name: berth, static_configs: [{{targets: ['{scraped}']}}]}}]");
    shell.write("prometheus.yaml", &format!("global: {{scrape_interval: 1s}}\nscrape_configs: {targets}"));
    let _stores = [
        format!("prometheus --config.file prometheus.yaml --storage.tsdb.path ../prometheus --web.listen-address {prometheus}"),
        format!("victoria-metrics -storageDataPath ../victoria -httpListenAddr {victoria} -opentelemetry.usePrometheusNaming -search.latencyOffset 1ms -search.disableCache"),
    ]
    .map(|command| shell.spawn(&format!("{}.log", &command[..8]), &format!("$TOOLS/{command}")));
    shell.export("BERTH_METRICS_LISTEN", &scraped);
    shell.export("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", format!("http://{victoria}/opentelemetry/v1/metrics"));
    shell.export("OTEL_METRIC_EXPORT_INTERVAL", 1000);
    let mut cluster = Cluster::in_shell(shell, Some(etcd));
    cluster.variables.retain(|name, _| !name.starts_with("OTEL_") && name != "BERTH_METRICS_LISTEN");
    cluster.add_nvml_agent("a", &nvml);
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    let await_answers = |expected: &str, meanwhile: &str| {
        for store in [&prometheus, &victoria] {
            let mut answer = String::new();
            let ask = format!(
                "{meanwhile}; curl -s http://{victoria}/internal/force_flush; $PYTHON $REPOSITORY/tests/telemetry/check_queries.py $REPOSITORY/helm http://{store} 2>&1"
            );
            wait_until(&format!("{store} says `{expected}`"), || {
                let earlier = std::mem::replace(&mut answer, cluster.run(&ask).stdout);
                (earlier != answer).then(|| eprintln!("{store}:\n{answer}"));
                answer.trim_end() == expected || (meanwhile == "true" && answer.contains(expected))
            });
        }
    };
    // A rate needs something to happen between two samples.
    let work = "ctl submit --wait --node a --name scan --metric 'score=(7)' --run 'echo 7' > table";
    await_answers("", work);

    cluster.ok("ctl submit --node a --gpu-ids 0 -- sleep 600");
    nvml.set(1, "xid", 79);
    cluster.agents[1].signal(Signal::KILL);
    await_answers("holds: BerthNodeUnreachable\nholds: BerthGpuUnhealthy", work);
    let idle = FakeNvml::new(1);
    idle.set(0, "utilization", 0);
    let _idle = cluster.spawn("c.log", &format!("ctl agent --name c --controller $BERTH_ADDR --token-file ../controller/join.token --data-dir ../c --nvml-lib {}", idle.library()));
    cluster.ok("ctl submit --node c --allow-unplaceable -- sleep 600");
    await_answers("holds: BerthNodeUnreachable\nholds: BerthGpuUnhealthy\nholds: BerthGpuAllocatedButIdle", work);
    cluster.etcd.as_ref().unwrap().daemon.signal(Signal::KILL);
    await_answers("holds: BerthNoLeader", "true");
}
