"""Checks the module `berth`, as its wheel has installed it. The argument is the quickstart's job file."""

import sys
from pathlib import Path

import numpy
from pytest import raises

import berth

quickstart = berth.submit(Path(sys.argv[1]), simulate_gpus=4)
assert quickstart.wait() == "succeeded"
frame = quickstart.to_pandas()
assert list(frame["tp"]) == [1, 1, 1, 2, 2, 2] and list(frame.index) == [f"1.{point}" for point in range(1, 7)]
left, right = (numpy.arange(32 * 32).reshape(32, 32) % modulus for modulus in (7, 5))
assert list(frame[frame["size"] == 32]["checksum"]) == [(left @ right).sum()] * 2
assert berth.job("quickstart") == berth.job(1) == berth.job("last") == quickstart
assert "checksum:" in berth.job("1.2").logs()

texts = ['it\'s "$HOME" `id` \\n', "🙂 é\n#: -", "3.1", "3.10"]
job = berth.submit({"sweep": {"text": texts, "rate": numpy.array([1e-5, numpy.inf])}, "run": 'printf %s "$text"'})
assert job.wait() == "succeeded"
assert [berth.job(row["id"]).logs() for row in job.results()[::2]] == texts
assert list(job.to_pandas()["rate"][:2]) == [1e-5, numpy.inf]

job = berth.submit(
    {"sweep": {"version": ["3.1", "3.10"], "point": "mine"}, "run": "exit 2", "metrics": {"lost": "(x)"}}
)
assert job.wait() == "failed"
frame = job.to_pandas()
assert list(frame["version"]) == ["3.1", "3.10"] and frame["lost"].isna().all() and set(frame["state"]) == {"failed"}
assert list(frame["point"]) == ["mine", "mine"] and list(frame["berth_point"]) == [1, 2]

job = berth.submit({"run": "sleep 600"})
with raises(TimeoutError):
    job.wait(timeout=0.1)
job.cancel()
assert job.wait() == "cancelled" and list(job.to_pandas()["state"]) == ["cancelled"]

with raises(berth.Error, match="did you mean `gpus`"):
    berth.submit({"run": "true", "gpuz": 1})
with raises(berth.Error, match=r"nothing\.yaml"):
    berth.submit("nothing.yaml")
with raises(berth.Error, match="99"):
    berth.Job("99").wait()
with raises(TypeError, match="as text"):
    berth.job(1.10)
