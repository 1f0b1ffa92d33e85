"""Other arrangements of a tensor's memory. They cost no instruction and share its record."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

from aioflow.devices.interface import Shape
from aioflow.tensor.core import checks, layout, shapes
from aioflow.tensor.core.layout import BasicIndex, Layout
from aioflow.tensor.core.shapes import blaming
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor, apply, apply_view
from aioflow.tensor.core.view_ops import ViewOp, by_key, has_layout
from aioflow.tensor.interop.from_host import as_tensor, as_tensors

Rule = tuple[Layout | None, Callable[[Any], Any]]
Axes = int | tuple[int, ...]


def reshape(x: Tensor, /, shape: shapes.ShapeLike, *, copy: bool | None = None) -> Tensor:
    """`x` in another shape, one length of which may be -1. A view where its strides allow one."""
    x = x if type(x) is Tensor else as_tensor("reshape", x)
    wanted = checks.whole_numbers("reshape", "shape", shape)
    # The strides of a view whose shape depends on data are not known to allow it.
    view = apply_view(_RESHAPE, x, (wanted,)) if x._view is None or has_layout(x) else None
    if view is not None and not copy:
        return view
    if copy is False:
        raise ValueError(f"reshape: copy=False, but these strides cannot be arranged as {wanted}")
    return reshape(apply(OPS["copy"], (x,)), wanted)


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """A view of `x` with its axes in the order given."""
    return _view(_PERMUTE, x, checks.whole_numbers("permute_dims", "axes", axes))


def reversed_axes(x: Tensor) -> Tensor:
    return _view(_REVERSE, x)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """A view of `x` with its last two axes swapped."""
    return _view(_MATRIX_TRANSPOSE, x)


def moveaxis(x: Tensor, source: Axes, destination: Axes, /) -> Tensor:
    """A view of `x` with the axes `source` at the places `destination`, and the rest in order."""
    moved = checks.whole_numbers("moveaxis", "source", source)
    places = checks.whole_numbers("moveaxis", "destination", destination)
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: {len(moved)} axes cannot go to {len(places)} places")
    return _view(_MOVE, x, moved, places)


def swapaxes(x: Tensor, /, axis1: int, axis2: int) -> Tensor:
    """A view of `x` with two axes exchanged."""
    return _view(_SWAP, x, *checks.whole_numbers("swapaxes", "axes", (axis1, axis2)))


def diagonal(x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only view of the diagonal that two axes span, as the last axis."""
    given = checks.whole_numbers("diagonal", "offset and axes", (offset, axis1, axis2))
    return _view(_DIAGONAL, x, *given)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along `axis`. Their number takes the shape of `x`."""
    x, axis = as_tensor("unstack", x), checks.whole_number("unstack", "axis", axis)
    with blaming("unstack"):
        at = shapes.one_axis(axis, x.ndim)
    return tuple(sliced("unstack", x, at, position) for position in range(x.shape[at]))


def expand_dims(x: Tensor, /, axis: Axes = 0) -> Tensor:
    """A view of `x` with new axes of length 1 at these places of the result."""
    return _view(_EXPAND, x, checks.whole_numbers("expand_dims", "axis", axis))


def squeeze(x: Tensor, /, axis: Axes | None = None) -> Tensor:
    """A view of `x` without these axes of length 1, or without all such axes."""
    return _view(_SQUEEZE, x, checks.optional_axes("squeeze", axis))


def flip(x: Tensor, /, axis: Axes | None = None) -> Tensor:
    """A view of `x` reversed along these axes, or along all."""
    return _view(_FLIP, x, checks.optional_axes("flip", axis))


def broadcast_to(x: Tensor, /, shape: shapes.ShapeLike) -> Tensor:
    """A read-only view of `x` repeated to fill `shape`."""
    x = as_tensor("broadcast_to", x)
    return _view(_BROADCAST, x, checks.checked("broadcast_to", shape), x.device._xp)


def broadcast_shapes(*shapes_given: shapes.ShapeLike) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    given = [checks.checked("broadcast_shapes", shape) for shape in shapes_given]
    with blaming("broadcast_shapes"):
        return shapes.broadcast(*given) if given else ()


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Read-only views of the tensors, all repeated to fill one shape."""
    tensors = as_tensors("broadcast_arrays", arrays)
    known = [shape for each in tensors if (shape := each._latest_spec().shape) is not None]
    if len(known) < len(tensors):
        first = apply(OPS["spread"], tensors)
        others = [apply(OPS["spread"], (x, first)) for x in tensors[1:]]
        return tuple(map(read_only, (first, *others)))
    with blaming("broadcast_arrays"):
        return tuple(broadcast_to(x, shapes.broadcast(*known)) for x in tensors)


def read_only(x: Tensor) -> Tensor:
    """For a copy that looks like a view, where a write would be lost."""
    return _view(_READ_ONLY, x)


def sliced(name: str, x: Tensor, axis: int, item: BasicIndex) -> Tensor:
    """`x` indexed along one axis, always as a view."""
    bounds = (item.start, item.stop, item.step) if type(item) is slice else item
    return _view(_slicer(name), x, checks.whole_number(name, "axis", axis), bounds)


