"""Waiting, and reading the process table."""

import time
from collections.abc import Callable
from pathlib import Path


def until(condition: Callable[[], object], seconds: float, every: float = 0.05) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(every)
    return True


def require(condition: object, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def numbers(path: Path) -> list[int]:
    return [int(word) for word in read(path).split()]


def parents() -> dict[int, int]:
    """Each live process of this PID namespace, with its parent."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        fields = read(stat).rpartition(")")[2].split()
        if fields and fields[0] != "Z":
            found[int(stat.parent.name)] = int(fields[1])
    return found


def tree(root: int) -> list[int]:
    table, pids = parents(), [root]
    for pid in pids:
        pids += [child for child, parent in table.items() if parent == pid]
    return pids


def alive(pid: int) -> bool:
    return pid in parents()
