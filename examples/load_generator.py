"""Streams completions from llama-server at a given request rate, and writes throughput and latency as JSON.

The load is open-loop: requests leave on schedule however far behind the server is, so overload shows up as latency.
"""

import argparse
import http.client
import json
import math
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Reply:
    tokens: int
    ttft_ms: float
    latency_ms: float


def complete(port: int, tokens: int, timeout: float, due: float) -> Reply:
    """Counts time from when the request was due, so that a stalled client can't hide a wait."""
    body = {
        "prompt": "Once upon a time",
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        # Every request should cost the same, whatever came before it.
        "ignore_eos": True,
        "cache_prompt": False,
    }
    ttft_ms = None
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise ValueError(f"HTTP {response.status}: {response.read(200).decode(errors='replace')}")
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            elapsed_ms = (time.monotonic() - due) * 1000
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise ValueError(event["error"])
            if ttft_ms is None:
                ttft_ms = elapsed_ms
            # An event can hold several tokens, so take the server's count, which comes last.
            if usage := event.get("usage"):
                return Reply(usage["completion_tokens"], ttft_ms, elapsed_ms)
    raise ValueError("the stream ended early")


def arrivals(rate: float, duration: float) -> list[float]:
    """Poisson arrivals, given their number. The seed is fixed so that runs can be compared."""
    generator = random.Random(0)
    return sorted(generator.uniform(0, duration) for _ in range(math.ceil(rate * duration)))


def p99(values: list[float]) -> float:
    """By nearest rank: with fewer than 100 values, it is the largest."""
    return sorted(values)[math.ceil(len(values) * 99 / 100) - 1]


def summarize(replies: list[Reply], sent: int, elapsed: float) -> dict[str, float | None]:
    latencies = [reply.latency_ms for reply in replies]
    return {
        "served": len(replies),
        "failed_requests": sent - len(replies),
        "tokens": sum(reply.tokens for reply in replies),
        "tokens_per_s": round(sum(reply.tokens for reply in replies) / elapsed, 2),
        # With nothing served, a latency of 0 would read as the best result of the sweep.
        "median_latency_ms": round(statistics.median(latencies), 1) if replies else None,
        "p99_latency_ms": round(p99(latencies), 1) if replies else None,
        "p99_ttft_ms": round(p99([reply.ttft_ms for reply in replies]), 1) if replies else None,
    }


def sleep_until(deadline: float) -> None:
    time.sleep(max(0, deadline - time.monotonic()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True, help="the server's port on 127.0.0.1")
    parser.add_argument("--rate", type=float, required=True, help="requests per second")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--duration", type=float, default=5, help="seconds over which requests are sent")
    parser.add_argument("--tokens", type=int, default=16, help="tokens in each reply")
    parser.add_argument("--timeout", type=float, default=120, help="seconds of silence after which a request fails")
    args = parser.parse_args()
    for name in ("rate", "duration", "tokens", "timeout"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name} must be a positive number")

    schedule = arrivals(args.rate, args.duration)
    requests = []
    # Berth measures energy from this line to the next.
    print(f"sending {len(schedule)} requests", flush=True)
    started = time.monotonic()
    # Room for every request at once: a smaller pool would slow the load to the server's pace.
    with ThreadPoolExecutor(max_workers=len(schedule)) as pool:
        for offset in schedule:
            sleep_until(started + offset)
            requests.append(pool.submit(complete, args.port, args.tokens, args.timeout, started + offset))
    # Stopping the clock at an early last reply would overstate the throughput.
    sleep_until(started + args.duration)
    elapsed = time.monotonic() - started
    print("received the last reply", flush=True)

    replies = []
    for number, request in enumerate(requests, start=1):
        try:
            replies.append(request.result())
        except (OSError, ValueError, http.client.HTTPException) as error:
            print(f"request {number} failed: {error}", file=sys.stderr)

    # Failed requests are a measurement. The job's `check` decides whether they fail the point.
    metrics = json.dumps(summarize(replies, len(requests), elapsed))
    args.output.write_text(f"{metrics}\n")
    print(metrics)


if __name__ == "__main__":
    main()
