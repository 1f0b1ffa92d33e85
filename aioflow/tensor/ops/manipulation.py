"""Copies of tensors' elements, joined or in another arrangement."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from aioflow.devices import Device
from aioflow.devices.interface import Array, Shape, assign
from aioflow.tensor.core import checks, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.shapes import blaming
from aioflow.tensor.core.table import OPS, routine, same_dtype
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import as_tensor, as_tensors, call
from aioflow.tensor.ops import views

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
Pairs = tuple[tuple[Any, Any], ...]


def concat(arrays: Iterable[Tensor], /, axis: int | None = 0) -> Tensor:
    """The tensors joined along an existing axis; with `axis=None`, flattened and joined."""
    parts = _at_least_one("concat", arrays)
    if axis is None:
        parts, axis = tuple(views.reshape(part, -1) for part in parts), 0
    return apply(OPS["concat"], parts, {"axis": operator.index(axis)})


def stack(arrays: Iterable[Tensor], /, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    parts = _at_least_one("stack", arrays)
    return apply(OPS["stack"], parts, {"axis": operator.index(axis)})


def roll(x: Tensor, /, shift: shapes.ShapeLike, axis: shapes.ShapeLike | None = None) -> Tensor:
    """`x` shifted along axes, wrapping around; with no axis, as if it were flattened."""
    steps, axes = checks.whole_numbers("roll", "shift", shift), checks.optional_axes("roll", axis)
    if axes is None:
        return call(_ROLL, x, moves=None, flat_shift=sum(steps))
    if len(steps) != len(axes) and 1 not in (len(steps), len(axes)):
        raise ValueError(f"roll: {len(steps)} shifts do not match {len(axes)} axes")
    moves = tuple(
        itertools.product(axes, steps) if len(steps) != len(axes) else zip(axes, steps, strict=True)
    )
    return call(_ROLL, x, moves=moves, flat_shift=0)


def tile(x: Tensor, repetitions: shapes.ShapeLike, /) -> Tensor:
    """Copies of `x` side by side, this many along each of the last axes."""
    return call(_TILE, x, counts=checks.checked("tile", repetitions))


def repeat(x: Tensor, /, repeats: Any, axis: int | None = None) -> Tensor:
    """Each entry along `axis` repeated; with no axis, of `x` flattened.

    `repeats` is one count, or one for each entry. If it is a tensor, the shape depends on data.
    """
    x = as_tensor("repeat", x)
    if axis is None:
        x, axis = views.reshape(x, -1), 0
    axis = checks.whole_number("repeat", "axis", axis)
    if isinstance(repeats, Tensor):
        return call(_REPEAT_EACH, x, repeats, axis=axis, total=None)
    counts = checks.whole_numbers("repeat", "repeats", repeats)
    if min(counts, default=0) < 0:
        raise ValueError(f"repeat: cannot repeat {min(counts)} times")
    if len(counts) == 1:
        return call(_REPEAT, x, axis=axis, count=counts[0])
    return call(_REPEAT_EACH, x, np.array(counts, np.int64), axis=axis, total=sum(counts))


def pad(
    x: Tensor, /, pad_width: Any, mode: PadMode = "constant", *, constant_values: Any = 0
) -> Tensor:
    """`x` with a border, as NumPy's `pad`.

    `pad_width` and `constant_values` are each a number, a `(before, after)` pair, or a pair for
    each axis.
    """
    x = as_tensor("pad", x)
    checks.check_choice("pad", "mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    widths, values = _pairs("pad_width", pad_width), _pairs("constant_values", constant_values)
    if min(checks.whole_numbers("pad", "pad_width", sum(widths, ())), default=0) < 0:
        raise ValueError(f"pad: pad_width {pad_width!r} has a negative width")
    if x._spec.dtype is not None:
        with blaming("pad"):
            np.array(values, x.dtype)  # refused now if they do not fit
    return call(_PAD, x, widths=widths, mode=mode, values=values)


def tril(x: Tensor, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above its `k`th diagonal."""
    return call(_TRIL, x, k=checks.whole_number("tril", "k", k))


