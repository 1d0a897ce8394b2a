# For each power limit and tensor-parallel size, the highest request rate that vLLM serves within a latency bound.
# The model loads once for each size, not once for each point. Afterwards:
#   ctl results ID --pareto 'min:j_per_token,max:tokens_per_s'
# The limits are for an A100 80GB, which goes down to 100 W. An H100 goes no lower than 200 W.
name: vllm-serving
gpus: $tp
power_limit: $watts
secrets: [HF_TOKEN]
sweep:
  model: meta-llama/Llama-2-13b-chat-hf
  tp: [4, 2]
  watts: [300, 200, 150]
  rate: {from: 1, to: 32, times: 2}
server:
  run: VLLM_SERVER_DEV_MODE=1 vllm serve "$model" --tensor-parallel-size "$tp" --host 127.0.0.1 --port "$BERTH_PORT"
  ready: /health
  ready_timeout: 20m
  # A reset that fails still answers with 200.
  reset: |
    answer=$(curl -fsS -X POST "http://127.0.0.1:$BERTH_PORT/reset_prefix_cache")
    echo "$answer"
    [[ $answer != *false* ]]
  per: [model, tp]
run: vllm bench serve --model "$model" --port "$BERTH_PORT" --dataset-name random --num-prompts 500 --request-rate "$rate"
timeout: 1h
# The benchmark first imports, loads a tokenizer and builds its prompts, all with the GPUs idle.
measure: {from: Starting main benchmark run, to: Serving Benchmark Result}
metrics:
  served: 'Successful requests:\s+(\d+)'
  tokens: 'Total generated tokens:\s+(\d+)'
  tokens_per_s: 'Output token throughput \(tok/s\):\s+(\S+)'
  p99_ttft_ms: 'P99 TTFT \(ms\):\s+(\S+)'
  j_per_token: {expr: energy_j / tokens}
check: served == 500 # The benchmark exits with 0 even if every request failed.
cutoff: {axis: rate, when: p99_ttft_ms > 2000}
