"""`a[key]` and `a[key] = value`. Index arrays wrap around, and masks make the host wait."""

import numpy as np

from .._machine.machine import launch_kernel, machine
from . import creation, elementwise
from .array import ndarray


def get(array, key):
    items = _parse(key)
    if not _has_arrays(items):
        return array._derive(array._view[items])
    picks = _Picks(elementwise.operand(array), items)
    out = ndarray(picks.shape, array.dtype)
    source, resolve = array._view, picks.resolver()
    return elementwise.launch("gather", lambda *_: source[resolve()], (array, *picks.arrays), out)


def put(array, key, value):
    items = _parse(key)
    if isinstance(value, ndarray):
        while value.shape[:1] == (1,):
            value = value[0]
    if _has_arrays(items):
        _scatter(elementwise.operand(array), items, value)
    else:
        _assign(array._derive(array._view[items]), value)


def _assign(target, value):
    if not isinstance(value, ndarray):
        target.fill(value)
        return
    alike = (target.shape, target.strides) == (value.shape, value.strides)
    if alike and target.data.ptr == value.data.ptr:
        return
    if alike and target.flags.c_contiguous and target.dtype == value.dtype:
        target.data.copy_from_device_async(value.data, value.nbytes)  # even if they overlap
    else:
        elementwise.copy(value, target)


def add_at(array, key, value):
    if array.dtype.name not in ("int32", "uint32", "uint64", "float16", "float32", "float64"):
        raise TypeError(f"cupy.add.at does not support {array.dtype}")
    _scatter(elementwise.operand(array), _parse(key), value, adding=True)


def _scatter(array, items, value, adding=False):
    picks = _Picks(array, items)
    if isinstance(value, ndarray):
        value = elementwise.operand(value).astype(array.dtype, copy=False)
    else:
        value = creation.array(value, array.dtype)
    target, source, resolve = (
        array._view,
        np.broadcast_to(value._view, picks.shape),
        picks.resolver(),
    )

    def run():
        key = resolve()
        if adding:
            np.add.at(target, key, source)
            return
        grids = np.indices(target.shape, sparse=True)
        places = [np.ravel(np.broadcast_to(grid, target.shape)[key]) for grid in grids]
        step = machine.engine.random.choice((1, -1))  # any of an element's writers may win
        if places:
            target[tuple(place[::step] for place in places)] = source.ravel()[::step]
        else:
            target[key] = source

    if source.size:
        reads = elementwise.regions((value, *picks.arrays))
        launch_kernel("scatter", run, reads, elementwise.regions([array]), in_any_order=True)


def _parse(key):
    items = [_parse_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    # The ellipsis makes NumPy give a 0-d view rather than read an element.
    return tuple(items) if any(item is Ellipsis for item in items) else (*items, ...)


def _parse_item(item):
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return item
    index = creation.asarray(item)
    if isinstance(item, (list, tuple)) and not index.size:
        index = index.astype(np.int32)
    if index.dtype.kind not in "biu":
        raise IndexError(
            f"arrays used as indices must be of integer or boolean type: {index.dtype}"
        )
    return elementwise.operand(index)


def _has_arrays(items):
    return any(isinstance(item, ndarray) for item in items)


def _axes_taken(item):
    if isinstance(item, ndarray) and item.dtype.kind == "b":
        return item.ndim
    return int(item is not None and item is not Ellipsis)


class _Picks:
    """A key with arrays in it, and the shape that it picks."""

    def __init__(self, array, items):
        self.arrays = [item for item in items if isinstance(item, ndarray)]
        self._key, self._lengths = list(items), {}
        spare = array.ndim - sum(map(_axes_taken, items))
        if spare < 0:
            raise IndexError(f"too many indices for array: array is {array.ndim}-dimensional")
        trial, axis = list(items), 0
        for place, item in enumerate(items):
            if isinstance(item, ndarray) and item.dtype.kind == "b":
                self._key[place] = trial[place] = item.get()
            elif isinstance(item, ndarray):
                self._key[place], self._lengths[place] = item._view, array.shape[axis]
                trial[place] = np.broadcast_to(0, item.shape)
            axis += spare if item is Ellipsis else _axes_taken(item)
        self.shape = np.broadcast_to(False, array.shape)[tuple(trial)].shape

    def resolver(self):
        """A function that gives NumPy's key once the indices have their values."""
        key, lengths = self._key, self._lengths
        return lambda: tuple(
            item.astype(np.int64) % lengths[place] if place in lengths else item
            for place, item in enumerate(key)
        )
