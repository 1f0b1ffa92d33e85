"""What Linux knows of a process. It can say so even when the process is stopped or stuck.

Read directly: psutil has neither the name nor the state of a thread.
"""

import os
import time
from typing import NamedTuple

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_STATES = {"R": "running", "D": "in I/O", "T": "stopped", "t": "stopped", "Z": "dead", "X": "dead"}
_MEMORY_FIELDS = {"resident": b"VmRSS", "peak": b"VmHWM", "swapped": b"VmSwap"}


class Task(NamedTuple):
    """A process or one of its threads, at the moment `clock`."""

    name: str
    state: str
    cpu_seconds: float
    clock: float

    def cores_used_since(self, earlier: "Task | None") -> float | None:
        if earlier is None or self.clock <= earlier.clock:
            return None
        return max(self.cpu_seconds - earlier.cpu_seconds, 0) / (self.clock - earlier.clock)


def process(pid: int) -> Task | None:
    return _task(f"/proc/{pid}")


def threads(pid: int) -> dict[int, Task]:
    try:
        tids = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return {}
    found = {}
    for tid in tids:
        if task := _task(f"/proc/{pid}/task/{tid}"):
            # In nanoseconds, where the kernel keeps it; ticks are too coarse for a short look.
            exact = int((_read(f"/proc/{pid}/task/{tid}/schedstat") or b"0").split()[0])
            found[tid] = task._replace(cpu_seconds=exact / 1e9) if exact else task
    return found


def memory(pid: int | str) -> dict[str, int | None]:
    lines = _read(f"/proc/{pid}/status").split(b"\n")
    status = dict(line.split(b":", 1) for line in lines if b":" in line)
    return {
        name: int(status[field].split()[0]) * 1024 if field in status else None
        for name, field in _MEMORY_FIELDS.items()
    }


def command(pid: int) -> str | None:
    """The command line, with the program's folder left out."""
    words = os.fsdecode(_read(f"/proc/{pid}/cmdline")).rstrip("\0").split("\0")
    return " ".join([os.path.basename(words[0]), *words[1:]]) or None


def _task(folder: str) -> Task | None:
    name, _, rest = _read(f"{folder}/stat").partition(b"(")[2].rpartition(b")")
    fields = rest.split()
    if not fields:
        return None
    state = _STATES.get(fields[0].decode(), "sleeping")
    ticks = int(fields[11]) + int(fields[12])
    return Task(name.decode(errors="replace"), state, ticks * _TICK, time.monotonic())


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # it has just ended
        return b""