def indexed(name: str, x: Tensor, items: Sequence[BasicIndex]) -> Tensor:
    """`x[items]` for a key with no arrays in it, always as a view."""
    hashable = [
        (each.start, each.stop, each.step) if type(each) is slice else each for each in items
    ]
    return _view(_indexer(name), x, *hashable)


def _view(op: ViewOp, x: Tensor, *params: Any) -> Tensor:
    view = apply_view(op, x if type(x) is Tensor else as_tensor(op.name, x), params)
    assert view is not None
    return view


def _item(hashable: Any) -> BasicIndex:
    return slice(*hashable) if type(hashable) is tuple else hashable


@functools.cache
def _slicer(name: str) -> ViewOp:
    return _indexing(name, lambda shape, axis, item: shapes.along(axis, len(shape), _item(item)))


@functools.cache
def _indexer(name: str) -> ViewOp:
    return _indexing(name, lambda _, *items: [*map(_item, items)])


def _indexing(name: str, key: Callable[..., Sequence[BasicIndex]], **options: Any) -> ViewOp:
    """From a function of the shape and the parameters that gives a key."""
    return ViewOp(name, lambda old, *params: by_key(old, key(old.shape, *params)), **options)


def _permuting(name: str, order: Callable[..., Shape]) -> ViewOp:
    """From a function of the number of axes and the parameters that gives their new order."""

    def rule(old: Layout, *params: Any) -> Rule:
        axes = order(len(old.shape), *params)
        return layout.permute(old, axes), methodcaller("transpose", axes)

    return ViewOp(name, rule)


def _reshaped(old: Layout, wanted: Shape) -> Rule:
    shape = shapes.reshaped(old.shape, wanted)
    return layout.reshape(old, shape), methodcaller("reshape", shape)


def _diagonal(old: Layout, offset: int, *pair: int) -> Rule:
    rows, columns = shapes.axes_of(pair, len(old.shape))
    return layout.diagonal(old, offset, rows, columns), methodcaller("diagonal", offset, *pair)


def _broadcast(old: Layout, shape: Shape, xp: Any) -> Rule:
    shapes.check_fits(old.shape, shape)
    return layout.broadcast(old, shape), lambda array: xp.broadcast_to(array, shape)


def _given_order(ndim: int, axes: Shape) -> Shape:
    if len(axes) != ndim:
        raise ValueError(f"axes {axes} do not match {ndim} dimension(s)")
    return shapes.axes_of(axes, ndim)


def _last_two_swapped(ndim: int) -> Shape:
    if ndim < 2:
        raise ValueError(f"needs at least 2 dimensions, not {ndim}")
    return (*range(ndim - 2), ndim - 1, ndim - 2)


def _moved_order(ndim: int, moved: Shape, places: Shape) -> Shape:
    at = dict(zip(shapes.axes_of(places, ndim), shapes.axes_of(moved, ndim), strict=True))
    rest = (axis for axis in range(ndim) if axis not in at.values())
    return tuple(at[place] if place in at else next(rest) for place in range(ndim))


def _swapped_order(ndim: int, *pair: int) -> Shape:
    first, second = (shapes.one_axis(axis, ndim) for axis in pair)
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(ndim))


def _expanding_key(shape: Shape, given: Shape) -> list[BasicIndex]:
    ndim = len(shape) + len(given)
    axes = shapes.axes_of(given, ndim)
    return [None if each in axes else slice(None) for each in range(ndim)]


def _squeezing_key(shape: Shape, given: Shape | None) -> list[BasicIndex]:
    axes = shapes.axes_of(given, len(shape))
    if given is not None and any(shape[each] != 1 for each in axes):
        named = given[0] if len(given) == 1 else given
        raise ValueError(f"axis {named} of shape {shape} does not have length 1")
    return [0 if each in axes and n == 1 else slice(None) for each, n in enumerate(shape)]


def _flipping_key(shape: Shape, given: Shape | None) -> list[BasicIndex]:
    axes = shapes.axes_of(given, len(shape))
    return [slice(None, None, -1 if each in axes else 1) for each in range(len(shape))]


_RESHAPE = ViewOp("reshape", _reshaped, ndim=len)
_PERMUTE = _permuting("permute_dims", _given_order)
_REVERSE = _permuting("T", lambda ndim: tuple(reversed(range(ndim))))
_MATRIX_TRANSPOSE = _permuting("matrix_transpose", _last_two_swapped)
_MOVE = _permuting("moveaxis", _moved_order)
_SWAP = _permuting("swapaxes", _swapped_order)
_EXPAND = _indexing("expand_dims", _expanding_key)
_SQUEEZE = _indexing("squeeze", _squeezing_key, ndim=lambda _: None)
_FLIP = _indexing("flip", _flipping_key)
_DIAGONAL = ViewOp("diagonal", _diagonal, writable=False)
_BROADCAST = ViewOp(
    "broadcast_to", _broadcast, writable=False, quick=False, ndim=lambda shape, _: len(shape)
)
_READ_ONLY = ViewOp("read_only", lambda old: (old, lambda array: array), writable=False)
