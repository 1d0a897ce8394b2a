"""Holds `ctl compare` against SciPy on seeded samples, and prints how many pairs agree."""

import json
import subprocess
from pathlib import Path

import numpy as np
from scipy import optimize, stats

PAIRS = 200
random = np.random.default_rng(1)


def draw():
    mean = 10 ** random.uniform(-3, 6)
    return [
        random.normal(mean * random.uniform(0.9, 1.1), mean * 10 ** random.uniform(-3, -1.7), random.integers(2, 13))
        for _ in range(2)
    ]


def interval(base, new, degrees):
    """Fieller's interval has the ratios r for which a t-test can't tell `new` from r times `base`."""

    def excess(r):
        return abs(stats.ttest_ind(new, r * base, equal_var=False).statistic) - stats.t.ppf(0.975, degrees)

    ratio = new.mean() / base.mean()
    return [optimize.brentq(excess, ratio, end, xtol=1e-13) for end in (1e-3, 1e3)]


samples = [draw() for _ in range(PAIRS)]
for side, name in enumerate(["base.json", "new.json"]):
    rows = [
        {"id": f"1.{case}", "state": "succeeded", "params": {"case": str(case)}, "metrics": {"x": value}}
        for case, pair in enumerate(samples)
        for value in pair[side]
    ]
    Path(name).write_text(json.dumps(rows))

pairs = json.loads(subprocess.check_output(["ctl", "compare", "base.json", "new.json", "--json"]))
for pair in pairs:
    base, new = samples[int(pair["params"]["case"])]
    welch = stats.ttest_ind(new, base, equal_var=False)
    expected = [base.mean(), new.mean(), new.mean() / base.mean(), *interval(base, new, welch.df), welch.pvalue]
    found = [pair["metrics"]["x"][name] for name in ("base", "new", "ratio", "low", "high", "p")]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
print(len(pairs))
