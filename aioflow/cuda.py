"""Working with CUDA streams and events that are not aioflow's.

By default, aioflow has one CUDA stream each for a GPU's compute, uploads and downloads. Tensors
come from CuPy's pool, and copies use pooled pinned buffers; reset and exit free both. A temporary
that stays on one stream is freed once its last reader is launched, and any other once its readers
complete.
"""

from __future__ import annotations

from typing import Any

from aioflow import devices
from aioflow.runtime import KERNEL, Instruction, get_options, issue, prepare

__all__ = ["device_count", "wait"]


def device_count() -> int:
    """How many GPUs can be used; 0 without CuPy or a driver."""
    return devices.cuda.availability().gpus


def wait(stream_or_event: Any, /) -> Instruction[None]:
    """An instruction that ends once a CuPy or torch event has happened, or once such a stream has
    completed the work that it has now.

    Await it, or put it in the `reads` of other GPU work, which then waits on the device.
    """
    get_options()
    devices.cuda.require("cuda.wait")
    from aioflow.devices.cuda import interop

    gpu, event = interop.as_event(stream_or_event)
    wait = interop.wait_on_running_stream
    new = prepare(KERNEL, "cuda.wait", wait, (event,), (), (), interop.idle_queue(gpu))
    issue(new)
    return Instruction(new)
