"""Copies between devices. Large ones run on copy streams, so they overlap with compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.runtime import origin
from aioflow.runtime.context import enclosing_instruction
from aioflow.runtime.instruction import build
from aioflow.runtime.issuing import issue
from aioflow.runtime.lane import Lane
from aioflow.runtime.resource import HEAVY_BYTES
from aioflow.runtime.states import KERNEL, RUNNING
from aioflow.tensor import dispatch
from aioflow.tensor.spec import spec_of
from aioflow.tensor.storage import Buffer, Source, new_buffer
from aioflow.tensor.tensor import Tensor
from aioflow.tensor.tracing import tracer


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
    lane = dispatch.lane_for(device) if _is_small(x) else gpu._upload_lane
    if x.device is CPU:
        return _copy(KERNEL, "upload", gpu._upload, x, device, lane)
    packed = x if x._view is None else x.__copy__()
    return _copy(KERNEL, "peer copy", gpu._copy_from_peer, packed, device, lane)


def staged_on_host(x: Tensor, kind: int) -> Tensor:
    """A GPU's tensor, downloaded to a pinned buffer."""
    gpu: Any = x.device
    lane, writer = gpu._download_lane, x._buffer.writer
    # Straight behind its producer, a small download saves a round trip through the host.
    if writer is not None and _is_small(x) and enclosing_instruction() is None:
        unqueued = writer._lane.new_launcher is gpu._new_launcher and writer._state < RUNNING
        lane = writer._lane if unqueued else lane
    return _copy(kind, "download", gpu._download, x, CPU, lane)


def _is_small(x: Tensor) -> bool:
    return 0 <= x._latest_spec().nbytes < HEAVY_BYTES


def _copy(
    kind: int, name: str, transfer: Callable[[Array], Array], x: Tensor, device: Device, lane: Lane
) -> Tensor:
    spec = x._latest_spec()
    result = new_buffer(spec_of(spec.shape, spec.dtype, device))
    result.shared = device is CPU  # so that no op takes the pinned buffer for its result
    tensor = Tensor._on(result)
    arguments = transfer, x._view or x._buffer, result
    where = origin.capture_outside(2)
    issue(build(kind, name, _transfer, arguments, (x._buffer,), (result,), lane, where))
    return tensor


def _transfer(transfer: Callable[[Array], Array], source: Source, result: Buffer) -> None:
    result.fill(transfer(source.array))
