"""Devices by name."""

from __future__ import annotations

import re

from aioflow.devices.cpu import CPU
from aioflow.devices.interface import Device
from aioflow.runtime.errors import DeviceUnavailable
from aioflow.runtime.ledger import hooks, ledger

__all__ = ["CPU", "Device", "auto_fallback_reason", "default_device", "find", "present"]


def find(device: Device | str | None) -> Device:
    """The device called "cpu", "cuda", "cuda:N" or "auto"; for None, the default one."""
    if not ledger.started:
        ledger.start()
    if device is None:
        device = ledger.options.device
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f"a device is a name such as 'cpu', not {type(device).__name__}")
    if device in ("cpu", "auto"):
        return CPU
    if not re.fullmatch(r"cuda(:[0-9]+)?", device):
        raise ValueError(f'unknown device {device!r}; use "cpu", "cuda", "cuda:N" or "auto"')
    raise DeviceUnavailable(f"{device}: this release has no CUDA back end; use 'cpu' or 'auto'")


def present() -> list[Device]:
    """Every device that can be used here."""
    return [CPU]


def default_device() -> Device:
    """Where tensors are made when no device is named: the `device` option, resolved."""
    return find(None)


def auto_fallback_reason() -> str | None:
    """Why the default device is the CPU although "auto" was asked for."""
    ledger.start()
    return "this release has no CUDA back end" if ledger.options.device == "auto" else None


hooks.find_device = find
