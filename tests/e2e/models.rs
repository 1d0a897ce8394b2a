//! A real language model, on the CPU.

use crate::results::{check_report, has_browser};
use crate::{assert_has, column};
use berth_tests::{Cluster, Etcd, FakeNvml, has, repository};
use std::path::PathBuf;

/// Where `tests/install-models` put them.
fn models() -> Option<PathBuf> {
    let cache = berth_tests::cache();
    has("PyTorch, llama.cpp and a model", cache.join("models-ready").exists()).then_some(cache)
}

#[test]
fn tensor_parallel_inference_runs_across_two_agents_under_etcd() {
    let Some((cache, etcd)) = models().and_then(|cache| Some((cache, Etcd::start()?))) else { return };
    let mut cluster = Cluster::new(Some(etcd));
    cluster.add_agent("a", &["--simulate-gpus", "2"]);
    cluster.add_agent("b", &["--simulate-gpus", "4"]);
    let (cache, repository) = (cache.display(), repository().display());
    cluster.ok(&format!("cd {repository}; PATH={cache}/torch/bin:$PATH MODEL={cache}/smol HF_HUB_OFFLINE=1 ctl submit -f examples/tensor-parallel.yaml"));
    let live = cluster.ok("ctl logs -f 1 | tee followed | while read -r line; do case $line in *loaded:*) ctl show 1 --json | grep -m1 state;; esac; done");
    assert_has(live.lines().next().unwrap_or_default(), "running");

    let rows = cluster.results("1");
    assert_eq!(
        (column(&rows, "/state").as_str(), column(&rows, "/node").as_str()),
        ("succeeded succeeded", "a b"),
        "{}",
        cluster.read("followed")
    );
    assert!(rows.iter().all(|row| row["metrics"]["tokens_per_s"].as_f64() > Some(0.0)));
    assert_has(cluster.ok("ctl results 1"), "tokens_per_s");
    assert_has(cluster.ok("ctl logs 1.2"), "ranks=4");
    let texts = ["1.1", "1.2"].map(|point| cluster.ok(&format!("ctl logs {point} | grep ^text:")));
    assert_eq!(texts[0], texts[1]);
    assert_has(&texts[0], "Graphics Processing Unit");
}

#[test]
fn a_real_server_starts_once_and_is_measured_at_each_rate() {
    let Some(cache) = models() else { return };
    let nvml = FakeNvml::new(2);
    let cluster = Cluster::on_nvml(&nvml);
    let (cache, repository) = (cache.display(), repository().display());
    let table = cluster.ok(&format!("cd {repository}; PATH={cache}/llama/bin:$PATH GGUF={cache}/smol.gguf ctl submit -f examples/llama-server.yaml --wait"));
    let rows = cluster.results("1");
    for metric in ["tokens_per_s", "median_latency_ms", "p99_ttft_ms"] {
        assert_has(&table, metric);
        assert!(rows.iter().all(|row| row["metrics"][metric].as_f64() > Some(0.0)), "{table}");
    }
    // The load is 5 s of requests for 16 tokens each, and the fake GPU draws 50 W.
    assert_eq!([column(&rows, "/metrics/tokens"), column(&rows, "/metrics/failed_requests")], ["48 80 160", "0 0 0"]);
    for row in &rows {
        let metric = |name: &str| row["metrics"][name].as_f64().unwrap();
        assert!((metric("j_per_token") * metric("tokens_per_s") / 50.0 - 1.0).abs() < 0.05, "{table}");
    }
    assert_eq!(cluster.ok("ctl logs 1 --server | cut -d' ' -f1 | sort -u"), "[1.1]", "a second server has a log");
    if has_browser() {
        check_report(&cluster, "--expect-plots tokens_per_s,median_latency_ms");
    }
}
