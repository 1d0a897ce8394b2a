"""What is measured, and the faults."""

import contextlib
import itertools
import math
import os
import random
import re
import signal
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peer import GPUS, Peer
from processes import alive, numbers, parents, read, require, until

SAMPLES = 20
SWEEP = 1000
SAMPLING_S = 180  # a latency test stops early after this long, and reports how many samples it has

Result = dict[str, Any]


def script(peer: Peer, name: str, body: str) -> Path:
    """Writes a job. In `body`, "@" is the job's own path, for naming the files it leaves."""
    path = peer.work / name
    path.write_text("#!/bin/sh\n" + body.replace("@", str(path)) + "\n")
    path.chmod(0o755)
    return path


class GatedJob:
    """Runs until it is released, then exits with status 7. Records the pid of each run."""

    def __init__(self, peer: Peer, name: str, gpus: int) -> None:
        body = "echo $$ >> @.starts\nuntil [ -e @.gate ]; do sleep 0.1; done\necho $$ >> @.ends\nexit 7"
        self.peer, self.path, self.doubled = peer, script(peer, name, body), False
        self.id = peer.submit(self.path, gpus)
        require(until(lambda: self.pids("starts"), 60), "the job didn't start")

    def pids(self, kind: str) -> list[int]:
        return numbers(self.path.with_suffix(f".{kind}"))

    def release(self) -> None:
        self.doubled = sum(map(alive, self.pids("starts"))) > 1
        self.path.with_suffix(".gate").touch()

    def settled(self) -> bool:
        return self.peer.status(self.id) not in ("running", "pending", "completing", "waiting", "queued")

    def verdict(self) -> str:
        starts, status = self.pids("starts"), self.peer.status(self.id)
        fate = "survived" if starts[0] in self.pids("ends") else "killed"
        again = ", ran twice at once" if self.doubled else ", ran again" if len(starts) > 1 else ""
        return f"{fate}{again}, " + (f"shown as {status}" if status else "forgotten")


def summary(samples_ns: list[int]) -> Result:
    ms = sorted(round(sample / 1e6, 2) for sample in samples_ns)
    require(ms, "no samples")
    return {"median_ms": round(statistics.median(ms), 2), "p95_ms": ms[math.ceil(0.95 * len(ms)) - 1], "samples_ms": ms}


def crash(peer: Peer, role: str) -> None:
    for pid in peer.victims(role):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_idle(peer: Peer) -> Result:
    time.sleep(8)
    pids = set(parents()) - {1, os.getpid()}
    memory = "".join(read(Path(f"/proc/{pid}/smaps_rollup")) for pid in pids)
    files = [path for path in peer.home.rglob("*") if path.is_file() and not path.is_symlink()] if peer.folder else []
    mib = {kind: sum(map(int, re.findall(rf"^{kind}: +(\d+)", memory, re.MULTILINE))) / 1024 for kind in ("Rss", "Pss")}
    return {
        "version": re.findall(r"\d+\.\d+(?:\.\d+)?", peer.run(peer.version_command))[0],
        "processes": len(pids),
        "rss_mib": round(mib["Rss"], 1),
        "pss_mib": round(mib["Pss"], 1),
        "install_mib": round(sum(path.stat().st_size for path in files) / 2**20, 1),
    }


def test_start(peer: Peer) -> Result:
    samples: list[int] = []
    deadline = time.monotonic() + SAMPLING_S
    while len(samples) <= SAMPLES and time.monotonic() < deadline:
        job = script(peer, f"start{len(samples)}", "date +%s%N > @.time")
        time.sleep(peer.rest_s + random.random())  # the random part keeps it out of step with timers
        before = time.time_ns()
        peer.submit(job, 1)
        stamp = job.with_suffix(".time")
        require(until(lambda stamp=stamp: numbers(stamp), 60), "the job didn't start")  # type: ignore[misc]
        samples.append(numbers(stamp)[0] - before)
    return summary(samples[1:])  # the first is a warm-up


