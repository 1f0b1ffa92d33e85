"""Turns whatever a job returns into data that strict JSON can hold.

- A tensor or an instruction: its value, once it is ready.
- An array, tuple or set: a list.
- A dataclass or a mapping: an object. Keys become text, with `'` added to one that would collide.
- NaN and infinity: null.
- A path, date or complex number: text.
- A container inside itself, or over 100 deep: `"..."`.
- Anything else: its `repr`.
"""

import dataclasses
import datetime
import enum
import math
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

import aioflow as af
from aioflow.jobs.outcome import Json

__all__ = ["to_json"]

_MAX_DEPTH = 100
_MAX_INT_BITS = 14_000  # Python refuses to write or read over 4,300 decimal digits


def to_json(value: object) -> Json:
    """Waits for the tensors and instructions in `value`, and raises their failures."""
    return _convert(value, ())


def _convert(value: Any, parents: tuple[int, ...]) -> Json:
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    match value:
        case enum.Enum():
            return _convert(value.value, parents)
        case None | bool() | str():
            return value
        case int():
            return value if value.bit_length() <= _MAX_INT_BITS else hex(value)
        case float() | np.floating():
            # Through str, so that float32(0.1) is 0.1 rather than 0.10000000149011612.
            return float(str(value)) if math.isfinite(value) else None
        case af.Tensor():
            return _convert(value.numpy(), parents)
        case af.Instruction():
            return _convert(value.result(), parents)
        case np.datetime64() | np.timedelta64() | np.complexfloating() | complex():
            return str(value)
        case np.generic():
            return _convert(value.item(), parents)
        case np.ndarray():
            array = np.asarray(value) if isinstance(value, np.matrix) else value
            if array is np.ma.masked:
                return None
            return _convert(list(array) if array.ndim else array[()], parents)
        case os.PathLike():
            return os.fsdecode(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case bytes() | bytearray() | range():
            return repr(value)
        case Mapping():
            return _convert_mapping(value, parents)
        case Set():
            items = [_convert(item, parents) for item in value]
            return sorted(items, key=_set_order)
        case Sequence():
            return [_convert(item, parents) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _convert_mapping(fields, parents)
    try:
        # Arrays of other libraries, such as torch and pandas.
        return _convert(value.tolist(), parents) if hasattr(value, "tolist") else repr(value)
    except Exception:
        return object.__repr__(value)


def _convert_mapping(mapping: Mapping[Any, Any], parents: tuple[int, ...]) -> Json:
    converted: dict[str, Json] = {}
    for key, item in mapping.items():
        name = key if isinstance(key, str) else str(key)
        while name in converted or (name is not key and name in mapping):
            name += "'"  # 1 and "1" are different keys, and neither value may be lost
        converted[name] = _convert(item, parents)
    return converted


def _set_order(item: Json) -> tuple[float, str]:
    return (item, "") if isinstance(item, int | float) else (math.inf, str(item))
