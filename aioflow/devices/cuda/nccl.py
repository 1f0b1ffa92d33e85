"""NCCL through CuPy, for every dtype and layout. Called by an instruction on a GPU stream."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from aioflow._platform import never_free
from aioflow.devices.cuda.launcher import running_launcher
from aioflow.devices.interface import Array
from aioflow.runtime import DeviceUnavailable

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # of a missing library, which `require` reports
    from cupy.cuda import nccl

_OPERATIONS = {"sum": "SUM", "mean": "AVG", "min": "MIN", "max": "MAX", "prod": "PROD"}
_ON_BOOLS = {"sum": "max", "prod": "min"}
_CARRIERS = {"bool": "uint8", "int16": "int32", "uint16": "uint32"}  # for types that NCCL lacks


def require() -> None:
    if not nccl.available:
        raise DeviceUnavailable(
            "collectives on a GPU need NCCL; install nvidia-nccl-cu12 or nvidia-nccl-cu13, "
            "to match CuPy"
        )


def new_id() -> bytes:
    return bytes(nccl.get_unique_id())


def running_stream() -> Any:
    return running_launcher().stream


class Communicator:
    """`check` and `abort` may come from another thread."""

    def __init__(self, identity: bytes, size: int, position: int) -> None:
        """Blocks until all `size` ranks have called it."""
        self._handle = nccl.NcclCommunicator(size, identity, position)
        never_free(self._handle)  # its destructor may block; `destroy` frees it
        self._size = size
        self._position = position
        self._ended = False
        self._stream: Any = None

    def check(self) -> None:
        if not self._ended:
            with contextlib.suppress(KeyError):  # CuPy has no name for "in progress"
                self._handle.check_async_error()

    def abort(self) -> None:
        if not self._ended:
            self._ended = True
            self._handle.abort()

    def destroy(self) -> None:
        if not self._ended:
            self._ended = True
            self._handle.destroy()

    def run(
        self,
        name: str,
        source: Array,
        target: Array,
        *,
        reduction: str,
        root: int,
        stream: Any,
    ) -> None:
        """Queue the collective `name`, on `stream` if given, behind all that this stream has."""
        if (source if target is None else target).size == 0:
            return
        if self._ended:
            raise RuntimeError("its NCCL communicator has been aborted")
        self._stream = stream
        out = target
        if target is not None and not target.flags.c_contiguous:
            out = _kept(cupy.empty(target.shape, target.dtype))
        if source is not None and _needs_copy(name, source, out):
            source = _kept(source.copy())
        if reduction:
            self._reduce(name, source, out, reduction)
        else:
            self._move(name, source, out, root)
        if out is not target:
            target[...] = out

    def exchange(
        self, source: Array, target: Array, spans: list[tuple[slice, slice]], stream: Any
    ) -> None:
        """Send each rank a span of flat `source`, and fill one of contiguous `target` from it."""
        if self._ended:
            raise RuntimeError("its NCCL communicator has been aborted")
        self._stream = stream
        if _needs_copy("exchange", source, target):
            source = _kept(source.copy())
        moves = (self._handle.send, source.reshape(-1)), (self._handle.recv, target.reshape(-1))
        with self._launching() as pointer:
            nccl.groupStart()
            try:
                for peer, both in enumerate(spans):
                    for (move, flat), span in zip(moves, both, strict=True):
                        if (part := flat[span]).size:
                            move(part.data.ptr, part.nbytes, nccl.NCCL_UINT8, peer, pointer)
            finally:
                nccl.groupEnd()

    def _reduce(self, name: str, source: Array, out: Array, reduction: str) -> None:
        if out.dtype.kind == "c" and reduction not in ("sum", "mean"):
            self._multiply_complex(name, source, out)
            return
        if out.dtype.kind == "b":
            reduction = _ON_BOOLS.get(reduction, reduction)
        carrier = np.dtype(_CARRIERS.get(out.dtype.name, out.dtype))
        sent = source if source.dtype == carrier else _kept(source.astype(carrier))
        received = out if out.dtype == carrier else _kept(cupy.empty(out.shape, carrier))
        element = np.finfo(carrier).dtype if carrier.kind == "c" else carrier
        kind = getattr(nccl, f"NCCL_{element.name.upper()}")
        operation = getattr(nccl, f"NCCL_{_OPERATIONS[reduction]}")
        launch = self._handle.allReduce if name == "all_reduce" else self._handle.reduceScatter
        with self._launching() as stream:
            count = received.nbytes // element.itemsize
            launch(sent.data.ptr, received.data.ptr, count, kind, operation, stream)
        if received is not out:
            out[...] = received

    def _multiply_complex(self, name: str, source: Array, out: Array) -> None:
        parts = _kept(cupy.empty((self._size, *out.shape), out.dtype))
        self._move("all_gather" if name == "all_reduce" else "all_to_all", source, parts, 0)
        out[...] = _kept(parts.prod(axis=0))

    def _move(self, name: str, source: Array, out: Array, root: int) -> None:
        handle, byte, other = self._handle, nccl.NCCL_UINT8, 1 - self._position
        with self._launching() as stream:
            if name == "send":
                handle.send(source.data.ptr, source.nbytes, byte, other, stream)
            elif name == "recv":
                handle.recv(out.data.ptr, out.nbytes, byte, other, stream)
            elif name == "broadcast":
                handle.broadcast(source.data.ptr, out.data.ptr, out.nbytes, byte, root, stream)
            elif name == "all_gather":
                handle.allGather(source.data.ptr, out.data.ptr, source.nbytes, byte, stream)
            else:
                self._all_to_all(source, out, stream)

    def _all_to_all(self, source: Array, out: Array, stream: int) -> None:
        share, byte = source.nbytes // self._size, nccl.NCCL_UINT8
        nccl.groupStart()
        try:
            for peer in range(self._size):
                self._handle.send(source.data.ptr + peer * share, share, byte, peer, stream)
                self._handle.recv(out.data.ptr + peer * share, share, byte, peer, stream)
        finally:
            nccl.groupEnd()

    @contextlib.contextmanager
    def _launching(self) -> Iterator[int]:
        """Kernels on other streams still run one by one, as this stream waits for each."""
        own, other = running_stream(), self._stream
        if other is None:
            yield own.ptr
            return
        _follow(other, own)
        yield other.ptr
        _follow(own, other)


def _follow(later: Any, earlier: Any) -> None:
    event = _kept(cupy.cuda.Event(disable_timing=True))
    event.record(earlier)
    later.wait_event(event)


def _needs_copy(name: str, source: Array, out: Array) -> bool:
    if not source.flags.c_contiguous:
        return True
    if out is None or not cupy.may_share_memory(source, out):
        return False
    return name not in ("all_reduce", "broadcast") or source.data.ptr != out.data.ptr


def _kept(thing: Any) -> Any:
    running_launcher().keep(thing)
    return thing
