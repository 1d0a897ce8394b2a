# Fails a CI run if a change has surely cost over 3% of the throughput, or added over 10% to the latency. On the main branch:
#
#   ctl submit -f examples/regression-gate.yaml --wait --json > base.json
#
# And for each change, with that file:
#
#   ctl submit -f examples/regression-gate.yaml --wait --json > new.json
#   ctl compare base.json new.json --fail-if 'output_tokens_per_s_high < 0.97 || p99_ttft_ms_low > 1.1'
name: regression-gate
gpus: 1
gpu_model: H100 # Both sides must run on the same kind.
sweep:
  users: [1, 64]
repeat: 5 # An interval takes repeats. Each gets a server of its own, since servers differ from start to start.
warmup: {timeout: 30s}
server:
  run: vllm serve Qwen/Qwen2.5-7B-Instruct --host 127.0.0.1 --port $BERTH_PORT
load: {concurrency: $users, input_tokens: 1024, output_tokens: 128, duration: 60s}
