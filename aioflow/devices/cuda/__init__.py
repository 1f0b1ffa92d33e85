"""The CUDA back end. Importing this package loads nothing; finding a GPU is what imports CuPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aioflow.devices.cuda.discovery import availability, inherited, own_gpu, why_no_own_gpu
from aioflow.runtime import DeviceUnavailable, hooks

if TYPE_CHECKING:
    from aioflow.devices.cuda.device import Gpu

__all__ = ["availability", "find", "opened", "own_gpu", "require", "why_no_own_gpu"]

opened: dict[int, Gpu] = {}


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


def _release_memory() -> None:
    for gpu in list(opened.values()):
        gpu._release_memory()


def _abandon_after_fork() -> None:
    for gpu in opened.values():
        gpu._abandon_after_fork()
    inherited.extend(opened.values())
    opened.clear()


hooks.release_memory.append(_release_memory)
hooks.forked.append(_abandon_after_fork)
