"""Walks nested containers ("pytrees"): lists, tuples, dicts and `functools.partial` objects.

`tree_map` replaces the leaves of one value. `tree_flatten` splits a value into its leaves and a
hashable description of the rest, from which `tree_unflatten` builds any number of like values.
Those two also look inside dataclasses and other Mapping classes.
"""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Final

PLAIN: Final[frozenset[type]] = frozenset({int, float, bool, complex, str, type(None)})
CONTAINERS: Final[Any] = list, tuple, dict, partial
# A tokenizer's output is a `UserDict`. Other Mapping classes may be caches, not to be copied.
MAPPED: Final[Any] = (*CONTAINERS, UserDict)

# None for a leaf. Otherwise its form (one of those below), its type, whatever else is needed to
# rebuild it, and its children. Two are equal only if no function could tell their values apart.
TreeDef = tuple[str, type, Any, tuple[Any, ...]] | None

_CONSTANT: Final = "constant"
_FLOAT: Final = "float"
_SEQUENCE: Final = "sequence"
_MAPPING: Final = "mapping"
_PARTIAL: Final = "partial"
_DATACLASS: Final = "dataclass"

_EXACT: Final[frozenset[type]] = frozenset({int, bool, str, type(None)})
# As `Any`, or mypyc would bypass the methods of a subclass.
_DICT: Final[Any] = dict
_DEFAULT_DICT: Final[Any] = defaultdict
_SEQUENCES: Final[Any] = list, tuple
_MAPPING_CLASS: Final[Any] = Mapping
_OBJECT: Final[Any] = object


def is_record(value: Any) -> bool:
    """Whether it is walked by its attributes: a dataclass, or a Mapping such as `UserDict`.

    A hashable Mapping may well be a constant, so it stays one.
    """
    kind: Any = type(value)
    if isinstance(value, _MAPPING_CLASS) and kind.__hash__ is None and hasattr(value, "__dict__"):
        return True
    return dataclasses.is_dataclass(kind)


def tree_children(container: Any) -> list[Any]:
    """What one of `CONTAINERS`, or a dataclass, holds."""
    if isinstance(container, _SEQUENCES):
        return list(container)
    if isinstance(container, _DICT):
        return list(container.values())
    return [getattr(container, name) for name in tree_keys(container)]


def tree_keys(container: Any) -> list[Any]:
    """The index, key or attribute name of each of its `tree_children`."""
    if isinstance(container, _SEQUENCES):
        return list(range(len(container)))
    if isinstance(container, _DICT):
        return list(container)
    if isinstance(container, partial):
        return ["func", "args", "keywords"]
    if hasattr(container, "__dict__"):
        return list(vars(container))
    return [each.name for each in dataclasses.fields(container) if hasattr(container, each.name)]


class TreeMapper:
    """A walk that replaces leaves. `path` holds the ids of the containers around a value."""

    __slots__ = ()

    def visit(self, value: Any, path: tuple[int, ...]) -> Any:
        """The replacement for a leaf or a container, or `value` itself to keep it."""
        raise NotImplementedError

    def visit_children(self, container: Any, path: tuple[int, ...]) -> list[Any] | None:
        """The replacements for its children; None if none changes, or if it is inside itself."""
        children = tree_children(container)
        if PLAIN.issuperset(map(type, children)) or id(container) in path:
            return None
        path = (*path, id(container))
        changed = False
        for at in range(len(children)):
            new = self.visit(children[at], path)
            if new is not children[at]:
                children[at], changed = new, True
        return children if changed else None


class _LeafMapper(TreeMapper):
    def __init__(self, function: Any, leaf_types: Any) -> None:
        self.function = function
        self.leaf_types = leaf_types

    def visit(self, value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, self.leaf_types):
            return self.function(value)
        if isinstance(value, MAPPED):
            children = self.visit_children(value, path)
            if children is not None:
                return builder_like(value)(children)
        return value


def tree_map(function: Callable[[Any], Any], value: Any, leaf_types: tuple[type, ...]) -> Any:
    """`value` with `function` applied to its leaves. A container that holds none is not copied."""
    return _LeafMapper(function, leaf_types).visit(value, ())


