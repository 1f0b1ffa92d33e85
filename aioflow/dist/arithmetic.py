"""What each collective makes of the ranks' arrays: its result's shape and dtype, and its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aioflow.devices.dtypes import is_half
from aioflow.devices.interface import Array, DType, Shape
from aioflow.dist.call import Call

UFUNCS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
}
_FLOAT32, _FLOAT64 = map(np.dtype, ("float32", "float64"))


def result_of(call: Call, shape: Shape, dtype: DType) -> tuple[Shape, DType]:
    ranks = call.group.size
    if call.name in ("reduce_scatter", "all_to_all") and (not shape or shape[0] % ranks):
        raise ValueError(
            f"{call.name}: the first axis of shape {shape} does not split evenly over {ranks} ranks"
        )
    if call.name == "all_gather":
        shape = (ranks, *shape)
    elif call.name == "reduce_scatter":
        shape = (shape[0] // ranks, *shape[1:])
    if call.reduction == "mean" and dtype.kind in "biu":
        dtype = _FLOAT64
    return shape, dtype


def check_out(call: Call, result: tuple[Shape, DType], out: tuple[Shape, DType]) -> None:
    if result != out:
        raise ValueError(
            f"{call.name}: the result is {result[0]} {result[1]}, but out is {out[0]} {out[1]}"
        )


def combine(call: Call, inputs: Sequence[Array], out: Array) -> None:
    """Fill flat `out` from the flat input of every rank."""
    if call.name in ("reduce_scatter", "all_to_all"):
        inputs = [each.reshape(call.group.size, -1)[call.position] for each in inputs]
    if call.reduction:
        reduce(call, inputs, out)
    elif call.name == "broadcast":
        out[...] = inputs[call.root]
    else:
        np.concatenate(inputs, out=out)


def reduce(call: Call, parts: Sequence[Array], out: Array) -> None:
    """Only the first of two or more `parts` may be the same memory as `out`."""
    ufunc = UFUNCS[call.reduction]
    # 16-bit floats are rounded once, and overflow only if the result does.
    total = np.empty(out.shape, _FLOAT32) if is_half(out.dtype) else out
    ufunc(parts[0], parts[1], out=total, dtype=total.dtype)
    for part in parts[2:]:
        ufunc(total, part, out=total)
    if call.reduction == "mean":
        np.divide(total, len(parts), out=total)
    if total is not out:
        out[...] = total
