"""What this process may really use: containers and `taskset` give it less than the machine has."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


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
