"""The tensor that users hold, its operators, and the calls that make one from an op."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aioflow.devices import Device
from aioflow.runtime import HEAVY_BYTES
from aioflow.tensor.core import layout
from aioflow.tensor.core.dispatch import NO_PARAMS, make, update, upper
from aioflow.tensor.core.op import Op, Update
from aioflow.tensor.core.spec import Spec
from aioflow.tensor.core.storage import Buffer, Handle, LateView, View, view_of
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.updates import ASSIGN, IN_PLACE
from aioflow.tensor.core.view_ops import ViewOp, array_at_hand, has_layout, is_basic, plan_key

MYPYC = False  # true for the compiler alone
if TYPE_CHECKING and not MYPYC:
    from aioflow.tensor.methods import Methods as Base

    Result: TypeAlias = "Tensor"
else:
    from aioflow.tensor.core.storage import Handle as Base

    Result: TypeAlias = Any  # of an operator, which may be NotImplemented

_OPS: Final[dict[str, Op]] = OPS
_IN_PLACE: Final[dict[str, Update]] = IN_PLACE
_ASSIGN: Final[Update] = ASSIGN
_ndarray: Final[Any] = np.ndarray
_HOST_OPERANDS: Final[Any] = float, int, np.ndarray, np.generic, complex, list, tuple


class Tensor(Base):
    # Its documented members are in `tensor/methods.py`, since mypyc drops docstrings.

    __slots__ = ()

    def __add__(self, other: Any) -> Result:
        return _binary("add", self, other, other)

    def __radd__(self, other: Any) -> Result:
        return _binary("add", other, self, other)

    def __iadd__(self, other: Any) -> Result:
        return _in_place("add", self, other)

    def __sub__(self, other: Any) -> Result:
        return _binary("subtract", self, other, other)

    def __rsub__(self, other: Any) -> Result:
        return _binary("subtract", other, self, other)

    def __isub__(self, other: Any) -> Result:
        return _in_place("subtract", self, other)

    def __mul__(self, other: Any) -> Result:
        return _binary("multiply", self, other, other)

    def __rmul__(self, other: Any) -> Result:
        return _binary("multiply", other, self, other)

    def __imul__(self, other: Any) -> Result:
        return _in_place("multiply", self, other)

    def __truediv__(self, other: Any) -> Result:
        return _binary("divide", self, other, other)

    def __rtruediv__(self, other: Any) -> Result:
        return _binary("divide", other, self, other)

    def __itruediv__(self, other: Any) -> Result:
        return _in_place("divide", self, other)

    def __floordiv__(self, other: Any) -> Result:
        return _binary("floor_divide", self, other, other)

    def __rfloordiv__(self, other: Any) -> Result:
        return _binary("floor_divide", other, self, other)

    def __ifloordiv__(self, other: Any) -> Result:
        return _in_place("floor_divide", self, other)

    def __mod__(self, other: Any) -> Result:
        return _binary("remainder", self, other, other)

    def __rmod__(self, other: Any) -> Result:
        return _binary("remainder", other, self, other)

    def __imod__(self, other: Any) -> Result:
        return _in_place("remainder", self, other)

    def __pow__(self, other: Any) -> Result:
        dtype = self._spec.dtype
        if type(other) is int and other == 2 and dtype is not None and dtype.kind == "f":
            return apply(_OPS["square"], (self,))  # as NumPy's operator does
        return _binary("pow", self, other, other)

    def __rpow__(self, other: Any) -> Result:
        return _binary("pow", other, self, other)

    def __ipow__(self, other: Any) -> Result:
        return _in_place("pow", self, other)

    def __and__(self, other: Any) -> Result:
        return _binary("bitwise_and", self, other, other)

    def __rand__(self, other: Any) -> Result:
        return _binary("bitwise_and", other, self, other)

    def __iand__(self, other: Any) -> Result:
        return _in_place("bitwise_and", self, other)

    def __or__(self, other: Any) -> Result:
        return _binary("bitwise_or", self, other, other)

    def __ror__(self, other: Any) -> Result:
        return _binary("bitwise_or", other, self, other)

    def __ior__(self, other: Any) -> Result:
        return _in_place("bitwise_or", self, other)

    def __xor__(self, other: Any) -> Result:
        return _binary("bitwise_xor", self, other, other)

    def __rxor__(self, other: Any) -> Result:
        return _binary("bitwise_xor", other, self, other)

    def __ixor__(self, other: Any) -> Result:
        return _in_place("bitwise_xor", self, other)

    def __lshift__(self, other: Any) -> Result:
        return _binary("bitwise_left_shift", self, other, other)

    def __rlshift__(self, other: Any) -> Result:
        return _binary("bitwise_left_shift", other, self, other)

    def __ilshift__(self, other: Any) -> Result:
        return _in_place("bitwise_left_shift", self, other)

    def __rshift__(self, other: Any) -> Result:
        return _binary("bitwise_right_shift", self, other, other)

    def __rrshift__(self, other: Any) -> Result:
        return _binary("bitwise_right_shift", other, self, other)

    def __irshift__(self, other: Any) -> Result:
        return _in_place("bitwise_right_shift", self, other)

    def __matmul__(self, other: Any) -> Result:
        return _binary("matmul", self, other, other)

    def __rmatmul__(self, other: Any) -> Result:
        return _binary("matmul", other, self, other)

    def __lt__(self, other: Any) -> Result:
        return _binary("less", self, other, other)

    def __le__(self, other: Any) -> Result:
        return _binary("less_equal", self, other, other)

    def __gt__(self, other: Any) -> Result:
        return _binary("greater", self, other, other)

    def __ge__(self, other: Any) -> Result:
        return _binary("greater_equal", self, other, other)

    def __eq__(self, other: Any) -> Result:  # type: ignore[override]
        return _binary("equal", self, other, other)

    def __ne__(self, other: Any) -> Result:  # type: ignore[override]
        return _binary("not_equal", self, other, other)

    def __neg__(self) -> Tensor:
        return apply(_OPS["negative"], (self,))

    def __pos__(self) -> Tensor:
        return apply(_OPS["positive"], (self,))

    def __abs__(self) -> Tensor:
        return apply(_OPS["abs"], (self,))

    def __invert__(self) -> Tensor:
        return apply(_OPS["bitwise_invert"], (self,))

    def __copy__(self) -> Tensor:
        return apply(_OPS["copy"], (self,))

    def __getitem__(self, key: Any) -> Tensor:
        items: tuple[Any, ...] = key if type(key) is tuple else (key,)
        part = _basic_view(self, items)
        if part is None:
            picked: Tensor = upper.get_items(self, key)
            return picked
        # As a view, an element would make `x[0], x[1] = x[1], x[0]` lose one of them.
        return part if part._spec.ndim or Ellipsis in items else part.__copy__()

    def __setitem__(self, key: Any, value: Any) -> None:
        part = _basic_view(self, key if type(key) is tuple else (key,))
        if part is None or not _is_plain_value(value, part._spec):
            upper.set_items(self, key, value)
        else:
            update(_ASSIGN, (value, part), NO_PARAMS)

    # A compiled class has the slots for these two only if it defines them itself.
    def __await__(self) -> Generator[Any, None, NDArray[Any]]:
        return upper.await_value([self])  # type: ignore[no-any-return]

    def __contains__(self, value: Any) -> bool:
        return bool(upper.contains(self, value))

    def __hash__(self) -> int:
        return id(self) >> 4


def apply(
    op: Op, values: Any, params: dict[str, Any] = NO_PARAMS, device: Device | None = None
) -> Tensor:
    """A new tensor that is `op` of `values`: tensors, host arrays or Python numbers."""
    return tensor_on(make(op, tuple(values), params, device))


def apply_view(op: ViewOp, x: Tensor, params: tuple[Any, ...]) -> Tensor | None:
    """A view of `x`, or None if its strides allow none."""
    plan = op.plans.get(plan_key(x, params))
    if plan is None and not has_layout(x):
        late = Tensor(x._buffer, op.late_view(x, params), op.late_spec(x, params), x._claim)
        late._latest_spec()
        return late
    if plan is None and (plan := op.new_plan(x, params)) is None:
        return None
    return Tensor(x._buffer, plan.view(x, op.writable), plan.spec, x._claim)


def tensor_on(buffer: Buffer) -> Tensor:
    """The first tensor on `buffer`."""
    spec = buffer.spec
    return Tensor(
        buffer, None, spec, None if 0 <= spec.nbytes < HEAVY_BYTES else buffer.new_claim()
    )


def tensor_through(x: Tensor, view: View | LateView | None, spec: Spec) -> Tensor:
    """Another tensor on the buffer of `x`."""
    return Tensor(x._buffer, view, spec, x._claim)


def _basic_view(x: Tensor, items: tuple[Any, ...]) -> Tensor | None:
    """`x[items]` as a view, or None if the key needs a closer look.

    Keys vary too much for plans. NumPy works the view out if it has the array, and else we do.
    """
    if not is_basic(items):
        return None
    array, parent = array_at_hand(x), x._view
    writable = parent is None or parent.writable
    try:
        if array is not None:
            part = array[items]
            if type(part) is not _ndarray:
                part = array[(*items, ...)]
            row_major = not isinstance(parent, View) or parent.row_major
            view = View(x._buffer, part, None, row_major, writable)
            return Tensor(x._buffer, view, x._spec.with_shape(part.shape), x._claim)
        shape = x._spec.shape
        if shape is None or isinstance(parent, LateView):
            return None
        new = layout.index(layout.contiguous(shape) if parent is None else parent.layout, items)
    except (IndexError, OverflowError, TypeError, ValueError):
        return None
    return Tensor(
        x._buffer, view_of(x._buffer, new, writable), x._spec.with_shape(new.shape), x._claim
    )


def _binary(name: str, left: Any, right: Any, other: Any) -> Result:
    if isinstance(other, Handle) or isinstance(other, _HOST_OPERANDS):  # noqa: SIM101
        return tensor_on(make(_OPS[name], (left, right), NO_PARAMS, None))
    return NotImplemented  # type: ignore[no-any-return]


def _in_place(name: str, target: Tensor, other: Any) -> Result:
    if isinstance(other, Handle) or isinstance(other, _HOST_OPERANDS):  # noqa: SIM101
        update(_IN_PLACE[name], (target, other, target), NO_PARAMS)
        return target
    return NotImplemented  # type: ignore[no-any-return]


def _is_plain_value(value: Any, target: Spec) -> bool:
    """Whether it can be assigned as it is: host data is cast first, and extra axes are dropped."""
    if not isinstance(value, Handle):
        return type(value) is float or type(value) is int
    ndim, room = value._spec.ndim, target.ndim
    return ndim is not None and room is not None and ndim <= room
