#!/usr/bin/env python3
"""Runs a sweep through Berth's gRPC API, and prints each point's log and metrics.

    pip install grpcio grpcio-tools
    BERTH_ADDR=head:7070 BERTH_TOKEN=... python_client.py --ca ca.pem

The stubs are made from the .proto files when it starts. ca.pem is in the controller's data directory, and is no secret.
"""

import argparse
import json
import os
import secrets
import sys
from pathlib import Path

import grpc

JOB = {
    "name": "from-python",
    "gpus": 1,
    "sweep": {"batch": [1, 2, 4]},
    "run": 'echo "Throughput: $((batch * 100))"',
    "metrics": {"throughput": r"Throughput: (\S+)"},
}


def connect(address: str, token: str, ca: Path) -> grpc.Channel:
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(ca.read_bytes()), grpc.access_token_call_credentials(token)
    )
    # Every controller's certificate is for this name, whatever its host is called.
    return grpc.secure_channel(address, credentials, [("grpc.ssl_target_name_override", "berth")])


def run(channel: grpc.Channel) -> int:
    types = grpc.protos("berth/v1/types.proto")
    messages, services = grpc.protos_and_services("berth/v1/cluster.proto")
    cluster = services.ClusterStub(channel)

    # After UNAVAILABLE, the same request may be sent again: its key keeps it to one job.
    environment = types.Environment(directory=os.fsencode(Path.cwd()))
    request = messages.SubmitRequest(key=secrets.token_hex(), job_json=json.dumps(JOB), environment=environment)
    submitted = cluster.Submit(request)
    if submitted.HasField("refusal"):
        sys.exit(f"refused: {submitted.refusal.message}")

    job = messages.Target(job=submitted.job)
    *_, end = cluster.WatchJob(messages.WatchJobRequest(target=job))
    for page in cluster.ListPoints(job):
        for point in page.points:
            row = {"id": f"{job.job}.{point.number}", "params": {pair.name: pair.value for pair in point.params}}
            for attempt in point.attempts[-1:]:
                target = messages.Target(job=job.job, point=point.number)
                log = cluster.ReadLog(messages.ReadLogRequest(target=target, log=types.LogId(owner=attempt.id)))
                row["log"] = b"".join(chunk.data for chunk in log).decode(errors="replace")
                row["metrics"] = {metric.name: metric.value for metric in attempt.metrics if metric.HasField("value")}
            print(json.dumps(row))
    return 0 if end.job.state == types.STATE_SUCCEEDED else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ca", type=Path, required=True, help="the controller's ca.pem")
    parser.add_argument("--protos", type=Path, default=Path(__file__).resolve().parent.parent / "proto")
    flags = parser.parse_args()
    address, token = os.environ.get("BERTH_ADDR"), os.environ.get("BERTH_TOKEN")
    if not address or not token:
        parser.error("set BERTH_ADDR and BERTH_TOKEN")
    sys.path.append(str(flags.protos))
    try:
        return run(connect(address.split(",")[0], token.strip(), flags.ca))
    except OSError as error:
        sys.exit(f"error: {error}")
    except grpc.RpcError as error:
        sys.exit(f"error: {error.details()}")


if __name__ == "__main__":
    sys.exit(main())
