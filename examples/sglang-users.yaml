# For each size, how many chat users can SGLang serve at once, each at 20 tokens a second or more?
name: sglang-users
gpus: $tp
secrets: [HF_TOKEN]
sweep:
  tp: [1, 2]
  users: {from: 4, to: 512, step: 4}
server:
  run: >-
    python -m sglang.launch_server --model-path meta-llama/Llama-3.1-8B-Instruct --tp-size $tp
    --host 127.0.0.1 --port $BERTH_PORT
  per: [tp]
load:
  api: chat
  concurrency: $users
  input_tokens: {from: 800, to: 1200}
  prefix_tokens: 500 # All users have the same system prompt.
  output_tokens: 256
  duration: 2m
search:
  axis: users
  within: p95_tpot_ms <= 50
