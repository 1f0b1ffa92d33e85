"""Copies between devices. Large ones run on copy streams, so they overlap with compute."""

from __future__ import annotations

from typing import Any

from aioflow.devices import CPU, Device
from aioflow.runtime import KERNEL
from aioflow.tensor.core.dispatch import queue_for
from aioflow.tensor.core.fetch import copy_to, is_small, staged_on_host
from aioflow.tensor.core.spec import spec_of
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.core.tracing import tracer


def move(x: Tensor, device: Device) -> Tensor:
    if x.device is device:
        return x
    if (trace := tracer.get()) is not None:
        spec = spec_of(x._latest_spec().shape, x._spec.dtype, device)
        return trace.call_out("to_device", lambda y: [move(y, device)], [x], (), [spec])[0]
    if device is CPU:
        # Out of the pinned buffer again: that memory is scarce, and a forked child cannot read it.
        return staged_on_host(x, KERNEL).__copy__()
    gpu: Any = device
    # A small copy is over sooner than an event between streams.
    queue = queue_for(device) if is_small(x) else gpu._upload_queue
    if x.device is CPU:
        return copy_to(device, x, KERNEL, "upload", gpu._upload, queue)
    packed = x if x._view is None else x.__copy__()
    return copy_to(device, packed, KERNEL, "peer copy", gpu._copy_from_peer, queue)
