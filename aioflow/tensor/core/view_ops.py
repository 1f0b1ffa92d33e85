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


class ViewPlan:
    __slots__ = ("offset", "positions", "row_major", "shape", "spec", "strides", "take")

    def __init__(self, parent: Spec, new: Layout, take: Any) -> None:
        self.offset: int = new.offset  # from the parent's
        self.shape = new.shape
        self.strides = new.strides
        self.spec = spec_of(self.shape, parent.dtype, parent.device)
        self.row_major = layout.is_row_major(self.shape, self.strides)
        self.take = take if parent.device is CPU else None
        # For each integer of an index: its place in the key, and its axis' number, length, stride.
        self.positions: list[tuple[int, int, int, int]] = []

    def view(self, x: Handle, offset: int, writable: bool, key: Any) -> View:
        """With a `key`, that gives the view's array from its parent's."""
        parent = x._view
        if isinstance(parent, View):
            offset, writable, array = (
                offset + parent.offset,
                writable and parent.writable,
                parent.cached,
            )
        else:
            array = x._buffer.array
        if array is not None:  # NumPy's own way takes a quarter of the time of finding it later
            array = None if self.take is None else self.take(array) if key is None else array[key]
        if not self.spec.size:
            offset = 0
        return View(x._buffer, offset, self.shape, self.strides, self.row_major, writable, array)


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
        # By the spec, the strides if it is a view, and the parameters. Shared as `Op.plans` is.
        self.plans: dict[Any, ViewPlan] = {}

    def new_plan(self, x: Handle, params: tuple[Any, ...]) -> ViewPlan | None:
        """For a tensor whose layout is known."""
        with blaming(self.name):
            new, take = self.rule(relative_layout(x), *params)
        if new is None:
            return None
        key: Any = x._spec, x._view.strides if isinstance(x._view, View) else None, params
        return self.remember(key, ViewPlan(x._spec, new, take if self.quick else None))

    def remember(self, key: Any, plan: ViewPlan) -> ViewPlan:
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
        self.plans[key] = plan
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


def relative_layout(x: Handle) -> Layout:
    view, shape = x._view, x._spec.shape
    assert shape is not None
    return Layout(0, shape, view.strides) if isinstance(view, View) else layout.contiguous(shape)


def by_key(old: Layout, key: Any) -> tuple[Layout, Any]:
    """The rule of basic indexing. Without an ellipsis, NumPy gives a single element as a copy."""
    return layout.index(old, key), itemgetter(tuple(key) if Ellipsis in key else (*key, ...))


INDEX: Final = ViewOp("index", by_key)


def index_plan(x: Handle, items: tuple[Any, ...]) -> ViewPlan | None:
    """None unless the layout is known and the key is of Python's own ints, slices, ... and None.

    One plan serves every value of the integers, so a loop over rows does not fill the cache.
    """
    view = x._view
    pattern: list[Any] = [x._spec, view.strides if isinstance(view, View) else view]
    for item in items:
        kind = type(item)
        if kind is int:
            pattern.append(kind)
        elif kind is slice:
            bounds: Any = item.start, item.stop, item.step
            for bound in bounds:
                if bound is not None and type(bound) is not int:
                    return None
            pattern.append(bounds)
        elif item is None or item is Ellipsis:
            pattern.append(item)
        else:
            return None
    key = tuple(pattern)
    plan = INDEX.plans.get(key)
    if plan is None and has_layout(x):
        plan = INDEX.remember((x._spec, *key[1:]), _new_index_plan(x, items))
    return plan


def indexed_view(plan: ViewPlan, x: Handle, items: tuple[Any, ...]) -> View:
    offset = plan.offset
    for place, axis, length, stride in plan.positions:
        position: int = items[place]
        if not -length <= position < length:
            with blaming("index"):
                layout.check_in_bounds(position, axis, length)
        offset += position % length * stride
    whole = plan.spec.ndim or Ellipsis in items
    return plan.view(x, offset, True, items if whole else (*items, ...))


def _new_index_plan(x: Handle, items: tuple[Any, ...]) -> ViewPlan:
    old = relative_layout(x)
    with blaming("index"):
        new, take = by_key(old, items)
    plan = ViewPlan(x._spec, new, take)
    skipped = len(old.shape) - len([each for each in items if each is not None]) + 1
    axis = 0
    for place, item in enumerate(items):
        if type(item) is int:
            plan.positions.append((place, axis, old.shape[axis], old.strides[axis]))
            plan.offset -= item % old.shape[axis] * old.strides[axis]
        axis += 0 if item is None else skipped if item is Ellipsis else 1
    return plan
