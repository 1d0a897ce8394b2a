# Measures one llama.cpp server at three request rates. Needs llama-server and a model file.
# From the repository root:
#
#   GGUF=/path/to/model.gguf ctl submit -f examples/llama-server.yaml --wait
#
# With --simulate-gpus 1 and a CPU build of llama.cpp, it needs no GPU.
name: llama-server
gpus: 1
sweep:
  rate: [0.5, 1, 2]
max_parallel: 1
server:
  # One thread is enough to drive a GPU. Raise it to measure a CPU.
  run: >-
    llama-server --model "${GGUF:?set GGUF to the path of a model file}"
    --host 127.0.0.1 --port "$BERTH_PORT" --parallel 4 --ctx-size 2048 --threads 1
  ready_timeout: 5m
  # The model loads once for all points. The client turns the prompt cache off, so there is nothing to reset.
  per: []
# Its metrics.json becomes the columns of the results.
run: >-
  python3 examples/load_generator.py --port "$BERTH_PORT" --rate "$rate" --output "$BERTH_OUTPUT_DIR/metrics.json"
timeout: 10m
measure: {from: ^sending, to: ^received}
metrics:
  j_per_token: {expr: energy_j / tokens}
check: served > 0 && failed_requests == 0
