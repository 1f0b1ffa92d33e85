"""The rows of the ops that change a tensor in place: assignment, and operators such as `+=`."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from aioflow.devices import Device
from aioflow.devices.interface import Array, assign
from aioflow.tensor.core import shapes
from aioflow.tensor.core.op import Op, Operand, Update
from aioflow.tensor.core.spec import Spec
from aioflow.tensor.core.table import OPS, UFUNCS


@cache
def assignment(name: str) -> Update:
    """Sets a tensor to a value that broadcasts to it. `name` is what errors call it."""
    copy = OPS["copy"]
    return Update(
        name, copy.compute, _check_value, True, check_assignable, copy.pace, lambda *_: assign
    )


@cache
def replacement(name: str) -> Update:
    """Stores an op's result, which unlike an assigned value may not broadcast."""
    return Update(name, _replace, lambda target, result: check_result(result, target), True)


def check_result(result: Spec, target: Spec) -> None:
    """Raise if what is known of an op's result rules out storing it in `target`."""
    if result.shape is not None and target.shape is not None and result.shape != target.shape:
        raise ValueError(f"a result of shape {result.shape} cannot go into {target.shape}")
    if result.dtype is None or target.dtype is None:
        return
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"a result of {result.dtype} cannot go into {target.dtype}")


def check_assignable(target: Spec, number: Any) -> None:
    if target.dtype is not None and not (type(number) is float and target.dtype.kind == "f"):
        with shapes.blaming("assign"), np.errstate(all="ignore"):
            np.empty((), target.dtype)[...] = number


def _check_value(target: Spec, value: Operand) -> None:
    if isinstance(value, Spec) and value.shape is not None and target.shape is not None:
        shapes.check_fits(value.shape, target.shape)


def _replace(device: Device, out: Array, result: Array) -> None:
    if result.shape != out.shape:
        raise ValueError(f"a result of shape {result.shape} cannot go into {out.shape}")
    device._map(assign, (result,), out)


def _in_place(op: Op) -> Update:
    def check(target: Spec, *operands: Operand) -> None:
        check_result(op.result(target.device, operands, {}), target)

    return Update(
        op.name, op.compute, check, False, _check_integer, op.pace, lambda *_: UFUNCS[op.name]
    )


def _check_integer(target: Spec, number: Any) -> None:
    if type(number) is int and target.dtype is not None and target.dtype.kind in "iu":
        target.dtype.type(number)


_OPERATORS = """
    add bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor divide
    floor_divide multiply pow remainder subtract
"""
ASSIGN = assignment("assign")
IN_PLACE = {name: _in_place(OPS[name]) for name in _OPERATORS.split()}
