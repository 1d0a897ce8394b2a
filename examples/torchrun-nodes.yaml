# Generates text with one model on one node, and then split over two. Needs PyTorch and transformers on each node.
# From the repository root, which all nodes must have at the same path:
#
#   ctl submit -f examples/torchrun-nodes.yaml --wait
name: torchrun-nodes
nodes: $nodes
gpus: 1
sweep:
  nodes: [1, 2]
env:
  # A Hugging Face name or a directory, for a model with Llama's layout.
  MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  OMP_NUM_THREADS: "1"
  HF_HUB_DISABLE_PROGRESS_BARS: "1"
# torchrun needs no flags. It finds its rank, the first node and a free port in the job's variables.
run: torchrun examples/tensor_parallel.py "$MODEL"
timeout: 15m
metrics:
  tokens_per_s: 'tokens/s:\s+(\S+)'
check: tokens_per_s > 0
