"""Runs a sweep, and works on its results as a DataFrame. It needs the wheel and pandas, and no GPU.

ctl up --simulate-gpus 4
python examples/sweep_to_dataframe.py
"""

import sys

import berth

job = berth.submit(
    {
        "name": "batches",
        "sweep": {"batch": [2**power for power in range(4)], "length": [128, 256]},
        "repeat": 2,
        # This stands in for a benchmark.
        "run": 'echo "Throughput: $((64000 * batch / length + BERTH_REPEAT))"',
        "metrics": {"tokens_per_s": r"Throughput: (\S+)"},
    }
)
if job.wait() != "succeeded":
    sys.exit(job.logs(tail=20))
frame = job.to_pandas()
print(frame.pivot_table(index="batch", columns="length", values="tokens_per_s", aggfunc="mean"))
