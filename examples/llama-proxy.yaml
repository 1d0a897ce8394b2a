# Measures one and two llama.cpp servers behind a proxy. Needs llama-server and a model file. From the repository root:
#
#   GGUF=/path/to/model.gguf ctl submit -f examples/llama-proxy.yaml --wait
#
# With --simulate-gpus 2 and a CPU build of llama.cpp, it needs no GPU.
name: llama-proxy
sweep:
  copies: [1, 2]
  users: [2, 4, 8]
max_parallel: 1
servers:
  llama:
    gpus: 1
    copies: $copies
    run: >-
      llama-server --model "${GGUF:?set GGUF to the path of a model file}"
      --host 127.0.0.1 --port "$BERTH_PORT" --parallel 4 --ctx-size 2048 --threads 1
    per: [copies]
  proxy:
    after: [llama]
    run: python3 examples/round_robin.py "$BERTH_PORT" $BERTH_LLAMA_ADDRS
    per: []
load: {concurrency: $users, input_tokens: 128, output_tokens: 32, duration: 20s}
