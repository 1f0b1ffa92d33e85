"""The tensor that users hold: a handle on a buffer whose value may not exist yet."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aioflow import devices
from aioflow.devices import CPU, Device
from aioflow.devices.interface import DType, Shape
from aioflow.runtime.arguments import Operand
from aioflow.runtime.context import entered_stream
from aioflow.runtime.errors import AioflowError
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.ledger import ledger, locked
from aioflow.runtime.stream import Stream
from aioflow.tensor.methods import Methods
from aioflow.tensor.spec import Spec, spec_of
from aioflow.tensor.storage import Buffer, Claim, LateView, Scalar, Source, View
from aioflow.tensor.table import OPS, UFUNCS

NUMBERS = frozenset({bool, int, float, complex})
_HOST_OPERANDS = (int, float, complex, np.ndarray, np.generic, list, tuple)

# NumPy keeps the GIL for this many elements, so no other thread can come between a check and an op.
_ATOMIC_ELEMENTS = 500
_MOST_SHORTCUTS = 256
# A method's own reference and the argument's. From 3.14 the interpreter borrows some uncounted.
_UNSHARED = 2 if sys.version_info < (3, 14) else -1

Operator = Callable[["Tensor", Any], "Tensor"]


def _operator(name: str, *, reflected: bool = False) -> Operator:
    """A binary operator. On small, finished tensors it skips `dispatch`, which saves about 6 µs."""
    op = OPS[name]
    ufunc: Any = UFUNCS.get(name)
    shortcuts: dict[tuple[Spec, Spec | type], Spec] = {}

    def method(self: Tensor, other: Any) -> Tensor:
        mine = theirs = self._buffer
        if type(other) is Tensor:
            key: Any = self._spec, other._spec
            theirs, whole = other._buffer, self._view is other._view is None
            value = theirs.array
        else:
            key, whole, value = (self._spec, type(other)), self._view is None, other
        spec = shortcuts.get(key)
        if spec is not None and whole:
            # No call comes between the last of these checks and the op.
            if (
                entered_stream.get() is None
                and mine.writer is None
                and mine.failure is None
                and theirs.writer is None
                and theirs.failure is None
                and value is not None
                and not ledger.deferred
            ):
                try:
                    array = ufunc(value, mine.array) if reflected else ufunc(mine.array, value)
                except Exception:
                    pass  # the instruction meets it again, and delivers it as any other failure
                else:
                    buffer, result = Buffer(), Tensor()
                    buffer.writer = buffer.readers = buffer.failure = buffer.weight = None
                    buffer.array, buffer.spec, buffer.shared = array, spec, False
                    result._buffer, result._spec = buffer, spec
                    result._view = result._claim = None
                    return result
            source = theirs if type(other) is Tensor else Scalar(other)
            if reflected:
                return dispatch.issue_small(name, ufunc, spec, source, mine)
            return dispatch.issue_small(name, ufunc, spec, mine, source)
        if type(other) is not Tensor and not isinstance(other, _HOST_OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        result = dispatch.apply(op, (other, self) if reflected else (self, other))
        if spec is None and ufunc is not None and _is_atomic(result._spec, *key):
            if len(shortcuts) >= _MOST_SHORTCUTS:
                shortcuts.clear()
            shortcuts[key] = result._spec
        return result

    return method


def _is_atomic(result: Spec, mine: Spec, other: Spec | type) -> bool:
    return (
        result.device is CPU
        and bool(result.shape)  # NumPy would give a scalar, not an array
        and 0 < result.size <= _ATOMIC_ELEMENTS
        and mine.nbytes >= 0
        and (other.nbytes >= 0 if isinstance(other, Spec) else other in NUMBERS)
    )


def _in_place(name: str) -> Operator:
    op = OPS[name]

    def method(self: Tensor, other: Any) -> Tensor:
        if type(other) is not Tensor and not isinstance(other, _HOST_OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        dispatch.apply_in_place(op, self, other)
        return self

    return method


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    return _operator(name), _operator(name, reflected=True), _in_place(name)


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    op = OPS[name]
    return lambda self: dispatch.apply(op, (self,))


class Tensor(Methods, Operand):
    """An array whose ops return at once. `await t` gives its value as a NumPy array.

    Made by `af.asarray`, `af.zeros` and the like. Tensors hash by identity.
    """

    __slots__ = ("__weakref__", "_buffer", "_claim", "_spec", "_view")
    _buffer: Buffer
    _view: View | LateView | None
    _spec: Spec
    _claim: Claim | None

    @property
    def shape(self) -> Shape:
        """Known at issue, unless it depends on data: then asking for it blocks."""
        shape = self._spec.shape
        if shape is None:
            return () if self._spec.ndim == 0 else self._awaited_array().shape
        return shape

    @property
    def dtype(self) -> DType:
        """Known at issue, except from an `@af.op` with no rules: then asking for it blocks."""
        dtype = self._spec.dtype
        return self._awaited_array().dtype if dtype is None else dtype

    @property
    def device(self) -> Device:
        return self._spec.device

    @property
    def ndim(self) -> int:
        return len(self.shape) if self._spec.ndim is None else self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size if self._spec.size >= 0 else math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return views.permuted("T", self, lambda ndim: tuple(reversed(range(ndim))))

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return views.matrix_transpose(self)

    def to_device(self, device: Device | str, /, *, stream: Stream | None = None) -> Tensor:
        """This tensor on `device`: itself if it is there, otherwise a copy."""
        if stream is None:
            return moving.move(self, devices.find(device))
        if not isinstance(stream, Stream):
            raise TypeError(f"to_device: stream must be an af.Stream, not {type(stream).__name__}")
        with stream:
            return self.to_device(device)

    def __await__(self) -> Generator[Any, None, NDArray[Any]]:
        last = sys.getrefcount(self) == _UNSHARED  # as in `await (a + b)`
        value = fetching.value(self, last_reference=last)
        if isinstance(value, Instruction):
            value = yield from fetching.await_fetch(value)
        return value  # type: ignore[no-any-return]

    def numpy(self) -> NDArray[Any]:
        """Block for the value, as a NumPy array that is the caller's own."""
        last = sys.getrefcount(self) == _UNSHARED
        value = fetching.value(self, last_reference=last)
        if isinstance(value, Instruction):
            value = fetching.own(value, value.result())
        return value  # type: ignore[no-any-return]

    async def ready(self) -> None:
        """Wait for the value without copying it; raises if it is spoilt."""
        if (barrier := fetching.barrier(self)) is not None:
            await fetching.await_fetch(barrier)

    def item(self) -> Any:
        """Block for the only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not a single value")
        return self.numpy().item()

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __hash__ = object.__hash__

    def __imatmul__(self, other: Any) -> Self:
        indexing.replace("matmul", self, self @ other)
        return self

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.put(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).numpy().any())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer tensor is an index, not {self.shape} {self.dtype}")
        return operator.index(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor's value is always handed over as a copy")
        return np.asarray(self.numpy(), dtype=dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return protocols.ufunc_call(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return protocols.function_call(function, types, args, options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return protocols.namespace(api_version)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share its memory. Blocks until earlier work on it is done or, on a GPU, launched."""
        return interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interchange.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return interchange.cuda_array_interface(self)

    def __copy__(self) -> Tensor:
        return dispatch.apply(OPS["copy"], (self,))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device is not CPU:
            raise AioflowError(f"cannot pickle a tensor on {self.device}; use to_device('cpu')")
        if not locked(partial(fetching.is_settled, self._buffer)):
            raise AioflowError("cannot pickle an unfinished tensor; `await t.ready()` first")
        from aioflow.tensor.creation import asarray

        return partial(asarray, device="cpu"), (self.numpy(),)

    def __repr__(self) -> str:
        return printing.describe(self)

    def __str__(self) -> str:
        return printing.show(self)

    @staticmethod
    def _on(buffer: Buffer) -> Tensor:
        """The first tensor on `buffer`."""
        tensor = Tensor()
        tensor._buffer, tensor._view, tensor._spec = buffer, None, buffer.spec
        tensor._claim = buffer.new_claim()
        return tensor

    def _through(self, view: View | LateView, spec: Spec) -> Tensor:
        tensor = Tensor()
        tensor._buffer, tensor._view, tensor._spec = self._buffer, view, spec
        tensor._claim = self._claim
        return tensor

    def _latest_spec(self) -> Spec:
        """The spec, completed if the array that decides it has arrived."""
        if self._spec.nbytes < 0 and self._buffer.array is not None:
            array = (self._view or self._buffer).array
            self._spec = spec_of(array.shape, array.dtype, self._spec.device)
        return self._spec

    def _awaited_array(self) -> NDArray[Any]:
        """The array, for its shape and dtype only: later writes may still be under way."""
        if self._buffer.array is None and (barrier := fetching.barrier(self)) is not None:
            barrier.result()
        self._latest_spec()
        return (self._view or self._buffer).array  # type: ignore[no-any-return]

    def _record(self, *, write: bool = False) -> Buffer:
        if write and self._view is not None and not self._view.writable:
            raise ValueError("submit: a read-only tensor cannot be in writes")
        self._buffer.shared = True
        return self._buffer

    def _loader(self, *, writable: bool) -> Callable[[], Any]:
        writable = writable and (self._view is None or self._view.writable)
        return partial(_lend, self.device, self._view or self._buffer, writable)


def _lend(device: Device, source: Source, writable: bool) -> Any:
    return device._lend(source.array, writable=writable)


# Last, because these make tensors while the methods above call them.
from aioflow.tensor import (  # noqa: E402
    dispatch,
    fetching,
    indexing,
    interchange,
    moving,
    printing,
    protocols,
    views,
)
