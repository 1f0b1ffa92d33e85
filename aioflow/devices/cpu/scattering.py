"""Adding at positions that may repeat."""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices.interface import Array

_BLOCK_ELEMENTS = 1 << 15


def add_at(out: Array, key: tuple[Any, ...], value: Array) -> None:
    rows = key[0]
    whole_rows = len(key) == 1 and isinstance(rows, np.ndarray) and rows.dtype.kind != "b"
    if not (
        whole_rows
        and out.ndim > 1
        and out.size
        and out.flags.c_contiguous
        and rows.size
        and -len(out) <= rows.min() <= rows.max() < len(out)
        and not np.may_share_memory(out, value)
    ):
        np.add.at(out, key, value)
        return
    # NumPy is several times faster on flat arrays than on rows.
    flat, width = out.reshape(-1), out.size // len(out)
    value = np.broadcast_to(value, (*rows.shape, *out.shape[1:])).reshape(-1, width)
    starts, columns = rows.reshape(-1, 1).astype(np.intp) * width, np.arange(width)
    step = max(_BLOCK_ELEMENTS // width, 1)
    for first in range(0, len(starts), step):
        part = slice(first, first + step)
        np.add.at(flat, (starts[part] + columns).reshape(-1), value[part].reshape(-1))
