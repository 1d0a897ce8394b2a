# Left alone, JAX takes three quarters of the card at once. A GiB of the share is kept for CUDA's own context.
# Older releases call the variable XLA_PYTHON_CLIENT_MEM_FRACTION. Setting both is an error.
name: shared-jax
gpu_share: 8GiB
run: |
  XLA_CLIENT_MEM_FRACTION=$(awk "BEGIN { print $BERTH_GPU_SHARE * (1 - 1024 / $BERTH_GPU_SHARE_MIB) }")
  export XLA_CLIENT_MEM_FRACTION
  python3 -c 'import jax.numpy as np; print((np.ones((4096, 4096)) @ np.ones((4096, 4096))).sum())'
