"""Other arrangements of a tensor's memory. They cost no instruction and share its record."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from aioflow.devices.interface import Array, Shape
from aioflow.tensor import dispatch, layout, shapes
from aioflow.tensor.layout import BasicIndex, Layout
from aioflow.tensor.operands import as_tensors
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
        view = None if x._view else _late(x, lambda array: array.reshape(wanted), len(wanted))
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


def moveaxis(x: Tensor, source: Axes, destination: Axes, /) -> Tensor:
    """A view of `x` with the axes `source` at the places `destination`, and the rest in order."""
    moved = shapes.whole_numbers("moveaxis", "source", source)
    places = shapes.whole_numbers("moveaxis", "destination", destination)
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: {len(moved)} axes cannot go to {len(places)} places")

    def order(ndim: int) -> Shape:
        at = dict(zip(shapes.axes_of(places, ndim), shapes.axes_of(moved, ndim), strict=True))
        rest = (axis for axis in range(ndim) if axis not in at.values())
        return tuple(at[place] if place in at else next(rest) for place in range(ndim))

    return permuted("moveaxis", x, order)


def swapaxes(x: Tensor, /, axis1: int, axis2: int) -> Tensor:
    """A view of `x` with two axes exchanged."""
    pair = shapes.whole_numbers("swapaxes", "axes", (axis1, axis2))

    def order(ndim: int) -> Shape:
        first, second = (shapes.one_axis(axis, ndim) for axis in pair)
        return tuple({first: second, second: first}.get(axis, axis) for axis in range(ndim))

    return permuted("swapaxes", x, order)


def diagonal(x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only view of the diagonal that two axes span, as the last axis."""
    x = dispatch.as_tensor("diagonal", x)
    offset, *pair = shapes.whole_numbers("diagonal", "offset and axes", (offset, axis1, axis2))
    old = _layout(x)
    if old is None:
        ndim = x._spec.ndim and x._spec.ndim - 1
        return _late(x, lambda array: array.diagonal(offset, *pair), ndim, writable=False)
    with blaming("diagonal"):
        rows, columns = shapes.axes_of(tuple(pair), len(old.shape))
    return _laid_out(x, layout.diagonal(old, offset, rows, columns), writable=False)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along `axis`. Their number takes the shape of `x`."""
    x, axis = dispatch.as_tensor("unstack", x), shapes.whole_number("unstack", "axis", axis)
    with blaming("unstack"):
        at = shapes.one_axis(axis, x.ndim)
    return tuple(sliced("unstack", x, at, position) for position in range(x.shape[at]))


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


def flip(x: Tensor, /, axis: Axes | None = None) -> Tensor:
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
        return _late(x, lambda array: spread(array, wanted), len(wanted), writable=False)
    with blaming("broadcast_to"):
        shapes.check_fits(old.shape, wanted)
    return _laid_out(x, layout.broadcast(old, wanted), writable=False)


def broadcast_shapes(*shapes_given: shapes.ShapeLike) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    given = [shapes.checked("broadcast_shapes", shape) for shape in shapes_given]
    with blaming("broadcast_shapes"):
        return shapes.broadcast(*given) if given else ()


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Read-only views of the tensors, all repeated to fill one shape."""
    tensors = as_tensors("broadcast_arrays", arrays)
    known = [shape for each in tensors if (shape := each._latest_spec().shape) is not None]
    if len(known) < len(tensors):
        first = dispatch.apply(OPS["spread"], tensors)
        others = [dispatch.apply(OPS["spread"], (x, first)) for x in tensors[1:]]
        return tuple(map(read_only, (first, *others)))
    with blaming("broadcast_arrays"):
        return tuple(broadcast_to(x, shapes.broadcast(*known)) for x in tensors)


def read_only(x: Tensor) -> Tensor:
    """For a copy that looks like a view, where a write would be lost."""
    old = _layout(x)
    if old is None:
        return _late(x, lambda array: array, x._spec.ndim, writable=False)
    return _laid_out(x, old, writable=False)


def sliced(name: str, x: Tensor, axis: int, item: BasicIndex) -> Tensor:
    return indexed(name, x, lambda shape: shapes.along(axis, len(shape), item))


def permuted(name: str, x: Tensor, order: Callable[[int], Shape]) -> Tensor:
    x = dispatch.as_tensor(name, x)
    old = _layout(x)
    with blaming(name):
        if old is None:
            return _late(x, lambda array: array.transpose(order(array.ndim)), x._spec.ndim)
        return _laid_out(x, layout.permute(old, order(len(old.shape))))


def indexed(name: str, x: Tensor, key: Callable[[Shape], Sequence[BasicIndex]]) -> Tensor:
    x = dispatch.as_tensor(name, x)
    old = _layout(x)
    with blaming(name):
        if old is None:
            ndim = None if name == "squeeze" else _ndim_after(key, x._spec.ndim)
            return _late(x, lambda array: array[_always_a_view(key(array.shape))], ndim)
        return _laid_out(x, layout.index(old, key(old.shape)))


def _ndim_after(key: Callable[[Shape], Sequence[BasicIndex]], ndim: int | None) -> int | None:
    if ndim is None:
        return None
    shape = (shapes.ANY_LENGTH,) * ndim
    try:
        return len(layout.index(layout.contiguous(shape), key(shape)).shape)
    except (IndexError, ValueError):
        return None  # a real mistake is reported when the view is used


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


def _late(
    x: Tensor, take: Callable[[Array], Array], ndim: int | None, *, writable: bool = True
) -> Tensor:
    writable = writable and (x._view is None or x._view.writable)
    view = LateView(x._view or x._buffer, take, writable=writable)
    tensor = x._through(view, spec_of(None, x._spec.dtype, x.device, ndim))
    tensor._latest_spec()
    return tensor
