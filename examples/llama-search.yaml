# The question of vllm-search.yaml, for llama.cpp:
#
#   GGUF=/path/to/model.gguf ctl submit -f examples/llama-search.yaml --wait
#
# Without a GPU there is no energy to compare. To try it on a CPU, add:
#
#   --simulate-gpus 2 --sweep watts=none --search best=max:output_tokens_per_s
name: llama-search
gpus: $tp
power_limit: $watts
sweep:
  tp: [1, 2]
  watts: [300, 200]
  rate: {from: 0.25, to: 16, step: 0.25}
server:
  # It spreads the model over the GPUs that it is given.
  run: >-
    llama-server --model "${GGUF:?set GGUF to the path of a model file}"
    --host 127.0.0.1 --port "$BERTH_PORT" --parallel 4 --ctx-size 2048 --threads 1
  per: [tp]
load: {rate: $rate, input_tokens: 128, output_tokens: 32, duration: 20s}
search:
  axis: rate
  within: p99_ttft_ms <= 2000 && p99_tpot_ms <= 100
  best: min:j_per_token
