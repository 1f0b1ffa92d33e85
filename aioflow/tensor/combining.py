"""The public face of the ops that combine whole tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from aioflow.tensor import dispatch, views
from aioflow.tensor.table import OPS
from aioflow.tensor.tensor import Tensor


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The matrix product `x1 @ x2`, with leading axes broadcast."""
    return dispatch.apply(OPS["matmul"], (x1, x2))


def concat(arrays: Iterable[Tensor], /, axis: int | None = 0) -> Tensor:
    """The tensors joined along an existing axis; with `axis=None`, flattened and joined."""
    parts = _at_least_one("concat", arrays)
    if axis is None:
        parts, axis = [views.reshape(part, -1) for part in parts], 0
    return dispatch.apply(OPS["concat"], parts, {"axis": operator.index(axis)})


def stack(arrays: Iterable[Tensor], /, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    parts = _at_least_one("stack", arrays)
    return dispatch.apply(OPS["stack"], parts, {"axis": operator.index(axis)})


def _at_least_one(caller: str, arrays: Iterable[Tensor]) -> list[Any]:
    parts = list(arrays)
    if not parts:
        raise ValueError(f"{caller}: needs at least one tensor")
    return parts