def triu(x: Tensor, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below its `k`th diagonal."""
    return call(_TRIU, x, k=checks.whole_number("triu", "k", k))


def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """The coordinates of the grid that the vectors span. "xy" swaps the first two axes."""
    checks.check_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        views.reshape(x, [-1 if each == axis else 1 for each in range(len(axes))])
        for x, axis in zip(as_tensors("meshgrid", arrays), axes, strict=True)
    ]
    return tuple(grid.__copy__() for grid in views.broadcast_arrays(*lines))


def roll_into(device: Device, out: Array, x: Array, shifts: list[int]) -> None:
    """With one shift for each axis."""
    if not out.size:
        return
    halves = [
        [np.s_[:-cut, cut:], np.s_[-cut:, :cut]] if (cut := shift % length) else [np.s_[:, :]]
        for shift, length in zip(shifts, x.shape, strict=True)
    ]
    for corner in itertools.product(*halves):
        source, target = ((*[pair[side] for pair in corner], ...) for side in (0, 1))
        device._map(assign, (x[source],), out[target])


def _at_least_one(caller: str, arrays: Iterable[Tensor]) -> tuple[Any, ...]:
    parts = tuple(arrays)
    if not parts:
        raise ValueError(f"{caller}: needs at least one tensor")
    return parts


def _rolled_shape(shape: Shape, *, moves: Pairs | None, flat_shift: int) -> Shape:
    for axis, _ in moves or ():
        shapes.one_axis(axis, len(shape))
    return shape


def _roll(device: Device, out: Array, x: Array, *, moves: Pairs | None, flat_shift: int) -> None:
    if moves is None:
        roll_into(device, out.reshape(-1), x.reshape(-1), [flat_shift])
        return
    shifts = [0] * x.ndim
    for axis, shift in moves:
        shifts[axis] += shift
    roll_into(device, out, x, shifts)


def _aligned(counts: Shape, shape: Shape) -> list[tuple[int, int]]:
    return list(itertools.zip_longest(counts[::-1], shape[::-1], fillvalue=1))[::-1]


def _tiled_shape(shape: Shape, *, counts: Shape) -> Shape:
    return tuple(count * length for count, length in _aligned(counts, shape))


def _tile(device: Device, out: Array, x: Array, *, counts: Shape) -> None:
    pairs = _aligned(counts, x.shape)
    one = x.reshape([each for _, length in pairs for each in (1, length)])
    device._map(assign, (one,), out.reshape(sum(pairs, ())))


def _repeated_shape(shape: Shape, *, axis: int, count: int) -> Shape:
    return shapes.with_length(shape, axis, shape[shapes.one_axis(axis, len(shape))] * count)


def _repeat(device: Device, out: Array, x: Array, *, axis: int, count: int) -> None:
    before, after = x.shape[: axis % x.ndim + 1], x.shape[axis % x.ndim + 1 :]
    device._map(assign, (x.reshape(*before, 1, *after),), out.reshape(*before, count, *after))


def _each_repeated_shape(
    shape: Shape, counts: Shape, *, axis: int, total: int | None
) -> Shape | shapes.Unknown:
    if counts not in ((), (1,), (shape[shapes.one_axis(axis, len(shape))],)):
        raise ValueError(f"counts of shape {counts} do not match axis {axis} of shape {shape}")
    return shapes.Unknown(len(shape)) if total is None else shapes.with_length(shape, axis, total)


def _each_repeated_dtype(x: Array, counts: Array, **_: Any) -> Any:
    if counts.dtype.kind not in "biu":
        raise TypeError
    return x.dtype


def _repeat_each(xp: Any, x: Array, counts: Array, *, axis: int, total: int | None) -> Array:
    counts = xp.broadcast_to(counts.astype(np.int64), (x.shape[axis],))
    if total is None:
        if (counts < 0).any():
            raise ValueError(f"repeat: cannot repeat {int(counts.min())} times")
        total = int(counts.sum())
    ends = counts.cumsum(axis=0) if counts.size else counts
    return x.take(xp.searchsorted(ends, xp.arange(total), side="right"), axis)


def _pairs(what: str, given: Any) -> Pairs:
    try:
        array = np.array(given, ndmin=2)
        if array.dtype.kind in "biufc":
            return tuple(map(tuple, np.broadcast_to(array, (len(array), 2)).tolist()))
    except ValueError:
        pass
    raise ValueError(f"pad: {what} must be a number, a pair or a pair for each axis, not {given!r}")


def _for_each_axis(pairs: Pairs, ndim: int) -> Pairs:
    if len(pairs) not in (1, ndim):
        raise ValueError(f"{len(pairs)} pairs do not match {ndim} dimension(s)")
    return pairs * ndim if len(pairs) == 1 else pairs


def _padded_shape(shape: Shape, *, widths: Pairs, mode: str, values: Pairs) -> Shape:
    _for_each_axis(values, len(shape))
    sides = list(zip(shape, _for_each_axis(widths, len(shape)), strict=True))
    if mode != "constant" and any(any(pair) and not length for length, pair in sides):
        raise ValueError(f"mode {mode!r} cannot extend an empty axis of shape {shape}")
    return tuple(length + sum(pair) for length, pair in sides)


def _pad(device: Device, out: Array, x: Array, *, widths: Pairs, mode: str, values: Pairs) -> None:
    widths = _for_each_axis(widths, x.ndim)
    if mode != "constant" and x.size and x.ndim:
        out[...] = device._xp.pad(x, widths, mode)
        return
    inner = [slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True)]
    device._map(assign, (x,), out[(*inner, ...)])
    for axis, (first, last) in enumerate(_for_each_axis(values, x.ndim)):
        device._map(assign, (first,), out[shapes.along(axis, x.ndim, slice(inner[axis].start))])
        device._map(assign, (last,), out[shapes.along(axis, x.ndim, slice(inner[axis].stop, None))])


def _matrices(shape: Shape, *, k: int) -> Shape:
    if len(shape) < 2:
        raise ValueError(f"needs at least 2 dimensions, not {len(shape)}")
    return shape


_COPYING = 0.5  # nanoseconds for an element
_ROLL = Op("roll", _rolled_shape, same_dtype, _roll, pace=_COPYING, takes_bfloat16=True)
_TILE = Op("tile", _tiled_shape, same_dtype, _tile, pace=_COPYING, takes_bfloat16=True)
_REPEAT = Op(
    "repeat",
    _repeated_shape,
    same_dtype,
    _repeat,
    pace=4 * _COPYING,
    direct=lambda *_, axis, count: lambda x: x.repeat(count, axis),
    takes_bfloat16=True,
)
_REPEAT_EACH = routine(
    "repeat",
    _each_repeated_shape,
    _each_repeated_dtype,
    _repeat_each,
    cost=lambda result, *_: sys.maxsize if result.size < 0 else 8 * result.size,
)
_PAD = Op("pad", _padded_shape, same_dtype, _pad)
_TRIL = routine("tril", _matrices, same_dtype, lambda xp, x, k: xp.tril(x, k))
_TRIU = routine("triu", _matrices, same_dtype, lambda xp, x, k: xp.triu(x, k))
