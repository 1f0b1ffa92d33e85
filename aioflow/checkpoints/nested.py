"""Nested values, such as an optimizer's `state_dict`, in a format that holds only named tensors.

Each tensor is named by its path, as in `optimizer.state.0.exp_avg`. All else is JSON under one key
of the metadata. There a list, a number, text and null stand for themselves, and the rest is
`{"dict": [[key, value], ...]}`, `{"tuple": [...]}`, `{"tensor": name}` or `{"torch": name}`.
Beside "dict" may stand "counter", for the milestones of torch's `MultiStepLR`, or "versions", for
the attribute `_metadata` in which a `state_dict` tells each module the format of its entries.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aioflow.checkpoints.safetensors import METADATA, BadFile
from aioflow.runtime import type_name

STRUCTURE = "aioflow.structure"

_SCALARS = (str, int, float, type(None))
_MAX_DEPTH = 64


def is_nested(values: Mapping[Any, Any]) -> bool:
    """Whether it is more than tensors by name. A number or a list of numbers makes a tensor."""

    def is_structure(value: Any, depth: int = 0) -> bool:
        if isinstance(value, (list, tuple)):
            return depth > _MAX_DEPTH or any(is_structure(each, depth + 1) for each in value)
        return isinstance(value, Mapping)

    return any(isinstance(key, int) or is_structure(value) for key, value in values.items())


def flatten(values: Mapping[Any, Any]) -> tuple[dict[str, Any], str]:
    """The arrays by name, and the JSON that describes the whole."""
    arrays: dict[str, Any] = {}
    torch = sys.modules.get("torch")

    def describe(value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > _MAX_DEPTH:
            raise ValueError(f"save: {path[0]!r} contains itself, or is over {_MAX_DEPTH} deep")
        if isinstance(value, np.generic) and isinstance(value.item(), _SCALARS):
            value = value.item()
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, (list, tuple)):
            items = [describe(each, (*path, index)) for index, each in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        name = ".".join(map(str, path))
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, _SCALARS):
                    raise TypeError(f"save: a key must be text or a number, not {type_name(key)}")
            pairs = [[key, describe(each, (*path, key))] for key, each in value.items()]
            if isinstance(value, OrderedDict) and (versions := getattr(value, "_metadata", None)):
                return {"dict": pairs, "versions": describe(versions, (*path, "_metadata"))}
            return {"dict": pairs} | ({"counter": True} if isinstance(value, Counter) else {})
        if not (hasattr(value, "__array__") or isinstance(value, complex)):
            raise TypeError(
                f"save: {name!r} is {type_name(value)}; a checkpoint holds tensors, arrays, "
                "numbers, text and None, in dicts, lists and tuples"
            )
        while name in arrays or name == METADATA:  # the keys 0 and "0" give one path
            name += "'"
        is_torchs = torch is not None and isinstance(value, torch.Tensor)
        arrays[name] = value.detach() if is_torchs else value  # such as the last loss
        return {"torch" if is_torchs else "tensor": name}

    return arrays, json.dumps(describe(values, ()), separators=(",", ":"))


def unflatten(structure: str, tensor: Callable[[str, bool], Any]) -> dict[Any, Any]:
    """`tensor(name, was_torch)` gives each one, or raises `KeyError`."""

    def build(node: Any) -> Any:
        match node:
            case list(items):
                return [build(each) for each in items]
            case {"tuple": list(items)}:
                return tuple(build(each) for each in items)
            case {"dict": list(pairs), "versions": versions}:
                state = OrderedDict(build({"dict": pairs}))
                vars(state)["_metadata"] = build(versions)
                return state
            case {"dict": list(pairs)}:
                values = {key: build(each) for key, each in pairs}
                return Counter(values) if "counter" in node else values
            case {"tensor": str(name)} | {"torch": str(name)}:
                return tensor(name, "torch" in node)
            case dict():
                raise ValueError("an unknown kind of value")
        return node

    try:
        return dict(build(json.loads(structure)).items())
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise BadFile(f"is damaged: its {STRUCTURE} is not valid ({error!r})") from None
