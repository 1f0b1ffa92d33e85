"""A row of the op table, and the plan that its rules give for one set of operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor import dtypes
from aioflow.tensor.shapes import ANY_LENGTH, Unknown
from aioflow.tensor.spec import Spec, spec_of

Operand = Spec | type  # a tensor's spec, or the type of a Python number

TINY_ELEMENTS = 16384  # tens of microseconds: less than handing the op to a stream and back
_MOST_PLANS = 1024


class Plan(NamedTuple):
    spec: Spec
    tiny: bool  # cheap enough to run in the caller


@dataclasses.dataclass(slots=True, eq=False)
class Op:
    """The rules get the op's parameters as keywords, after one value for each operand."""

    name: str
    shape: Callable[..., Shape | Unknown | None]
    """From the operands' shapes; `Unknown` or None if it depends on their values."""
    dtype: Callable[..., Any]
    """From one-element NumPy stand-ins for the operands."""
    compute: Callable[..., Array]
    """`compute(device, out, *arrays)` fills `out`, or without `fills` gets None and returns one."""
    fills: bool = True
    elementwise: bool = False
    """Whether `out` may be one of the inputs."""
    cost: Callable[..., int] | None = None
    """In elements, from the result's spec and the operands', where their sizes understate it."""
    plans: dict[Any, Plan] = dataclasses.field(default_factory=dict)

    def plan(self, device: Device, operands: Sequence[Operand], params: dict[str, Any]) -> Plan:
        key = (device.name, *operands, *params.values())
        plan = self.plans.get(key)
        if plan is None:
            with blaming(self.name):
                plan = self._new_plan(device, operands, params)
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            self.plans[key] = plan
        return plan

    def _new_plan(
        self, device: Device, operands: Sequence[Operand], params: dict[str, Any]
    ) -> Plan:
        specs = [each for each in operands if isinstance(each, Spec)]
        if any(spec.dtype is None for spec in specs):
            return Plan(spec_of(None, None, device), tiny=False)
        dtype = self._dtype(operands, params)
        if any(spec.shape is None for spec in specs):
            return Plan(spec_of(None, dtype, device, self._ndim(operands, params)), tiny=False)
        shapes = [each.shape if isinstance(each, Spec) else () for each in operands]
        shape = self.shape(*shapes, **params)
        if isinstance(shape, Unknown):
            result = spec_of(None, dtype, device, shape.ndim)
        else:
            result = spec_of(shape, dtype, device)
        cost = max(result.size, *[spec.size for spec in specs], 16 * len(specs), 0)
        if self.cost is not None:
            cost = max(cost, self.cost(result, *specs))
        return Plan(result, tiny=device is CPU and cost <= TINY_ELEMENTS)

    def _ndim(self, operands: Sequence[Operand], params: dict[str, Any]) -> int | None:
        """The result's number of axes, if that follows from the operands' numbers of axes."""
        counts = [each.ndim if isinstance(each, Spec) else 0 for each in operands]
        if None in counts:
            return None
        try:
            shape = self.shape(*[(ANY_LENGTH,) * (count or 0) for count in counts], **params)
        except (IndexError, ValueError):
            return None  # a real mistake is reported when the op runs
        return shape.ndim if isinstance(shape, Unknown) else None if shape is None else len(shape)

    def _dtype(self, operands: Sequence[Operand], params: dict[str, Any]) -> DType:
        ones = [np.ones(1, each.dtype) if isinstance(each, Spec) else each(1) for each in operands]
        try:
            with np.errstate(all="ignore"):
                found = self.dtype(*ones, **params)
        except TypeError:
            kinds = [
                str(each.dtype) if isinstance(each, Spec) else each.__name__ for each in operands
            ]
            raise TypeError(f"not defined for {' and '.join(kinds)}") from None
        return dtypes.supported(self.name, found)


class blaming:
    """Start the message of a rule's error with the op's name. As a class it saves 1 µs a view."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        name = self._name
        if isinstance(error, np.exceptions.AxisError):
            raise np.exceptions.AxisError(error.axis, error.ndim, name) from None  # type: ignore[arg-type]
        plain = isinstance(error, (IndexError, TypeError, ValueError)) and len(error.args) == 1
        if plain and not str(error).startswith(f"{name}: "):
            error.args = (f"{name}: {error}",)
