"""Passes placeholders to a traced function in containers like the caller's, and notes changes to
those containers, which a replay would not repeat."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from aioflow.runtime import CONTAINERS, TreeDef, is_record, tree_children, tree_keys, tree_unflatten
from aioflow.tensor import Tensor


def call_with(
    changes: list[str], function: Any, tree: TreeDef, has_keywords: bool, *placeholders: Tensor
) -> Any:
    """`tree` describes `args`, or with `has_keywords` the pair `(args, keywords)`.

    If the function changes a container among them, the first change is described in `changes`.
    """
    given = tree_unflatten(tree, iter(placeholders))
    args, keywords = given if has_keywords else (given, {})
    snapshots = [
        (parameter, *snapshot)
        for parameter, value in (*enumerate(args), *keywords.items())
        for snapshot in _snapshots(value, "")
    ]
    result = function(*args, **keywords)
    for parameter, path, container, before in snapshots:
        after = _items(container)
        for key in (*before, *after):
            if key not in before or key not in after or before[key] is not after[key]:
                label, where = _describe_parameter(function, parameter)
                changes.append(
                    f"{where} changes {label}{path}{_accessor(container, key)}, in an argument, "
                    "which a replay would not do. Return a new container, or update a tensor in "
                    "place, as in `tensor[...] = value`"
                )
                return result
    return result


def _snapshots(value: Any, path: str) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    """Each container in `value`: the expression that leads to it, itself, and its items now."""
    if isinstance(value, CONTAINERS) or is_record(value):
        items = _items(value)
        yield path, value, items
        for key, item in items.items():
            yield from _snapshots(item, path + _accessor(value, key))


def _items(container: Any) -> dict[Any, Any]:
    """Leaves out cached properties: filling one in is not a change."""
    items = dict(zip(tree_keys(container), tree_children(container), strict=True))
    if isinstance(container, CONTAINERS):
        return items
    kind = type(container)
    return {k: v for k, v in items.items() if not isinstance(getattr(kind, k, 0), cached_property)}


def _accessor(container: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(container, (dict, list, tuple)) else f".{key}"


def _describe_parameter(function: Any, key: int | str) -> tuple[str, str]:
    """The name of an argument, and where the function is defined."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    where = "" if code is None else f" at {code.co_filename}:{code.co_firstlineno}"
    if isinstance(key, str):
        return key, where
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return names[key] if key < len(names) else f"args[{key}]", where
