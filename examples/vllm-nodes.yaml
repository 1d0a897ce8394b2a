# Serves a model that needs two nodes of eight GPUs, and measures it at four loads. It loads once for all of them.
# This file has not been run on real GPUs.
name: vllm-nodes
nodes: 2
gpus: 8
secrets: [HF_TOKEN]
sweep:
  users: [8, 32, 128, 512]
max_parallel: 1
server:
  # It runs on both nodes. Only the first serves HTTP, and only that one is asked whether it is ready.
  run: |
    addresses=($BERTH_NODE_ADDRS)
    export VLLM_HOST_IP=${addresses[BERTH_NODE_RANK]}
    if ((BERTH_NODE_RANK == 0)); then role=(--host 127.0.0.1 --port "$BERTH_PORT"); else role=(--headless); fi
    exec vllm serve meta-llama/Llama-3.1-405B-Instruct --tensor-parallel-size 8 --pipeline-parallel-size 2 \
      --nnodes "$BERTH_NODE_COUNT" --node-rank "$BERTH_NODE_RANK" \
      --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "${role[@]}"
  ready: /health
  ready_timeout: 1h
  per: []
load: {concurrency: $users, input_tokens: 1024, output_tokens: 128, duration: 2m}
