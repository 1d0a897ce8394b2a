# A small model, served from 20 GiB of one GPU. `ctl port-forward ID` brings it to localhost.
name: shared-vllm
gpu_share: 20GiB
server:
  # Left alone, vLLM takes all that is free. The tenth that it isn't given here is for CUDA's own context.
  run: |
    fraction=$(awk "BEGIN { print $BERTH_GPU_SHARE * 0.9 }")
    vllm serve Qwen/Qwen2.5-1.5B-Instruct --gpu-memory-utilization "$fraction" --host 127.0.0.1 --port "$BERTH_PORT"
  ready: /health
