"""Where a view's elements lie in its buffer. Pure arithmetic: the buffer may not exist yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from aioflow.devices.interface import Shape

BasicIndex = Any  # an int, a slice, `...` or None


class Layout(NamedTuple):
    """Offset and strides count elements."""

    offset: int
    shape: Shape
    strides: Shape

    @property
    def repeats_elements(self) -> bool:
        return any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))


def contiguous(shape: Shape, offset: int = 0) -> Layout:
    strides, step = [], 1
    for length in shape[::-1]:
        strides.append(step)
        step *= length or 1
    return Layout(offset, shape, tuple(strides[::-1]))


def is_row_major(shape: Shape, strides: Shape) -> bool:
    """Whether each axis steps over all of the later ones, which basic indexing preserves.

    NumPy gives its results the order of their inputs, and ours must be C-contiguous.
    """
    reach = 0
    for axis in range(len(shape) - 1, -1, -1):
        if shape[axis] > 1:
            if abs(strides[axis]) <= reach:
                return False
            reach += abs(strides[axis]) * (shape[axis] - 1)
    return True


def index(layout: Layout, key: Sequence[BasicIndex]) -> Layout:
    offset, shape, strides, axis = layout.offset, [], [], 0
    for item in expand_ellipsis(key, len(layout.shape), sum(map(_takes_axis, key))):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        length, stride = layout.shape[axis], layout.strides[axis]
        if isinstance(item, slice):
            picked: Any = range(length)[item]
            offset += picked.start * stride
            shape.append(len(picked))
            strides.append(picked.step * stride if len(picked) > 1 else stride)
        elif isinstance(item, int):
            check_in_bounds(item, axis, length)
            offset += item % length * stride
        axis += 1
    return Layout(0 if 0 in shape else offset, tuple(shape), tuple(strides))


def expand_ellipsis(key: Sequence[BasicIndex], ndim: int, indexed: int) -> list[BasicIndex]:
    """`key` with a whole slice for each of the axes that it does not mention."""
    if indexed > ndim:
        raise IndexError(f"too many indices: the tensor has {ndim} dimension(s), {indexed} given")
    places = [place for place, item in enumerate(key) if item is Ellipsis]
    if len(places) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    at = places[0] if places else len(key)
    return [*key[:at], *[slice(None)] * (ndim - indexed), *key[at + 1 :]]


def check_in_bounds(position: Any, axis: int, length: int) -> None:
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {length}")


def permute(layout: Layout, axes: Shape) -> Layout:
    return Layout(
        layout.offset,
        tuple(layout.shape[axis] for axis in axes),
        tuple(layout.strides[axis] for axis in axes),
    )


def diagonal(layout: Layout, offset: int, rows: int, columns: int) -> Layout:
    start, shape, strides = layout
    down, right = max(-offset, 0), max(offset, 0)
    others = [axis for axis in range(len(shape)) if axis not in (rows, columns)]
    length = max(min(shape[rows] - down, shape[columns] - right), 0)
    lengths = (*[shape[axis] for axis in others], length)
    return Layout(
        0 if 0 in lengths else start + down * strides[rows] + right * strides[columns],
        lengths,
        (*[strides[axis] for axis in others], strides[rows] + strides[columns]),
    )


def broadcast(layout: Layout, shape: Shape) -> Layout:
    """`shape` must be one that the layout broadcasts to."""
    added = len(shape) - len(layout.shape)
    kept = zip(layout.shape, layout.strides, shape[added:], strict=True)
    strides = (0,) * added + tuple(step if old == new else 0 for old, step, new in kept)
    return Layout(layout.offset, shape, strides)


def reshape(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements in the same order under `shape`, or None if that takes a copy."""
    if math.prod(shape) <= 1:
        return contiguous(shape, layout.offset)
    runs: list[tuple[int, int]] = []  # evenly spaced stretches as (length, stride), outermost first
    for length, stride in zip(layout.shape, layout.strides, strict=True):
        if length == 1:
            continue
        if runs and runs[-1][1] == length * stride:
            length *= runs.pop()[0]
        runs.append((length, stride))
    strides, left, stride = [], 1, 1
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = runs.pop()
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return Layout(layout.offset, shape, tuple(reversed(strides)))


def _takes_axis(item: BasicIndex) -> bool:
    return item is not None and item is not Ellipsis
