"""Takes the tensors out of nested containers, and puts others back in their places."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from aioflow.tensor import Tensor

# None for a tensor; otherwise how it is made, its type, what else that takes, and its children.
# Two are equal only if a function could not tell them apart, so one can key a cache.
Tree = tuple[str, type, Any, tuple[Any, ...]] | None
Contents = list[tuple[str, Any, dict[Any, Any]]]

_EXACT = frozenset({int, bool, str, type(None)})
_ROUNDED = (float, complex, np.inexact)


class _Exactly:
    """A float as a key. As values, 0.0 equals -0.0 and NaN equals nothing."""

    __slots__ = ("_text", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._text = value, repr(value)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Exactly) and other._text == self._text


def flatten(value: Any, leaves: list[Any], leaf_types: tuple[type, ...] = (Tensor,)) -> Tree:
    """The structure of `value`. Its tensors are appended to `leaves`."""
    kind = type(value)
    if kind in leaf_types:
        leaves.append(value)
        return None
    if kind in _EXACT:
        return "plain", kind, value, ()
    extra: Any = None
    if isinstance(value, (tuple, list)):
        if kind is not tuple and kind is not list and not hasattr(kind, "_make"):
            return "plain", kind, value, ()
        form, items = "sequence", value
    elif isinstance(value, dict):
        keys = tuple([(type(key), key) for key in value])
        form, items = "mapping", list(value.values())
        extra = keys, value.default_factory if isinstance(value, defaultdict) else None
    elif kind is partial:
        form, items = "partial", (value.func, value.args, value.keywords)
    elif isinstance(value, _ROUNDED):
        return "number", kind, _Exactly(value), ()
    elif dataclasses.is_dataclass(kind):
        extra = tuple(vars(value) if hasattr(value, "__dict__") else _field_names(kind))
        form, items = "record", [getattr(value, name) for name in extra]
    else:
        return "plain", kind, value, ()
    return form, kind, extra, tuple([flatten(item, leaves, leaf_types) for item in items])


def rebuild(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    form, kind, extra, children = tree
    if form == "plain":
        return extra
    if form == "number":
        return extra.value
    items = [rebuild(child, leaves) for child in children]
    if form == "sequence":
        return getattr(kind, "_make", kind)(items)
    if form == "partial":
        return partial(items[0], *items[1], **items[2])
    if form == "mapping":
        mapping: Any = kind(extra[1]) if issubclass(kind, defaultdict) else kind()
        for (_, key), item in zip(extra[0], items, strict=True):
            mapping[key] = item
        return mapping
    record: Any = object.__new__(kind)
    for name, item in zip(extra, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def is_tuple_of_leaves(tree: Tree) -> bool:
    return tree is not None and tree[1] is tuple and not any(tree[3])


def plain_values(tree: Tree) -> Iterator[Any]:
    if tree is not None:
        form, _, _, children = tree
        if form in ("plain", "number"):
            yield rebuild(tree, iter(()))
        for child in children:
            yield from plain_values(child)


def contents(value: Any, path: str = "") -> Contents:
    """Every container in `value`, with the way to it and what it holds now."""
    items = _items(value)
    found: Contents = [(path, value, items)] if items is not None else []
    for key, item in (items or {}).items():
        found += contents(item, path + _step(value, key))
    return found


def first_change(before: Contents) -> str | None:
    """The way to something that has since been assigned, added or removed."""
    for path, container, items in before:
        now = _items(container) or {}
        for key in (*items, *now):
            if key not in items or key not in now or items[key] is not now[key]:
                return path + _step(container, key)
    return None


def _items(value: Any) -> dict[Any, Any] | None:
    kind = type(value)
    if isinstance(value, dict):
        return dict(value)
    if kind is list or isinstance(value, tuple):
        return dict(enumerate(value))
    if not dataclasses.is_dataclass(kind):
        return None
    names = vars(value) if hasattr(value, "__dict__") else _field_names(kind)
    stored = [x for x in names if not isinstance(getattr(kind, x, None), cached_property)]
    return {name: getattr(value, name) for name in stored if hasattr(value, name)}


def _step(container: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(container, (dict, list, tuple)) else f".{key}"


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]
