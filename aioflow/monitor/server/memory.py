"""The memory that tensors hold, by device and by the line that made them, as plain data.

A process that has not loaded the tensors has none, and is not made to import NumPy by being asked.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from aioflow.monitor.protocol import Record
from aioflow.runtime import locate, scheduler, user_frame

if TYPE_CHECKING:
    from aioflow.tensor.core.memory_stats import Holding


def describe(limit: int) -> Record:
    return {"queued": scheduler.held_bytes, "devices": devices(), "holders": _holders()[:limit]}


def devices() -> list[Record]:
    """The live and cached bytes of each device in use."""
    host = {"device": "cpu", "pci_bus_id": None, "live": 0, "cached": 0}
    if "aioflow.tensor" not in sys.modules:
        return [host]
    from aioflow.devices import CPU, in_use
    from aioflow.devices.cpu.memory import cache

    # Each count misses something: the cache, arrays from other libraries; the tensors, memory that
    # an exported array keeps after its tensor has gone.
    in_tensors = sum(each.nbytes for each in _buffers() if each.device is CPU)
    host |= {"live": max(in_tensors, cache.leased_bytes), "cached": cache.cached_bytes}
    return [host, *[_gpu(device) for device in in_use() if device is not CPU]]


def _buffers() -> list[Holding]:
    if "aioflow.tensor" not in sys.modules:
        return []
    from aioflow.tensor import allocated_holdings

    return allocated_holdings()


def _gpu(gpu: Any) -> Record:
    if not gpu._usable:  # it has faulted, and must get no further call
        return {"device": gpu.name, "pci_bus_id": None, "live": None, "cached": None}
    live, cached = gpu._memory()
    return {"device": gpu.name, "pci_bus_id": _pci_bus_id(gpu), "live": live, "cached": cached}


@functools.cache
def _pci_bus_id(gpu: Any) -> str:
    return str(gpu._describe()["pci_bus_id"])


def _holders() -> list[Record]:
    """A record for each device and line, largest first."""
    lines: dict[tuple[int, int], str | None] = {}  # by code and offset, as `locate` is slow
    holders: dict[tuple[str, str | None], Record] = {}
    for buffer in _buffers():
        frame = user_frame(buffer.callsite)
        site = (id(frame[0]), frame[1]) if frame else (0, 0)
        if site not in lines:
            lines[site] = locate(frame)
        device, line = key = buffer.device.name, lines[site]
        if key not in holders:
            holders[key] = {"made_at": line, "device": device, "bytes": 0, "tensors": 0}
        holders[key]["bytes"] += buffer.nbytes
        holders[key]["tensors"] += 1
    return sorted(holders.values(), key=lambda holder: -holder["bytes"])
