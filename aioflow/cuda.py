"""Working with CUDA streams and events that are not aioflow's."""

from __future__ import annotations

from typing import Any

from aioflow import devices
from aioflow.runtime import origin
from aioflow.runtime.instruction import Instruction, build
from aioflow.runtime.issuing import issue
from aioflow.runtime.ledger import ledger
from aioflow.runtime.states import KERNEL

__all__ = ["device_count", "wait"]


def device_count() -> int:
    """How many GPUs can be used; 0 without CuPy or a driver."""
    return devices.cuda.census().gpus


def wait(stream_or_event: Any, /) -> Instruction[None]:
    """An instruction that ends once a CuPy or torch event has happened, or once such a stream has
    completed the work that it has now.

    Await it, or put it in the `reads` of other GPU work, which then waits on the device.
    """
    ledger.start()
    devices.cuda.require("cuda.wait")
    from aioflow.devices.cuda import foreign

    gpu, event = foreign.as_event(stream_or_event)
    lane, where = foreign.idle_lane(gpu), origin.capture()
    new = build(KERNEL, "cuda.wait", foreign.wait_on_running_stream, (event,), (), (), lane, where)
    issue(new)
    return new
