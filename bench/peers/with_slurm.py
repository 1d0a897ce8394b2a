"""Slurm, with its delays off."""

import os
import re
from pathlib import Path

from peer import FREEZER, GPUS, Peer
from processes import require, until


class Slurm(Peer):
    """As its high-throughput guide advises for short jobs, with both scheduling delays set to zero."""

    name = folder = "slurm"
    version_command = "sinfo --version"
    rest_s = 1.0
    tuning = (
        "SchedulerType=sched/builtin",
        "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0",
        "SlurmctldDebug=error",
        "SlurmdDebug=error",
    )

    def configure(self) -> None:
        work, lib = self.work, next(self.home.glob("usr/lib/*/slurm-wlm"))
        self.env |= {"SLURM_CONF": f"{work}/slurm.conf", "LD_LIBRARY_PATH": f"{lib}:{lib.parent}"}
        for folder in ("state", "spool", "cgroup/freezer"):
            (work / folder).mkdir(parents=True)
        for index in range(GPUS):
            os.mknod(work / f"gpu{index}", 0o20666, Path(os.devnull).stat().st_rdev)
        tracker = "linuxproc"
        if FREEZER.is_dir():  # Slurm's default tracker, confined to a cgroup of this test's own
            tracker = "cgroup"
            (FREEZER / work.name).mkdir()
            self.run(f"mount --bind {FREEZER / work.name} cgroup/freezer")
        (work / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={work}/cgroup\n")
        (work / "gres.conf").write_text(f"Name=gpu File={work}/gpu[0-{GPUS - 1}]\n")
        (work / "slurm.conf").write_text(
            "\n".join(
                [
                    "ClusterName=peers",
                    "SlurmctldHost=localhost",
                    "SlurmUser=root",
                    f"PluginDir={lib}",
                    f"AuthInfo=socket={work}/munge.sock",
                    f"ProctrackType=proctrack/{tracker}",
                    f"StateSaveLocation={work}/state",
                    f"SlurmdSpoolDir={work}/spool",
                    f"SlurmctldPidFile={work}/slurmctld.pid",
                    f"SlurmdPidFile={work}/slurmd.pid",
                    "SelectType=select/cons_tres",
                    "SelectTypeParameters=CR_CPU",
                    "GresTypes=gpu",
                    "SlurmdParameters=config_overrides",
                    f"NodeName=localhost CPUs={GPUS} Gres=gpu:{GPUS}",
                    "PartitionName=all Nodes=ALL Default=YES",
                    *self.tuning,
                    "",
                ]
            )
        )
        self.run(f"mungekey --create --keyfile {work}/munge.key")

    def daemons(self) -> dict[str, str]:
        files = " ".join(f"--{kind}-file {self.work}/munge.{kind}" for kind in ("key", "pid", "seed"))
        return {
            "munge": f"munged --foreground --num-threads 10 --socket {self.work}/munge.sock {files}",
            "server": "slurmctld -D",
            "agent": f"slurmd -D -d {self.home}/usr/sbin/slurmstepd",
        }

    def ready(self, role: str) -> bool:
        if role == "munge":
            return (self.work / "munge.sock").exists()
        state = self.run("sinfo -h -o %t", check=False)
        return bool(state) if role == "server" else state in ("idle", "mix", "alloc", "comp")

    def submit(self, script: Path, gpus: int) -> str:
        return self.run(f"sbatch --parsable --gres=gpu:{gpus} {script}")

    def sweep(self, count: int) -> None:
        job = self.run(f"sbatch --parsable --gres=gpu:1 --array=1-{count} --wrap true")
        require(until(lambda: not self.run("squeue -h"), 150, 0.25), "the array didn't finish")
        done = self.run(f"squeue -h -r -t COMPLETED -j {job}").splitlines()
        require(len(done) == count, f"{len(done)} of {count} succeeded")

    def status(self, job: str) -> str:
        found = re.search(r"JobState=(\w+).*?ExitCode=(\d+)", self.run(f"scontrol -o show job {job}", check=False))
        if not found:
            return ""
        return f"exit {found[2]}" if found[1] in ("COMPLETED", "FAILED") else found[1].lower()

    def cancel(self, job: str) -> None:
        self.run(f"scancel {job}")
