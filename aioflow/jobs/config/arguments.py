"""Checks `args` against the job function's signature, so that a typo stops the run at once.

These annotations are checked, as are unions of them. Any other value arrives as it was read.

- `int`: a whole number; `1e6` arrives as an `int`.
- `float`: any number.
- `bool`: `true` or `false`.
- `str`: any scalar but null, as written: `1.10` arrives as `"1.10"`.
- `pathlib.Path`: the same, as a `Path`, with `~` expanded.
- `Literal[...]`, `None`: those values.
- `list[T]`, `dict[K, T]`: a list or a mapping, with each value checked against `T`.

Not done by a library. msgspec refuses annotations such as `Path | str`. pydantic either refuses
`1e6` for an `int` (strict) or takes `true` for one (lax). Neither can give a `str` parameter `1.10`
as it was written.
"""

import contextlib
import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aioflow.jobs.config.errors import ConfigError, Location, suggest
from aioflow.jobs.config.nodes import Node

__all__ = ["bind_arguments"]

_Parameter = inspect.Parameter

_TYPE_NAMES: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    list: "a list",
    dict: "a mapping",
    type(None): "null",
}


def bind_arguments(
    function: Callable[..., object],
    label: str,
    args: Mapping[str, Node],
    location: Location,
) -> dict[str, object]:
    """Keywords for `function`, which errors call `label`. `location` is that of `args` itself."""
    parameters = _parameters(function)
    if parameters is None:
        return {name: node.unwrap() for name, node in args.items()}
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for parameter in parameters:
        if parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
            cause = f"{label} takes {parameter.name!r} by position only, but args are keywords"
            raise ConfigError(location, cause)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for name, node in args.items():
            if name not in named:
                cause = f"{label} takes no argument {name!r}{suggest(name, named)}"
                raise ConfigError(node.location, cause)
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in args]:
        raise ConfigError(location, f"{label} needs {', '.join(map(repr, missing))} under args")

    return {
        name: _convert(f"args.{name}", node, _annotation(function, named.get(name)))
        for name, node in args.items()
    }


def _parameters(function: Callable[..., object]) -> list[_Parameter] | None:
    # A decorator may supply or rename arguments, so its signature counts, unless it takes **kwargs.
    with contextlib.suppress(TypeError, ValueError):
        own = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            return own
    with contextlib.suppress(TypeError, ValueError):
        return list(inspect.signature(function).parameters.values())
    return None


def _annotation(function: Callable[..., object], parameter: _Parameter | None) -> Any:
    if parameter is None or parameter.annotation is parameter.empty:
        return Any
    # Resolved one at a time: a name imported only for type checkers must not disable other checks.
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        hint = typing.get_type_hints(holder, namespace)["hint"]
        return hint | None if parameter.default is None else hint
    except Exception:
        return Any


def _convert(key: str, node: Node, annotation: Any) -> object:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    literals = [
        value
        for option in options
        if typing.get_origin(option) is typing.Literal
        for value in typing.get_args(option)
    ]
    kinds = {typing.get_origin(option) or option: option for option in options}
    kinds.pop(typing.Literal, None)
    if not kinds.keys() <= _TYPE_NAMES.keys():
        return node.unwrap()

    value = node.value
    if type(value) in kinds:
        item_types = typing.get_args(kinds[type(value)]) or (Any,)
        if isinstance(value, list):
            return [_convert(f"{key}[{i}]", item, item_types[-1]) for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {k: _convert(f"{key}.{k}", item, item_types[-1]) for k, item in value.items()}
        return value
    if any(type(value) is type(literal) and value == literal for literal in literals):
        return value
    if type(value) is int and float in kinds:
        return value
    if isinstance(value, float) and value.is_integer() and int in kinds:
        return int(value)  # 1e6
    if value is not None and node.text is not None:
        if str in kinds or node.text in literals:
            return node.text
        if Path in kinds and node.text:
            return Path(os.path.expanduser(node.text))
    expected = " or ".join([*map(repr, literals), *(_TYPE_NAMES[kind] for kind in kinds)])
    raise ConfigError(node.location, f"{key} must be {expected}, not {node.describe()}")
