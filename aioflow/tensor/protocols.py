"""What NumPy's own functions do with tensors, and how libraries find our namespace."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from aioflow.tensor.core.table import OPS, UFUNCS
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.ops import indexing

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

_OP_OF_UFUNC = {ufunc: OPS[name] for name, ufunc in UFUNCS.items()} | {np.matmul: OPS["matmul"]}
# These would call a tensor's method of the same name, where the rest ask for its value.
_CALLING_METHODS = """
    all amax amin any argmax argmin argsort around clip cumprod cumsum diagonal imag max mean min
    moveaxis nonzero prod real repeat reshape rollaxis round squeeze std sum swapaxes take transpose
    var
"""
_CALLS_A_METHOD = frozenset(getattr(np, name) for name in _CALLING_METHODS.split())


def ufunc_call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """A plain call gives a tensor; NumPy does any other form itself, on the awaited values."""
    if method == "__call__" and ufunc in _OP_OF_UFUNC:
        if not options:
            return apply(_OP_OF_UFUNC[ufunc], inputs)
        if options.keys() == {"out"} and isinstance(out := options["out"][0], Tensor):
            return indexing.apply_into(_OP_OF_UFUNC[ufunc], inputs, out)
    if method == "at" and ufunc is np.add and isinstance(inputs[0], Tensor):
        indexing.add_at(*inputs)
        return None
    written = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(each, Tensor) for each in written):
        raise TypeError(
            f"numpy.{ufunc.__name__} cannot write into a tensor in this form; "
            "assign its result, as in t[...] = result"
        )
    if "where" in options:
        options["where"] = _value(options["where"])
    return getattr(ufunc, method)(*map(_value, inputs), **options)


def function_call(function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """NumPy does the work itself, on the awaited values."""
    implementation = getattr(function, "_implementation", None)
    if implementation is None or not all(issubclass(each, (Tensor, np.ndarray)) for each in types):
        return NotImplemented
    if function in _CALLS_A_METHOD:
        args = [*map(_value, args[:1]), *args[1:]]
        options = {key: _value(x) if key in ("a", "val") else x for key, x in options.items()}
    return implementation(*args, **options)


def namespace(api_version: str | None) -> Any:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(
            f"version {api_version!r} of the array API standard is not one of "
            + ", ".join(API_VERSIONS)
        )
    return sys.modules["aioflow"]


def _value(x: Any) -> Any:
    return x.numpy() if isinstance(x, Tensor) else x
