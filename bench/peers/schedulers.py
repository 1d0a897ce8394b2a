"""How to start and drive each scheduler. To add one, subclass Peer and list the class in PEERS."""

import json
import os
import re
import shlex
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

from processes import read, require, tree, until

GPUS = 8
FREEZER = Path("/sys/fs/cgroup/freezer")


class Peer:
    """One scheduler. Commands run in `work`, with `home/bin` and `home/usr/bin` first on PATH."""

    name = ""
    folder = ""  # inside the install folder
    version_command = ""
    rest_s = 0.2  # how long the cluster idles, at least, before each submit-to-start sample
    skips: tuple[str, ...] = ()  # tests that don't apply

    def __init__(self, home: Path, work: Path, test: str) -> None:
        self.home, self.work, self.test = home, work, test
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        path = [str(home / part) for part in ("bin", "usr/bin", "usr/sbin")] + [os.environ["PATH"]]
        self.env = {"PATH": ":".join(path), "HOME": str(work), "TMPDIR": str(work), "USER": "root"}
        self.env |= {f"XDG_{kind}": str(work) for kind in ("CONFIG_HOME", "DATA_HOME", "RUNTIME_DIR")}

    # What an adapter provides.

    def configure(self) -> None:
        """Writes configuration files and fills in `env`."""

    def daemons(self) -> dict[str, str]:
        """Role -> foreground command, in starting order. The faults kill "server" and "agent"."""
        return {}

    def ready(self, role: str) -> bool:
        return True

    def submit(self, script: Path, gpus: int) -> str:
        """Returns the job's id once the scheduler has acknowledged it."""
        raise NotImplementedError

    def sweep(self, count: int) -> None:
        """Runs `count` one-GPU `true` jobs. Returns when all have succeeded, else raises."""
        raise NotImplementedError

    def status(self, job: str) -> str:
        """Gives "exit N", "" for an unknown job, or the scheduler's own word for the state."""
        raise NotImplementedError

    def cancel(self, job: str) -> None:
        raise NotImplementedError

    # What an adapter may use or override.

    def run(self, command: str, check: bool = True, stdin: str = "") -> str:
        done = subprocess.run(
            shlex.split(command),
            cwd=self.work,
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=150,
            check=False,
        )
        require(not check or done.returncode == 0, f"{command[:80]}: {(done.stderr or done.stdout)[-300:]}")
        return done.stdout.strip()

    def spawn(self, role: str, command: str) -> None:
        with (self.work / f"{role}.log").open("ab") as log:
            self.running[role] = subprocess.Popen(
                shlex.split(command),
                cwd=self.work,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def start(self) -> None:
        """Starts each daemon that isn't running, and again if it exits, as a service manager would."""
        for role, command in self.daemons().items():
            deadline = time.monotonic() + 150
            while True:
                if role not in self.running or self.running[role].poll() is not None:
                    self.spawn(role, command)
                time.sleep(0.2)
                if self.ready(role):
                    break
                require(time.monotonic() < deadline, f"{role} didn't start: {read(self.work / f'{role}.log')[-400:]}")

    def victims(self, role: str) -> list[int]:
        return [self.running[role].pid]

    def queue(self, scripts: list[Path]) -> None:
        for script in scripts:
            self.submit(script, GPUS)


class Berth(Peer):
    """A controller and an agent, with the default flags: TLS, and an fsync before every answer and every start."""

    name = folder = "berth"
    version_command = "ctl --version"

    def configure(self) -> None:
        self.env["BERTH_ADDR"] = "127.0.0.1:7070"

    def daemons(self) -> dict[str, str]:
        agent = f"--token-file controller/join.token --data-dir agent --simulate-gpus {GPUS}"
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


class Library(Peer):
    """A scheduler used through its Python API, from a client that is already connected.

    `client` defines submit, sweep, status and cancel; they are called over a pipe.
    """

    client = ""
    pipe: subprocess.Popen[str] | None = None
    LOOP = """
import json, sys
print("\\n=null", flush=True)
for line in sys.stdin:
    name, *args = json.loads(line)
    print("\\n=" + json.dumps(globals()[name](*args)), flush=True)
"""

    def start(self) -> None:
        super().start()
        if self.pipe is None and self.test != "idle":
            with (self.work / "client.log").open("ab") as log:
                self.pipe = subprocess.Popen(
                    ["python", "-c", self.client + self.LOOP],
                    cwd=self.work,
                    env=self.env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
            self.answer()

    def answer(self) -> str:
        assert self.pipe and self.pipe.stdout
        for line in self.pipe.stdout:
            if line.startswith("="):
                return str(json.loads(line[1:]))
        raise RuntimeError(f"the client died: {read(self.work / 'client.log')[-400:]}")

    def call(self, *message: object) -> str:
        assert self.pipe and self.pipe.stdin
        print(json.dumps(message), file=self.pipe.stdin, flush=True)
        return self.answer()

    def submit(self, script: Path, gpus: int) -> str:
        return self.call("submit", str(script), gpus)

    def sweep(self, count: int) -> None:
        self.call("sweep", count)

    def status(self, job: str) -> str:
        return self.call("status", job)

    def cancel(self, job: str) -> None:
        self.call("cancel", job)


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
    peer.name: peer for peer in (Xargs, Berth, HyperQueue, HyperQueuePython, Slurm, RayTasks, RayJobs)
}
