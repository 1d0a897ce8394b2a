//! A real language model, on the CPU.

use crate::results::{check_report, has_browser};
use crate::{assert_has, column};
use berth_tests::{Cluster, Etcd, FakeNvml, Network, Replicas, Shell, has, repository, wait_until};
use serde_json::json;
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

#[test]
fn a_search_over_real_servers_on_two_agents_comes_to_its_answer_through_the_leaders_death() {
    let Some((cache, mut all)) = models().and_then(|cache| Some((cache, Replicas::start(Shell::default(), None)?)))
    else {
        return;
    };
    let nvmls = [FakeNvml::new(2), FakeNvml::new(2)];
    for (name, nvml) in ["a", "b"].into_iter().zip(&nvmls) {
        all.add_agent(name, &["--nvml-lib", &nvml.library(), "--settle", "200ms", "--power-control", "on"]);
    }
    let (cache, repository) = (cache.display(), repository().display());
    // It is short, and its bound holds however busy this machine is.
    let smaller = "--sweep rate=0.5,1,2 --load burstiness=inf --load duration=4s --load input_tokens=16 --load output_tokens=4 \
                   --search 'within=p99_ttft_ms <= 60000 && rate <= 1'";
    all.ok(&format!(
        "PATH={cache}/llama/bin:$PATH GGUF={cache}/smol.gguf ctl submit -f {repository}/examples/llama-search.yaml {smaller}"
    ));
    wait_until("a point has ended", || all.show("1")["points"]["succeeded"].as_u64() > Some(0));
    assert_eq!(all.show("1")["state"], "running");
    let leader = all.await_all_candidates()[0];
    all.controllers[leader].daemon.kill();

    let said = all.ok("ctl wait 1 2>&1");
    let rows = all.results("1");
    for row in &rows {
        let attempts = all.show(row["id"].as_str().unwrap())["attempts"].as_array().unwrap().len();
        assert_eq!(
            (row["state"].as_str(), attempts, &row["metrics"]["failed_requests"]),
            (Some("succeeded"), 1, &json!(0))
        );
        assert_eq!(row["power_limit_w"].to_string(), row["params"]["watts"].as_str().unwrap());
    }
    let nodes = column(&rows, "/node");
    assert!(nodes.contains('a') && nodes.contains('b'), "{nodes}");
    let best = &all.json("ctl results 1 --where within --best min:j_per_token --json")[0];
    assert_eq!(all.show("1")["answer"], json!([best["id"]]));
    assert_has(said, &format!("({})", best["id"].as_str().unwrap()));
    if has_browser() {
        check_report(&all, "--expect-plots j_per_token --expect-answer j_per_token= --expect-power");
    }
}

#[test]
fn a_bare_torchrun_over_two_hosts_gives_the_text_of_one_rank() {
    let Some(cache) = models() else { return };
    let Some(mut all) = Network::new().and_then(|network| Replicas::start(Shell::default(), Some(network))) else {
        return;
    };
    all.add_agent("a", &["--simulate-gpus", "1"]);
    all.add_agent("b", &["--simulate-gpus", "1"]);
    let (cache, repository) = (cache.display(), repository().display());
    all.ok(&format!("cd {repository}; PATH={cache}/torch/bin:$PATH MODEL={cache}/smol HF_HUB_OFFLINE=1 ctl submit -f examples/torchrun-nodes.yaml"));
    let rows = all.results("1");
    assert_eq!(column(&rows, "/state"), "succeeded succeeded", "{}", all.ok("ctl logs 1"));
    assert_eq!(column(rows[1]["members"].as_array().unwrap(), "/node"), "a b");
    assert_has(all.ok("ctl logs 1.1"), "ranks=1");
    assert_has(all.ok("ctl logs 1.2"), "ranks=2");
    let texts = ["1.1", "1.2"].map(|point| all.ok(&format!("ctl logs {point} --rank 0 | grep ^text:")));
    assert_eq!(texts[0], texts[1]);
    assert_has(&texts[0], "Graphics Processing Unit");
}

#[test]
fn two_real_servers_behind_a_proxy_are_swept_and_the_one_that_is_killed_is_named() {
    let Some(cache) = models() else { return };
    let cluster = Cluster::simulated(2);
    cluster.write(
        "bin/llama-server",
        &format!("#!/bin/sh\necho $$ > $HOME/pid$BERTH_COPY\nexec {}/llama/bin/llama-server \"$@\"", cache.display()),
    );
    let submit = |flags: &str| {
        let (cache, repository) = (cache.display(), repository().display());
        cluster.ok(&format!("cd {repository}; GGUF={cache}/smol.gguf ctl submit -f examples/llama-proxy.yaml --sweep copies=2 {flags} --load input_tokens=16 --load output_tokens=4"))
    };
    let rows = cluster.results(&submit("--sweep users=2,4 --load duration=4s"));
    assert_eq!(
        [column(&rows, "/state"), column(&rows, "/metrics/failed_requests")],
        ["succeeded succeeded", "0 0"],
        "{rows:#?}"
    );
    for copy in 0..2 {
        cluster.ok(&format!(r"ctl logs 1.1 --server llama | grep -c '^\[llama {copy}\].* eval time'"));
    }

    submit("--sweep users=2 --load duration=5m");
    wait_until("the load has begun", || cluster.run("ctl logs 2 --server llama").stdout.contains(" eval time"));
    berth_tests::signal(cluster.await_line("pid1").parse().unwrap(), rustix::process::Signal::KILL);
    let rows = cluster.results("2");
    assert_eq!(rows[0]["state"], "failed");
    assert_has(&rows[0]["reason"], "copy 1 of `llama` on node a: the server died");
}
