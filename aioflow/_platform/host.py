"""What this process may really use: containers and `taskset` give it less than the machine has."""

import contextlib
import ctypes
import math
import os
import resource
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Python has no wrapper for it
_SCHED_ATTR = struct.Struct("IIQiIQQQ")
_LONG_SLICE_NANOSECONDS = 20_000_000
_PIDFD_OPEN = 434  # on every current architecture
_syscall = ctypes.CDLL(None).syscall


class SharedMapping(NamedTuple):
    start: int
    end: int
    path: str
    offset: int


def shared_mappings() -> list[SharedMapping]:
    """The addresses that show a file which can still be opened. An `mmap` does not know its path.

    Copy-on-write mappings are left out, since they may differ from their files.
    """
    found = []
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, access, offset, _, _, *name = line.rstrip(b"\n").split(maxsplit=5)
            # The kernel adds " (deleted)" to the name of a file that was removed or replaced.
            if access.endswith(b"s") and name and os.path.isfile(name[0]):
                start, end = (int(each, 16) for each in span.split(b"-"))
                found.append(SharedMapping(start, end, os.fsdecode(name[0]), int(offset, 16)))
    return found


def usable_cores() -> int:
    """The cores that both the affinity mask and the cgroup's CPU quota allow."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def usable_memory() -> int:
    """The least of physical memory, the cgroup's limit and the process's own limits, in bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def peak_host_memory() -> int:
    """In bytes. Linux's `ru_maxrss` survives exec, so it can be the peak of whatever started us."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def gpu_count() -> int:
    """The NVIDIA GPUs that the kernel driver lists; asking CUDA would initialise it."""
    try:
        return len(os.listdir("/proc/driver/nvidia/gpus"))
    except OSError:
        return 0


def name_this_thread(name: str) -> None:
    """Show `name` in `top -H` and debuggers, where the system allows it."""
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as comm:
        comm.write(name.encode("ascii", "replace")[:15])


def give_way_to_waking_threads() -> None:
    """Let an event loop whose timer is due take this thread's core at once, not at the next tick.

    Linux 6.12 and later do that for the thread with the shorter time slice, so this one asks for a
    long one. Its priority and its share of the CPU stay as they are. Older kernels ignore it.
    """
    call = _SCHED_SETATTR.get(os.uname().machine) if sys.platform == "linux" else None
    if call is not None and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        fields = _SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, _LONG_SLICE_NANOSECONDS, 0, 0
        _syscall(ctypes.c_long(call), ctypes.c_long(0), _SCHED_ATTR.pack(*fields), ctypes.c_long(0))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Our cgroup and those above it, in both the unified and the per-controller layout."""
    try:
        lines = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield _CGROUP_ROOT / controllers / folder


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup file; none if it is missing or says "no limit"."""
    try:
        words = file.read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def watch_process(pid: int) -> int | None:
    """A descriptor that becomes readable when it ends. Conda's Python has no `os.pidfd_open`."""
    if sys.platform != "linux":
        return None
    descriptor: int = _syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))
    return descriptor if descriptor >= 0 else None
