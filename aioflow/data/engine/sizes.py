"""The memory that an item holds, by which queues are bounded."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Mapping
from typing import Any

from aioflow.runtime import PLAIN
from aioflow.tensor import Tensor

_DEPTH = 4  # also ends a walk through a structure that contains itself
_FEW = 16
_LARGEST_WALKED = 4096  # children; a larger container is judged by its first ones


def size_of(value: Any, tensors: list[Tensor], depth: int = _DEPTH) -> int:
    """An estimate in bytes. Tensors are not counted but added to `tensors`: sizing one can wait."""
    kind = type(value)
    if isinstance(value, (bytes, str, bytearray)):
        return len(value)
    if kind in PLAIN:
        return 8
    if kind is Tensor:
        tensors.append(value)
        return 0
    try:
        return _size_of_object(value, tensors, depth)
    except Exception:  # a sparse tensor's `nbytes` raises, and so may any `__getattr__`
        return 0


def _size_of_object(value: Any, tensors: list[Tensor], depth: int) -> int:
    kind = type(value)
    if hasattr(kind, "nbytes") and isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if kind is io.BytesIO:
        return 0 if value.closed else len(value.getvalue())
    if hasattr(kind, "getbands"):  # a Pillow image
        return int(value.width * value.height * len(value.getbands()))
    if hasattr(kind, "itertuples"):  # a pandas DataFrame, whose `memory_usage` takes milliseconds
        rows = value.head(_FEW).to_numpy().tolist()
        return size_of(rows, tensors) * len(value) // max(len(rows), 1)
    if hasattr(kind, "estimated_size"):  # a Polars DataFrame or Series
        return int(value.estimated_size())
    if isinstance(value, (list, tuple)):
        children = value
    elif isinstance(value, (set, frozenset, deque)):
        children = list(value)
    elif isinstance(value, dict):
        children = list(value.values())
    else:  # the attributes of another Mapping hold its values too, and reading them runs no code
        children = list(getattr(value, "__dict__", {}).values())
        if not isinstance(value, Mapping):
            children += [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
    if not (depth and children):
        return 0
    first = children[:_LARGEST_WALKED]
    if len(first) > _FEW and {int, float}.issuperset(map(type, first)):  # ten times as fast
        return 8 * len(children)
    return sum([size_of(each, tensors, depth - 1) for each in first]) * len(children) // len(first)
