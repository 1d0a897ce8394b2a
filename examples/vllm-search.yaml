# Which layout, power limit and load serve a token for the least energy, within two latency bounds?
# The search runs only the points that bear on the answer, of these 576. Afterwards:
#   ctl report last -o report.html
#   ctl plot last -x output_tokens_per_s -y p99_ttft_ms --by tp,watts --log-y -o latency.pdf
# The agents must run as root to set limits.
name: vllm-search
gpus: $tp
power_limit: $watts
secrets: [HF_TOKEN]
sweep:
  tp: [1, 2, 4]
  watts: [300, 250, 200]
  rate: {from: 0.25, to: 16, step: 0.25}
server:
  run: vllm serve meta-llama/Llama-2-13b-chat-hf --tensor-parallel-size $tp --host 127.0.0.1 --port $BERTH_PORT
  per: [tp]
load: {rate: $rate, input_tokens: 1024, output_tokens: 128, duration: 60s}
search:
  axis: rate
  within: p99_ttft_ms <= 2000 && p99_tpot_ms <= 100
  best: min:j_per_token
