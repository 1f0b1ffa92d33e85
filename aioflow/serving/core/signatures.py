"""What kind of callable a user has given."""

from __future__ import annotations

import functools
import inspect
from typing import Any


def unwrapped(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def name_of(fn: Any) -> str:
    inner = unwrapped(fn)
    return str(getattr(inner, "__qualname__", type(inner).__name__)).rpartition("<locals>.")[2]


def is_async(fn: Any) -> bool:
    inner = unwrapped(fn)
    kinds = inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(is_kind(each) for is_kind in kinds for each in (inner, type(inner).__call__))


def accepts(fn: Any, count: int) -> bool:
    """Whether it can be called with that many arguments."""
    try:
        inspect.signature(fn).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        return count == 1
    return True


def is_method(kind: str, fn: Any, name: str) -> bool:
    """Whether it takes `self` before its list. Raises if it does not take one list."""
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # a built-in
        return False
    takes_self = next(iter(signature.parameters), None) in ("self", "cls")
    if not takes_self and accepts(fn, 1):
        return False
    if (takes_self or "." in name) and accepts(fn, 2):
        return True
    listed = "items" if kind == "batched" else "requests"
    raise TypeError(
        f"{kind}: {name}{signature} must take one list of {listed}, after `self` if it is a "
        "method; put what differs between calls into the item, as a tuple"
    )
