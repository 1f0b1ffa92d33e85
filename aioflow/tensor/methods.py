"""The members of `Tensor` that users read about, or that need the modules built on the core.

The class itself is compiled, and lies below those modules. `complete_tensor` adds these to it; for
type checkers it derives from `Methods`.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from aioflow import devices
from aioflow._platform import clear_wrapper_later, drop_our_frames, make_sequence
from aioflow._platform.bytecode import is_loading_method
from aioflow.devices import Device
from aioflow.devices.interface import DType, Shape
from aioflow.runtime import Instruction, Node, Stream, result_of, type_name
from aioflow.tensor import pickling, printing, protocols
from aioflow.tensor.core import fetch, updates
from aioflow.tensor.core.dispatch import NO_PARAMS, update, upper
from aioflow.tensor.core.shapes import ShapeLike
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop import dlpack, torch_hints, transfer
from aioflow.tensor.interop.from_host import TensorLike, from_host
from aioflow.tensor.ops import (
    creation,
    einsum,
    elementwise,
    indexing,
    manipulation,
    numpy_compat,
    reductions,
    scans,
    searching,
    sorting,
    views,
)

if TYPE_CHECKING:
    from aioflow.tensor.core.storage import Handle as _Fields
else:
    _Fields = object  # a compiled class cannot be derived from

Result = TypeVar("Result")


def _blocks(method: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """A failure that it raises keeps none of our frames, which lead back to it by the tensor."""

    @functools.wraps(method)
    def read(self: Any) -> Result:
        try:
            return method(self)
        except Exception as error:
            drop_our_frames(error)
            raise

    return read


class Methods(_Fields):
    """An array whose ops return at once. `await t` gives its value as a NumPy array.

    Made by `af.asarray`, `af.zeros` and the like. Tensors hash by identity.
    """

    @property
    def shape(self) -> Shape:
        """Known at issue, unless it depends on data: then asking for it blocks."""
        return self._spec.shape or fetch.known_shape(self)

    @property
    def dtype(self) -> DType:
        """Known at issue, except from an `@af.op` with no rules: then asking for it blocks."""
        dtype = self._spec.dtype
        return fetch.awaited_array(self).dtype if dtype is None else dtype

    @property
    def device(self) -> Device:
        return self._spec.device

    @property
    def ndim(self) -> int:
        return len(self.shape) if self._spec.ndim is None else self._spec.ndim

    @property
    def size(self) -> int:
        # Not an int subclass that explains a call: NumPy would make `x / x.size` float64.
        if "torch" in sys.modules and is_loading_method(sys._getframe().f_back):  # noqa: SLF001
            raise torch_hints.size_was_called()
        return self._spec.size if self._spec.size >= 0 else math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def T(self: Any) -> Tensor:
        """A view with the axes reversed."""
        return views.reversed_axes(self)

    @property
    def mT(self: Any) -> Tensor:
        """A view with the last two axes swapped."""
        return views.matrix_transpose(self)

    @property
    def real(self: Any) -> Tensor:
        """The real part, read-only."""
        return views.read_only(elementwise.real(self))

    @property
    def imag(self: Any) -> Tensor:
        """The imaginary part, read-only."""
        return views.read_only(elementwise.imag(self))

    def to_device(self: Any, device: Device | str, /, *, stream: Stream | None = None) -> Tensor:
        """This tensor on `device`: itself if it is there, otherwise a copy."""
        if stream is None:
            return transfer.move(self, devices.find(device))
        if not isinstance(stream, Stream):
            raise TypeError(f"to_device: stream must be an af.Stream, not {type_name(stream)}")
        with stream:
            return transfer.move(self, devices.find(device))

    def numpy(self) -> NDArray[Any]:
        """Block for the value, as a NumPy array that is the caller's own."""
        box = [self]
        del self
        try:
            value = fetch.value(box)
            return fetch.own(value, result_of(value)) if type(value) is Node else value  # type: ignore[no-any-return]
        except Exception as error:
            drop_our_frames(error)
            raise

    async def ready(self) -> None:
        """Wait for the value without copying it; raises if it is spoilt."""
        try:
            if (barrier := fetch.barrier(self)) is not None:
                await _awaited(barrier)
        except Exception as error:
            drop_our_frames(error)
            raise

    def item(self) -> Any:
        """Block for the only element, as a Python number."""
        try:
            return fetch.element(self)
        except Exception as error:
            drop_our_frames(error)
            raise

    @_blocks
    def tolist(self) -> Any:
        """Block for the value, as nested lists of Python numbers."""
        return self.numpy().tolist()

    @_blocks
    def tobytes(self) -> bytes:
        """Block for the value, as bytes in C order."""
        return self.numpy().tobytes()

    def fill(self: Any, value: TensorLike) -> None:
        """Set every element, in place."""
        self[...] = value

    def astype(self: Any, dtype: Any, *, copy: bool = True) -> Tensor:
        """This tensor cast to `dtype`. With `copy=False`, itself if it has that dtype."""
        return creation.astype(self, dtype, copy=copy)

    def reshape(self: Any, shape: ShapeLike, /, *more: int, copy: bool | None = None) -> Tensor:
        """Takes the lengths as a tuple or one by one."""
        lengths: Any = (shape, *more) if more else shape
        return views.reshape(self, lengths, copy=copy)

    def transpose(self: Any, axes: ShapeLike | None = None, /, *more: int) -> Tensor:
        """Takes every axis, as a tuple or one by one; with none, reverses them."""
        order: Any = (axes, *more) if more else axes
        return numpy_compat.transpose(self, order)

    def flatten(self: Any) -> Tensor:
        """A copy with one axis."""
        return numpy_compat.ravel(self.copy())

    def argsort(self: Any, axis: int | None = -1, kind: str | None = None) -> Tensor:
        """The positions that would sort it."""
        return sorting.argsort(self, axis, kind)

    def sort(self: Any, axis: int = -1, kind: str | None = None) -> None:
        """In place."""
        self[...] = sorting.sort(self, axis, kind)

    def conj(self: Any) -> Tensor:
        """The complex conjugate of each element."""
        return elementwise.conj(self)

    all, any = reductions.all, reductions.any
    argmax, argmin = reductions.argmax, reductions.argmin
    max, min = reductions.max, reductions.min
    mean, std, var = reductions.mean, reductions.std, reductions.var
    prod, sum = reductions.prod, reductions.sum
    cumprod, cumsum = scans.cumprod, scans.cumsum
    clip, round = elementwise.clip, elementwise.round
    copy, ravel, trace = numpy_compat.copy, numpy_compat.ravel, numpy_compat.trace
    diagonal, squeeze, swapaxes = views.diagonal, views.squeeze, views.swapaxes
    nonzero, take = searching.nonzero, searching.take
    dot, repeat = einsum.dot, manipulation.repeat

    def __imatmul__(self: Any, other: Any) -> Tensor:
        update(updates.replacement("matmul"), (self @ other, self), NO_PARAMS)
        return self  # type: ignore[no-any-return]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self: Any) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __divmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    @_blocks
    def __bool__(self) -> bool:
        return bool(fetch.element(self))

    @_blocks
    def __int__(self) -> int:
        return int(fetch.element(self))

    @_blocks
    def __float__(self) -> float:
        return float(fetch.element(self))

    @_blocks
    def __complex__(self) -> complex:
        return complex(fetch.element(self))

    @_blocks
    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer tensor is an index, not {self.shape} {self.dtype}")
        return operator.index(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor's value is always handed over as a copy")
        try:
            return np.asarray(self.numpy(), dtype=dtype)
        except Exception as error:
            drop_our_frames(error)
            raise

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return protocols.ufunc_call(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return protocols.function_call(function, types, args, options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return protocols.namespace(api_version)

    def __dlpack__(
        self: Any,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share its memory. Blocks until earlier work on it is done or, on a GPU, launched."""
        return dlpack.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return dlpack.dlpack_device(self)

    @property
    def __cuda_array_interface__(self: Any) -> dict[str, Any]:
        return dlpack.cuda_array_interface(self)

    def __deepcopy__(self: Any, memo: Any) -> Tensor:
        return numpy_compat.copy(self)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return pickling.reduce(self)

    def __repr__(self: Any) -> str:
        return printing.describe(self)

    def __str__(self: Any) -> str:
        return printing.show(self)


def complete_tensor() -> None:
    for name, member in vars(Methods).items():
        if name == "__doc__" or callable(member) or isinstance(member, property):
            setattr(Tensor, name, member)
    hints: dict[str, Any] = {name: torch_hints.MissingMethod(name) for name in torch_hints.METHODS}
    hints["__torch_function__"] = classmethod(torch_hints.torch_function)
    for name, member in hints.items():
        setattr(Tensor, name, member)
    make_sequence(Tensor)
    pickling.keep_names_stable()
    upper.await_value, upper.contains = _await_value, _contains
    upper.from_host, upper.get_items, upper.set_items = from_host, indexing.get, indexing.put


def _contains(x: Tensor, value: Any) -> bool:
    return bool((x == value).numpy().any())


def _await_value(box: list[Any]) -> Generator[Any, None, Any]:
    try:
        value = fetch.value(box)
        return (yield from _awaited(value)) if type(value) is Node else value
    except Exception as error:
        drop_our_frames(error)
        clear_wrapper_later()
        raise


@types.coroutine
def _awaited(node: Node) -> Generator[Any, None, Any]:
    try:
        return fetch.own(node, (yield from Instruction(node).__await__()))
    finally:
        Instruction(node).cancel()  # nobody else can want it, and a collective ignores this
