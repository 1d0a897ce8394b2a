"""Submits jobs to Berth and reads their results, through the `ctl` that is installed with this module."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypedDict, cast

if TYPE_CHECKING:
    import pandas

__all__ = ["Error", "Job", "Row", "job", "submit"]


class Error(Exception):
    """Berth has refused or failed. The message is that of `ctl`."""


class Row(TypedDict):
    """A point of a job, with the further fields of `ctl results --json`."""

    id: str
    job: str
    point: int
    state: str
    reason: str | None
    node: str | None
    warnings: list[str]
    params: dict[str, str]
    metrics: dict[str, float | None]


@cache
def _program() -> str:
    # A notebook's PATH often lacks its own environment, and another `ctl` may come first.
    return next(str(file.locate()) for file in metadata.files("berth-ctl") or [] if file.name == "ctl")


def _run(*arguments: str, text: str = "", timeout: float | None = None) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([_program(), *arguments], input=text.encode(), capture_output=True, timeout=timeout)


def _error(done: subprocess.CompletedProcess[bytes]) -> Error:
    said = done.stderr.decode(errors="replace").strip().removeprefix("error: ")
    return Error(said or f"ctl has ended with the status {done.returncode}")


def _ctl(*arguments: str, text: str = "") -> str:
    done = _run(*arguments, text=text)
    if done.returncode != 0:
        raise _error(done)
    # Its warnings say when a number is in doubt, and a notebook shows only what goes through Python.
    sys.stderr.write(done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace")


def _plain(value: object) -> object:
    """Gives the value in JSON's types."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def _as_numbers(texts: pandas.Series[Any]) -> pandas.Series[Any]:
    """Leaves them as text unless all are numbers, and those that differ still do, unlike 3.1 and 3.10."""
    import pandas

    try:
        numbers = pandas.to_numeric(texts)
    except ValueError:
        return texts
    return numbers if numbers.nunique() == texts.nunique() else texts


@dataclass(frozen=True)
class Job:
    """A job, such as `12`, or one of its points, such as `12.7`."""

    id: str

    def show(self) -> dict[str, Any]:
        """Gives what `ctl show --json` prints."""
        return cast("dict[str, Any]", json.loads(_ctl("show", "--json", "--", self.id)))

    def wait(self, timeout: float | None = None) -> str:
        """Waits for its end, and gives its state, such as `succeeded` or `failed`.

        After `timeout` seconds it raises TimeoutError. The job then runs on, as it does after Ctrl-C.
        """
        try:
            done = _run("wait", "--", self.id, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"job {self.id} hasn't ended within {timeout} s") from None
        # The exit status is the job's own, so only the state tells whether the wait has failed.
        state = str(self.show()["state"])
        if state in ("pending", "running"):
            raise _error(done)
        return state

    def cancel(self) -> None:
        """Asks it to stop, and returns at once."""
        _ctl("cancel", "--", self.id)

    def logs(self, *, server: bool = False, tail: int | None = None) -> str:
        """Gives its output so far, or its server's, or only the last `tail` lines."""
        flags = ["--server"] * server + ([] if tail is None else [f"--tail={tail}"])
        return _ctl("logs", *flags, "--", self.id)

    def results(self) -> list[Row]:
        """Gives a row for each point, as things stand. Call `wait` first to have them all."""
        return cast("list[Row]", json.loads(_ctl("results", "--json", "--", self.id)))

    def to_pandas(self) -> pandas.DataFrame:
        """Gives `results` with a column for each parameter, metric and other field, indexed by the points' ids."""
        try:
            import pandas
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("to_pandas needs pandas: pip install pandas") from error

        rows: Sequence[Mapping[str, Any]] = self.results()
        ids = pandas.Index([row["id"] for row in rows], name="id")
        params = pandas.DataFrame([row["params"] for row in rows], index=ids).apply(_as_numbers)
        metrics = pandas.DataFrame([row["metrics"] for row in rows], index=ids, dtype=float)
        others = pandas.DataFrame(list(rows), index=ids).drop(columns=["id", "params", "metrics"], errors="ignore")
        own = params.join(metrics, rsuffix="_metric")
        # As in a table of `ctl results`, a parameter or a metric keeps its name.
        return own.join(others.rename(columns=lambda name: f"berth_{name}" if name in own else name))


def submit(job: Mapping[str, Any] | str | os.PathLike[str], *, simulate_gpus: int | None = None) -> Job:
    """Submits a job file, given as its path or as a dict of its fields, and returns at once.

    With `simulate_gpus`, this machine's own cluster starts with so many simulated GPUs.
    """
    flags = [] if simulate_gpus is None else [f"--simulate-gpus={simulate_gpus}"]
    if isinstance(job, Mapping):
        # JSON is YAML, but for its pairs of escapes for one character.
        text = json.dumps(_plain(job), ensure_ascii=False, indent=1)
        return Job(_ctl("submit", "--file=-", *flags, text=text).strip())
    return Job(_ctl("submit", f"--file={os.fspath(job)}", *flags).strip())


def job(id: int | str) -> Job:
    """Finds a job by its number, by its name, or as `last`. Write a point as text: `"12.10"`."""
    if isinstance(id, float):
        raise TypeError(f'write a point as text, since 12.10 and 12.1 are one number: "{id}"')
    return Job(str(Job(str(id)).show()["id"]))
