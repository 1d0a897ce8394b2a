# Twelve small runs, packed onto as few GPUs as hold them.
# PyTorch keeps what it has once had. With a fraction it frees its cache, and then raises an error, before Berth would stop it.
name: shared-pytorch
gpu_share: 6GiB
sweep:
  size: {from: 1024, to: 12288, step: 1024}
run: |
  python3 - <<'END'
  import os, torch
  context_mib = 1024  # CUDA's own, which PyTorch doesn't count.
  usable = 1 - context_mib / int(os.environ["BERTH_GPU_SHARE_MIB"])
  torch.cuda.set_per_process_memory_fraction(float(os.environ["BERTH_GPU_SHARE"]) * usable)
  matrix = torch.randn(int(os.environ["size"]), int(os.environ["size"]), device="cuda")
  print("norm", (matrix @ matrix).norm().item())
  END
metrics:
  norm: 'norm (\S+)'
