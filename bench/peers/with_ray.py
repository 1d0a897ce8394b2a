"""Ray, through its jobs and through its tasks."""

import json
import os
import urllib.request
from pathlib import Path
from typing import Any

from peer import GPUS, Library, Peer
from processes import read, require, tree, until


class Ray(Peer):
    """One head node. To kill server and agent apart, those tests put the GPUs on a second Ray node."""

    folder = "ray"
    version_command = "ray --version"

    def configure(self) -> None:
        self.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(self.work)}
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}

    def daemons(self) -> dict[str, str]:
        head = "ray start --block --head --disable-usage-stats"
        size = f"--num-cpus {GPUS} --num-gpus {GPUS}"
        if self.test not in ("ack", "server", "agent"):
            return {"server": f"{head} {size}"}
        return {
            "server": f"{head} --num-cpus 0",
            "agent": f"ray start --block --address 127.0.0.1:6379 --dashboard-agent-listen-port 0 {size}",
        }

    def spawn(self, role: str, command: str) -> None:
        self.env["PYTHONUNBUFFERED"] = "1"
        (self.work / f"{role}.log").unlink(missing_ok=True)
        super().spawn(role, command)

    def ready(self, role: str) -> bool:
        return "Ray runtime started" in read(self.work / f"{role}.log")

    def victims(self, role: str) -> list[int]:
        pids = tree(self.running[role].pid)
        if role == "server":
            return pids
        return pids[:1] + [pid for pid in pids if read(Path(f"/proc/{pid}/comm")).strip() == "raylet"]


class RayJobs(Ray):
    name = "ray-jobs"
    ADDRESS = "http://127.0.0.1:8265"

    def http(self, path: str, body: object = None) -> Any:  # noqa: ANN401
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"{self.ADDRESS}/api/jobs/{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def post(self, command: str, gpus: int) -> str:
        return str(self.http("", {"entrypoint": command, "entrypoint_num_gpus": gpus})["submission_id"])

    def submit(self, script: Path, gpus: int) -> str:
        if self.test != "start":  # the same request, without the start-up time of the command line
            return self.post(str(script), gpus)
        return self.run(f"ray job submit --address {self.ADDRESS} --no-wait --entrypoint-num-gpus {gpus} -- {script}")

    def sweep(self, count: int) -> None:
        for job in [self.post("true", 1) for _ in range(count)]:
            until(lambda job=job: self.status(job) not in ("pending", "running"), 150, 0.25)  # type: ignore[misc]
            require(self.status(job) == "exit 0", f"a job ended as {self.status(job)}")

    def status(self, job: str) -> str:
        try:
            info = self.http(job)
        except OSError:
            return ""
        code = info.get("driver_exit_code")
        return str(info["status"]).lower() if code is None else f"exit {code}"

    def cancel(self, job: str) -> None:
        self.http(f"{job}/stop", {})


class RayTasks(Library, Ray):
    """Ray at its fastest: with `max_calls=0`, it doesn't start a worker process for each task."""

    name = "ray-tasks"
    skips: tuple[str, ...] = ("ack", "server")  # a task belongs to its client; no server acknowledges it
    client = """
import subprocess, ray
ray.init("127.0.0.1:6379")
@ray.remote(num_gpus=1, max_calls=0)
def task(program): return subprocess.call([program])
refs = []
def submit(script, gpus):
    refs.append(task.options(num_gpus=gpus).remote(script))
    return len(refs) - 1
def sweep(count): assert not any(ray.get([task.remote("true") for _ in range(count)]))
def status(job):
    try: return f"exit {ray.get(refs[int(job)], timeout=0.1)}"
    except ray.exceptions.GetTimeoutError: return "running"
    except ray.exceptions.RayError as error: return type(error).__name__
def cancel(job): ray.cancel(refs[int(job)])
"""
