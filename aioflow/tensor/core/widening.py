"""Runs an op on bfloat16 as float32, and rounds its result once.

ml_dtypes adds bfloat16 up in bfloat16, so that a sum of ones stops at 256, and its dtype rules
differ between releases. Here it is relied on only to store and to cast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from aioflow.devices import Device
from aioflow.devices.dtypes import is_bfloat16, load_bfloat16
from aioflow.devices.interface import Array
from aioflow.tensor.core import dtypes
from aioflow.tensor.core.spec import Spec, spec_of

Params = dict[str, Any]


def is_needed(operands: Sequence[Any], params: Params) -> bool:
    found = [each.dtype for each in operands if isinstance(each, Spec)]
    return any(map(is_bfloat16, [*found, params.get("dtype")]))


def result_dtype(rule: Callable[..., Any], ones: Sequence[Any], params: Params) -> Any:
    """An op's dtype rule, which treats bfloat16 as it does float16. Together they make float32."""
    wanted = params.get("dtype")
    given = [wanted, *[getattr(each, "dtype", None) for each in ones]]
    mixed = any(each is not None and each == dtypes.float16 for each in given)
    stand_in = dtypes.float32 if mixed else dtypes.float16
    ones = [x.astype(stand_in) if is_bfloat16(getattr(x, "dtype", None)) else x for x in ones]
    found = rule(*ones, **(params | {"dtype": stand_in} if is_bfloat16(wanted) else params))
    return load_bfloat16() if is_bfloat16(wanted) or (found == stand_in and not mixed) else found


def filling(compute: Callable[..., Array], *, elementwise: bool) -> Callable[..., None]:
    """The `compute` of an op that fills its result."""

    def widened(device: Device, out: Array, *arrays: Any, **params: Any) -> None:
        def piece(*parts: Any, out: Array) -> None:
            wide = device._empty(out.shape, dtypes.float32) if is_bfloat16(out.dtype) else out
            compute(device, wide, *_operands(parts, elementwise), **_params(params))
            if wide is not out:
                out[...] = wide

        if elementwise:
            device._map(piece, arrays, out)
        else:
            piece(*arrays, out=out)

    return widened


def returning(compute: Callable[..., Array], *, narrows: bool) -> Callable[..., Array]:
    """The `compute` of an op that returns its result, which is bfloat16 if it `narrows`."""

    def widened(device: Device, _: None, *arrays: Any, **params: Any) -> Array:
        made = compute(device, None, *_operands(arrays, False), **_params(params))
        return made.astype(load_bfloat16()) if narrows else made

    return widened


def direct(rule: Callable[..., Any], *, elementwise: bool) -> Callable[..., Any]:
    """An op's `direct` rule."""

    def widened(result: Spec, *operands: Any, **params: Any) -> Any:
        kernel = rule(*map(_spec, (result, *operands)), **_params(params))
        if kernel is None:
            return None
        dtype = result.dtype
        return lambda *arrays: kernel(*_operands(arrays, elementwise)).astype(dtype, copy=False)

    return widened


def _operands(given: Sequence[Any], elementwise: bool) -> list[Any]:
    """As in NumPy, a Python number first takes the dtype of the arrays beside it, so that
    `asarray(0.1, bfloat16) == 0.1`."""
    wide, numbers, narrow = [], False, elementwise
    for each in given:
        dtype = getattr(each, "dtype", None)
        if dtype is None:
            numbers = True
        elif is_bfloat16(dtype):
            each = each.astype(dtypes.float32)
        elif dtype.itemsize > 1:
            narrow = False
        wide.append(each)
    if not (numbers and narrow):
        return wide
    rounded = load_bfloat16().type
    return [float(rounded(float(x))) if type(x) in (int, float) else x for x in wide]


def _params(params: Params) -> Params:
    return params | {"dtype": dtypes.float32} if is_bfloat16(params.get("dtype")) else params


def _spec(operand: Any) -> Any:
    if isinstance(operand, Spec) and is_bfloat16(operand.dtype):
        return spec_of(operand.shape, dtypes.float32, operand.device, operand.ndim)
    return operand
