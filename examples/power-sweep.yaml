# 128 points over power limit, tensor parallelism and request rate, with the ML.ENERGY leaderboard's benchmark.
# Submit it from the benchmark's directory, with HF_TOKEN exported. The agents must run as root to set limits.
# These are for an A40, which takes 100 to 300 W. An H100 goes no lower than 200 W.
name: llama-power
gpus: $tp
power_limit: $watts # The benchmark sets it too, but only Berth puts the earlier one back.
secrets: [HF_TOKEN] # The benchmark prints it.
stop_signal: SIGINT # The only signal on which the benchmark stops its container.
stop_grace: 30s
sweep:
  watts: [175, 150, 125, 100]
  layout:
    - {tp: 4, rate: [{from: 5.00, to: 1.00, step: -0.50}, 0.75, 0.50, 0.25]}
    - {tp: 2, rate: {from: 2.50, to: 0.25, step: -0.25}}
    - {tp: 1, rate: [1.25, 1.125, 1.00, 0.875, 0.75, 0.625, 0.50, 0.375, 0.25, 0.125]}
warmup: {with: {watts: 300}, timeout: 120s}
run: |
  python scripts/benchmark_one.py --backend vllm --server-image mlenergy/vllm:v0.3.0-openai \
    --model meta-llama/Llama-2-13b-chat-hf --sharegpt-path ../../../sharegpt/ShareGPT_V3_filtered_500.json \
    --request-rate "$rate" --power-limit "$watts" --result-root results/2024-02-19-scaling \
    --huggingface-token "$HF_TOKEN" --gpu-ids $BERTH_GPU_IDS
metrics:
  requests_per_s: 'Requests per second: (\S+) requests/s'
  # The benchmark starts its server within `run`, so Berth's energy_j includes the loading. This doesn't.
  benchmark_energy_j: '\(Client-side\) Total energy: (\S+) J'
