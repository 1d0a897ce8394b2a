"""Berth, the floor, and the list of all schedulers. To add one, subclass Peer and list the class in PEERS."""

import json
import shutil
from pathlib import Path

from peer import GPUS, Peer
from processes import read
from with_hyperqueue import HyperQueue, HyperQueuePython
from with_ray import RayJobs, RayTasks
from with_slurm import Slurm


class Berth(Peer):
    """A controller and an agent, with the default flags: TLS, and an fsync before every answer and every start."""

    name = folder = "berth"
    version_command = "ctl --version"

    def configure(self) -> None:
        self.env["BERTH_ADDR"] = "127.0.0.1:7070"

    def gpu_flags(self) -> str:
        """The fake NVML finds its GPUs in files beside it."""
        nvml = self.work / "nvml"
        if not nvml.exists():
            for gpu in range(GPUS):
                (nvml / str(gpu)).mkdir(parents=True)
                (nvml / str(gpu) / "name").write_text("Fake A100")
                (nvml / str(gpu) / "uuid").write_text(f"GPU-{self.work.name}-{gpu}")
            (nvml / "count").write_text(str(GPUS))
            shutil.copy(self.home / "libnvidia-ml.so.1", nvml)
        return f"--nvml-lib {nvml}/libnvidia-ml.so.1"

    def daemons(self) -> dict[str, str]:
        agent = f"--token-file controller/join.token --data-dir agent {self.gpu_flags()}"
        return {
            "server": "ctl controller --listen 127.0.0.1:7070 --data-dir controller",
            "agent": f"ctl agent --controller 127.0.0.1:7070 {agent}",
        }

    def ready(self, role: str) -> bool:
        self.env["BERTH_TOKEN"] = read(self.work / "controller/admin.token")
        nodes = self.run("ctl nodes --json", check=False)
        return bool(nodes) if role == "server" else '"ready"' in nodes

    def submit(self, script: Path, gpus: int) -> str:
        return self.run(f"ctl submit --gpus {gpus} -- {script}")

    def sweep(self, count: int) -> None:
        self.run(f"ctl submit --wait --repeat {count} -- true")

    def status(self, job: str) -> str:
        shown = json.loads(self.run(f"ctl show {job} --json", check=False) or "{}")
        return f"exit {shown['exit_code']}" if shown.get("state") in ("succeeded", "failed") else shown.get("state", "")

    def cancel(self, job: str) -> None:
        self.run(f"ctl cancel {job}")


class BerthSimulated(Berth):
    """With no driver to ask, it measures nothing, as the other schedulers don't."""

    name = "berth-simulated"
    skips = ("ack", "server", "agent", "orphan")

    def gpu_flags(self) -> str:
        return f"--simulate-gpus {GPUS}"


class Xargs(Peer):
    """The floor: no server, no record."""

    name = "xargs"
    version_command = "xargs --version"
    skips = ("ack", "server", "agent", "orphan")

    def submit(self, script: Path, gpus: int) -> str:
        return self.run(f"xargs -P{GPUS} -I{{}} sh {{}}", stdin=f"{script}\n")

    def queue(self, scripts: list[Path]) -> None:
        (self.work / "queue").write_text("".join(f"{script}\n" for script in scripts))
        self.spawn("xargs", "xargs -a queue -P1 -I{} sh {}")

    def sweep(self, count: int) -> None:
        self.run(f"xargs -P{GPUS} -n1 true", stdin="job\n" * count)


PEERS: dict[str, type[Peer]] = {
    peer.name: peer for peer in (Xargs, Berth, BerthSimulated, HyperQueue, HyperQueuePython, Slurm, RayTasks, RayJobs)
}
