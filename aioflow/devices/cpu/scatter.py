"""Scatter-add. `np.add.at` holds the GIL on 1-d arrays, so it is called on a block at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices.interface import Array

_BLOCK_ELEMENTS = 1 << 15
_VECTOR_BLOCK = 1 << 17


def add_at(out: Array, key: tuple[Any, ...], value: Array) -> None:
    if out.ndim == 1:
        key = tuple(item for item in key if item is not Ellipsis)
    rows = key[0]
    if len(key) != 1 or not isinstance(rows, np.ndarray):
        np.add.at(out, key, value)
    elif out.ndim == 1 and (rows.ndim > 1 or rows.size > _VECTOR_BLOCK):
        _add_elements(out, rows, value)
    elif (
        out.ndim > 1
        and rows.dtype.kind != "b"
        and out.size
        and out.flags.c_contiguous
        and rows.size
        and -len(out) <= rows.min() <= rows.max() < len(out)
        and not np.may_share_memory(out, value)
    ):
        _add_rows(out, rows, value)
    else:
        np.add.at(out, key, value)


def _add_elements(out: Array, places: Array, value: Array) -> None:
    if places.dtype.kind == "b":  # no position repeats
        out[places] += value
        return
    places, value = (x.copy() if np.may_share_memory(out, x) else x for x in (places, value))
    # NumPy would read past the end of a vector of values that it should broadcast.
    places, value = places.reshape(-1), np.broadcast_to(value, places.shape).reshape(-1)
    for first in range(0, len(places), _VECTOR_BLOCK):
        part = slice(first, first + _VECTOR_BLOCK)
        np.add.at(out, places[part], value[part])


def _add_rows(out: Array, rows: Array, value: Array) -> None:
    flat, width = out.reshape(-1), out.size // len(out)
    value = np.broadcast_to(value, (*rows.shape, *out.shape[1:])).reshape(-1, width)
    if width > _BLOCK_ELEMENTS:
        for row, added in zip(rows.reshape(-1).tolist(), value, strict=True):
            flat.reshape(-1, width)[row] += added
        return
    # NumPy is several times faster on flat arrays than on rows.
    starts, columns = rows.reshape(-1, 1).astype(np.intp) * width, np.arange(width)
    step = _BLOCK_ELEMENTS // width
    for first in range(0, len(starts), step):
        part = slice(first, first + step)
        np.add.at(flat, (starts[part] + columns).reshape(-1), value[part].reshape(-1))
