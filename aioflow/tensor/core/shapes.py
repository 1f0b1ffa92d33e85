"""Shape rules."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from aioflow.devices.interface import Shape

ShapeLike = SupportsIndex | Iterable[SupportsIndex]

# Stands in for unknown lengths when a rule is asked only how many axes its result has.
ANY_LENGTH = 1 << 31


@dataclasses.dataclass(frozen=True, slots=True)
class Unknown:
    """A shape whose lengths depend on data."""

    ndim: int


def axes_of(axis: Shape | None, ndim: int) -> Shape:
    """`axis` counted from the front; None means all."""
    if axis is None:
        return tuple(range(ndim))
    for each in axis:
        if not -ndim <= each < ndim:
            raise np.exceptions.AxisError(each, ndim)
    axes = tuple(each % ndim for each in axis)
    if len(set(axes)) != len(axes):
        raise ValueError(f"axes {axis} name an axis twice")
    return axes


def one_axis(axis: int, ndim: int) -> int:
    return axes_of((axis,), ndim)[0]


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    at = one_axis(axis, len(shape))
    return (*shape[:at], length, *shape[at + 1 :])


def along(axis: int, ndim: int, item: Any) -> tuple[Any, ...]:
    """The key that indexes only this axis."""
    return (*(slice(None),) * one_axis(axis, ndim), item)


def unchanged(shape: Shape, *_: Shape, axis: int | Shape | None = None, **params: Any) -> Shape:
    """The rule of an op that keeps the shape, and may work along axes."""
    axes_of((axis,) if isinstance(axis, int) else axis, len(shape))
    return shape


def broadcast(*shapes: Shape, **_: Any) -> Shape:
    ndim = max(map(len, shapes))
    result = [1] * ndim
    for shape in shapes:
        for axis, length in enumerate(shape, ndim - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length not in (1, result[axis]):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def check_fits(value: Shape, target: Shape) -> None:
    """Raise unless `value` broadcasts to exactly `target`."""
    lengths = zip(reversed(value), reversed(target), strict=False)
    if len(value) > len(target) or any(given not in (1, wanted) for given, wanted in lengths):
        raise ValueError(f"shape {value} does not broadcast to {target}")


def reduced(shape: Shape, *, axis: Shape | None, keepdims: bool, **_: Any) -> Shape:
    axes = axes_of(axis, len(shape))
    if keepdims:
        return tuple(1 if each in axes else length for each, length in enumerate(shape))
    return tuple(length for each, length in enumerate(shape) if each not in axes)


def reduced_nonempty(shape: Shape, *, axis: Shape | None, keepdims: bool) -> Shape:
    if any(shape[each] == 0 for each in axes_of(axis, len(shape))):
        raise ValueError(f"shape {shape} has no elements to choose from")
    return reduced(shape, axis=axis, keepdims=keepdims)


def matmul(left: Shape, right: Shape) -> Shape:
    if not left or not right:
        raise ValueError(f"shapes {left} and {right}: each needs at least one dimension")
    if left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"shapes {left} and {right} do not align")
    try:
        batch = broadcast(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of shapes {left} and {right} do not broadcast") from None
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def concatenated(*shapes: Shape, axis: int) -> Shape:
    first = shapes[0]
    (at,) = axes_of((axis,), len(first))
    for shape in shapes:
        if len(shape) != len(first) or shape[:at] + shape[at + 1 :] != first[:at] + first[at + 1 :]:
            raise ValueError(f"shapes {first} and {shape} differ outside axis {axis}")
    return (*first[:at], sum(shape[at] for shape in shapes), *first[at + 1 :])


def stacked(*shapes: Shape, axis: int) -> Shape:
    first = shapes[0]
    (at,) = axes_of((axis,), len(first) + 1)
    for shape in shapes:
        if shape != first:
            raise ValueError(f"shapes {first} and {shape} differ")
    return (*first[:at], len(shapes), *first[at:])


def reshaped(old: Shape, new: Shape) -> Shape:
    """`new` with its -1, if it has one, worked out."""
    size, given = math.prod(old), math.prod(length for length in new if length != -1)
    shape = new
    if new.count(-1) == 1 and given > 0:
        shape = tuple(size // given if length == -1 else length for length in new)
    if math.prod(shape) != size or any(length < 0 for length in shape):
        raise ValueError(f"cannot arrange shape {old} as {new}")
    return shape


class blaming:
    """Start the message of a rule's error with the op's name."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        name = self._name
        if isinstance(error, np.exceptions.AxisError):
            raise np.exceptions.AxisError(error.axis, error.ndim, name) from None  # type: ignore[arg-type]
        plain = isinstance(error, (IndexError, TypeError, ValueError)) and len(error.args) == 1
        if plain and not str(error).startswith(f"{name}: "):
            error.args = (f"{name}: {error}",)
