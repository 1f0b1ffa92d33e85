"""Checks of the arguments of loaders and pipelines. `what` names one, as in "Loader: seed"."""

from __future__ import annotations

import inspect
import operator
from functools import partial
from types import CoroutineType
from typing import Any


def integer(what: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number


def flag(what: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def plain_function(what: str, value: Any) -> Any:
    """Or None."""
    if value is not None and (not callable(value) or is_async(value)):
        raise TypeError(f"{what} must be a plain function, not {value!r}")
    return value


def is_async(function: Any) -> bool:
    """Whether calling it gives a coroutine or an async generator."""
    function = _without_partials(function)
    return callable(function) and any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )


def refuse_coroutine(owner: str, result: Any) -> None:
    """For what a plain function returned."""
    if type(result) is CoroutineType:
        result.close()
        raise TypeError(
            f"{owner}: a plain function returned a coroutine; pass an `async def` function, or a "
            "functools.partial of one"
        )


def is_generator_function(value: Any) -> bool:
    return inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value)


def name_of(value: Any) -> str:
    """The name of a function or a generator, or else of the value's class."""
    value = _without_partials(value)
    if inspect.isroutine(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return (value if isinstance(value, type) else type(value)).__name__


def _without_partials(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function
