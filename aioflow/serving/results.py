"""From what a batched function returned to one finished result for each item."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow.runtime import PLAIN, AioflowError, Instruction, Stream, submit, type_name
from aioflow.tensor import Tensor

_DEEPEST = 3  # containers that are searched for tensors, as in a list of dicts of tuples
_COPIED_ON_LOOP = 1 << 20  # bytes
_CONTAINERS = (list, tuple, dict)


class BatchError(AioflowError, ValueError):
    """A batched function did not return one result for each item."""


async def finished(returned: Any, stream: Stream | None) -> Any:
    """Wait for the work that `returned` stands for, so that its failure is the batch's own."""
    if isinstance(returned, Instruction):
        returned = await returned
    if isinstance(returned, Tensor):
        returned = await returned  # one transfer, rather than one for each caller
    if isinstance(returned, np.ndarray) and returned.ndim > 1:
        if returned.nbytes > _COPIED_ON_LOOP:
            return await submit(_rows, returned, stream=stream, name="split a batch")
        return _rows(returned)
    for tensor in tensors_in(returned):
        await tensor.ready()
    return returned


def tensors_in(value: Any, depth: int = _DEEPEST) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not depth or not isinstance(value, _CONTAINERS):
        return []
    parts = value.values() if isinstance(value, dict) else value
    if PLAIN.issuperset(map(type, parts)):
        return []
    return [tensor for part in parts for tensor in tensors_in(part, depth - 1)]


def split(name: str, returned: Any, size: int) -> list[Any]:
    wanted = f"it must return a list or an array with one for each of its {size} item(s), in order"
    unordered = isinstance(returned, (str, bytes, Mapping, Set))
    if unordered or not isinstance(returned, Iterable) or getattr(returned, "ndim", 1) == 0:
        kind = "None" if returned is None else f"one {type_name(returned)}"
        raise BatchError(f"{name} returned {kind} instead of results; {wanted}")
    results = list(returned)
    if len(results) != size:
        raise BatchError(f"{name} returned {len(results)} result(s); {wanted}")
    return results


def _rows(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Views would keep the whole batch alive, and change if the function reuses its buffer."""
    return [row.copy() for row in array]
