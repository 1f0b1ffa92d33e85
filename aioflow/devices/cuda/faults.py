"""A fault on a GPU surfaces late, at some unrelated call, and its context never recovers."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import cupy

from aioflow._platform import never_free
from aioflow.runtime import (
    RUNNING,
    DeviceError,
    Failure,
    Node,
    change,
    complete_launches,
    fail_unstarted,
    format_line,
    get_options,
    new_failure,
    pending_nodes,
)

if TYPE_CHECKING:
    from aioflow.devices.cuda.device import Gpu

CUDA_ERRORS = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)

# Uncorrectable ECC, illegal address, launch timeout, assert, stack, instruction, alignment,
# address space, program counter, launch failure.
_STICKY = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})
# CuPy's modules whose objects call into their context when freed, and print an error if it is gone.
_OWNERS = frozenset(f"cupy.cuda.{each}" for each in ("cufft", "device", "function", "graph"))
_MOST_LISTED = 20
_RETRY_PERIOD = 0.01


def is_sticky(error: BaseException) -> bool:
    """Whether it is an error after which every call in that CUDA context fails."""
    return isinstance(error, CUDA_ERRORS) and getattr(error, "status", None) in _STICKY


def retry_transient_errors(call: Callable[[], object]) -> None:
    """Retry `call` until the stall timeout. It is for recording events, without which streams
    cannot be ordered."""
    deadline = time.monotonic() + get_options().stall_timeout
    while True:
        try:
            call()
            return
        except CUDA_ERRORS as error:
            if is_sticky(error) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_PERIOD)


def mark_lost(gpu: Gpu, cause: BaseException) -> Failure:
    """Fail all work on `gpu`, now and from now on."""
    change(_mark_lost, gpu, cause)
    assert gpu._failure is not None
    return gpu._failure


def _mark_lost(gpu: Gpu, cause: BaseException) -> None:
    if gpu._failure is not None:
        return
    ours = [each for each in pending_nodes() if each.queue.new_launcher is gpu._new_launcher]
    suspects = [each for each in ours if each.state >= RUNNING and not each.done]
    error = DeviceError(_report(gpu, cause, suspects))
    error.__cause__ = cause
    failure = gpu._failure = new_failure(None, error)
    failure.report(on_behalf_of=suspects[-1] if suspects else None)
    launchers = {launcher for each in ours if (launcher := each.queue.launcher) is not None}
    never_free(  # their destructors would call into a dead context
        gpu, launchers, cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    )
    never_free(_context_resources())
    for launcher in launchers:
        complete_launches(launcher, launcher.launches, failure)
    for each in ours:
        fail_unstarted(each, failure)


def _context_resources() -> list[object]:
    """Loaded kernels, cuBLAS handles and FFT plans. CuPy caches them out of reach, and drops them
    at exit or when their thread ends, so they are found through the garbage collector."""
    everything = gc.get_objects()
    types = {each for each in set(map(type, everything)) if str(each.__module__) in _OWNERS}
    return [each for each in everything if type(each) in types]


def _report(gpu: Gpu, cause: BaseException, suspects: list[Node]) -> str:
    lines = [f"{gpu} has faulted, and only a new process can use it again: {cause}"]
    if not suspects:
        return lines[0] + "\nNo instruction was in flight: the cause is CUDA work outside aioflow."
    # By line, since a loop puts the same few in flight many times over.
    places: dict[str, int] = {}
    for each in suspects:
        place = f"{each.name!r} on {each.queue.name!r}, issued at {format_line(each.callsite)}"
        places[place] = places.get(place, 0) + 1
    lines.append("In flight, oldest first:")
    lines += [f"  {times} x {place}" for place, times in list(places.items())[:_MOST_LISTED]]
    if len(places) > _MOST_LISTED:
        lines.append(f"  and others from {len(places) - _MOST_LISTED} more lines")
    if len(suspects) > 1:
        lines.append("Run with AIOFLOW_BLOCKING=1 to find the exact one.")
    return "\n".join(lines)


# A child drops other threads' handles before any hook of its own runs, so the parent finds them.
_held_across_fork: list[object] = []
os.register_at_fork(
    before=lambda: _held_across_fork.extend(_context_resources()),
    after_in_parent=_held_across_fork.clear,
    after_in_child=lambda: never_free(*_held_across_fork),
)
