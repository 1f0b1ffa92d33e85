"""From what a batched function returned to one finished result for each item."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow.runtime import (
    AioflowError,
    Callsite,
    Instruction,
    Stream,
    locate,
    submit,
    type_name,
)
from aioflow.serving.core.calls import copy_array, foreign_array_types, tensors_in
from aioflow.tensor import Tensor

_COPIED_ON_LOOP = 1 << 20  # bytes
_USE_STREAMING = "To give each caller a value at every step, use @af.streaming"


class BatchError(AioflowError, ValueError):
    """A batched function did not return one result for each item."""


class Yielded(list[Any]):
    """The values that a generator yielded, marked so that `looks_like_steps` can tell."""


def captured(returned: Any) -> Any:
    """Inside the batch's call: exhaust a generator, so that its work and its errors happen there,
    and copy another library's array, which the next batch may overwrite."""
    if isinstance(returned, foreign_array_types()):
        return copy_array(returned)
    return Yielded(returned) if hasattr(returned, "__next__") else returned


def looks_like_steps(returned: Any, size: int) -> bool:
    """Whether a generator gave lists with a value for each item, as the steps of a stream would."""
    if not isinstance(returned, Yielded) or not returned:
        return False
    return all(isinstance(each, list) and len(each) == size for each in returned)


def warn_of_steps(name: str, origin: Callsite) -> None:
    file, _, line = (locate(origin) or "<unknown>:0").rpartition(":")
    message = f"{name} yields lists as long as its batch, and each goes whole to one caller"
    warnings.warn_explicit(f"{message}. {_USE_STREAMING}", RuntimeWarning, file, int(line))


async def finished(stream: Stream | None, returned: Any) -> Any:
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


def split(name: str, returned: Any, size: int) -> list[Any]:
    if type(returned) is list and len(returned) == size:
        return returned
    wanted = f"it must return a list or an array with one for each of its {size} item(s), in order"
    unordered = isinstance(returned, (str, bytes, Mapping, Set))
    if unordered or not isinstance(returned, Iterable) or getattr(returned, "ndim", 1) == 0:
        kind = "None" if returned is None else f"one {type_name(returned)}"
        raise BatchError(f"{name} returned {kind} instead of results; {wanted}")
    results = list(returned)
    if len(results) != size:
        hint = f". {_USE_STREAMING}" if looks_like_steps(returned, size) else ""
        raise BatchError(f"{name} returned {len(results)} result(s); {wanted}{hint}")
    return results


def _rows(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Copy each row. Views would keep the batch alive, and change if its buffer is reused."""
    return [row.copy() for row in array]
