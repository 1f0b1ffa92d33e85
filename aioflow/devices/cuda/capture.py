"""Launches recorded as a CUDA graph, to be repeated with one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cupy

from aioflow._platform import never_free
from aioflow.devices.cuda import faults

if TYPE_CHECKING:
    from aioflow.devices.cuda.device import Gpu


class CudaGraph:
    """It may be launched only on the stream that was current when it was captured."""

    def __init__(self, gpu: Gpu, graph: Any, allocations: list[Any]) -> None:
        self._gpu, self._graph, self._allocations = gpu, graph, allocations

    def launch(self) -> None:
        self._graph.launch()

    def __del__(self, never_free: Callable[..., None] = never_free) -> None:
        if not self._gpu._usable:
            never_free(self._graph)


def capture(gpu: Gpu, launch: Callable[[], None]) -> CudaGraph | None:
    """Record the kernels that `launch` launches, without running them. None if that is refused."""
    current, allocations = cupy.cuda.get_current_stream(), []

    def allocate(nbytes: int) -> Any:
        # A graph keeps no array alive, and CuPy's pool reuses memory on the stream that
        # allocated it, which must be the one that launches the graph.
        with current:
            allocations.append(cupy.get_default_memory_pool().malloc(nbytes))
        return allocations[-1]

    # Not on `current`, where another thread may record an event at any time.
    stream = gpu._take_stream()
    try:
        with stream, cupy.cuda.using_allocator(allocate):
            stream.begin_capture()
            try:
                launch()
            except BaseException:
                with contextlib.suppress(*faults.CUDA_ERRORS):
                    stream.end_capture()
                raise
            graph = stream.end_capture()
    except RuntimeError as error:
        if faults.is_sticky(error):
            raise
        return None
    finally:
        gpu._spare_streams.append(stream)
    return CudaGraph(gpu, graph, allocations)
