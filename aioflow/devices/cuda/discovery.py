"""Which GPUs this process can use, and which of them is this rank's own."""

from __future__ import annotations

import functools
from typing import NamedTuple

from aioflow.runtime import has_gpus_to_itself, placement_or_alone

_INSUFFICIENT_DRIVER = 35
_NO_DEVICE = 100
_NO_GPU = "the driver shows no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"

inherited: list[object] = []  # the GPUs that a forked child's parent had opened


class Availability(NamedTuple):
    gpus: int
    problem: str | None = None


def availability() -> Availability:
    """How many GPUs this process can use, or why none."""
    if inherited:
        return Availability(0, "CUDA does not survive a fork; start child processes with 'spawn'")
    return _probe()


@functools.cache  # every new tensor may ask
def own_gpu() -> tuple[int, int]:
    """This rank's index among the ranks that see the same GPUs, and their number."""
    here = placement_or_alone()
    return (0, 1) if has_gpus_to_itself() else (here.local_rank, here.local_size)


def why_no_own_gpu() -> str | None:
    gpus, problem = availability()
    if problem is None and (ranks := own_gpu()[1]) > gpus:
        return (
            f"this machine has {ranks} ranks but {gpus} GPU{'s' * (gpus > 1)}, and NCCL needs one "
            f"for each; run at most {gpus} here"
        )
    return problem


def thread_gpu_index(current: int) -> int:
    """The GPU that a thread means whose current one is `current`.

    Every thread starts on GPU 0, which in a rank of a job may be another rank's.
    """
    return current if current or why_no_own_gpu() else own_gpu()[0]


@functools.cache
def _probe() -> Availability:
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            fix = "install aioflow with the `cuda12` or `cuda13` extra, to match `nvidia-smi`"
            return Availability(0, f"CuPy is not installed; {fix}")
        return Availability(
            0, f"CuPy failed to load ({error}); keep one build that matches your CUDA"
        )
    try:
        gpus: int = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        known = {
            _INSUFFICIENT_DRIVER: "there is no NVIDIA driver, or it is too old for this CuPy; "
            "install or update it, or in a container pass the GPUs through",
            _NO_DEVICE: _NO_GPU,
        }
        other = f"CUDA did not start ({error}); check `nvidia-smi`"
        return Availability(0, known.get(getattr(error, "status", 0), other))
    return Availability(gpus) if gpus else Availability(0, _NO_GPU)
