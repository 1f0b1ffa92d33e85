"""Questions about dtypes, and about what this library can do. None of them issues work."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from aioflow import devices
from aioflow.devices import Device
from aioflow.devices.dtypes import kind_of
from aioflow.devices.interface import DType
from aioflow.runtime import type_name
from aioflow.tensor import protocols
from aioflow.tensor.core import checks, dtypes
from aioflow.tensor.core.dispatch import NUMBERS
from aioflow.tensor.core.tensor import Tensor

__array_api_version__ = protocols.API_VERSIONS[-1]

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's name for `smallest_normal`."""
        return self.smallest_normal


@dataclasses.dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype or tensor, as Python numbers; if complex, of its parts."""
    dtype = _dtype_of("finfo", type)
    if kind_of(dtype) not in "fc":
        raise ValueError(f"finfo: {dtype} is not a floating dtype")
    info = dtypes.float_info(dtype)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, *limits, info.dtype)  # type: ignore[call-arg, arg-type]


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype or tensor."""
    dtype = _dtype_of("iinfo", type)
    if dtype.kind not in "iu":
        raise ValueError(f"iinfo: {dtype} is not an integer dtype")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these tensors, dtypes and Python numbers promote to."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: needs at least one tensor or dtype")
    return dtypes.promote(
        *[x if type(x) in NUMBERS else _dtype_of("result_type", x) for x in arrays_and_dtypes]
    )


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether a dtype or tensor promotes to the dtype `to`."""
    return np.can_cast(_dtype_of("can_cast", from_), dtypes.supported("can_cast", to))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is this dtype, of a kind such as "integral", or any in a tuple of those."""
    if not isinstance(dtype, (np.dtype, type)):
        raise TypeError(f"isdtype: expected a dtype, not {type_name(dtype)}")
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return True in [_matches(np.dtype(dtype), each) for each in kinds]


def _matches(dtype: DType, kind: Any) -> bool:
    if isinstance(kind, str):
        checks.check_choice("isdtype", "kind", kind, tuple(_KINDS))
        return kind_of(dtype) in _KINDS[kind]
    if not isinstance(kind, (np.dtype, type)):
        raise TypeError(f"isdtype: a kind is a dtype or a name, not {type_name(kind)}")
    return dtype == kind


def _dtype_of(caller: str, x: Any) -> DType:
    if x is None:  # NumPy would take it for float64
        raise TypeError(f"{caller}: expected a tensor or dtype, not None")
    return dtypes.supported(
        caller, x.dtype if isinstance(x, (Tensor, np.ndarray, np.generic)) else x
    )


class __array_namespace_info__:
    """The standard's inspection namespace. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return devices.default_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices.present())

    def default_dtypes(self, *, device: Device | str | None = None) -> dict[str, DType]:
        devices.find(device)
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: Device | str | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes by name, which leaves out the 16-bit floats."""
        devices.find(device)
        standard = [each for each in dtypes.ALL if each != dtypes.float16]
        return {each.name: each for each in standard if kind is None or isdtype(each, kind)}
