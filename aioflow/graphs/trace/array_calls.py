"""Runs the kinds of op that eager code gives an instruction of their own, on bare arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.graphs import pytree
from aioflow.graphs.ir import SMALL_ELEMENTS, Operand, Ref
from aioflow.runtime import entered_scope
from aioflow.tensor import NUMBERS, Buffer, Compute, Op, Spec, kernels, run_custom_op, spec_of

Result = TypeVar("Result")


def produce(op: Op, spec: Spec, params: dict[str, Any], *arrays: Any) -> Array:
    """An op that allocates for itself, or whose result's shape is known only now."""
    if spec.nbytes >= 0:
        return kernels.own_result(op, spec.device, arrays, params)
    device = spec.device
    operands = [
        type(x) if type(x) in NUMBERS else spec_of(x.shape, x.dtype, device) for x in arrays
    ]
    return kernels.compute(op.plan(device, operands, params), list(arrays), params, False)


def takes_few_rows(op: Op, operands: Sequence[Operand], params: dict[str, Any], spec: Spec) -> bool:
    """Whether it is `x[rows]` for a batch, which `take_rows` can put in planned memory."""
    if op.name != "index" or spec.device is not CPU or not 0 < spec.size <= SMALL_ELEMENTS:
        return False
    x, rows = operands[0], operands[-1]
    if len(params["pattern"]) != 1 or type(x) is not Ref or type(rows) is not Ref:
        return False
    return x.view is None and rows.dtype is not None and rows.dtype.kind == "i"


def take_rows(out: Array, x: Array, rows: Array) -> None:
    x.take(rows, 0, out)


def step(compute: Compute, device: Device, made: int, updated: int, *arrays: Array) -> None:
    written = made + updated
    compute(device, list(arrays[:made]), list(arrays[made:written]), list(arrays[written:]))


def custom(name: str, call: pytree.Tree, spec: Spec, *arrays: Array) -> Array:
    lent = [spec.device._lend(each, writable=False) for each in arrays]
    result = Buffer(spec)
    run_custom_op(name, pytree.rebuild(call, iter(lent)), result)
    return result.array


def outside_scopes(action: Callable[[], Result]) -> Result:
    """For work that later calls depend on, which the first caller's scope must not cancel."""
    scope = entered_scope.set(None)
    try:
        return action()
    finally:
        entered_scope.reset(scope)
