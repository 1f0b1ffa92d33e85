"""A simulated CuPy, for running the real CUDA back end without a GPU.

Put this package's parent folder first on `sys.path` or PYTHONPATH. Work runs later than its launch,
in an order that the seed decides, on the threads that call in. Its controls are in
`cupy.simulator`:

reset(seed=0, gpus=2, memory=4 GiB)
    Releases holds and finishes pending work, then clears faults, pools and the records below. Old
    streams, events and arrays stay usable, but no longer count.
reseed(seed)
    Changes the order of work from here on. With a multiple of 4, nothing runs until it must.
hold()
    Launches a kernel on the current stream that runs until `.release()` is called on the result.
fault(status=700)
    Launches a kernel on the current stream that takes its GPU down when it runs.
register_kernel(name, body, writes=())
    Has `RawKernel(code, name)` run `body(*args)`, with flat NumPy arrays for pointers. `writes`
    lists the positions of those that it writes. An exception in `body` is a fault. Any other
    kernel's CUDA C is compiled for the host and run, with its bounds checked.
set_memory_limit(nbytes, gpu=None)
    Sets how much memory one GPU has, or each.
races
    A list of `(earlier, later)` descriptions of accesses that nothing orders.
counts
    launches, copies (neither counts what is captured), captures, graph_launches, graphs_alive,
    event_records, events_created, event_waits, host_waits (a Counter, by thread
    name), device_syncs, spinning_waits (on events made without `block=True`), pinned_allocations,
    pinned_bytes, streams_alive and calls_after_fault (destructors included).
nvtx_ranges
    The names of the ranges that have been pushed and popped.

Read at import: SIMULATED_GPUS (a count; 0 gives status 100), SIMULATED_GPU_SEED, and
SIMULATED_DRIVER=missing (status 35).

Where it is inexact: a gather or scatter counts as touching its whole array; the host's reads of
pinned memory go unseen, and only give stale values; there is no peer access; a GPU that waits for
unfinished work of a faulted one faults too; rounding is NumPy's, as are out-of-range casts other
than of negative floats to unsigned types; only ufuncs flush subnormals; an event recorded or
awaited on a capturing stream invalidates the capture instead of forking it.
"""

# ruff: noqa: F401

import numpy as _numpy

from . import cuda, fft, linalg, simulator
from ._core import indexing as _indexing  # the methods of arrays need it loaded
from ._core import reductions as _reductions
from ._core import routines as _routines
from ._core import ufuncs as _ufuncs
from ._core.array import ndarray
from ._core.creation import (
    arange,
    array,
    asarray,
    ascontiguousarray,
    asnumpy,
    broadcast_to,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    may_share_memory,
    ones,
    ones_like,
    shares_memory,
    zeros,
    zeros_like,
)
from ._core.interchange import from_dlpack
from ._core.raw import RawKernel
from ._core.reductions import matmul
from ._core.transfers import copyto
from ._core.ufuncs import clip, ufunc, where
from .cuda import is_available

__version__ = "14.3.0"

_SAME_AS_NUMPY = """
    bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 intp float16 float32 float64 complex64
    complex128 dtype e inf nan newaxis pi
"""
globals().update({name: getattr(_numpy, name) for name in _SAME_AS_NUMPY.split()})
globals().update(_ufuncs.BY_NAME)
globals().update(_reductions.BY_NAME)
globals().update(_routines.BY_NAME)


def get_default_memory_pool():
    return cuda.memory._default_pool


def get_default_pinned_memory_pool():
    return cuda.pinned_memory._default_pool
