"""What every scheduler must be able to do for the trials."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path

from processes import read, require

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
