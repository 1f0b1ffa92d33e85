"""Applies traced views to a call's tensors, and tells whether those are contiguous or overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aioflow.graphs.ir import DynamicView, Ref
from aioflow.tensor import LateView, Source, Tensor, View, layout, spec_of, tensor_through, view_of


def tensor_for(ref: Ref, base: Tensor, writable: bool) -> Tensor:
    """The tensor that `ref` stands for, in a call where `base` holds its slot."""
    if ref.view is None:
        return base
    view = _apply(base, ref.view, writable)
    assert isinstance(view, (View, LateView))
    return tensor_through(base, view, spec_of(ref.shape, ref.dtype, base._spec.device))


def contiguous(view: Tensor) -> Tensor:
    """`view`, or a copy if it has gaps or is permuted: traced layouts assume a contiguous base."""
    return view if _extent(view) is not None else view.__copy__()


def are_disjoint(views: Sequence[Tensor]) -> bool:
    """Whether these views of one buffer are all contiguous, and share no element."""
    extents = sorted([each for each in map(_extent, views) if each is not None])
    if len(extents) < len(views):
        return False
    return all(extents[at - 1][1] <= extents[at][0] for at in range(1, len(extents)))


def _apply(base: Tensor, view: Any, writable: bool) -> Source:
    if view is None:
        return base._view or base._buffer
    if isinstance(view, DynamicView):
        return LateView(_apply(base, view.parent, writable), view.take, writable=writable)
    start = base._view.layout.offset if type(base._view) is View else 0
    return view_of(base._buffer, view._replace(offset=view.offset + start), writable)


def _extent(tensor: Tensor) -> tuple[int, int] | None:
    """Where a contiguous view begins and ends in its buffer; None for any other tensor."""
    if type(tensor._view) is not View:
        return None
    offset, shape, strides = tensor._view.layout
    packed = layout.contiguous(shape).strides
    if any(n != 1 and a != b for n, a, b in zip(shape, strides, packed, strict=True)):
        return None
    return offset, offset + tensor._spec.size
