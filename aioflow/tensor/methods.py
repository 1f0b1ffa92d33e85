"""The methods that a tensor shares with a NumPy array. Each is the function of the same name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

# Its modules need the finished class, so they are looked up when a method is called.
from aioflow import tensor as ops

if TYPE_CHECKING:
    from aioflow.tensor import (  # noqa: F401
        arranging,
        contracting,
        creation,
        elementwise,
        everyday,
        reductions,
        scans,
        searching,
        sorting,
        views,
    )
    from aioflow.tensor.operands import TensorLike
    from aioflow.tensor.reductions import Axes
    from aioflow.tensor.shapes import ShapeLike
    from aioflow.tensor.tensor import Tensor


class Methods:
    __slots__ = ()

    @property
    def itemsize(self: Any) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        return int(self.size * self.itemsize)

    @property
    def real(self: Any) -> Tensor:
        """The real part, read-only."""
        return ops.views.read_only(ops.elementwise.real(self))

    @property
    def imag(self: Any) -> Tensor:
        """The imaginary part, read-only."""
        return ops.views.read_only(ops.elementwise.imag(self))

    def tolist(self: Any) -> Any:
        """Block for the value, as nested lists of Python numbers."""
        return self.numpy().tolist()

    def tobytes(self: Any) -> bytes:
        """Block for the value, as bytes in C order."""
        return bytes(self.numpy().tobytes())

    def copy(self: Any) -> Tensor:
        return ops.everyday.copy(self)

    def fill(self: Any, value: TensorLike) -> None:
        self[...] = value

    def astype(self: Any, dtype: Any, *, copy: bool = True) -> Tensor:
        return ops.creation.astype(self, dtype, copy=copy)

    def reshape(self: Any, shape: ShapeLike, /, *more: int, copy: bool | None = None) -> Tensor:
        """Takes the lengths as a tuple or one by one."""
        lengths: Any = (shape, *more) if more else shape
        return ops.views.reshape(self, lengths, copy=copy)

    def transpose(self: Any, axes: ShapeLike | None = None, /, *more: int) -> Tensor:
        """Takes every axis, as a tuple or one by one; with none, reverses them."""
        order: Any = (axes, *more) if more else axes
        return ops.everyday.transpose(self, order)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Tensor:
        return ops.views.swapaxes(self, axis1, axis2)

    def squeeze(self: Any, axis: Axes = None) -> Tensor:
        return ops.views.squeeze(self, axis)

    def ravel(self: Any) -> Tensor:
        return ops.everyday.ravel(self)

    def flatten(self: Any) -> Tensor:
        """A copy with one axis."""
        return ops.everyday.ravel(self.copy())

    def diagonal(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return ops.views.diagonal(self, offset, axis1, axis2)

    def take(self: Any, indices: Any, axis: int | None = None) -> Tensor:
        return ops.searching.take(self, indices, axis)

    def repeat(self: Any, repeats: Any, axis: int | None = None) -> Tensor:
        return ops.arranging.repeat(self, repeats, axis)

    def nonzero(self: Any) -> tuple[Tensor, ...]:
        return ops.searching.nonzero(self)

    def argsort(self: Any, axis: int | None = -1, kind: str | None = None) -> Tensor:
        return ops.sorting.argsort(self, axis, kind)

    def sort(self: Any, axis: int = -1, kind: str | None = None) -> None:
        """In place."""
        self[...] = ops.sorting.sort(self, axis, kind)

    def trace(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return ops.everyday.trace(self, offset, axis1, axis2)

    def clip(self: Any, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
        return ops.elementwise.clip(self, min, max)

    def round(self: Any, decimals: int = 0) -> Tensor:
        return ops.elementwise.round(self, decimals)

    def conj(self: Any) -> Tensor:
        return ops.elementwise.conj(self)

    def dot(self: Any, other: TensorLike, /) -> Tensor:
        return ops.contracting.dot(self, other)

    def cumsum(self: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
        return ops.scans.cumsum(self, axis, dtype)

    def cumprod(self: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
        return ops.scans.cumprod(self, axis, dtype)

    def sum(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.sum(self, axis, dtype, keepdims=keepdims)

    def prod(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.prod(self, axis, dtype, keepdims=keepdims)

    def mean(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.mean(self, axis, dtype, keepdims=keepdims)

    def var(
        self: Any,
        axis: Axes = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Tensor:
        return ops.reductions.var(self, axis, correction=correction, ddof=ddof, keepdims=keepdims)

    def std(
        self: Any,
        axis: Axes = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Tensor:
        return ops.reductions.std(self, axis, correction=correction, ddof=ddof, keepdims=keepdims)

    def max(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.max(self, axis, keepdims=keepdims)

    def min(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.min(self, axis, keepdims=keepdims)

    def argmax(self: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.argmax(self, axis, keepdims=keepdims)

    def argmin(self: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.argmin(self, axis, keepdims=keepdims)

    def all(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.all(self, axis, keepdims=keepdims)

    def any(self: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.reductions.any(self, axis, keepdims=keepdims)
