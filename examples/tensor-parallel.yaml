# Generates text with one model split over 2 GPUs, then over 4. Needs PyTorch and transformers.
# From the repository root:
#
#   ctl submit -f examples/tensor-parallel.yaml --wait
#
# With --simulate-gpus 4 it runs on the CPU.
name: tensor-parallel
gpus: $tp
sweep:
  tp: [2, 4]
env:
  # A Hugging Face name or a directory, for a model with Llama's layout.
  MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  OMP_NUM_THREADS: "1"
  HF_HUB_DISABLE_PROGRESS_BARS: "1"
  # All ranks are on one node, whose host name may not resolve.
  GLOO_SOCKET_IFNAME: lo
# torchrun's default port would clash when both points land on one node.
run: >-
  torchrun --nproc-per-node "$BERTH_GPU_COUNT" --master-addr 127.0.0.1 --master-port "$MASTER_PORT"
  examples/tensor_parallel.py "$MODEL"
timeout: 15m
metrics:
  tokens_per_s: 'tokens/s:\s+(\S+)'
check: tokens_per_s > 0
