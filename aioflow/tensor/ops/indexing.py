"""`t[key]` and `t[key] = value`, with NumPy's rules.

Integers, slices, `...` and None give a view, except that a single element is a copy. A key with
arrays in it gathers or scatters.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import is_bfloat16
from aioflow.devices.interface import Array, Shape
from aioflow.runtime import get_options, type_name
from aioflow.tensor.core import checks, dtypes, layout, shapes, updates
from aioflow.tensor.core.dispatch import NO_PARAMS, NUMBERS, plan_of, update
from aioflow.tensor.core.op import Op, Update
from aioflow.tensor.core.shapes import blaming
from aioflow.tensor.core.spec import Spec, spec_of
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import from_host
from aioflow.tensor.ops import views

# What stands in a key's pattern for each of its arrays.
_POSITIONS = "positions"
_MASK = "mask"


class _Slice(NamedTuple):
    """A slice that can be hashed on Python 3.11."""

    start: int | None
    stop: int | None
    step: int | None


Pattern = tuple[Any, ...]


def get(x: Tensor, key: Any) -> Tensor:
    if (
        are_positions(key) and x._spec.device is CPU
    ):  # needs no parsing, and no check before it runs
        return apply(_GATHER, (x, key), {"pattern": (_POSITIONS,)})
    items, arrays = _parse(key, x)
    if arrays:
        return apply(_GATHER, (x, *arrays), {"pattern": _pattern(items)})
    view = views.indexed("index", x, items)
    # As a view, an element would make `x[0], x[1] = x[1], x[0]` lose one of them.
    return view.__copy__() if view._spec.ndim == 0 and Ellipsis not in items else view


def put(x: Tensor, key: Any, value: Any) -> None:
    items, arrays = _parse(key, x, assigning=True)
    if type(value) in NUMBERS:
        updates.check_assignable(x._spec, value)
    elif not isinstance(value, Tensor):
        value = from_host("assign", value, x.device, x._spec.dtype)
    if arrays:
        _scatter("assign", _store, x, _pattern(items), arrays, value)
        return
    target = views.indexed("assign", x, items)
    update(updates.ASSIGN, (_fitted(value, target._spec.shape), target), NO_PARAMS)


def apply_into(op: Op, values: Sequence[Any], out: Tensor) -> Tensor:
    """NumPy's `out=`."""
    if not isinstance(out, Tensor):
        raise TypeError(f"{op.name}: out must be a tensor, not {type_name(out)}")
    result = apply(op, values, device=out.device)
    if op.elementwise:  # its operands may broadcast to `out`
        with blaming(op.name):
            updates.check_result(spec_of(None, result._spec.dtype, out.device), out._spec)
        update(updates.assignment(op.name), (_fitted(result, out._spec.shape), out), NO_PARAMS)
    else:
        update(updates.replacement(op.name), (result, out), NO_PARAMS)
    return out


def deliver(name: str, result: Tensor, out: Tensor | None, dtype: Any = None) -> Tensor:
    """A finished `result`, as NumPy's `dtype=` and `out=` ask for it."""
    if dtype is not None:
        result = result.astype(dtype, copy=False)
    if out is None:
        return result
    if not isinstance(out, Tensor):
        raise TypeError(f"{name}: out must be a tensor, not {type_name(out)}")
    update(updates.replacement(name), (result, out), NO_PARAMS)
    return out


def add_at(x: Tensor, key: Any, value: Any, caller: str = "add.at") -> None:
    """`x[key] += value`, except that a position that repeats is added to each time."""
    items, arrays = _parse(key, x, assigning=True)
    if not arrays:
        target = views.indexed(caller, x, items)
        update(updates.IN_PLACE["add"], (target, value, target), NO_PARAMS)
        return
    if type(value) in NUMBERS:
        value = np.asarray(value, dtypes.promote(x.dtype, value))
    if not isinstance(value, Tensor):
        value = from_host(caller, value, x.device)
    ours, theirs = x._spec.dtype, value._spec.dtype
    if ours is not None and theirs is not None and not np.can_cast(theirs, ours, "same_kind"):
        raise TypeError(f"{caller}: values of {theirs} cannot be added into {ours}")
    _scatter(caller, _accumulate, x, _pattern(items), arrays, value)


def are_positions(key: Any) -> bool:
    """Whether it is a tensor that is known to hold integers."""
    return type(key) is Tensor and key._spec.dtype is not None and key._spec.dtype.kind in "iu"


