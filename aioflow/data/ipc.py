"""What passes between a process and its worker processes.

Pickles go through a socket, and the arrays in them through a file in memory that has no name, so
that it is gone with the last process however that ends.
"""

from __future__ import annotations

import functools
import io
import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from aioflow._platform import SharedMapping, shared_mappings

_ALIGNMENT = 64
_SHARED_BYTES = 4096  # a smaller array stays in its pickle

Span = tuple[int, int]  # offset and size


class Message(NamedTuple):
    pickled: bytes
    spans: list[Span]


class SharedFile:
    """One process writes it and another maps it, in turns."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("aioflow-loader")
        elif descriptor is None:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self.descriptor = descriptor
        self._end = 0
        self._mapped = memoryview(b"")

    def rewind(self) -> None:
        self._end = 0

    def append(self, data: bytes | memoryview) -> Span:
        span = self._end, len(data)
        rest, offset = memoryview(data), self._end
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[written:], offset + written
        self._end = -(-offset // _ALIGNMENT) * _ALIGNMENT
        return span

    def views(self, spans: Iterable[Span], access: int = mmap.ACCESS_READ) -> list[memoryview]:
        views = []
        for offset, size in spans:
            if offset + size > len(self._mapped):
                self._mapped = memoryview(mmap.mmap(self.descriptor, 0, access=access))
            views.append(self._mapped[offset : offset + size])
        return views

    def close(self) -> None:
        self._mapped = memoryview(b"")
        descriptor, self.descriptor = getattr(self, "descriptor", -1), -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends what the other side cannot import, such as a class of `__main__`, by value."""

    def __init__(self, shared: SharedFile | None) -> None:
        self._output = io.BytesIO()
        spans = self._spans = list[Span]()

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if shared is None or len(data) < _SHARED_BYTES:
                return True
            spans.append(shared.append(data))
            return False

        super().__init__(self._output, protocol=5, buffer_callback=stays_inside)

    def message(self) -> Message:
        return Message(self._output.getvalue(), self._spans)


class ParentSide:
    """Knows the classes that it has sent, and they come back as themselves.

    Unpickling a copy would write the copy's methods into the user's class.
    """

    def __init__(self) -> None:
        self._classes: dict[int, type] = {}

    def pack(self, value: Any, shared: SharedFile | None = None) -> Message:
        pickler = _ParentPickler(shared)
        pickler.dump(value)
        classes = pickler.classes.copy()
        pickler.dump(classes)
        self._classes.update(classes)
        return pickler.message()

    def unpack(self, pickled: bytes, buffers: Iterable[Any] = ()) -> Any:
        unpickler = _ParentUnpickler(io.BytesIO(pickled), buffers=buffers)
        unpickler.classes = self._classes
        return unpickler.load()


class ChildSide:
    def __init__(self) -> None:
        self._numbers: dict[type, int] = {}

    def pack(self, value: Any, shared: SharedFile | None = None) -> Message:
        pickler = _ChildPickler(shared)
        pickler.numbers = self._numbers
        pickler.dump(value)
        return pickler.message()

    def unpack(self, pickled: bytes | memoryview, buffers: Iterable[Any] = ()) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
        try:
            value = unpickler.load()
        finally:
            _map_file.cache_clear()  # by the next message, a path may name another file
        self._numbers.update({kind: number for number, kind in unpickler.load().items()})
        return value


class _ParentPickler(_Pickler):
    def __init__(self, shared: SharedFile | None) -> None:
        super().__init__(shared)
        self.classes: dict[int, type] = {}
        self._mappings = functools.cache(shared_mappings)
        self._storages: dict[tuple[int, int], Any] | None = None if shared is None else {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and (place := self._place_in_file(value)):
            layout: Any = value.shape, value.dtype, value.strides, value.flags.writeable
            return _map_array, (type(value), *place, *layout)
        if (storage := self._storage_of(value)) is not None:
            layout = value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
            return _torch_tensor, (storage, *layout)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[id(value)] = value
        return reduced

    def _storage_of(self, value: Any) -> Any:
        """A plain torch tensor's storage as a NumPy array, which is then shared or mapped.

        Torch's own pickle has a copy of the whole storage for each view of it.
        """
        torch: Any = sys.modules.get("torch")
        if self._storages is None or type(value) is not getattr(torch, "Tensor", None):
            return None
        special = value.requires_grad or value.is_quantized or value.is_nested or vars(value)
        if special or value.is_conj() or value.is_neg():
            return None
        if not value.is_cpu or value.layout != torch.strided:
            return None
        storage = value.untyped_storage()
        if storage.nbytes() < _SHARED_BYTES:
            return None
        if (key := (storage.data_ptr(), storage.nbytes())) not in self._storages:
            self._storages[key] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        return self._storages[key]

    def _place_in_file(self, array: Any) -> tuple[str, int] | None:
        """The path and offset of a memory-mapped array, which the worker can map too."""
        base = array
        while isinstance(base, (np.ndarray, memoryview)):
            base = base.obj if isinstance(base, memoryview) else base.base
        if base is None or array.nbytes < _SHARED_BYTES:  # NumPy allocated it, or it is small
            return None
        address = array.__array_interface__["data"][0]
        mappings: list[SharedMapping] = self._mappings()
        for each in mappings:
            if each.start <= address < each.end:
                return each.path, each.offset + address - each.start
        return None


class _ChildPickler(_Pickler):
    numbers: dict[type, int]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in self.numbers:
            return _parents_class, (self.numbers[value],)
        return super().reducer_override(value)


class _ParentUnpickler(pickle.Unpickler):
    classes: dict[int, type]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.classes.__getitem__ if found is _parents_class else found


def _parents_class(number: int) -> type:
    raise pickle.UnpicklingError("only the process that sent this class can look it up")


def _torch_tensor(storage: Any, dtype: Any, *layout: Any) -> Any:
    torch = sys.modules["torch"]  # unpickling the dtype has imported it
    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(storage).untyped_storage(), *layout)


def _map_array(
    kind: Any, path: str, offset: int, shape: Any, dtype: Any, strides: Any, writeable: bool
) -> Any:
    return np.ndarray.__new__(kind, shape, dtype, _map_file(path, writeable), offset, strides)


@functools.lru_cache(maxsize=64)  # a dataset may be thousands of views of one file
def _map_file(path: str, writeable: bool) -> mmap.mmap:
    """A worker's writes stay its own, as they would in a copy."""
    with open(path, "rb") as file:
        access = mmap.ACCESS_COPY if writeable else mmap.ACCESS_READ
        return mmap.mmap(file.fileno(), 0, access=access)
