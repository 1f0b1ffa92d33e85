"""A row of the op table, and the plan that its rules give for one kind of operands."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import is_bfloat16
from aioflow.devices.interface import Array, DType
from aioflow.runtime import HANDOVER_COST
from aioflow.tensor.core import dtypes, widening
from aioflow.tensor.core.shapes import ANY_LENGTH, Unknown, blaming
from aioflow.tensor.core.spec import Spec, spec_of

Operand = Spec | type  # a tensor's spec, or the type of a Python number

NEVER_IN_CALLER: Final[int] = sys.maxsize >> 2
PLAN: Final = object()  # the last key on the way to a plan
_MOST_PLANS: Final = 1024
_ELEMENTS_PER_OPERAND: Final = 16  # what merely passing one costs
_SLOW_DTYPES: Final = "eEFD"  # NumPy has no vector instructions for 16-bit floats or complex


class Plan:
    __slots__ = ("cost", "exact", "kernel", "op", "spec")

    def __init__(self, op: Op, spec: Spec, cost: int, kernel: Any, exact: bool) -> None:
        self.op = op
        self.spec = spec  # of the result, or of the target of an update
        self.cost = cost  # an estimate, in nanoseconds
        self.kernel = kernel  # from `Op.direct`, if the op is cheap
        self.exact = exact  # whether the operands' shapes and dtypes were all known


class Op:
    """The rules get the op's parameters as keywords, after one value for each operand.

    - `shape` gets the operands' shapes, and gives `Unknown` or None if it depends on their values.
    - `dtype` gets one-element NumPy stand-ins for the operands.
    - `compute(device, out, *arrays)` fills `out`, or without `fills` gets None and returns one.
      If it is `elementwise`, `out` may be one of the inputs.
    - `cost` gets the result's spec and the operands'. It gives the elements to work through, where
      their sizes understate that. Each takes about `pace` nanoseconds in float32.
    - `time` gets the operands' specs. It may give nanoseconds, in place of that estimate.
    - `direct` gets the result's spec and the operands. It may give the quickest NumPy call that
      makes the result from row-major arrays alone, with the parameters built in.

    On bfloat16 an op runs as float32, unless it `takes_bfloat16`. One that only moves elements
    should, since it may touch a small part of a large operand.
    """

    def __init__(
        self,
        name: str,
        shape: Callable[..., Any],
        dtype: Callable[..., Any],
        compute: Callable[..., Array],
        fills: bool = True,
        elementwise: bool = False,
        cost: Callable[..., int] | None = None,
        pace: float | None = None,
        direct: Callable[..., Any] | None = None,
        time: Callable[..., int | None] | None = None,
        takes_bfloat16: bool = False,
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.compute = compute
        self.fills = fills
        self.elementwise = elementwise
        self.cost = cost
        self.pace = pace
        self.direct = direct
        self.time = time
        self.takes_bfloat16 = takes_bfloat16
        self.original: Op | None = None  # if this row runs another one as float32
        self._widened: dict[bool, Op] = {}  # by whether the result is bfloat16
        # A tree, by each operand, each parameter, the device's name if no operand has one, and
        # `PLAN`. Threads share it without a lock: at worst a plan is made twice.
        self.plans: dict[Any, Any] = {}
        self._planned = 0

    def plan(self, device: Device, operands: Sequence[Operand], params: dict[str, Any]) -> Plan:
        if self.original is not None:
            return self.original.plan(device, operands, params)
        if self._planned >= _MOST_PLANS:
            self.forget_plans()
        keys: list[Any] = [*operands, *params.values()]
        if not any(isinstance(each, Spec) for each in operands):
            keys.append(device.name)
        branch = self.plans
        for key in keys:
            branch = branch.setdefault(key, {})
        plan: Plan | None = branch.get(PLAN)
        if plan is None:
            self._planned += 1
            with blaming(self.name):
                plan = self._new_plan(device, operands, params)
            branch[PLAN] = plan
        return plan

    def forget_plans(self) -> None:
        self.plans, self._planned = {}, 0

    def result(self, device: Device, operands: Sequence[Operand], params: dict[str, Any]) -> Spec:
        specs = [each for each in operands if isinstance(each, Spec)]
        if any(spec.dtype is None for spec in specs):
            return spec_of(None, None, device)
        dtype = self._dtype(operands, params)
        if any(spec.shape is None for spec in specs):
            return spec_of(None, dtype, device, self._ndim(operands, params))
        shapes = [each.shape if isinstance(each, Spec) else () for each in operands]
        shape = self.shape(*shapes, **params)
        if isinstance(shape, Unknown):
            return spec_of(None, dtype, device, shape.ndim)
        return spec_of(shape, dtype, device)

    def _new_plan(
        self, device: Device, operands: Sequence[Operand], params: dict[str, Any]
    ) -> Plan:
        result = self.result(device, operands, params)
        specs = [each for each in operands if isinstance(each, Spec)]
        exact = all(spec.nbytes >= 0 for spec in specs)
        cost = self._cost(result, specs) if exact and device is CPU else NEVER_IN_CALLER
        op: Op = self
        if not self.takes_bfloat16 and widening.is_needed(operands, params):
            op = self._as_float32(is_bfloat16(result.dtype))
        kernel = None
        if op.direct is not None and cost <= HANDOVER_COST:
            kernel = op.direct(result, *operands, **params)
        return Plan(op, result, cost, kernel, exact)

    def _as_float32(self, narrows: bool) -> Op:
        if narrows not in self._widened:
            if self.fills:
                compute = widening.filling(self.compute, elementwise=self.elementwise)
            else:
                compute = widening.returning(self.compute, narrows=narrows)
            op = Op(self.name, self.shape, self.dtype, compute, self.fills, self.elementwise)
            op.original = self
            if self.direct is not None:
                op.direct = widening.direct(self.direct, elementwise=self.elementwise)
            self._widened[narrows] = op
        return self._widened[narrows]

    def _cost(self, result: Spec, specs: list[Spec]) -> int:
        if self.time is not None and (nanoseconds := self.time(*specs)) is not None:
            return min(nanoseconds, NEVER_IN_CALLER)
        every = [result, *specs]
        elements = max(max([spec.size for spec in every]), _ELEMENTS_PER_OPERAND * len(specs))
        if self.cost is not None:
            elements = max(elements, int(self.cost(result, *specs)))
        if self.pace is None:
            return min(9 * elements, NEVER_IN_CALLER)  # on the safe side for any dtype
        known: list[Any] = [spec.dtype for spec in every if spec.dtype is not None]
        slowdown = max([16 if each.char in _SLOW_DTYPES else each.itemsize // 4 for each in known])
        return int(min(elements, NEVER_IN_CALLER) * self.pace * max(slowdown, 1))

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

    def _dtype(self, operands: Sequence[Any], params: dict[str, Any]) -> DType:
        ones = [np.ones(1, each.dtype) if isinstance(each, Spec) else each(1) for each in operands]
        try:
            with np.errstate(all="ignore"):
                if widening.is_needed(operands, params):
                    found = widening.result_dtype(self.dtype, ones, params)
                else:
                    found = self.dtype(*ones, **params)
        except TypeError:
            found = NotImplemented
        if found is NotImplemented:
            kinds = [str(x.dtype) if isinstance(x, Spec) else x.__name__ for x in operands]
            raise TypeError(f"not defined for {' and '.join(kinds)}")
        return dtypes.supported(self.name, found)


class Update(Op):
    """An op that changes its last operand, the target, and makes no result.

    - `compute(device, target, *others)` does it, and sets every element if it is `whole`.
    - `check(target, *others)` gets the operands, and raises if their specs rule it out.
    - `check_number(target, number)` does so for a Python number that does not fit. A write that
      failed later would spoil all of the target.
    """

    def __init__(
        self,
        name: str,
        compute: Callable[..., Array],
        check: Callable[..., object],
        whole: bool,
        check_number: Callable[..., object] | None = None,
        pace: float | None = None,
        direct: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(name, check, check, compute, pace=pace, direct=direct, takes_bfloat16=True)
        self.check = check
        self.whole = whole
        self.check_number = check_number

    def result(self, device: Device, operands: Sequence[Operand], params: dict[str, Any]) -> Spec:
        target = operands[-1]
        assert isinstance(target, Spec)
        self.check(target, *operands[:-1], **params)
        return target
