# 45 points of vLLM's offline throughput on two AMD or Hygon GPUs. Submit it from vLLM's directory. For the table:
#   ctl results ID --format md --columns num_prompts,input_len,output_len,all_tokens_per_s,gen_tokens_per_s,latency_s
# The regexes are for the lines that the benchmark prints in Hygon's fork of vLLM. In vLLM itself, that script
# now only exits with 1, and `vllm bench throughput` has its place.
name: llama2-13b-throughput
gpus: 2
env:
  VLLM_WORKER_MULTIPROC_METHOD: spawn
  FA_PAD: 0
  ROCBLAS_COMPUTETYPE_FP16R: 0
  HSA_FORCE_FINE_GRAIN_PCIE: 1
  NCCL_LAUNCH_MODE: GROUP
  NCCL_MAX_NCHANNELS: 20
  NCCL_MIN_NCHANNELS: 20
  NCCL_P2P_LEVEL: SYS
  LD_LIBRARY_PATH: /opt/rocblas-install/lib:/usr/local/lib/python3.10/site-packages/torch/lib/:$LD_LIBRARY_PATH
sweep:
  num_prompts: {from: 1, to: 256, times: 2}
  lengths:
    - {input_len: 1000, output_len: [1, 1000]}
    - {input_len: 2000, output_len: [1, 2000]}
    - {input_len: 4096, output_len: 1}
run: |
  python3 ./benchmarks/benchmark_throughput.py --enforce-eager --input-len "$input_len" --output-len "$output_len" \
    --num-prompts "$num_prompts" --tensor-parallel-size "$BERTH_GPU_COUNT" --model /data/models/llama2-13b \
    --dtype float16 --trust-remote-code
metrics:
  all_tokens_per_s: 'All Throughput: \S+ requests/s, (\S+) tokens/s'
  gen_tokens_per_s: 'Generate Throughput: (\S+) tokens/s'
  latency_s: '^Latency: (\S+) s'
