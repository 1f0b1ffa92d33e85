"""Devices by name."""

from __future__ import annotations

import functools
import re

from aioflow.devices import cuda
from aioflow.devices.cpu import CPU
from aioflow.devices.interface import Device
from aioflow.runtime import (
    DeviceUnavailable,
    get_options,
    has_gpus_to_itself,
    hooks,
    placement_or_alone,
    type_name,
)

__all__ = [
    "CPU",
    "Device",
    "auto_fallback_reason",
    "cuda",
    "cuda_problem",
    "default_device",
    "find",
    "in_use",
    "present",
    "thread_gpu_index",
]


def find(device: Device | str | None) -> Device:
    """The device called "cpu", "cuda", "cuda:N" or "auto"; for None, the default one.

    For a rank of a job, "cuda" and "auto" mean its own GPU.
    """
    options = get_options()
    if device is None:
        device = options.device
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f"a device is a name such as 'cpu', not {type_name(device)}")
    if device == "cpu":
        return CPU
    if device == "auto":
        return CPU if _why_no_own_gpu() else cuda.find(_own_gpu()[0])
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        raise ValueError(f'unknown device {device!r}; use "cpu", "cuda", "cuda:N" or "auto"')
    if match[1] is not None:
        return cuda.find(int(match[1]))
    if cuda.availability().gpus and (problem := _why_no_own_gpu()):
        raise DeviceUnavailable(f"cannot use cuda: {problem}")
    return cuda.find(_own_gpu()[0])


def thread_gpu_index(current: int) -> int:
    """The GPU that a thread means whose current one is `current`.

    Every thread starts on GPU 0, which in a rank of a job may be another rank's.
    """
    return current if current or _why_no_own_gpu() else _own_gpu()[0]


def present() -> list[Device]:
    """Every device that can be used here."""
    return [CPU, *map(cuda.find, range(cuda.availability().gpus))]


def in_use() -> list[Device]:
    """The devices that this process has put to work. Asking initialises nothing."""
    return [CPU, *[gpu for gpu in list(cuda.opened.values()) if gpu._has_context]]


def cuda_problem() -> str | None:
    """Why no GPU can be used, and the fix."""
    return cuda.availability().problem


def default_device() -> Device:
    """Where tensors are made when no device is named: the `device` option, resolved."""
    return find(None)


def auto_fallback_reason() -> str | None:
    """Why the default device is the CPU although "auto" was asked for."""
    get_options()
    return _why_no_own_gpu() if get_options().device == "auto" else None


@functools.cache  # every new tensor may ask
def _own_gpu() -> tuple[int, int]:
    """This rank's index among the ranks that see the same GPUs, and their number."""
    here = placement_or_alone()
    return (0, 1) if has_gpus_to_itself() else (here.local_rank, here.local_size)


def _why_no_own_gpu() -> str | None:
    gpus, problem = cuda.availability()
    if problem is None and (ranks := _own_gpu()[1]) > gpus:
        return (
            f"this machine has {ranks} ranks but {gpus} GPU{'s' * (gpus > 1)}, and NCCL needs one "
            f"for each; run at most {gpus} here"
        )
    return problem


hooks.find_device = find
