"""A sample taken apart into its leaves, and a batch put together in the same shape."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices.dtypes import is_bfloat16, load_bfloat16
from aioflow.tensor import Tensor

# (ARRAY, shape, dtype), NUMBER, OBJECT, or a container's (type, keys or None, structures).
# Plain tuples, so that one `==` says whether two samples fit the same batch.
Structure = tuple[Any, ...]
ARRAY = "array"
NUMBER: Structure = ("number",)
OBJECT: Structure = ("object",)

_NUMBERS: tuple[type, ...] = (bool, int, float, complex)
_NUMERIC_KINDS = "biufc"


class Flat(NamedTuple):
    structure: Structure
    leaves: list[Any]

    def detached(self) -> Flat:
        """With arrays of its own: a worker's may be overwritten by its next sample."""
        copies = [leaf.copy() if is_numeric(leaf) else leaf for leaf in self.leaves]
        return Flat(self.structure, copies)


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        value.dtype.kind in _NUMERIC_KINDS or is_bfloat16(value.dtype)
    )


def is_leaf(structure: Structure) -> bool:
    return type(structure[0]) is str


def flatten(sample: Any, keep_bfloat16: bool = False) -> Flat:
    """Unless it is to be kept, torch's bfloat16 becomes float32."""
    if sample is None:
        raise TypeError("the sample is None; is a `return` missing?")
    leaves: list[Any] = []
    return Flat(_flatten(sample, leaves, keep_bfloat16), leaves)


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if is_leaf(structure):
        return next(leaves)
    kind, keys, children = structure
    return _put_together(kind, keys, [rebuild(child, leaves) for child in children])


def leaf_structures(structure: Structure) -> list[Structure]:
    if is_leaf(structure):
        return [structure]
    return [leaf for child in structure[2] for leaf in leaf_structures(child)]


def map_arrays(value: Any, function: Callable[[Any], Any]) -> Any:
    """`value` with `function` of each NumPy array. A container that has none is left as it is."""
    if is_numeric(value):
        return function(value)
    if (parts := _take_apart(value)) is None:
        return value
    kind, keys, items = parts
    mapped = [map_arrays(item, function) for item in items]
    unchanged = all(new is old for new, old in zip(mapped, items, strict=True))
    return value if unchanged else _put_together(kind, keys, mapped)


def _flatten(value: Any, leaves: list[Any], keep_bfloat16: bool) -> Structure:
    kind = type(value)
    if kind in _NUMBERS:
        leaves.append(value)
        return NUMBER
    if kind is tuple:
        return tuple, None, tuple([_flatten(item, leaves, keep_bfloat16) for item in value])
    array = value if kind is np.ndarray else _as_array(value, keep_bfloat16)
    if is_numeric(array):
        leaves.append(array)
        return ARRAY, array.shape, array.dtype
    for number in _NUMBERS:  # an IntEnum, say
        if isinstance(value, number):
            return _flatten(number(value), leaves, keep_bfloat16)
    is_text = isinstance(value, list) and all(isinstance(item, (str, bytes)) for item in value)
    if is_text or (parts := _take_apart(value)) is None:
        leaves.append(value)
        return OBJECT
    return parts[0], parts[1], tuple([_flatten(item, leaves, keep_bfloat16) for item in parts[2]])


def _as_array(value: Any, keep_bfloat16: bool) -> Any:
    """`value` as a NumPy array if it stands for one, else None."""
    if isinstance(value, list):
        return np.array(value) if value and _holds_numbers(value) else None
    if isinstance(value, (str, bytes, Mapping)):
        return None
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("tensors have no mask; give the array's filled() values")
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        if keep_bfloat16 and value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy(force=True).view(load_bfloat16())
        lacking = value.is_floating_point() and value.itemsize < 4 and value.dtype != torch.float16
        return (value.float() if lacking else value).numpy(force=True)
    kind = type(value)
    if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
        return np.asarray(value)
    return None


def _holds_numbers(items: list[Any]) -> bool:
    """Whether it is a list of numbers, or of equally long lists of them."""
    kinds = set(map(type, items))
    if kinds == {list}:
        return len(set(map(len, items))) == 1 and _holds_numbers([x for row in items for x in row])
    return all(issubclass(kind, (*_NUMBERS, np.number, np.bool_)) for kind in kinds)


def _take_apart(value: Any) -> tuple[type, tuple[Any, ...] | None, Sequence[Any]] | None:
    if isinstance(value, Mapping):
        return type(value), tuple(value), list(value.values())
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", None)
        return (tuple if fields is None else type(value)), fields, value
    if isinstance(value, list):
        return list, None, value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = tuple(field.name for field in dataclasses.fields(value))
        return type(value), names, [getattr(value, name) for name in names]
    return None


def _put_together(kind: Any, keys: Any, items: list[Any]) -> Any:
    if keys is None:
        return kind(items)
    if issubclass(kind, Mapping):
        return _mapping(kind, dict(zip(keys, items, strict=True)))
    if issubclass(kind, tuple):
        return kind._make(items)
    record = object.__new__(kind)  # its `__post_init__` was written for one sample
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def _mapping(kind: Any, items: dict[Any, Any]) -> Any:
    """Of that class, if its constructor takes the items as a dict or as keywords; else a dict."""
    if kind is not dict:
        for arguments, keywords in (((items.copy(),), {}), ((), items)):
            with contextlib.suppress(Exception):
                made = kind(*arguments, **keywords)
                if len(made) == len(items) and all(made[key] is items[key] for key in items):
                    return made
    return items
