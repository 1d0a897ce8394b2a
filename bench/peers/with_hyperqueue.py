"""HyperQueue, through `hq` and through its Python wheel."""

import json
import re
import shlex
from pathlib import Path

from peer import GPUS, Library, Peer


class HyperQueue(Peer):
    """The `hq` program, with its journal. No package registry has it: put a copy in FOLDER/hq/bin."""

    name = folder = "hq"
    version_command = "hq --version"

    def daemons(self) -> dict[str, str]:
        return {
            "server": "hq server start --journal journal",
            "agent": f"hq worker start --cpus {GPUS} --resource gpus/nvidia=range(0-{GPUS - 1})",
        }

    def ready(self, role: str) -> bool:
        if role == "server":
            return bool(self.run("hq server info", check=False))
        return "RUNNING" in self.run("hq worker list", check=False)

    def submit(self, script: Path, gpus: int) -> str:
        return self.run(f"hq --output-mode quiet submit --resource gpus/nvidia={gpus} {script}")

    def sweep(self, count: int) -> None:
        self.run(f"hq submit --wait --resource gpus/nvidia=1 --array 1-{count} true")

    def status(self, job: str) -> str:
        for info in json.loads(self.run(f"hq --output-mode json job info {job}", check=False) or "[]"):
            task = info["tasks"][0]
            code = re.search(r"exit code (\d+)", task.get("error", ""))
            return f"exit {code[1]}" if code else "exit 0" if task["state"] == "finished" else str(task["state"])
        return ""

    def cancel(self, job: str) -> None:
        self.run(f"hq job cancel {job}")


class HyperQueuePython(Library):
    """The PyPI wheel: server and worker in one process, no journal, and cores standing in for GPUs."""

    name, folder = "hq-python", "hyperqueue"
    version_command = "python -c 'import hyperqueue.hyperqueue as h; print(h.get_hq_version())'"
    skips = ("ack", "server", "agent", "orphan")
    client = """
from hyperqueue import Client, Job
from hyperqueue.ffi.protocol import ResourceRequest
client = Client("hq")
def send(program, gpus, count):
    job = Job()
    for _ in range(count):
        job.program([program], resources=ResourceRequest(cpus=gpus))
    return client.submit(job)
def submit(script, gpus): return send(script, gpus, 1).id
def sweep(count): assert client.wait_for_jobs([send("true", 1, count)])
"""

    def daemons(self) -> dict[str, str]:
        return {
            "server": "python -c "
            + shlex.quote(
                "import signal; from hyperqueue.cluster import LocalCluster, WorkerConfig; "
                f"cluster = LocalCluster('{self.work}/hq', WorkerConfig(cores={GPUS})); open('up', 'w'); signal.pause()"
            )
        }

    def ready(self, role: str) -> bool:
        return (self.work / "up").exists()
