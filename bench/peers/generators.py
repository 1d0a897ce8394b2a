"""How to run each load generator, and where it leaves its figures."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from processes import read, require

LATENCIES = [f"{statistic}_{name}_ms" for name in ("ttft", "itl") for statistic in ("mean", "p99")]
Figures = dict[str, float]


@dataclass
class Load:
    url: str
    streams: int
    requests: int
    input_tokens: int
    output_tokens: int
    seed: int = 0
    # llama.cpp closes a connection after each stream, and vllm-rs fails the requests that meet that.
    is_llama: bool = False


@dataclass
class Generators:
    """Each method runs one to its end. It gives that one's figures under Berth's names, with `cpu_s` and `peak_mib`."""

    root: Path
    tokenizer: Path
    cores: set[int]

    def all(self) -> dict[str, Callable[[Load], Figures]]:
        return {"Berth": self.berth, "vllm-rs": self.vllm, "AIPerf": self.aiperf}

    def run(self, program: str, arguments: str, result: str) -> tuple[str, Figures]:
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            with (work / "stdout").open("w") as out, (work / "stderr").open("w") as errors:
                process = subprocess.Popen(
                    ["taskset", "-c", ",".join(map(str, self.cores)), self.root / program, *arguments.split()],
                    cwd=work,
                    stdout=out,
                    stderr=errors,
                )
                _, status, usage = os.wait4(process.pid, 0)
            require(status == 0, f"{program} failed: {read(work / 'stdout')[-2000:]}{read(work / 'stderr')[-2000:]}")
            return read(work / result), {"cpu_s": usage.ru_utime + usage.ru_stime, "peak_mib": usage.ru_maxrss / 1024}

    def berth(self, load: Load) -> Figures:
        arguments = f"""load --url {load.url} --concurrency {load.streams} --requests {load.requests}
            --input-tokens {load.input_tokens} --output-tokens {load.output_tokens} --output-dir . --json"""
        text, cost = self.run("berth/bin/ctl", arguments, "stdout")
        return {**json.loads(text), **cost}

    def vllm(self, load: Load) -> Figures:
        arguments = f"""bench serve --base-url {load.url} --model m --tokenizer {self.tokenizer} --prompt-token-ids
            --max-concurrency {load.streams} --num-prompts {load.requests} --dataset-name random --seed {load.seed}
            --random-input-len {load.input_tokens} --random-output-len {load.output_tokens} --ignore-eos
            --percentile-metrics ttft,tpot,itl,e2el --disable-tqdm --save-result --result-filename result.json
            {"--header Connection=close" if load.is_llama else ""}"""
        text, cost = self.run("vllm/bin/vllm-rs", arguments, "result.json")
        found = json.loads(text)
        require(found["completed"] == load.requests, f"vllm-rs completed only {found['completed']}")
        return {
            **found,
            "output_tokens_per_s": found["output_throughput"],
            "mean_e2e_ms": found["mean_e2el_ms"],
            **cost,
        }

    def aiperf(self, load: Load) -> Figures:
        arguments = f"""profile --url {load.url} --model m --tokenizer {self.tokenizer} --endpoint-type completions
            --streaming --concurrency {load.streams} --request-count {load.requests} --isl {load.input_tokens}
            --osl {load.output_tokens} --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none
            --artifact-dir out"""
        text, cost = self.run("aiperf/bin/aiperf", arguments, "out/profile_export_aiperf.json")
        found = json.loads(text)
        figures: Figures = {}
        for ours, theirs in [("ttft", "time_to_first_token"), ("itl", "inter_chunk_latency")]:
            figures |= {f"mean_{ours}_ms": found[theirs]["avg"], f"p99_{ours}_ms": found[theirs]["p99"]}
        return figures | cost
