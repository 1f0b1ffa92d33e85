"""`@af.op`: a user's function on device arrays as a tensor op."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from aioflow import devices
from aioflow.devices.interface import assign
from aioflow.runtime import origin
from aioflow.runtime.arguments import Binding, call_loaded
from aioflow.runtime.instruction import build
from aioflow.runtime.issuing import issue
from aioflow.runtime.states import USER
from aioflow.tensor import dispatch, dtypes, importing, shapes
from aioflow.tensor.spec import Spec, spec_of
from aioflow.tensor.storage import Buffer, new_buffer
from aioflow.tensor.tensor import Tensor
from aioflow.tensor.tracing import tracer

TensorOp = Callable[..., Tensor]
ShapeRule = Callable[..., shapes.ShapeLike]


@overload
def op(
    fn: Callable[..., Any], /, *, shape: ShapeRule | None = None, dtype: Any = None
) -> TensorOp: ...
@overload
def op(
    *, shape: ShapeRule | None = None, dtype: Any = None
) -> Callable[[Callable[..., Any]], TensorOp]: ...
def op(
    fn: Callable[..., Any] | None = None, /, *, shape: ShapeRule | None = None, dtype: Any = None
) -> Any:
    """Make a tensor op from a function that takes device arrays and returns one.

    `shape` is called at issue with the op's arguments, each tensor replaced by its shape, and gives
    the result's. The dtype is then that of the tensors promoted together, unless `dtype` names it.
    With no rule both come from the result, so asking for them waits; further ops on it do not.
    """
    if fn is None:
        return functools.partial(op, shape=shape, dtype=dtype)
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError("op: expected a plain function; use af.submit for a coroutine function")
    if shape is not None and not callable(shape):
        raise TypeError(f"op: shape must be a function of the arguments' shapes, not {shape!r}")
    name = getattr(fn, "__name__", type(fn).__name__)
    declared = None if dtype is None else dtypes.supported(name, dtype)

    @functools.wraps(fn)
    def issue_op(*args: Any, **keywords: Any) -> Tensor:
        if any(map(_is_host_array, (*args, *keywords.values()))):
            given = (
                each.device for each in (*args, *keywords.values()) if isinstance(each, Tensor)
            )
            snapshot = functools.partial(_as_operand, name, devices.find(next(given, None)))
            args = tuple(map(snapshot, args))
            keywords = {key: snapshot(value) for key, value in keywords.items()}
        bound = Binding()
        written = functools.partial(fn, *args, **keywords)
        call = bound.scan(written)
        tensors = dispatch.Inputs(name, bound.operands)
        specs = [each for each in tensors.operands if isinstance(each, Spec)]
        known_shape, known_dtype = None, declared
        if shape is not None and all(spec.nbytes >= 0 for spec in specs):
            ruled = shape(*_as_shapes(args), **_as_shapes(keywords))
            known_shape = shapes.checked(name, ruled)
            if known_dtype is None and specs:
                known_dtype = np.result_type(*[spec.dtype for spec in specs])
        spec = spec_of(known_shape, known_dtype, tensors.device)
        if (trace := tracer.get()) is not None:
            if bound.inputs:
                trace.refuse("pass an instruction to an op")
            return trace.custom(name, written, spec)
        result = new_buffer(spec)
        tensor = Tensor._on(result)
        lane = dispatch.lane_for(tensors.device)
        new = build(
            USER, name, run, (name, call, result), bound.reads, (result,), lane, origin.capture()
        )
        new._inputs = bound.inputs
        issue(new)
        return tensor

    return issue_op


def _is_host_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def _as_operand(name: str, device: devices.Device, value: Any) -> Any:
    return importing.from_host(name, value, device) if _is_host_array(value) else value


def _as_shapes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, dict):
        return {key: _as_shapes(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_shapes, value))
    return value


def run(name: str, call: Any, result: Buffer) -> None:
    spec = result.spec
    array = call_loaded(call)
    if not isinstance(array, (spec.device._xp.ndarray, np.generic, int, float, complex)):
        raise TypeError(
            f"{name}: an op returns one array on {spec.device}, not {type(array).__name__}"
        )
    array = spec.device._xp.asarray(array)
    dtype = dtypes.supported(name, array.dtype)
    if spec.shape is not None and array.shape != spec.shape:
        raise ValueError(f"{name}: returned shape {array.shape}, but its rule gave {spec.shape}")
    if spec.dtype is not None and dtype != spec.dtype:
        raise TypeError(
            f"{name}: returned {dtype} where {spec.dtype} was expected; "
            "name the result's type with @af.op(dtype=...)"
        )
    # It may be an input, or a scratch array that the function will use again.
    sole_owner = sys.getrefcount(array) <= _references_when_unshared() and spec.device._owns(array)
    usable = array.flags.c_contiguous and getattr(array.flags, "writeable", True)
    if not (sole_owner and usable and array.dtype == dtype):
        copy = spec.device._empty(array.shape, dtype)
        spec.device._map(assign, (array,), copy)
        array = copy
    result.fill(array)


def _references_when_unshared() -> int:
    local = object()
    return sys.getrefcount(local)
