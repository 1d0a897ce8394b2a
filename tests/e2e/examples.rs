//! The examples that replace users' scripts, with stand-ins that record how they were called.

use crate::{AWAIT_GO, amd, assert_has, column};
use berth_tests::{Cluster, FakeNvml, files_under, repository, wait_until};

fn submit(cluster: &Cluster, example: &str) -> String {
    cluster.ok(&format!("ctl submit -f {}/examples/{example}.yaml", repository().display()))
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn the_inference_queue_waits_for_two_free_gpus_and_runs_in_order() {
    let nvml = FakeNvml::new(4);
    for gpu in 0..3 {
        nvml.set(gpu, "used_mib", 72_704);
        nvml.set(gpu, "processes", "4121 72700");
    }
    let mut cluster = Cluster::on_nvml(&nvml);
    cluster.write(
        "bin/conda",
        &format!("#!/bin/bash\necho \"$CUDA_VISIBLE_DEVICES $*\" >> calls; {AWAIT_GO}; [ ! -e broken ]"),
    );
    cluster.export("MAX_BATCH_SIZE", 8);
    let id = submit(&cluster, "inference-queue");
    assert_eq!(
        cluster.show(&id)["reason"],
        "needs 2 GPUs; node a has 1 free, 3 in use outside Berth (pid 4121, 71 GiB)"
    );

    (0..4).for_each(|gpu| nvml.set(gpu, "error", 999));
    nvml.set(1, "used_mib", 1023);
    nvml.set(1, "processes", "");
    cluster.await_reason(&id, "has 0 free, 4 unreadable");
    assert_eq!(cluster.read("calls"), "");
    (0..4).for_each(|gpu| nvml.set(gpu, "error", 0));
    cluster.await_line("calls");
    for gpu in [0, 2] {
        nvml.set(gpu, "used_mib", 0);
        nvml.set(gpu, "processes", "");
    }
    cluster.await_gpus("free allocated free allocated");
    assert_eq!(cluster.show("1.2")["state"], "pending");
    cluster.ok("touch go; ctl wait 1 && [ -d runs/logs -a -d runs/full_inference ]");

    let call = |gpus, variant, checkpoint, dataset| {
        format!(
            "{gpus} run -n inference python -m pipelines.run_validation_inference \
             --model-path runs/mid/qwen3_5_35b_a3b_exp_{variant}/{checkpoint}-merged \
             --val-dataset-path runs/swift_data/qwen3_5_35b_a3b_exp_{variant}_{dataset}/full.jsonl \
             --output-dir runs/full_inference/{variant}_tp2_nothink_10000_20260530 --infer-backend vllm --tensor-parallel-size 2 \
             --max-batch-size 8 --max-new-tokens 10000 --vllm-max-model-len 32768 --template-type qwen3_nothinking\n"
        )
    };
    let first = call("1,3", "b_attr", "v1-20260331-192847/checkpoint-145", "v2");
    assert_eq!(cluster.read("calls"), first + &call("0,1", "b_lite", "v0-20260504-214725/checkpoint-147", "v1"));

    cluster.ok("touch broken; rm calls");
    assert_eq!(column(&cluster.results(&submit(&cluster, "inference-queue")), "/state"), "failed skipped");
    assert_eq!(cluster.read("calls").lines().count(), 1);
}

#[test]
fn the_power_sweep_runs_its_128_points_after_a_warm_up_and_never_shows_the_token() {
    const TOKEN: &str = "hf_0123456789secret";
    let nvml = FakeNvml::new(4);
    let mut cluster = Cluster::on_nvml(&nvml);
    cluster.write(
        "bin/python",
        &format!(
            r#"#!/bin/bash
        echo "$* | $(for gpu in $BERTH_GPU_IDS; do cat $NVML/$gpu/limit_mw; done | sort -u)" | tee -a calls
        [ $BERTH_POINT != 128 ] || {{ echo > last; {AWAIT_GO}; }}
        echo "Requests per second: $rate requests/s""#
        ),
    );
    assert_has(
        cluster.fails(2, &format!("ctl submit -f {}/examples/power-sweep.yaml", repository().display())),
        "`HF_TOKEN` isn't set",
    );
    cluster.export("HF_TOKEN", TOKEN);
    submit(&cluster, "power-sweep");
    let assert_not_stored = || {
        for file in ["controller", "a"]
            .iter()
            .flat_map(|daemon| files_under(&cluster.state(daemon)))
            .chain(["controller.log", "a.log"].map(|log| cluster.state(log)))
        {
            let contents = std::fs::read(&file).unwrap_or_default();
            assert!(!String::from_utf8_lossy(&contents).contains(TOKEN), "the token is in {}", file.display());
        }
    };
    wait_until("the last point runs", || cluster.path("last").exists());
    assert_not_stored();
    cluster.write("go", "");
    let rows = cluster.results("1");
    assert_not_stored();
    let shown = cluster.ok("ctl logs 1; ctl logs 1.0; ctl jobs -a --json; ctl show 1.1; ctl results 1 --json; ctl report 1 -o r.html; cat r.html");
    assert!(!shown.contains(TOKEN) && shown.contains("--huggingface-token *** --gpu-ids"));

    let call = |rate: &str, watts: u32, gpu_ids: &str| {
        format!(
            "scripts/benchmark_one.py --backend vllm --server-image mlenergy/vllm:v0.3.0-openai --model meta-llama/Llama-2-13b-chat-hf \
             --sharegpt-path ../../../sharegpt/ShareGPT_V3_filtered_500.json --request-rate {rate} --power-limit {watts} \
             --result-root results/2024-02-19-scaling --huggingface-token {TOKEN} --gpu-ids {gpu_ids} | {watts}000\n"
        )
    };
    let layouts = [
        (4, "5.00 4.50 4.00 3.50 3.00 2.50 2.00 1.50 1.00 0.75 0.50 0.25"),
        (2, "2.50 2.25 2.00 1.75 1.50 1.25 1.00 0.75 0.50 0.25"),
        (1, "1.25 1.125 1.00 0.875 0.75 0.625 0.50 0.375 0.25 0.125"),
    ];
    let mut expected = call("5.00", 300, "0 1 2 3");
    assert!(cluster.read("calls").starts_with(&expected));
    let points = [175, 150, 125, 100].into_iter().flat_map(|watts| {
        layouts.iter().flat_map(move |(tp, rates)| rates.split(' ').map(move |rate| (watts, *tp, rate)))
    });
    for ((watts, tp, rate), row) in points.zip(&rows) {
        let granted = row["gpu_ids"].as_array().unwrap();
        assert_eq!((granted.len(), row["metrics"]["requests_per_s"].as_f64()), (tp, rate.parse().ok()));
        expected += &call(rate, watts, &column(granted, ""));
    }
    assert_eq!((rows.len(), sorted_lines(&cluster.read("calls"))), (128, sorted_lines(&expected)));
    assert!((0..4).all(|gpu| nvml.get(gpu, "limit_mw") == "350000"));
}

#[test]
fn the_throughput_sweep_runs_its_45_points_and_gives_their_table() {
    let mut cluster = amd::cluster("0x1d94");
    cluster.write(
        "bin/python3",
        r#"#!/bin/bash
        echo "$*" $(env | grep -E '^(VLLM|FA_|ROCBLAS|HSA|NCCL|LD_)' | LC_ALL=C sort) >> calls
        echo "Latency: $8.25 s"
        echo "All Throughput: 0.50 requests/s, $(($8 * $4)).75 tokens/s"
        echo "Generate Throughput: $(($8 * $6)).01 tokens/s""#,
    );
    cluster.export("LD_LIBRARY_PATH", "/mine");
    cluster.results(&submit(&cluster, "throughput-sweep"));
    let (mut calls, mut table) = (String::new(), Vec::new());
    for prompts in (0..9).map(|power| 1 << power) {
        for (input, output) in [(1000, 1), (1000, 1000), (2000, 1), (2000, 2000), (4096, 1)] {
            calls += &format!(
                "./benchmarks/benchmark_throughput.py --enforce-eager --input-len {input} --output-len {output} --num-prompts {prompts} \
                 --tensor-parallel-size 2 --model /data/models/llama2-13b --dtype float16 --trust-remote-code FA_PAD=0 \
                 HSA_FORCE_FINE_GRAIN_PCIE=1 LD_LIBRARY_PATH=/opt/rocblas-install/lib:/usr/local/lib/python3.10/site-packages/torch/lib/:/mine \
                 NCCL_LAUNCH_MODE=GROUP NCCL_MAX_NCHANNELS=20 NCCL_MIN_NCHANNELS=20 NCCL_P2P_LEVEL=SYS ROCBLAS_COMPUTETYPE_FP16R=0 \
                 VLLM_WORKER_MULTIPROC_METHOD=spawn\n"
            );
            table.push(format!(
                "| {prompts} | {input} | {output} | {}.75 | {}.01 | {prompts}.25 |",
                prompts * input,
                prompts * output
            ));
        }
    }
    assert_eq!(sorted_lines(&cluster.read("calls")), sorted_lines(&calls));
    let shown = cluster.ok("ctl results 1 --format md --columns num_prompts,input_len,output_len,all_tokens_per_s,gen_tokens_per_s,latency_s");
    assert_eq!(shown.lines().skip(2).collect::<Vec<_>>(), table);
}

#[test]
fn the_vllm_example_loads_once_for_each_size_and_stops_at_the_latency_bound() {
    if !berth_tests::has_program("python3") {
        return;
    }
    let nvml = FakeNvml::new(4);
    let mut cluster = Cluster::on_nvml(&nvml);
    cluster.write("health", "");
    cluster.write("bin/curl", "#!/bin/sh\necho \"{\\\"success\\\":${RESET:-true}}\"");
    cluster.write(
        "bin/vllm",
        r#"#!/bin/bash
        if [ $1 = serve ]; then echo $4 >> loads; exec python3 -m http.server -b 127.0.0.1 $8; fi
        echo Starting main benchmark run...; sleep 0.3; echo ====== Serving Benchmark Result ======
        printf "Successful requests:   ${SERVED:-500}\nTotal generated tokens:   30\n"
        printf 'Output token throughput (tok/s):   100.00\nPeak output token throughput (tok/s): 999\n'
        echo "P99 TTFT (ms):   $((rate * 1200 / tp))""#,
    );
    cluster.export("HF_TOKEN", "hf_0123456789secret");
    let rows = cluster.results(
        &cluster.ok(&format!("ctl submit -f {}/examples/vllm-serving.yaml --max-parallel 1", repository().display())),
    );
    assert_eq!(cluster.read("loads"), "4\n2\n");
    let ran: Vec<_> = rows.into_iter().filter(|row| row["state"] == "succeeded").collect();
    assert_eq!(column(&ran, "/params/rate"), "1 2 4 8 1 2 4 8 1 2 4 8 1 2 4 1 2 4 1 2 4");
    for metrics in ran.iter().map(|row| &row["metrics"]) {
        assert_eq!(metrics["j_per_token"].as_f64(), Some(metrics["energy_j"].as_f64().unwrap() / 30.0));
    }

    let states = |variable: &str| {
        let flags = "--where 'tp == 4 && watts == 300 && rate <= 2'";
        let id = cluster
            .ok(&format!("{variable} ctl submit -f {}/examples/vllm-serving.yaml {flags}", repository().display()));
        column(&cluster.results(&id), "/state")
    };
    assert_eq!([states("RESET=false"), states("SERVED=1")], ["succeeded failed", "failed failed"]);
}