def test_handover(peer: Peer) -> Result:
    log, gate = peer.work / "stamps", peer.work / "gate"
    body = f"date +%s%N >> {log}\nuntil [ -e {gate} ]; do sleep 0.1; done\nsleep 0.2\ndate +%s%N >> {log}"
    peer.queue([script(peer, f"turn{index}", body) for index in range(SAMPLES + 1)])
    time.sleep(2)
    gate.touch()
    until(lambda: len(numbers(log)) >= 2 * (SAMPLES + 1), SAMPLING_S, 0.25)
    stamps = numbers(log)  # start, end, start, end...
    require(len(stamps) > 2, f"the second job didn't start within {SAMPLING_S} s")
    steps = [later - earlier for earlier, later in itertools.pairwise(stamps)]
    require(all(duration > 2e8 for duration in steps[::2]), "jobs overlapped")
    return summary(steps[1::2])


def test_throughput(peer: Peer) -> Result:
    """Grows the sweep to SWEEP jobs or about 45 s. A quick sweep runs three times; the median counts."""

    def timed(count: int) -> float:
        before = time.monotonic()
        peer.sweep(count)
        return time.monotonic() - before

    count, seconds = 2 * GPUS, timed(2 * GPUS)
    while count < SWEEP and seconds < 30:
        count = min(SWEEP, int(count * 45 / seconds) // GPUS * GPUS)
        seconds = timed(count)
    runs = [seconds] + [timed(count) for _ in range(2 if seconds < 10 else 0)]
    return {
        "jobs": count,
        "jobs_per_s": round(count / statistics.median(runs), 2),
        "runs_s": [round(s, 2) for s in runs],
    }


def test_ack(peer: Peer) -> Result:
    """Queues 20 jobs behind a running one, 0.5 s apart, and kills the server as the last submit returns."""
    GatedJob(peer, "blocker", GPUS)
    jobs = []
    for index in range(SAMPLES):
        time.sleep(0.5)
        jobs.append((peer.submit(script(peer, f"queued{index}", "true"), GPUS), time.monotonic()))
    crash(peer, "server")
    time.sleep(1)
    peer.start()
    lost_s = [round(jobs[-1][1] - when, 1) for job, when in jobs if not peer.status(job)]
    return {"lost_ages_s": lost_s, "verdict": f"lost {len(lost_s)} of {len(jobs)}"}


def outage(peer: Peer, role: str) -> Result:
    """Two jobs run while `role` is killed. One ends while it is down, the other after its restart."""
    during, after = GatedJob(peer, "during", 1), GatedJob(peer, "after", 1)
    time.sleep(6)
    crash(peer, role)
    time.sleep(1)
    during.release()
    time.sleep(2)
    peer.start()
    until(lambda: len(after.pids("starts")) > 1, 10)
    after.release()
    until(lambda: during.settled() and after.settled(), 45, 0.5)
    time.sleep(1)
    early, late = during.verdict(), after.verdict()
    return {"verdict": late if early == late else f"{late} (ended while down: {early})"}


def test_orphan(peer: Peer) -> Result:
    """Leaves a detached process behind, from a job that exits and from one that is cancelled."""
    fates = {}
    for how, seconds in (("exit", 1), ("cancel", 300)):
        path = script(peer, how, f"setsid sleep 300 &\necho $! > @.pid\nsleep {seconds}")
        job, pid = peer.submit(path, 1), path.with_suffix(".pid")
        require(until(lambda pid=pid: numbers(pid), 60), "the job didn't start")  # type: ignore[misc]
        time.sleep(1)
        if how == "cancel":
            peer.cancel(job)
        gone = until(lambda pid=pid: not alive(numbers(pid)[0]), 15, 0.25)  # type: ignore[misc]
        fates[how], fates[f"{how}_status"] = "killed" if gone else "leaked", peer.status(job)
    return fates | {"verdict": f"{fates['exit']} / {fates['cancel']}"}


TESTS: dict[str, Callable[[Peer], Result]] = {
    "idle": test_idle,
    "start": test_start,
    "handover": test_handover,
    "throughput": test_throughput,
    "ack": test_ack,
    "server": lambda peer: outage(peer, "server"),
    "agent": lambda peer: outage(peer, "agent"),
    "orphan": test_orphan,
}
