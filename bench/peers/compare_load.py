#!/usr/bin/env python3
"""Measures `ctl load` beside vllm-rs and AIPerf, and prints Markdown tables.

Run `install FOLDER berth server vllm aiperf` and `tests/install-models` first. The server gets one half of the
cores, and the generator the other.
"""

import argparse
import os
import resource
import socket
import statistics
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from generators import LATENCIES, Figures, Generators, Load
from processes import require, until

TTFT_MS, GAP_MS = 50, 10
CORES = sorted(os.sched_getaffinity(0))
MODELS = Path(os.environ.get("BERTH_TEST_CACHE", Path.home() / ".cache/berth-tests"))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---:"] * len(names))


@contextmanager
def running(*command: str | Path) -> Iterator[subprocess.Popen[str]]:
    cores = ",".join(map(str, CORES[: len(CORES) // 2]))
    server = subprocess.Popen(["taskset", "-c", cores, *command], stdout=subprocess.PIPE, text=True)
    try:
        yield server
    finally:
        server.kill()
        server.wait()


@contextmanager
def exact_server(root: Path, ttft_ms: int, gap_ms: int) -> Iterator[str]:
    with running(root / "server/bin/berth-bench-server", str(ttft_ms), str(gap_ms)) as server:
        assert server.stdout
        yield f"http://{server.stdout.readline().strip()}"


def accuracy(generators: Generators, rounds: int) -> None:
    print_header("streams", "generator", *(f"error in {name}" for name in LATENCIES), "CPU s", "over Berth's")
    with exact_server(generators.root, TTFT_MS, GAP_MS) as url:
        start_up = {name: run(Load(url, 1, 1, 256, 2))["cpu_s"] for name, run in generators.all().items()}
        for streams, requests, tokens in [(1, 25, 16), (100, 500, 100), (1000, 5000, 100)]:
            runs: dict[str, list[Figures]] = {name: [] for name in start_up}
            for _ in range(rounds):
                for name, run in generators.all().items():
                    # AIPerf takes minutes, and is too far off for a second round to matter.
                    if name != "AIPerf" or not runs[name]:
                        runs[name].append(run(Load(url, streams, requests, 256, tokens)))
            cpu = {name: statistics.median(one["cpu_s"] for one in runs[name]) - start_up[name] for name in runs}
            for name, figures in runs.items():
                medians = {key: statistics.median(one[key] for one in figures) for key in LATENCIES}
                errors = [f"{value - (TTFT_MS if 'ttft' in key else GAP_MS):+.2f}" for key, value in medians.items()]
                print_row(streams, name, *errors, f"{cpu[name]:.3f}", f"{cpu[name] / cpu['Berth']:.1f}")
        print("\nCPU s to start, which is left out:", ", ".join(f"{name} {cpu:.2f}" for name, cpu in start_up.items()))


def memory(generators: Generators, _rounds: int) -> None:
    print_header("requests", "Berth's peak MiB", "vllm-rs's")
    with exact_server(generators.root, 0, 0) as url:
        loads = [Load(url, 32, requests, 16, 2) for requests in (10_000, 100_000, 1_000_000)]
        # A child's peak counts from this script's own size, which grows with vllm-rs's results. So Berth goes first.
        ours = [generators.berth(load)["peak_mib"] for load in loads]
        for load, peak in zip(loads, ours, strict=True):
            print_row(load.requests, f"{peak:.0f}", f"{generators.vllm(load)['peak_mib']:.0f}")


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health").close()
    except OSError:
        return False
    return True


def agreement(generators: Generators, rounds: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    flags = f"--port {port} --parallel 2 --ctx-size 1024 --threads 1 --cache-ram 0 --log-disable".split()
    with running(MODELS / "llama/bin/llama-server", "--model", MODELS / "smol.gguf", *flags):
        require(until(lambda: is_healthy(url), 60), "llama-server didn't start")
        generators.berth(Load(url, 2, 4, 32, 16))
        loads = [Load(url, 2, 12, 32, 16, seed, is_llama=True) for seed in range(2 * rounds)]
        pairs = [(generators.berth(load), generators.vllm(load)) for load in loads]
    print_header("metric", "Berth: mean ± deviation", "vllm-rs", "ratio")
    for name in ["output_tokens_per_s", "mean_ttft_ms", "mean_tpot_ms", "mean_itl_ms", "p99_itl_ms", "mean_e2e_ms"]:
        sides = [[pair[side][name] for pair in pairs] for side in (0, 1)]
        shown = [f"{statistics.mean(side):.1f} ± {statistics.stdev(side):.1f}" for side in sides]
        print_row(name, *shown, f"{statistics.mean(sides[0]) / statistics.mean(sides[1]):.3f}")


def main() -> None:
    trials = {trial.__name__: trial for trial in (accuracy, memory, agreement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=trials)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    generators = Generators(args.folder.resolve(), MODELS / "smol", set(CORES[len(CORES) // 2 :]))
    for name, trial in trials.items():
        if args.only in (None, name):
            trial(generators, args.rounds)


if __name__ == "__main__":
    main()
