# Two inference runs, one after the other, each on two GPUs as soon as two are free. The second is skipped if the
# first fails. Submit it from the project's root:
#   ctl submit -f inference-queue.yaml
name: full-inference
gpus: 2
max_parallel: 1
on_failure: stop
mix_gpu_models: true # These are results, not measurements, so any two free GPUs will do.
env: # A variable of the submitting shell overrides each default.
  RUN_DATE: ${RUN_DATE:-20260530}
  MAX_BATCH_SIZE: ${MAX_BATCH_SIZE:-2}
  MAX_NEW_TOKENS: ${MAX_NEW_TOKENS:-10000}
  VLLM_MAX_MODEL_LEN: ${VLLM_MAX_MODEL_LEN:-32768}
sweep:
  - variant: b_attr
    checkpoint: v1-20260331-192847/checkpoint-145-merged
    dataset: v2
  - variant: b_lite
    checkpoint: v0-20260504-214725/checkpoint-147-merged
    dataset: v1
# `conda run` holds all output until it exits. Add --no-capture-output to see it in `ctl logs -f` as it is written.
run: |
  mkdir -p runs/full_inference runs/logs
  experiment=qwen3_5_35b_a3b_exp_$variant
  conda run -n inference python -m pipelines.run_validation_inference \
    --model-path "runs/mid/$experiment/$checkpoint" \
    --val-dataset-path "runs/swift_data/${experiment}_$dataset/full.jsonl" \
    --output-dir "runs/full_inference/${variant}_tp2_nothink_10000_$RUN_DATE" \
    --infer-backend vllm --tensor-parallel-size "$BERTH_GPU_COUNT" \
    --max-batch-size "$MAX_BATCH_SIZE" --max-new-tokens "$MAX_NEW_TOKENS" \
    --vllm-max-model-len "$VLLM_MAX_MODEL_LEN" --template-type qwen3_nothinking
