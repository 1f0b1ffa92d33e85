"""`@af.op`: a user's function on device arrays as a tensor op."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from types import MethodType
from typing import Any, Self, overload

import numpy as np

from aioflow import devices
from aioflow._platform import reference_count
from aioflow._platform.pickling import global_name
from aioflow.devices.dtypes import kind_of
from aioflow.devices.interface import assign
from aioflow.runtime import USER, Binding, issue, load, prepare, tree_map, type_name
from aioflow.tensor.core import checks, dtypes, shapes
from aioflow.tensor.core.dispatch import Inputs, queue_for
from aioflow.tensor.core.spec import Spec, spec_of
from aioflow.tensor.core.storage import Buffer
from aioflow.tensor.core.tensor import Tensor, tensor_on
from aioflow.tensor.core.tracing import tracer
from aioflow.tensor.interop.from_host import from_host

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

    `copy.deepcopy` and `pickle` take `self.scale = af.op(self.method)` along with its model. A
    lambda that closes over `self` is never copied, so pass the method itself.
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
        tensors = Inputs(name, bound.operands)
        specs = [each for each in tensors.operands if isinstance(each, Spec)]
        known_shape, known_dtype = None, declared
        if shape is not None and all(spec.nbytes >= 0 for spec in specs):
            shaped, named = tree_map(attrgetter("shape"), (args, keywords), (Tensor,))
            ruled = shape(*shaped, **named)
            known_shape = checks.checked(name, ruled)
            if known_dtype is None and specs:
                known_dtype = dtypes.promote(*[spec.dtype for spec in specs])
        spec = spec_of(known_shape, known_dtype, tensors.device)
        if (trace := tracer.get()) is not None:
            if bound.inputs:
                trace.refuse("pass an instruction to an op")
            return trace.custom(name, written, spec)
        result = Buffer(spec)
        tensor, queue = tensor_on(result), queue_for(tensors.device)
        arguments, reads, inputs = (name, call, result), tuple(bound.reads), tuple(bound.inputs)
        issue(prepare(USER, name, run_custom_op, arguments, reads, (result,), queue, None, inputs))
        return tensor

    if inspect.isfunction(fn) and (shape is None or inspect.isfunction(shape)):
        return issue_op
    return functools.update_wrapper(_CopyableOp(issue_op, (fn, shape, dtype)), issue_op)


class _CopyableOp:
    """An op of a bound method or callable object: `copy` and `pickle` never look in a function."""

    __slots__ = ("__dict__", "__weakref__", "_issue", "_recipe")

    def __init__(self, issue_op: TensorOp, recipe: tuple[Any, ...]) -> None:
        self._issue, self._recipe = issue_op, recipe

    def __call__(self, /, *args: Any, **keywords: Any) -> Tensor:
        return self._issue(*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        known = len(memo)
        try:
            recipe = copy.deepcopy(self._recipe, memo)
        except Exception:  # such as a handle to native code, which copies share
            for key in list(memo)[known:]:  # half-made copies
                del memo[key]
            return self
        if id(self) in memo:  # the model holds this op
            return memo[id(self)]
        return self if recipe is self._recipe else _remade(*recipe)

    def __reduce__(self) -> Any:
        return global_name(self) or (_remade, self._recipe)

    def __repr__(self) -> str:
        return f"<op of {self._recipe[0]!r}>"


def _remade(fn: Callable[..., Any], shape: ShapeRule | None, dtype: Any) -> TensorOp:
    return op(fn, shape=shape, dtype=dtype)


def _is_host_array(value: Any) -> bool:
    return type(value) is np.ndarray and kind_of(value.dtype) in "biufc"


def _as_operand(name: str, device: devices.Device, value: Any) -> Any:
    return from_host(name, value, device) if _is_host_array(value) else value


def run_custom_op(name: str, call: Any, result: Buffer) -> None:
    spec = result.spec
    array = load(call)()
    if not isinstance(array, (spec.device._xp.ndarray, np.generic, int, float, complex)):
        raise TypeError(f"{name}: an op returns one array on {spec.device}, not {type_name(array)}")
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
    box = [array]
    del array
    sole_owner, array = not reference_count(box), box[0]
    sole_owner = sole_owner and spec.device._owns(array)
    usable = array.flags.c_contiguous and getattr(array.flags, "writeable", True)
    if not (sole_owner and usable and array.dtype == dtype):
        own = spec.device._empty(array.shape, dtype)
        spec.device._map(assign, (array,), own)
        array = own
    result.fill(array)
