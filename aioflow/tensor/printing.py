"""A tensor's `repr`, which never waits."""

from __future__ import annotations

import numpy as np

from aioflow.devices import CPU
from aioflow.tensor.tensor import Tensor


def describe(tensor: Tensor) -> str:
    try:
        buffer, spec = tensor._buffer, tensor._latest_spec()
    except (IndexError, ValueError) as error:  # a view that its data turned out not to allow
        return f"Tensor(<invalid view: {error}>)"
    if buffer.writer is not None or (buffer.array is None and buffer.failure is None):
        content = "<pending>"
    elif buffer.failure is not None:
        content = "<cancelled>" if buffer.failure.is_cancellation else "<failed>"
    elif spec.device is not CPU:
        content = "<on the device>"
    else:
        array = (tensor._view or buffer).array
        content = np.array2string(array, separator=", ", prefix="Tensor(")
    shape = "?" if spec.shape is None else spec.shape
    dtype = "?" if spec.dtype is None else spec.dtype
    return f"Tensor({content}, shape={shape}, dtype={dtype}, device={spec.device.name!r})"
