"""A tensor as text. `repr` never waits for pending work, and nothing here blocks an event loop."""

from __future__ import annotations

import contextlib

import numpy as np

from aioflow._platform import running_loop
from aioflow.devices import CPU
from aioflow.devices.interface import Array
from aioflow.runtime import AioflowError, current_worker, holding_lock, is_shutting_down
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.core.tracing import tracer

_MOST_DOWNLOADED = 4 << 20  # bytes


def describe(tensor: Tensor) -> str:
    try:
        spec = tensor._latest_spec()
    except (IndexError, ValueError) as error:  # a view that its data turned out not to allow
        return f"Tensor(<invalid view: {error}>)"
    content = _content(tensor)
    if not isinstance(content, str):
        content = np.array2string(content, separator=", ", prefix="Tensor(")
    shape = "?" if spec.shape is None else spec.shape
    dtype = "?" if spec.dtype is None else spec.dtype
    return f"Tensor({content}, shape={shape}, dtype={dtype}, device={spec.device.name!r})"


def show(tensor: Tensor) -> str:
    """What `print` gives for a NumPy array; where that would mean blocking a loop, the `repr`."""
    content = tensor.numpy() if _may_block() else _content(tensor)
    return describe(tensor) if isinstance(content, str) else str(content)


def _content(tensor: Tensor) -> Array | str:
    """The value if it is at hand, or else why not."""
    buffer = tensor._buffer
    if buffer.writer is not None or (buffer.array is None and buffer.failure is None):
        return "<pending>"
    if buffer.failure is not None:
        return "<cancelled>" if buffer.failure.is_cancellation else "<failed>"
    if tensor.device is CPU:
        return (tensor._view or buffer).array
    if buffer.array.nbytes <= _MOST_DOWNLOADED and _may_block():
        with contextlib.suppress(AioflowError):  # a lost GPU, or a forked child
            return tensor.numpy()
    return "<on the device>"


def _may_block() -> bool:
    return (
        running_loop() is None
        and current_worker() is None
        and tracer.get() is None
        and not (is_shutting_down() or holding_lock())
    )
