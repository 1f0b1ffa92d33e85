"""cudaMemcpyAsync between device, pinned and pageable memory."""

import ctypes
from functools import partial

import numpy as np

from . import errors, races
from .blocks import FIRST_DEVICE_ADDRESS
from .errors import CUDARuntimeError
from .machine import driver_call, machine
from .observations import counts

_DEFAULT_KIND = 4


@driver_call
def copy_async(target_ptr, source_ptr, size, kind, handle):
    queue = machine.queue(handle)
    machine.check_health(queue.gpu)
    if not size:
        return
    source, target = _locate(source_ptr, size), _locate(target_ptr, size)
    if kind not in (_DEFAULT_KIND, 2 * _is_on_device(source) + _is_on_device(target)):
        raise CUDARuntimeError(errors.INVALID_VALUE)
    for region in filter(_is_on_device, (source, target)):
        machine.check_health(region.block.gpu)
    if queue.capture is not None and not (_is_on_device(source) and _is_on_device(target)):
        raise RuntimeError("the current stream is capturing, so host transfers are disallowed")
    counts.copies += queue.capture is None
    if source and target:
        _between_blocks(queue, source, target)
    elif target:
        # The driver may wait for the stream here, but does not promise to.
        machine.wait(machine.tail(queue), tell=False)
        run = partial(_store, target, _pageable(source_ptr, size).copy())
        machine.enqueue_accesses("memcpy from pageable memory", queue, run, (), (target,))
    else:
        staged = np.empty(size, np.uint8)
        run = partial(np.copyto, staged, source.view if source else _pageable(source_ptr, size))
        reads = (source,) if source else ()
        machine.enqueue_accesses("memcpy to pageable memory", queue, run, reads, ())
        machine.wait([queue.mark()])
        _pageable(target_ptr, size)[:] = staged


@driver_call
def upload_staged(target, data):
    """What `asarray` does through a pinned buffer of its own, which nobody else can touch."""
    queue = machine.queue(machine.current_handle())
    machine.check_health(queue.gpu)
    if queue.capture is not None:
        raise RuntimeError("the current stream is capturing, so host transfers are disallowed")
    counts.copies += 1
    machine.enqueue_accesses("asarray", queue, partial(_store, target, data), (), (target,))


def _between_blocks(queue, source, target):
    watches = []

    def run():
        for watch in watches:
            watch.check()
        _store(target, source.view)

    launch, _ = machine.enqueue_accesses("memcpy", queue, run, (source,), (target,))
    races.note_self_overlap(launch, source, target)
    for region, writes in ((source, False), (target, True)):
        if not _is_on_device(region):
            watches.append(races.Watch(launch, region, writes))


def _store(target, data):
    watches = [watch for watch in target.block.watches if watch.covers(target.view)]
    for watch in watches:
        watch.check()
    target.view[...] = data
    for watch in watches:
        watch.accept()


def _locate(ptr, size):
    """The region at `ptr`, or None for pageable memory."""
    block = machine.space.find(ptr)
    if block is None and 0 < ptr < FIRST_DEVICE_ADDRESS:
        return None
    if block is None or ptr + size > block.ptr + block.size:
        raise CUDARuntimeError(errors.INVALID_VALUE)
    return block.region(ptr, size)


def _is_on_device(region):
    return region is not None and region.block.gpu is not None


def _pageable(ptr, size):
    return np.frombuffer((ctypes.c_char * size).from_address(ptr), np.uint8)
