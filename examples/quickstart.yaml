# Runs anywhere: it multiplies matrices in awk, with one process for each granted GPU, and measures the rate.
#   ctl submit -f examples/quickstart.yaml --simulate-gpus 4 --wait
gpus: $tp
sweep:
  tp: [1, 2]
  size: {from: 32, to: 128, times: 2}
run: |
  started=$(date +%s%N)
  for ((rank = 0; rank < tp; rank++)); do
    awk -v n="$size" -v rank="$rank" -v ranks="$tp" 'BEGIN {
      for (i = 0; i < n * n; i++) { a[i] = i % 7; b[i] = i % 5 }
      for (row = rank; row < n; row += ranks)
        for (column = 0; column < n; column++)
          for (k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column]
      print sum
    }' &
  done | awk '{ sum += $1 } END { printf "checksum: %d\n", sum }'
  echo "took $(( ($(date +%s%N) - started) / 1000 )) us on GPUs $BERTH_GPU_IDS"
derive:
  flop: 2 * size * size * size
metrics:
  checksum: 'checksum: (\d+)'
  took_us: 'took (\d+) us'
  mflop_per_s: {expr: 'round(flop / took_us, 1)'}
