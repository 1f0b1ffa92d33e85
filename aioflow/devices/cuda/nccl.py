"""NCCL through CuPy, for every dtype and layout. Called by an instruction on a GPU stream."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

import cupy
import numpy as np

from aioflow._platform import never_free, start_daemon
from aioflow.devices.cuda import faults
from aioflow.devices.cuda.launcher import running_launcher
from aioflow.devices.dtypes import kind_of
from aioflow.devices.interface import Array
from aioflow.runtime import DeviceUnavailable, Latch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # of a missing library, which `require` reports
    from cupy.cuda import nccl

_OPERATIONS = {"sum": "SUM", "mean": "AVG", "min": "MIN", "max": "MAX", "prod": "PROD"}
_ON_BOOLS = {"sum": "max", "prod": "min"}
_CARRIERS = {"bool": "uint8", "int16": "int32", "uint16": "uint32"}  # for types that NCCL lacks
_ABORTED = "its NCCL communicator has been aborted"
_ABORT_CHECK_PERIOD = 0.05
_RETURN_TIMEOUT = 5.0  # seconds after an abort, from when a call in progress counts as stuck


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
    """Made and run on a GPU stream's thread. The other methods may come from any thread.

    Any NCCL call may block for ever on a lost peer. NCCL forbids an abort during a call, and CuPy
    offers no non-blocking communicators. So each communicator has a daemon thread that makes its
    calls, the abort included, and that is left behind if a call never returns.
    """

    def __init__(self, identity: bytes, size: int, position: int) -> None:
        """Starts to connect. The first `run` waits until all `size` ranks have."""
        self._size = size
        self._position = position
        self._gpu = running_launcher().gpu
        self._handle: Any = None  # set by its thread
        self._stream: Any = None
        self._lock = threading.Lock()  # guards `_ended`, so that nothing follows the last call
        self._ended = False
        self._calls: SimpleQueue[tuple[Callable[[], object], Future[None]] | None] = SimpleQueue()
        self._connected = self._submit(partial(self._connect, identity))
        self._finished = Latch()
        start_daemon(self._serve, f"aioflow-{self._gpu}-nccl-calls", refused=self._refuse)

    def check(self) -> None:
        with self._lock, contextlib.suppress(KeyError):  # CuPy has no name for "in progress"
            if not self._ended and self._handle is not None:
                self._handle.check_async_error()

    def abort(self) -> None:
        """Ends its kernels, once the call in progress has returned. It does not wait."""
        self._end(lambda: self._handle.abort())

    def destroy(self) -> None:
        self._end(lambda: self._handle.destroy())

    def join(self) -> None:
        """After `abort` or `destroy`, give its thread time to finish."""
        self._finished.wait(_RETURN_TIMEOUT)

    def _end(self, last_call: Callable[[], object]) -> None:
        with self._lock:
            if not self._ended:
                self._ended = True
                self._calls.put((last_call, Future()))
                self._calls.put(None)

    def _connect(self, identity: bytes) -> None:
        cupy.cuda.Device(self._gpu.index).use()
        self._handle = nccl.NcclCommunicator(self._size, identity, self._position)
        never_free(self._handle)  # its destructor may block; `destroy` frees it

    def _serve(self, _: object) -> None:
        for function, outcome in iter(self._calls.get, None):
            try:
                function()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
        self._finished.set()

    def _refuse(self, refusal: BaseException) -> None:
        self._connected.set_exception(refusal)
        self._finished.set()

    def _submit(self, function: Callable[[], object]) -> Future[None]:
        outcome: Future[None] = Future()
        with self._lock:
            if self._ended:
                raise RuntimeError(_ABORTED)
            self._calls.put((function, outcome))
        return outcome

    def _returns(self, outcome: Future[None]) -> bool:
        """Wait for a call, but only briefly once there has been an abort."""
        while True:
            ended = self._ended
            if wait([outcome], _RETURN_TIMEOUT if ended else _ABORT_CHECK_PERIOD).done:
                outcome.result()
                return True
            if ended:
                return False

    def _launch(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call `function(*arguments, stream)`. Kernels on other streams still run one by one, as
        this stream waits for each."""
        own, other = running_stream(), self._stream
        if other is not None:
            _follow(other, own)
        if not self._returns(self._submit(partial(function, *arguments, (other or own).ptr))):
            # Its earlier kernels cannot be ended now, and the call may yet use its buffers.
            error = RuntimeError("an NCCL call never returned after a rank was lost")
            faults.mark_lost(self._gpu, error)
            raise error
        if other is not None:
            _follow(own, other)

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
        self._begin(stream)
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
        self._begin(stream)
        if _needs_copy("exchange", source, target):
            source = _kept(source.copy())
        moves = (self._handle.send, source.reshape(-1)), (self._handle.recv, target.reshape(-1))

        def grouped(pointer: int) -> None:
            nccl.groupStart()
            try:
                for peer, both in enumerate(spans):
                    for (move, flat), span in zip(moves, both, strict=True):
                        if (part := flat[span]).size:
                            move(part.data.ptr, part.nbytes, nccl.NCCL_UINT8, peer, pointer)
            finally:
                nccl.groupEnd()

        self._launch(grouped)

    def _begin(self, stream: Any) -> None:
        if self._ended or not self._returns(self._connected):
            raise RuntimeError(_ABORTED)
        self._stream = stream

    def _reduce(self, name: str, source: Array, out: Array, reduction: str) -> None:
        if out.dtype.kind == "c" and reduction not in ("sum", "mean"):
            self._multiply_complex(name, source, out)
            return
        if kind_of(out.dtype) == "f" and reduction in ("max", "min"):
            self._compare_floats(name, source, out, reduction)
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
        count = received.nbytes // element.itemsize
        self._launch(launch, sent.data.ptr, received.data.ptr, count, kind, operation)
        if received is not out:
            out[...] = received

    def _compare_floats(self, name: str, source: Array, out: Array, reduction: str) -> None:
        """NCCL's max and min drop NaN. So they get integers, among which NaN is the winner."""
        floats, integers = ("f8", "i8") if out.itemsize == 8 else ("f4", "i4")
        values = _kept(source.reshape(-1).astype(floats, copy=False))
        winner = getattr(np.iinfo(integers), reduction)  # the bits of a NaN, too
        sent = _kept(cupy.where(cupy.isnan(values), winner, _reorder(values.view(integers))))
        received = _kept(cupy.empty(out.size, integers))
        self._reduce(name, sent, received, reduction)
        out[...] = _reorder(received).view(floats).reshape(out.shape)

    def _multiply_complex(self, name: str, source: Array, out: Array) -> None:
        parts = _kept(cupy.empty((self._size, *out.shape), out.dtype))
        self._move("all_gather" if name == "all_reduce" else "all_to_all", source, parts, 0)
        out[...] = _kept(parts.prod(axis=0))

    def _move(self, name: str, source: Array, out: Array, root: int) -> None:
        handle, byte, other = self._handle, nccl.NCCL_UINT8, 1 - self._position
        call: Callable[[int], object] = {
            "send": lambda on: handle.send(source.data.ptr, source.nbytes, byte, other, on),
            "recv": lambda on: handle.recv(out.data.ptr, out.nbytes, byte, other, on),
            "broadcast": lambda on: handle.broadcast(
                source.data.ptr, out.data.ptr, out.nbytes, byte, root, on
            ),
            "all_gather": lambda on: handle.allGather(
                source.data.ptr, out.data.ptr, source.nbytes, byte, on
            ),
        }.get(name, lambda on: self._all_to_all(source, out, on))
        self._launch(call)

    def _all_to_all(self, source: Array, out: Array, stream: int) -> None:
        share, byte = source.nbytes // self._size, nccl.NCCL_UINT8
        nccl.groupStart()
        try:
            for peer in range(self._size):
                self._handle.send(source.data.ptr + peer * share, share, byte, peer, stream)
                self._handle.recv(out.data.ptr + peer * share, share, byte, peer, stream)
        finally:
            nccl.groupEnd()


def _reorder(bits: Array) -> Array:
    """Between the bits of floats and integers that sort as those floats do, in either direction."""
    return _kept(cupy.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits))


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
