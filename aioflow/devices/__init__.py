"""Devices by name."""

from __future__ import annotations

import re

from aioflow.devices import cuda
from aioflow.devices.cpu import CPU
from aioflow.devices.interface import Device
from aioflow.runtime import (
    DeviceUnavailable,
    get_options,
    hooks,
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
        return CPU if cuda.why_no_own_gpu() else cuda.find(cuda.own_gpu()[0])
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        raise ValueError(f'unknown device {device!r}; use "cpu", "cuda", "cuda:N" or "auto"')
    if match[1] is not None:
        return cuda.find(int(match[1]))
    if cuda.availability().gpus and (problem := cuda.why_no_own_gpu()):
        raise DeviceUnavailable(f"cannot use cuda: {problem}")
    return cuda.find(cuda.own_gpu()[0])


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
    return cuda.why_no_own_gpu() if get_options().device == "auto" else None


hooks.find_device = find