def key_along(caller: str, x: Tensor, indices: Any, axis: int) -> tuple[Any, ...]:
    """The key that picks the positions `indices` on one axis of `x`."""
    positions, axis = _index_array(indices), checks.whole_number(caller, "axis", axis)
    if (positions._spec.dtype if isinstance(positions, Tensor) else positions.dtype) == np.bool_:
        raise TypeError(f"{caller}: indices must be integers; index with a mask as x[mask]")
    if x._spec.shape is not None:
        with blaming(caller):
            shapes.one_axis(axis, len(x._spec.shape))
    whole = [slice(None)] * (axis if axis >= 0 else -axis - 1)
    return (*whole, positions) if axis >= 0 else (..., positions, *whole)


def _parse(key: Any, x: Tensor, *, assigning: bool = False) -> tuple[list[Any], list[Tensor]]:
    items: list[Any] = []
    arrays: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) is Tensor and (dtype := item._spec.dtype) is not None and dtype.kind in "biu":
            items.append(_MASK if dtype.kind == "b" else _POSITIONS)
            arrays.append(item)
        elif item is None or item is Ellipsis:
            items.append(item)
        elif isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            items.append(slice(*[n if n is None else operator.index(n) for n in bounds]))
        elif isinstance(item, (int, np.integer)) and not isinstance(item, bool):
            items.append(int(item))
        else:
            array = _index_array(item)
            dtype = array._latest_spec().dtype if isinstance(array, Tensor) else array.dtype
            if dtype is not None and dtype.kind not in "biu":
                raise IndexError(f"index: indices must be integers or booleans, not {dtype}")
            items.append(_MASK if dtype is not None and dtype.kind == "b" else _POSITIONS)
            arrays.append(array)
    # CuPy wraps a position that is out of bounds, and a failed assignment spoils all of `x`.
    if arrays and (assigning or x.device is not CPU):
        _check_bounds(x, _pattern(items), arrays)
    return items, [
        each if isinstance(each, Tensor) else from_host("index", each, x.device) for each in arrays
    ]


def _check_bounds(x: Tensor, pattern: Pattern, arrays: list[Any]) -> None:
    """Check the positions that can be seen without waiting."""
    if get_options().blocking and x.device is not CPU:
        arrays = [each.numpy() if isinstance(each, Tensor) else each for each in arrays]
    if np.ndarray not in map(type, arrays):
        return
    if any(isinstance(each, Tensor) and each._spec.nbytes < 0 for each in (x, *arrays)):
        return
    for extreme in (np.min, np.max):
        probe, remaining = [], []
        for kind, item in zip(pattern, _key(pattern, arrays), strict=True):
            known = kind == _POSITIONS and isinstance(item, np.ndarray) and item.size > 0
            probe.append(int(extreme(item)) if known else kind)
            remaining += [item.shape] if type(kind) is str and not known else []
        with blaming("index"):
            _gathered(x.shape, *remaining, pattern=tuple(probe))