def builder_like(container: Any) -> Any:
    """A function, to be called once, that makes a container like this from other children."""
    if isinstance(container, _DICT):  # a copy keeps the attributes of a subclass
        empty: Any = copy.copy(container)
        empty.clear()
        return partial(_fill, empty, list(container))
    if not isinstance(container, CONTAINERS):
        return partial(_build_dataclass, type(container), tree_keys(container))
    return _build_partial if isinstance(container, partial) else _sequence_builder(type(container))


def tree_flatten(value: Any, leaves: list[Any], leaf_types: tuple[type, ...]) -> TreeDef:
    """The structure of `value`. What it holds of exactly `leaf_types` is appended to `leaves`.

    Anything else that is no container is a constant, and part of the structure.
    """
    kind = type(value)
    if kind in leaf_types:
        leaves.append(value)
        return None
    if kind in _EXACT:
        return _CONSTANT, kind, value, ()
    extra: Any = None
    if isinstance(value, _SEQUENCES):
        if kind not in _SEQUENCES and not hasattr(kind, "_make"):  # its constructor is unknown
            return _CONSTANT, kind, value, ()
        form = _SEQUENCE
    elif isinstance(value, _DICT):
        keys = tuple([(type(key), key) for key in value])  # as keys, 1 equals 1.0 and True
        factory = value.default_factory if isinstance(value, _DEFAULT_DICT) else None
        form, extra = _MAPPING, (keys, factory)
    elif kind is partial:
        form = _PARTIAL
    elif kind is float or _is_inexact(value):
        return _FLOAT, kind, _FloatKey(value), ()
    elif is_record(value):
        form, extra = _DATACLASS, tuple(tree_keys(value))
    else:
        return _CONSTANT, kind, value, ()
    children = [tree_flatten(child, leaves, leaf_types) for child in tree_children(value)]
    return form, kind, extra, tuple(children)


def tree_unflatten(tree: TreeDef, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    form, kind, extra, subtrees = tree
    if form == _CONSTANT:
        return extra
    if form == _FLOAT:
        return extra.value
    children = [tree_unflatten(each, leaves) for each in subtrees]
    if form == _SEQUENCE:
        return _sequence_builder(kind)(children)
    if form == _PARTIAL:
        return _build_partial(children)
    if form == _DATACLASS:
        return _build_dataclass(kind, extra, children)
    keys, factory = extra
    empty = kind(factory) if issubclass(kind, _DEFAULT_DICT) else kind()
    return _fill(empty, [key for _, key in keys], children)


def tree_constants(tree: TreeDef) -> list[Any]:
    """The values in it that are neither leaves nor containers."""
    if tree is None:
        return []
    if tree[0] in (_CONSTANT, _FLOAT):
        return [tree_unflatten(tree, iter(()))]
    return [each for subtree in tree[3] for each in tree_constants(subtree)]


def is_tuple_of_leaves(tree: TreeDef) -> bool:
    return tree is not None and tree[1] is tuple and not any(tree[3])


class _FloatKey:
    """A float that compares by its text. As numbers, 0.0 equals -0.0 and NaN equals nothing."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.text = repr(value)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FloatKey) and other.text == self.text


def _is_inexact(value: Any) -> bool:
    """Whether it is a floating-point number, real or complex, of Python's or of NumPy's."""
    return isinstance(value, numbers.Complex) and not isinstance(value, numbers.Rational)


def _sequence_builder(kind: Any) -> Any:
    return getattr(kind, "_make", kind)  # a named tuple's constructor takes no list


def _build_partial(children: list[Any]) -> Any:
    return partial(children[0], *children[1], **children[2])


def _build_dataclass(kind: Any, names: Any, children: list[Any]) -> Any:
    instance = _OBJECT.__new__(kind)
    for name, child in zip(names, children, strict=True):
        _OBJECT.__setattr__(instance, name, child)  # it may be frozen
    return instance


def _fill(mapping: Any, keys: list[Any], children: list[Any]) -> Any:
    for key, child in zip(keys, children, strict=True):
        mapping[key] = child
    return mapping
