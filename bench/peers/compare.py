#!/usr/bin/env python3
"""Measures Berth and other job schedulers on one node with eight fake GPUs.

It needs Linux, root, Python 3.11, unshare and ip. Every test gets a fresh cluster in its own network, PID, mount and
host-name namespaces. Only loopback is up there, and the kernel ends whatever the test left running.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from peer import FREEZER
from processes import read, require, until
from schedulers import PEERS
from trials import SAMPLES, SWEEP, TESTS, Result

TEST_LIMIT_S = 300


def inside(root: Path, name: str, test: str, work: Path) -> None:
    """Runs one test as the child of this PID namespace's first process, which reaps orphans."""
    require(os.getpid() == 1, "not in a PID namespace of its own")
    if child := os.fork():
        while os.wait()[0] != child:
            pass
        return
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm can't resolve any name while 127.0.0.1 is the only address (AI_ADDRCONFIG).
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    peer = PEERS[name](root / PEERS[name].folder, work, test)
    try:
        peer.configure()
        peer.start()
        result = TESTS[test](peer)
    except (RuntimeError, OSError, LookupError, ValueError, subprocess.SubprocessError) as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    (work / "result.json").write_text(json.dumps(result))


def measure(root: Path, name: str, test: str) -> Result:
    with tempfile.TemporaryDirectory(prefix="p") as folder:
        work = Path(folder)
        work.chmod(0o755)  # munged refuses a socket that not everyone can reach
        box = subprocess.Popen(
            [
                "unshare",
                "--net",
                "--uts",
                "--ipc",
                "--pid",
                "--mount-proc",
                "--kill-child",
                sys.executable,
                __file__,
                str(root),
                "--inside",
                name,
                test,
                folder,
            ],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
        )
        try:
            box.wait(TEST_LIMIT_S)
        except subprocess.TimeoutExpired:
            return {"error": f"took over {TEST_LIMIT_S} s"}
        finally:
            box.kill()
            box.wait()
            until(lambda: remove_cgroup(FREEZER / work.name), 5)
        result: Result = json.loads(read(work / "result.json") or '{"error": "no result"}')
        return result | {"load": round(os.getloadavg()[0], 1)}


def remove_cgroup(top: Path) -> bool:
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
    return not top.exists()


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}"


def fewer(count: int, wanted: int) -> str:
    return f" (n={count})" if count < wanted else ""


Column = tuple[str, str, Callable[[Result], str]]  # heading, test, cell
SPEED: list[Column] = [
    ("version", "idle", lambda r: r["version"]),
    (
        "submit to start, median / p95, ms",
        "start",
        lambda r: f"{figure(r['median_ms'])} / {figure(r['p95_ms'])}{fewer(len(r['samples_ms']), SAMPLES)}",
    ),
    ("hand-over, median, ms", "handover", lambda r: figure(r["median_ms"]) + fewer(len(r["samples_ms"]), SAMPLES)),
    ("jobs/s", "throughput", lambda r: figure(r["jobs_per_s"]) + fewer(r["jobs"], SWEEP)),
    ("idle RSS (PSS), MiB", "idle", lambda r: f"{figure(r['rss_mib'])} ({figure(r['pss_mib'])})"),
    ("install, MiB", "idle", lambda r: figure(r["install_mib"])),
]
FAULTS: list[Column] = [
    (heading, test, lambda r: r["verdict"])
    for heading, test in (
        ("server killed after submits", "ack"),
        ("server killed during a job", "server"),
        ("agent killed during a job", "agent"),
        ("orphan after exit / cancel", "orphan"),
    )
]


def ratios(results: dict[str, Result]) -> str:
    """Berth's figure over each peer's. Below 1 is better, except for jobs/s."""
    keys = (("start", "median_ms"), ("handover", "median_ms"), ("throughput", "jobs_per_s"), ("idle", "pss_mib"))
    lines = ["| Berth over | submit to start | hand-over | jobs/s | idle PSS |", "| --- | --- | --- | --- | --- |"]
    for name in filter(lambda name: name != "berth" and "berth" in results, results):
        pairs = [[results[peer].get(test, {}).get(key) for peer in ("berth", name)] for test, key in keys]
        cells = [f"{ours / theirs:.3g}" if ours and theirs else "-" for ours, theirs in pairs]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def table(results: dict[str, Result], columns: list[Column]) -> str:
    rows = [["peer"] + [heading for heading, _, _ in columns], ["---"] * (len(columns) + 1)]
    for name, tests in results.items():
        if any(test in tests for _, test, _ in columns):
            rows.append(
                [name]
                + [
                    "-" if test not in tests else "error" if "error" in tests[test] else cell(tests[test])
                    for _, test, cell in columns
                ]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where bench/peers/install put the peers")
    parser.add_argument("--peers", default=",".join(PEERS), help="default: %(default)s")
    parser.add_argument("--tests", default=",".join(TESTS), help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print every sample as JSON in place of the tables")
    parser.add_argument("--inside", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    root, names, tests = args.folder.resolve(), args.peers.split(","), args.tests.split(",")
    if args.inside:
        inside(root, args.inside[0], args.inside[1], Path(args.inside[2]))
        return 0
    if unknown := (set(names) - set(PEERS)) | (set(tests) - set(TESTS)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if os.geteuid() != 0:
        parser.error("needs root, to make namespaces and device nodes")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    results: dict[str, Result] = {}
    for name in names:
        if not (root / PEERS[name].folder).is_dir():
            print(f"{name}: not installed, skipped", file=sys.stderr)
            continue
        for test in tests:
            if test not in PEERS[name].skips:
                result = results.setdefault(name, {})[test] = measure(root, name, test)
                print(name, test, json.dumps(result), file=sys.stderr, flush=True)
    tables = (table(results, SPEED), ratios(results), table(results, FAULTS))
    print(json.dumps(results, indent=1) if args.json else "\n\n".join(tables))
    return int(any("error" in result for peer in results.values() for result in peer.values()))


if __name__ == "__main__":
    sys.exit(main())
