"""What a back end provides. Tensors know nothing else about where their data lives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioflow.devices.dtypes import is_bfloat16
from aioflow.runtime import Launcher, RunQueue

Array = Any  # the back end's own array type
DType = np.dtype[Any]
Shape = tuple[int, ...]


class Device(ABC):
    """A place for tensors. It prints as its name and equals it: `t.device == "cpu"`.

    The underscored members are the back end's side, called on the stream that runs the op.
    """

    name: str
    _xp: Any  # a namespace with NumPy's functions
    _queue: RunQueue  # where its work runs when no stream is named
    _new_launcher: Callable[[], Launcher] | None = None  # for a device that works asynchronously

    @abstractmethod
    def _empty(self, shape: Shape, dtype: DType) -> Array:
        """A new C-contiguous array. Raises `OutOfMemoryError` only after trying to make room."""

    @abstractmethod
    def _view(self, base: Array, offset: int, shape: Shape, strides: Shape) -> Array:
        """A view of contiguous `base`, with offset and strides counted in elements."""

    @abstractmethod
    def _usage(self) -> str:
        """How much memory is in use and how much there is, for an error message."""

    @abstractmethod
    def _memory(self) -> tuple[int, int]:
        """Live and cached bytes."""

    def _lend(self, array: Array, *, writable: bool) -> Array:
        """The view of `array` that is passed to a user's function."""
        return array.view()

    def _owns(self, array: Array) -> bool:
        """Whether `array` owns its memory, and is not a view or another library's."""
        return array.base is None

    def _map(self, function: Callable[..., object], inputs: Sequence[Any], out: Array) -> None:
        """Fill `out` by an elementwise `function(*inputs, out=out)`."""
        function(*inputs, out=out)

    def _map_blocks(
        self, function: Callable[[Array, Array], object], x: Array, out: Array, whole: Shape = ()
    ) -> None:
        """Fill `out` by `function(x, out)`, which makes several passes along the axes `whole`."""
        function(x, out)

    def _sum_along(self, x: Array, axes: Shape, *, squares: bool = False) -> Array:
        """The sum of a real block, or of its squares, keeping `axes`."""
        return (x * x if squares else x).sum(axis=axes, keepdims=True)

    def _exponentials(self, x: Array, axes: Shape, out: Array) -> Array:
        """For softmax: fill `out` with `exp(x)`, scaled to stay finite, and return its sums."""
        self._xp.subtract(x, x.max(axis=axes, keepdims=True), out=out)
        self._xp.exp(out, out=out)
        return self._sum_along(out, axes)

    def _reduce(self, name: str, x: Array, axes: Shape, out: Array, **options: Any) -> None:
        """Fill `out`, which keeps `axes` with length 1, by NumPy's reduction `name`."""
        out[...] = reduce(name, x, axes, **options)

    def _matmul(self, left: Array, right: Array, out: Array) -> None:
        if is_bfloat16(left.dtype) != is_bfloat16(right.dtype):  # ml_dtypes 0.5 cannot promote it
            left, right = left.astype(out.dtype, copy=False), right.astype(out.dtype, copy=False)
        self._xp.matmul(left, right, out=out)

    def _gather(self, x: Array, key: tuple[Any, ...]) -> Array:
        """`x[key]` as a new array, for a key with arrays in it."""
        picked = x[key]
        # NumPy takes 0-d index arrays as plain integers, and may then give a view.
        return picked if any(getattr(item, "ndim", 0) for item in key) else picked.copy()

    def _scatter(self, out: Array, key: tuple[Any, ...], value: Any) -> None:
        out[key] = value

    def _scatter_add(self, out: Array, key: tuple[Any, ...], value: Array) -> None:
        """`out[key] += value`, counting a repeated position each time. The dtypes are equal."""
        # A GPU has atomic adds only for floats and some integers. Adding any integers as uint64
        # and casting back wraps around to the same result.
        kind, add_at = out.dtype.kind, self._xp.add.at
        if kind == "f":
            add_at(out, key, value.copy())
            return
        if kind == "c":
            value = value.copy()
            for part, addend in ((out.real, value.real), (out.imag, value.imag)):
                total = part.copy()
                add_at(total, key, addend)
                part[...] = total
            return
        total = out.astype(np.uint64)
        add_at(total, key, value.astype(np.uint64))
        out[...] = total

    def _staging(self, shape: Shape, dtype: DType) -> Array:
        """A cached pinned host array to upload from, or None. Called on the issuing thread."""
        return None

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Device({self.name!r})"


def reduce(name: str, x: Array, axes: Shape, **options: Any) -> Array:
    """The reduction in one call, keeping `axes`."""
    axis: Any = axes
    if name in ("argmax", "argmin"):  # these take one axis or all
        axis = axes[0] if len(axes) == 1 else None
    return getattr(x, name)(axis=axis, keepdims=True, **options)


def assign(value: Any, out: Array) -> None:
    """The elementwise function that copies, casting as assignment does."""
    out[...] = value