def _index_array(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item
    if not isinstance(item, (list, tuple, range, int, np.ndarray, np.generic)):
        raise IndexError(
            "index: use integers, slices, ..., None and integer or boolean arrays, "
            f"not {type_name(item)}"
        )
    array = np.asarray(item)
    untyped = not array.size and not isinstance(item, np.ndarray)
    return array.astype(np.intp) if untyped else array


def _pattern(items: list[Any]) -> Pattern:
    if slice not in map(type, items):
        return tuple(items)
    return tuple([_Slice(x.start, x.stop, x.step) if type(x) is slice else x for x in items])


def _key(pattern: Pattern, arrays: Any) -> tuple[Any, ...]:
    if len(pattern) == len(arrays):
        return tuple(arrays)
    remaining = iter(arrays)
    return tuple(
        next(remaining) if type(item) is str else slice(*item) if type(item) is _Slice else item
        for item in pattern
    )


def _gathered(shape: Shape, *index_shapes: Shape, pattern: Pattern) -> Shape | shapes.Unknown:
    """The shape of `x[key]`."""
    items = list(zip(pattern, _key(pattern, index_shapes), strict=True))
    widths = [
        len(item) if kind == _MASK else int(item is not None and item is not Ellipsis)
        for kind, item in items
    ]
    layout.expand_ellipsis([item for _, item in items], len(shape), sum(widths))
    if Ellipsis not in pattern:
        items, widths = [*items, (..., ...)], [*widths, 0]
    lengths: list[int] = []
    picks: list[Shape] = []
    places: list[int] = []
    first = axis = 0
    for place, ((kind, item), width) in enumerate(zip(items, widths, strict=True)):
        if item is Ellipsis:
            width = len(shape) - sum(widths)
            lengths += shape[axis : axis + width]
        elif item is None:
            lengths.append(1)
        elif type(item) is slice:
            lengths.append(len(range(shape[axis])[item]))
        else:
            if kind == _MASK and item != shape[axis : axis + width]:
                raise IndexError(f"a mask of shape {item} does not match {shape} at axis {axis}")
            if type(item) is int:
                layout.check_in_bounds(item, axis, shape[axis])
            first = first if places else len(lengths)
            places.append(place)
            picks.append(item if kind == _POSITIONS else ())
        axis += width
    if _MASK in pattern:
        return shapes.Unknown(len(lengths) + max(1, *map(len, picks)))
    try:
        picked = shapes.broadcast(*picks)
    except ValueError as mismatch:
        raise IndexError(f"index arrays of {mismatch}") from None
    # NumPy puts the picked axes first when other items stand between the arrays.
    at = first if places[-1] - places[0] < len(places) else 0
    return (*lengths[:at], *picked, *lengths[at:])


def _gather(device: Device, _: None, x: Array, *arrays: Array, pattern: Pattern) -> Array:
    return device._gather(x, _key(pattern, arrays))


def _gather_cost(result: Spec, x: Spec, *indices: Spec) -> int:
    """A mask beside other arrays can pick far more than it holds."""
    return x.size * max(each.size for each in indices) if result.size < 0 and indices[1:] else 0


def _gatherer(result: Spec, x: Spec, *indices: Spec, pattern: Pattern) -> Any:
    axis = len(pattern) - 1
    if pattern == (_MASK,):
        return operator.getitem
    along_one_axis = pattern == (*[_Slice(None, None, None)] * axis, _POSITIONS)
    if not along_one_axis or not x.size or indices[0].dtype is None or indices[0].dtype.kind != "i":
        return None
    return lambda x, positions: x.take(positions, axis)


_GATHER = Op(
    "index",
    _gathered,
    lambda x, *_, pattern: x.dtype,
    _gather,
    fills=False,
    cost=_gather_cost,
    direct=_gatherer,
    takes_bfloat16=True,
)


def _scatter(
    name: str,
    write: Callable[..., None],
    x: Tensor,
    pattern: Pattern,
    arrays: list[Tensor],
    value: Any,
) -> None:
    plan = plan_of(_GATHER, (x, *arrays), {"pattern": pattern}, name)
    values = _fitted(value, plan.spec.shape), *arrays, x
    update(_scattering(name, write), values, {"pattern": pattern, "picked": plan.spec.shape})


@cache
def _scattering(name: str, write: Callable[..., None]) -> Update:
    def check(target: Spec, value: Any, *indices: Spec, pattern: Pattern, picked: Any) -> None:
        if isinstance(value, Spec) and value.shape is not None and picked is not None:
            shapes.check_fits(value.shape, picked)

    def compute(device: Device, out: Array, value: Any, *arrays: Array, **params: Any) -> None:
        write(device, out, _key(params["pattern"], arrays), value)

    def direct(*_: Any, pattern: Pattern, picked: Any) -> Any:
        return _store_at if write is _store and pattern in ((_POSITIONS,), (_MASK,)) else None

    return Update(name, compute, check, whole=False, direct=direct)


def _store_at(value: Any, key: Array, out: Array) -> None:
    out[key] = value


def _store(device: Device, out: Array, key: tuple[Any, ...], value: Any) -> None:
    device._scatter(out, key, value)


def _accumulate(device: Device, out: Array, key: tuple[Any, ...], value: Array) -> None:
    total = out.astype(dtypes.float32) if is_bfloat16(out.dtype) else out
    device._scatter_add(total, key, value.astype(total.dtype, copy=False))
    if total is not out:
        out[...] = total


def _fitted(value: Any, target: Shape | None) -> Any:
    """`value` without the leading axes of length 1 that assignment ignores."""
    shape = value._latest_spec().shape if isinstance(value, Tensor) else None
    if shape is None or target is None:
        return value
    extra = len(shape) - len(target)
    return value[(*[0] * extra, ...)] if extra > 0 and set(shape[:extra]) == {1} else value
