# How should eight GPUs be divided between prefill and decode? Each layout starts once, and the search finds the most
# users that it serves within the bounds. The columns prefill_energy_j and decode_energy_j show where the joules go.
# This file has not been run on real GPUs.
name: prefill-decode
secrets: [HF_TOKEN]
spread: true
sweep:
  layout: [{p: 1, d: 3}, {p: 2, d: 2}, {p: 3, d: 1}]
  users: {from: 4, to: 512, times: 2}
env:
  MODEL: Qwen/Qwen3-32B
servers:
  # Other nodes must reach these two, so they listen on all addresses, and SGLang asks for no key by default.
  prefill:
    gpus: 2
    copies: $p
    # The second port is the one at which decode servers fetch the cache.
    ports: 2
    run: >-
      python3 -m sglang.launch_server --model-path "$MODEL" --tp 2 --host 0.0.0.0 --port "$BERTH_PORT"
      --disaggregation-mode prefill --disaggregation-bootstrap-port "$((BERTH_PORT + 1))"
    ready: /health
    per: [p]
  decode:
    gpus: 2
    copies: $d
    run: >-
      python3 -m sglang.launch_server --model-path "$MODEL" --tp 2 --host 0.0.0.0 --port "$BERTH_PORT"
      --disaggregation-mode decode
    ready: /health
    per: [d]
  proxy:
    after: [prefill, decode]
    ports: 2
    run: |
      for address in $BERTH_PREFILL_ADDRS; do peers+=(--prefill "http://$address" "$((${address##*:} + 1))"); done
      for address in $BERTH_DECODE_ADDRS; do peers+=(--decode "http://$address"); done
      exec python3 -m sglang_router.launch_router --pd-disaggregation "${peers[@]}" \
        --host 127.0.0.1 --port "$BERTH_PORT" --prometheus-port "$((BERTH_PORT + 1))"
    ready: /health
    per: []
load: {concurrency: $users, input_tokens: 2048, output_tokens: 256, duration: 2m}
search:
  axis: users
  within: p99_ttft_ms <= 2000 && p99_tpot_ms <= 50
  best: max:output_tokens_per_s
