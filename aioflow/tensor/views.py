"""Other arrangements of a tensor's memory. They cost no instruction and share its record."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from aioflow.devices.interface import Array, Shape
from aioflow.tensor import dispatch, layout, shapes
from aioflow.tensor.layout import BasicIndex, Layout
from aioflow.tensor.ops import blaming
from aioflow.tensor.spec import spec_of
from aioflow.tensor.storage import LateView, View
from aioflow.tensor.table import OPS
from aioflow.tensor.tensor import Tensor

Axes = int | tuple[int, ...]


def reshape(x: Tensor, /, shape: shapes.ShapeLike, *, copy: bool | None = None) -> Tensor:
    """`x` in another shape, one length of which may be -1. A view where its strides allow one."""
    x = dispatch.as_tensor("reshape", x)
    wanted = shapes.whole_numbers("reshape", "shape", shape)
    old = _layout(x)
    if old is None:
        view = None if x._view else _late(x, lambda array: array.reshape(wanted))
    else:
        with blaming("reshape"):
            new = layout.reshape(old, shapes.reshaped(old.shape, wanted))
        view = None if new is None else _laid_out(x, new)
    if view is not None and not copy:
        return view
    if copy is False:
        raise ValueError(f"reshape: copy=False, but these strides cannot be arranged as {wanted}")
    return reshape(dispatch.apply(OPS["copy"], (x,)), wanted)


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """A view of `x` with its axes in the order given."""
    given = shapes.whole_numbers("permute_dims", "axes", axes)

    def order(ndim: int) -> Shape:
        if len(given) != ndim:
            raise ValueError(f"axes {given} do not match {ndim} dimension(s)")
        return shapes.axes_of(given, ndim)

    return permuted("permute_dims", x, order)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """A view of `x` with its last two axes swapped."""

    def order(ndim: int) -> Shape:
        if ndim < 2:
            raise ValueError(f"needs at least 2 dimensions, not {ndim}")
        return (*range(ndim - 2), ndim - 1, ndim - 2)

    return permuted("matrix_transpose", x, order)


def expand_dims(x: Tensor, /, axis: Axes = 0) -> Tensor:
    """A view of `x` with new axes of length 1 at these places of the result."""
    given = shapes.whole_numbers("expand_dims", "axis", axis)

    def key(shape: Shape) -> list[BasicIndex]:
        ndim = len(shape) + len(given)
        axes = shapes.axes_of(given, ndim)
        return [None if each in axes else slice(None) for each in range(ndim)]

    return indexed("expand_dims", x, key)


def squeeze(x: Tensor, /, axis: Axes | None = None) -> Tensor:
    """A view of `x` without these axes of length 1, or without all such axes."""
    given = None if axis is None else shapes.whole_numbers("squeeze", "axis", axis)

    def key(shape: Shape) -> list[BasicIndex]:
        axes = shapes.axes_of(given, len(shape))
        if given is not None and any(shape[each] != 1 for each in axes):
            raise ValueError(f"axis {axis} of shape {shape} does not have length 1")
        return [0 if each in axes and n == 1 else slice(None) for each, n in enumerate(shape)]

    return indexed("squeeze", x, key)


def flip(x: Tensor, /, *, axis: Axes | None = None) -> Tensor:
    """A view of `x` reversed along these axes, or along all."""
    given = None if axis is None else shapes.whole_numbers("flip", "axis", axis)

    def key(shape: Shape) -> list[BasicIndex]:
        axes = shapes.axes_of(given, len(shape))
        return [slice(None, None, -1 if each in axes else 1) for each in range(len(shape))]

    return indexed("flip", x, key)


def broadcast_to(x: Tensor, /, shape: shapes.ShapeLike) -> Tensor:
    """A read-only view of `x` repeated to fill `shape`."""
    x = dispatch.as_tensor("broadcast_to", x)
    wanted = shapes.checked("broadcast_to", shape)
    old = _layout(x)
    if old is None:
        spread = x.device._xp.broadcast_to
        return _late(x, lambda array: spread(array, wanted), writable=False)
    with blaming("broadcast_to"):
        shapes.check_fits(old.shape, wanted)
    return _laid_out(x, layout.broadcast(old, wanted), writable=False)


def permuted(name: str, x: Tensor, order: Callable[[int], Shape]) -> Tensor:
    x = dispatch.as_tensor(name, x)
    old = _layout(x)
    with blaming(name):
        if old is None:
            return _late(x, lambda array: array.transpose(order(array.ndim)))
        return _laid_out(x, layout.permute(old, order(len(old.shape))))


def indexed(name: str, x: Tensor, key: Callable[[Shape], Sequence[BasicIndex]]) -> Tensor:
    x = dispatch.as_tensor(name, x)
    old = _layout(x)
    with blaming(name):
        if old is None:
            return _late(x, lambda array: array[_always_a_view(key(array.shape))])
        return _laid_out(x, layout.index(old, key(old.shape)))


def _always_a_view(key: Sequence[BasicIndex]) -> tuple[BasicIndex, ...]:
    """Without an ellipsis, NumPy gives a single element as a copy."""
    return tuple(key) if Ellipsis in key else (*key, ...)


def _layout(x: Tensor) -> Layout | None:
    view = x._view
    if view is not None:
        return view.layout if type(view) is View else None
    shape = x._latest_spec().shape
    return None if shape is None else layout.contiguous(shape)


def _laid_out(x: Tensor, new: Layout, *, writable: bool = True) -> Tensor:
    view = View(x._buffer, new, writable=writable and (x._view is None or x._view.writable))
    return x._through(view, spec_of(new.shape, x._spec.dtype, x.device))


def _late(x: Tensor, take: Callable[[Array], Array], *, writable: bool = True) -> Tensor:
    writable = writable and (x._view is None or x._view.writable)
    view = LateView(x._view or x._buffer, take, writable=writable)
    tensor = x._through(view, spec_of(None, x._spec.dtype, x.device))
    tensor._latest_spec()
    return tensor
