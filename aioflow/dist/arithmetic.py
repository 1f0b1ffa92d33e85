"""What each collective makes of the ranks' arrays: its result's shape and dtype, and its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from aioflow.devices.dtypes import is_half
from aioflow.devices.interface import Array, DType, Shape
from aioflow.dist.call import Call, Signature

UFUNCS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
}
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}  # only torch's
_FLOAT32, _FLOAT64 = map(np.dtype, ("float32", "float64"))


def result_of(call: Call, shape: Shape, dtype: DType) -> tuple[Shape, DType] | None:
    """None if it depends on the other ranks' lengths."""
    if call.is_uneven:
        if not shape:
            raise ValueError(f"{call.alias}: a scalar has no first axis; use all_gather")
        rows = call.expected_rows
        return None if rows is None else ((sum(rows), *shape[1:]), dtype)
    ranks = call.group.size
    if call.name in ("reduce_scatter", "all_to_all") and (not shape or shape[0] % ranks):
        raise ValueError(
            f"{call.alias}: the first axis of shape {shape} does not split evenly over "
            f"{ranks} ranks"
        )
    if call.name == "all_gather":
        shape = (ranks, *shape)
    elif call.name == "reduce_scatter":
        shape = (shape[0] // ranks, *shape[1:])
    if call.reduction == "mean" and dtype.kind in "biu":
        dtype = _FLOAT64
    return shape, dtype


def uneven_result(call: Call) -> tuple[Shape, DType]:
    """The result of an uneven call whose headers have all come."""
    shape, dtype = Signature(*call.header.signature).spec()
    return (sum(_rows_here(call)), *shape[1:]), dtype


def sent_span(call: Call, source: int, to: int) -> slice:
    """The part of the flat input of position `source` that goes to position `to`."""
    rows = call.headers[source].rows[0]  # type: ignore[index]
    return _span(call, 0 if call.name == "all_concat" else sum(rows[:to]), rows[to])


def received_span(call: Call, source: int) -> slice:
    """The part of this rank's flat result that comes from position `source`."""
    rows = _rows_here(call)
    return _span(call, sum(rows[:source]), rows[source])


def _rows_here(call: Call) -> list[int]:
    position = call.position
    return [header.rows[0][position] for header in call.headers]  # type: ignore[index]


def _span(call: Call, first_row: int, rows: int) -> slice:
    width = math.prod(Signature(*call.header.signature).shape[1:])
    return slice(first_row * width, (first_row + rows) * width)


def check_out(call: Call, result: tuple[Shape, DType], out: tuple[Shape, DType]) -> None:
    if result != out:
        raise ValueError(
            f"{call.alias}: the result is {result[0]} {result[1]}, but out is {out[0]} {out[1]}"
        )


def combine(call: Call, inputs: Sequence[Array], out: Array) -> None:
    """Fill flat `out` from the flat input of every rank."""
    if call.name in ("reduce_scatter", "all_to_all"):
        inputs = [each.reshape(call.group.size, -1)[call.position] for each in inputs]
    if call.reduction:
        reduce(call, inputs, out)
    elif call.root is not None:  # a broadcast
        out[...] = inputs[call.root]
    else:
        np.concatenate(inputs, out=out)


def reduce(call: Call, parts: Sequence[Array], out: Array) -> None:
    """Only the first of two or more `parts` may be the same memory as `out`."""
    ufunc = UFUNCS.get(call.reduction) or BITWISE[call.reduction]
    # 16-bit floats are rounded once, and overflow only if the result does.
    total = np.empty(out.shape, _FLOAT32) if is_half(out.dtype) else out
    ufunc(parts[0], parts[1], out=total, dtype=total.dtype)
    for part in parts[2:]:
        ufunc(total, part, out=total)
    if call.reduction == "mean":
        np.divide(total, len(parts), out=total)
    if total is not out:
        out[...] = total
