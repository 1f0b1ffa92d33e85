"""The most GPU memory that this process's pools have held.

A pool shrinks only when it is told to release its cache. So sampling just before each release and
once at the end finds the peak, with no sampling thread.
"""

from aioflow.devices import cuda
from aioflow.runtime import hooks

_peaks: dict[str, int] = {}  # by device


def watch() -> None:
    hooks.release_memory.insert(0, _sample)


def peak() -> int | None:
    """In bytes, summed over the GPUs; None if the process has used none."""
    _sample()
    return sum(_peaks.values()) if _peaks else None


def _sample() -> None:
    for gpu in list(cuda.opened.values()):
        if gpu._usable:
            _peaks[gpu.name] = max(_peaks.get(gpu.name, 0), sum(gpu._memory()))
