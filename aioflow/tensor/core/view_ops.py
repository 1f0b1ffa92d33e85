"""Ops that rearrange a tensor's memory. Their plans are cached too, and need no instruction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, Final

from aioflow.devices import CPU
from aioflow.tensor.core import layout
from aioflow.tensor.core.layout import Layout
from aioflow.tensor.core.shapes import ANY_LENGTH, blaming
from aioflow.tensor.core.spec import Spec, spec_of
from aioflow.tensor.core.storage import Handle, LateView, View

_MOST_PLANS: Final = 1024
_CPU: Final[Any] = CPU


class ViewPlan:
    __slots__ = ("layout", "row_major", "spec", "take")

    def __init__(self, parent: Spec, new: Layout, take: Any) -> None:
        self.layout: Any = new  # with its offset from the parent's
        self.spec = parent.with_shape(new.shape)
        self.row_major = layout.is_row_major(new.shape, new.strides)
        self.take = take

    def view(self, x: Handle, writable: bool) -> View:
        parent, new = x._view, self.layout
        writable = writable and (parent is None or parent.writable)
        if self.take is not None and (array := array_at_hand(x)) is not None:
            return View(x._buffer, self.take(array), None, self.row_major, writable)
        if isinstance(parent, View) and self.spec.size and parent.layout.offset:
            new = Layout(parent.layout.offset + new.offset, new.shape, new.strides)
        return View(x._buffer, None, new, self.row_major, writable)


class ViewOp:
    """`rule(layout, *params)` gives the new layout, or None if that takes a copy, and a function
    that takes the view of an array. `ndim(*params)` is for a rule that cannot work that out from
    made-up lengths. Unless it is `quick`, the function is used only where the layout is unknown."""

    def __init__(
        self,
        name: str,
        rule: Callable[..., Any],
        writable: bool = True,
        quick: bool = True,
        ndim: Callable[..., int | None] | None = None,
    ) -> None:
        self.name = name
        self.rule = rule
        self.writable = writable
        self.quick = quick
        self.ndim = ndim
        # By `plan_key`. Shared as `Op.plans` is.
        self.plans: dict[Any, ViewPlan] = {}

    def new_plan(self, x: Handle, params: tuple[Any, ...]) -> ViewPlan | None:
        """For a tensor whose layout is known."""
        with blaming(self.name):
            new, take = self.rule(relative_layout(x), *params)
        if new is None:
            return None
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
        plan = ViewPlan(x._spec, new, take if self.quick else None)
        self.plans[plan_key(x, params)] = plan
        return plan

    def late_view(self, x: Handle, params: tuple[Any, ...]) -> LateView:
        writable = self.writable and (x._view is None or x._view.writable)
        return LateView(x._view or x._buffer, partial(self._take_late, params), writable)

    def late_spec(self, x: Handle, params: tuple[Any, ...]) -> Spec:
        ndim = x._spec.ndim
        if self.ndim is not None:
            ndim = self.ndim(*params)
        elif ndim is not None:
            try:
                ndim = len(self.rule(layout.contiguous((ANY_LENGTH,) * ndim), *params)[0].shape)
            except (IndexError, ValueError):
                ndim = None  # a real mistake is reported when the view is used
        return spec_of(None, x._spec.dtype, x._spec.device, ndim)

    def _take_late(self, params: tuple[Any, ...], array: Any) -> Any:
        with blaming(self.name):
            take = self.rule(layout.contiguous(tuple(array.shape)), *params)[1]
        return take(array)


def has_layout(x: Handle) -> bool:
    """False while its shape depends on data, and for a view that was taken then."""
    view = x._view
    return x._latest_spec().shape is not None if view is None else isinstance(view, View)


def plan_key(x: Handle, params: tuple[Any, ...]) -> Any:
    view = x._view
    if not isinstance(view, View):
        return x._spec, params, view
    if view.known_array is None:
        return x._spec, params, view.known_layout.strides
    return x._spec, params, view.known_array.strides, "bytes"


def relative_layout(x: Handle) -> Layout:
    view, shape = x._view, x._spec.shape
    assert shape is not None
    return (
        Layout(0, shape, view.layout.strides)
        if isinstance(view, View)
        else layout.contiguous(shape)
    )


def array_at_hand(x: Handle) -> Any:
    """Its array if that is on the CPU and allocated. Writes to it may still be under way."""
    view = x._view
    if x._spec.device is not _CPU or x._spec.nbytes < 0 or x._buffer.array is None:
        return None
    return x._buffer.array if view is None else view.array if isinstance(view, View) else None


def by_key(old: Layout, key: Any) -> tuple[Layout, Any]:
    """The rule of basic indexing. Without an ellipsis, NumPy gives a single element as a copy."""
    return layout.index(old, key), itemgetter(tuple(key) if Ellipsis in key else (*key, ...))


def is_basic(items: tuple[Any, ...]) -> bool:
    """Whether the key is of Python's own ints, slices, `...` and None."""
    for item in items:
        kind = type(item)
        if not (kind is int or kind is slice or item is None or item is Ellipsis):
            return False
    return True
