"""One GPU: its streams, its memory, and how ops run on it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import cupy
import numpy as np

from aioflow._platform import HelperThread, never_free
from aioflow.devices.cuda import capture, faults, namespace, transfers
from aioflow.devices.cuda.discovery import thread_gpu_index
from aioflow.devices.cuda.launcher import CudaLauncher
from aioflow.devices.interface import Array, Device, DType, Shape, assign, reduce
from aioflow.runtime import Failure, RunQueue, hooks, new_queue, retry_allocation

Result = TypeVar("Result")


class Gpu(Device):
    """Constructing one makes no CUDA call: the context is created on a stream's thread."""

    _xp = namespace

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index}"
        self._failure: Failure | None = None  # set once, under the session's lock
        self._forked = False
        self._has_context = False
        # CuPy caches free memory per stream, so streams are reused, or their caches would be lost.
        self._spare_streams: list[Any] = []
        # Another library may go on using these, so a reset keeps them as spares.
        self._lent_streams: dict[int, Any] = {}
        self._dlpack_stream: Any = None
        self._waiting_queues: list[RunQueue] = []
        self._new_launcher = partial(CudaLauncher, self)
        self._queue = new_queue(self.name, None, new_launcher=self._new_launcher)
        self._upload_queue = new_queue(f"{self.name}-up", None, new_launcher=self._new_launcher)
        # Downloads start once their source is complete, or one would hold up all behind it.
        self._download_queue = new_queue(
            f"{self.name}-down", None, new_launcher=self._new_launcher, follows_launches=False
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return hooks.find_device, (self.name,)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Make this GPU current. Afterwards a rank's thread returns to its own GPU, not to GPU 0,
        where the switch would create a context."""
        previous = thread_gpu_index(cupy.cuda.runtime.getDevice())
        cupy.cuda.runtime.setDevice(self.index)
        try:
            yield
        finally:
            if previous != self.index:
                cupy.cuda.runtime.setDevice(previous)

    def _while_current(self, action: Callable[[], Result]) -> Result:
        """Call `action` with this GPU current, on a helper thread if another is current here.

        Switching this thread back to GPU 0 would create a context there, of 500 MB.
        """
        if cupy.cuda.runtime.getDevice() == self.index:
            return action()

        def switched() -> Result:
            cupy.cuda.Device(self.index).use()
            return action()

        return HelperThread(switched, f"aioflow-{self}-aside").result()

    def _take_stream(self) -> Any:
        """A spare CUDA stream or a new one. This GPU must be current."""
        try:
            stream = self._spare_streams.pop()
        except IndexError:
            stream = cupy.cuda.Stream(non_blocking=True)
        self._has_context = True
        return stream

    def _empty(self, shape: Shape, dtype: DType) -> Array:
        try:
            return cupy.empty(shape, dtype)
        except MemoryError:
            nbytes = math.prod(shape) * dtype.itemsize
        return retry_allocation(
            lambda: cupy.empty(shape, dtype),
            lambda: (
                f"out of memory on {self}: could not allocate {nbytes:,} bytes; {self._usage()}"
            ),
        )

    def _view(self, base: Array, offset: int, shape: Shape, strides: Shape) -> Array:
        size = base.itemsize
        steps = tuple(step * size for step in strides)
        return cupy.ndarray(shape, base.dtype, base.data + offset * size, steps)

    def _map(self, function: Callable[..., object], inputs: Sequence[Any], out: Array) -> None:
        if isinstance(function, cupy.ufunc):
            # The dtype of `out` follows NumPy's rules and has been checked; CuPy's loop may differ.
            function(*inputs, out=out, casting="unsafe")
        elif function is assign and _has_negative_zero(inputs[0]) and out.dtype.kind not in "biu":
            cupy.copyto(out, inputs[0], casting="unsafe")  # assigning a zero is a memset
        else:  # assignment can be a plain memcpy, which must not overlap
            function(*[_copy_if_overlapping(out, each) for each in inputs], out=out)

    def _reduce(self, name: str, x: Array, axes: Shape, out: Array, **options: Any) -> None:
        if out.dtype == np.float16:  # CuPy would accumulate in it, so that ones add up to 2048
            if name in ("sum", "prod"):
                x, options = x.astype(np.float16, copy=False), {"dtype": np.float32}
            elif name in ("var", "std"):
                x = x.astype(np.float32)
        out[...] = reduce(name, x, axes, **options)

    def _scatter(self, out: Array, key: tuple[Any, ...], value: Any) -> None:
        out[tuple(_copy_if_overlapping(out, item) for item in key)] = _copy_if_overlapping(
            out, value
        )

    def _capture(self, launch: Callable[[], None]) -> capture.CudaGraph | None:
        return capture.capture(self, launch)

    def _upload(self, host: Array) -> Array:
        return transfers.upload(host, self._empty(host.shape, host.dtype))

    def _download(self, array: Array) -> Array:
        return transfers.download(array)

    def _copy_from_peer(self, array: Array) -> Array:
        return transfers.copy_between_gpus(array, self._empty(array.shape, array.dtype))

    def _staging(self, shape: Shape, dtype: DType) -> Array:
        return transfers.cached_staging(shape, dtype)

    def _memory(self) -> tuple[int, int]:
        def measure() -> tuple[int, int]:
            pool = cupy.get_default_memory_pool()
            used = pool.used_bytes()
            return used, pool.total_bytes() - used

        return self._while_current(measure) if self._usable else (0, 0)

    def _usage(self) -> str:
        free, total = self._while_current(cupy.cuda.runtime.memGetInfo)
        return f"this process uses {self._memory()[0]:,} bytes, and {free:,} of {total:,} are free"

    def _owns(self, array: Array) -> bool:
        # An array made from DLPack or a pointer has no base either.
        return array.base is None and isinstance(array.data.mem, cupy.cuda.memory.PooledMemory)

    def _describe(self) -> dict[str, Any]:
        properties = cupy.cuda.runtime.getDeviceProperties(self.index)
        return {
            "name": properties["name"].decode(errors="replace"),
            "pci_bus_id": cupy.cuda.runtime.deviceGetPCIBusId(self.index),
            "total_bytes": properties["totalGlobalMem"],
        }

    @property
    def _usable(self) -> bool:
        return self._has_context and self._failure is None and not self._forked

    def _release_memory(self) -> None:
        """Free the pool's blocks first, while the streams that they belong to still exist."""

        def release() -> None:
            cupy.get_default_memory_pool().free_all_blocks()
            transfers.release_staging()
            self._spare_streams[:] = [
                each for each in self._spare_streams if each.ptr in self._lent_streams
            ]
            self._dlpack_stream = None

        try:
            if self._usable:
                self._while_current(release)
        except faults.CUDA_ERRORS as error:
            if faults.is_sticky(error):
                faults.mark_lost(self, error)

    def _abandon_after_fork(self) -> None:
        self._forked = True
        # Their destructors would call into the parent's context.
        never_free(self, cupy.get_default_memory_pool(), transfers.staging)


def _has_negative_zero(value: Any) -> bool:
    if isinstance(value, cupy.ndarray) or value != 0:
        return False
    number = complex(value)
    return min(math.copysign(1, number.real), math.copysign(1, number.imag)) < 0


def _copy_if_overlapping(out: Array, value: Any) -> Any:
    overlaps = isinstance(value, cupy.ndarray) and cupy.may_share_memory(value, out)
    return value.copy() if overlaps else value
