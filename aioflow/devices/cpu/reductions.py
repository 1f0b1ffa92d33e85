"""Large reductions, in pieces over the cores.

The pieces depend on the shape alone, so a sum rounds the same way on any number of cores.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from aioflow.devices import interface
from aioflow.devices.cpu.multipass import sum_by_rows
from aioflow.devices.cpu.splitting import axis_to_split, split_axis
from aioflow.devices.interface import Array, Shape
from aioflow.runtime import parallel_for

PIECE_ELEMENTS = 1 << 18
_MOST_PIECES = 64
_SHORTEST_PARTIAL = 16  # fewest elements per partial result, which bounds their memory

Parts = list[tuple[slice, ...]]


def reduce(name: str, x: Array, axes: Shape, **options: Any) -> Array:
    """Reduce on this thread, keeping `axes` with length 1."""
    if name in ("sum", "mean") and not options and (total := sum_by_rows(x, axes)) is not None:
        return total if name == "sum" else np.divide(total, x.size // total.size, total)
    return interface.reduce(name, x, axes, **options)


def reduce_into(name: str, x: Array, axes: Shape, out: Array, options: dict[str, Any]) -> None:
    pieces = min(x.size // PIECE_ELEMENTS, _MOST_PIECES)
    if pieces < 2:
        out[...] = reduce(name, x, axes, **options)
        return
    if len(axes) == x.ndim and x.flags.c_contiguous:
        x, axes, out = x.reshape(-1), (0,), out.reshape(1)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    across = min(pieces, x.size // out.size // _SHORTEST_PARTIAL)
    # Partial results in float16 would overflow or round where NumPy's float32 running sum does not.
    combinable = (
        across > 1
        and np.float16 not in (x.dtype, out.dtype)
        and not (name == "prod" and out.dtype.kind in "fc")  # pieces may give 0 * inf
        and (len(axes) == 1 or "arg" not in name)
    )
    if not combinable and not kept:
        out[...] = reduce(name, x, axes, **options)
        return
    axis = axis_to_split(x.shape, pieces, range(x.ndim) if combinable else kept)
    if axis in axes:
        out[...] = _across_pieces(name, x, axes, split_axis(axis, x.shape[axis], across), options)
        return
    parts = split_axis(axis, x.shape[axis], pieces)

    def piece(index: int) -> None:
        out[parts[index]] = reduce(name, x[parts[index]], axes, **options)

    parallel_for(piece, len(parts))


def _across_pieces(
    name: str, x: Array, axes: Shape, parts: Parts, options: dict[str, Any]
) -> Array:
    """Reduce each piece, then the partial results."""
    count = math.prod(x.shape[axis] for axis in axes)
    sizes = np.array([x[part].size for part in parts]).reshape(-1, *[1] * x.ndim)
    shares = sizes / x.size
    if name == "mean":
        return (_partials("mean", x, axes, parts) * shares).sum(axis=0)
    if name in ("var", "std"):
        means = _partials("mean", x, axes, parts)
        between = abs(means - (means * shares).sum(axis=0)) ** 2
        spread = ((_partials("var", x, axes, parts) + between) * shares).sum(axis=0)
        variance = spread * count / max(count - options["ddof"], 0)
        return variance if name == "var" else np.sqrt(variance)
    partials = _partials(name, x, axes, parts, **options)
    if name not in ("argmax", "argmin"):
        return getattr(partials, name)(axis=0, **options)
    starts = np.array([part[-1].start for part in parts]).reshape(sizes.shape)
    places = partials + starts
    values = np.stack([np.take_along_axis(x, place, axes[0]) for place in places])
    return np.take_along_axis(places, reduce(name, values, (0,)), 0)[0]


def _partials(name: str, x: Array, axes: Shape, parts: Parts, **options: Any) -> Array:
    results: list[Array] = [None] * len(parts)

    def piece(index: int) -> None:
        results[index] = reduce(name, x[parts[index]], axes, **options)

    parallel_for(piece, len(parts))
    return np.stack(results)
