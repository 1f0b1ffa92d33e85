"""The CUDA back end. Importing this package loads nothing; finding a GPU is what imports CuPy."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from aioflow.runtime import DeviceUnavailable, hooks

if TYPE_CHECKING:
    from aioflow.devices.cuda.device import Gpu

_INSUFFICIENT_DRIVER = 35
_NO_DEVICE = 100
_NO_GPU = "the driver shows no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"

opened: dict[int, Gpu] = {}
_inherited: list[Gpu] = []


class Availability(NamedTuple):
    gpus: int
    problem: str | None = None


def availability() -> Availability:
    """How many GPUs this process can use, or why none."""
    if _inherited:
        return Availability(0, "CUDA does not survive a fork; start child processes with 'spawn'")
    return _probe()


def require(caller: str) -> None:
    """Raise unless some GPU can be used. It touches none of them."""
    if (problem := availability().problem) is not None:
        raise DeviceUnavailable(f"{caller}: cannot use cuda: {problem}")


def find(index: int) -> Gpu:
    gpus, problem = availability()
    if problem is not None:
        raise DeviceUnavailable(f"cannot use cuda:{index}: {problem}")
    if index >= gpus:
        valid = "cuda:0" if gpus == 1 else f"cuda:0 to cuda:{gpus - 1}"
        raise DeviceUnavailable(f"cannot use cuda:{index}: no such index; use {valid}")
    if index not in opened:
        from aioflow.devices.cuda.device import Gpu

        opened.setdefault(index, Gpu(index))
    return opened[index]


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


def _release_memory() -> None:
    for gpu in list(opened.values()):
        gpu._release_memory()


def _abandon_after_fork() -> None:
    for gpu in opened.values():
        gpu._abandon_after_fork()
    _inherited.extend(opened.values())
    opened.clear()


hooks.release_memory.append(_release_memory)
hooks.forked.append(_abandon_after_fork)
