"""Handing a tensor's value to its user.

A fetch is a reader like any other, so it sees every write issued before it and none issued after.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array, assign
from aioflow.runtime import (
    COLLECTIVE,
    FETCH,
    HEAVY_BYTES,
    RUNNING,
    Node,
    RunQueue,
    current_node,
    has_backlog,
    is_closed,
    issue,
    locked,
    prepare,
    result_of,
    run_in_caller,
)
from aioflow.tensor.core.spec import spec_of
from aioflow.tensor.core.storage import Buffer, Handle, Source
from aioflow.tensor.core.tensor import Tensor, tensor_on
from aioflow.tensor.core.tracing import tracer

COLLECTIVE_SNAPSHOT: Final = 4096  # bytes up to which a collective ends with a copy of its result
_COPIED_IN_CALLER: Final = 262144  # bytes; about 20 µs

_tracer: Final[Any] = tracer.get


def is_settled(buffer: Buffer) -> bool:
    """Whether all writes issued so far have ended. Raises the failure if it is spoilt."""
    if buffer.writer is not None or buffer.failed_writes or has_backlog():
        return False
    if (failure := buffer.failure) is not None:
        raise failure.see()
    return True


def value(box: list[Any]) -> Any:
    """A copy of the tensor in `box` that is the caller's own, or the node that will make it.

    If `box` has the last reference, as in `await (a + b)`, the node hands over the array itself.
    """
    if (trace := _tracer()) is not None:
        trace.refuse("read a tensor's value")
    if box[0]._spec.device is not CPU:
        box[0] = staged_on_host(box[0], FETCH)
    buffer, source, nbytes = _parts(box[0])
    copy = None
    if is_closed():
        copy = _copy_if_settled(buffer, source)
    elif 0 <= nbytes <= _COPIED_IN_CALLER:
        copy = locked(_copy_if_settled, buffer, source)
    if copy is not None:
        return copy
    if source is buffer and 0 <= buffer.spec.nbytes <= COLLECTIVE_SNAPSHOT:
        return _last_collective(buffer) or _fetch(buffer, _hand_over, (source,), None)
    return _fetch(buffer, _hand_over, (source,), None if buffer.weight is None else box.clear)


def element(tensor: Handle) -> Any:
    """Block for the only element, as a Python number."""
    spec = tensor._spec
    if spec.size != 1 and (shape := known_shape(tensor)).count(1) != len(shape):
        raise ValueError(f"a tensor of shape {shape} is not a single value")
    if spec.device is CPU and _tracer() is None:
        number = run_in_caller(0, _element_if_settled, tensor, None, None)
        if number is not None:
            return number
    found = value([tensor])
    return (result_of(found) if isinstance(found, Node) else found).item()


def own(fetch: Node, result: Array) -> Array:
    """Several may be waiting for one collective's snapshot."""
    return result.copy() if fetch.kind == COLLECTIVE and result is not None else result


def barrier(tensor: Handle) -> Node | None:
    """A node that ends when the tensor is ready, or None if it is. Raises if it is spoilt."""
    if (trace := _tracer()) is not None:
        trace.refuse("wait for a tensor, or ask for a shape or dtype that depends on data")
    buffer = tensor._buffer
    return (
        None if is_settled(buffer) else _last_collective(buffer) or _fetch(buffer, None, (), None)
    )


def block_until_ready(tensor: Handle) -> None:
    if (ready := barrier(tensor)) is not None:
        result_of(ready)


def known_shape(tensor: Handle) -> tuple[int, ...]:
    """Blocks if it depends on data."""
    spec = tensor._spec
    if spec.shape is not None:
        return spec.shape
    return () if spec.ndim == 0 else tuple(awaited_array(tensor).shape)


def awaited_array(tensor: Handle) -> Array:
    """The array, for its shape and dtype only: later writes may still be under way."""
    if tensor._buffer.array is None:
        block_until_ready(tensor)
    tensor._latest_spec()
    return (tensor._view or tensor._buffer).array


def staged_on_host(x: Handle, kind: int) -> Tensor:
    """A GPU's tensor, downloaded to a pinned buffer."""
    gpu: Any = x._spec.device
    queue, writer = gpu._download_queue, x._buffer.writer
    # Straight behind its producer, a small download saves a round trip through the host.
    if writer is not None and is_small(x) and current_node() is None:
        unqueued = writer.queue.new_launcher is gpu._new_launcher and writer.state < RUNNING
        queue = writer.queue if unqueued else queue
    return copy_to(CPU, x, kind, "download", gpu._download, queue)


def is_small(x: Handle) -> bool:
    return 0 <= x._latest_spec().nbytes < HEAVY_BYTES


def copy_to(
    device: Device, x: Handle, kind: int, name: str, move: Callable[[Array], Array], queue: RunQueue
) -> Tensor:
    """A tensor on another device, whose array `move` makes from that of `x`."""
    spec = x._latest_spec()
    result = Buffer(spec_of(spec.shape, spec.dtype, device), None)
    result.shared = device is CPU  # so that no op takes the pinned buffer for its result
    tensor = tensor_on(result)
    arguments: Any = move, x._view or x._buffer, result
    issue(prepare(kind, name, _transfer, arguments, (x._buffer,), (result,), queue))
    return tensor


def _parts(tensor: Handle) -> tuple[Buffer, Source, int]:
    return tensor._buffer, tensor._view or tensor._buffer, tensor._latest_spec().nbytes


def _transfer(move: Callable[[Array], Array], source: Source, result: Buffer) -> None:
    result.fill(move(source.array))


def _copy_if_settled(buffer: Buffer, source: Source) -> Array:
    return source.array.copy() if is_settled(buffer) else None


def _element_if_settled(tensor: Handle, values: None, params: None) -> Any:
    return (tensor._view or tensor._buffer).array.item() if is_settled(tensor._buffer) else None


def _last_collective(buffer: Buffer) -> Node | None:
    """Waiting for that itself, and not for a fetch behind it, saves 30 µs."""
    writer = buffer.writer
    if writer is None or writer.kind != COLLECTIVE or has_backlog() or current_node() is not None:
        return None
    return writer


def _fetch(buffer: Buffer, function: Any, args: tuple[Any, ...], also: Any) -> Node:
    writer, queue = buffer.writer, CPU._queue
    # The writer's thread is awake when the value is ready, which saves waking another.
    if writer is not None and writer.queue.new_launcher is None and current_node() is None:
        queue = writer.queue
    fetch = prepare(FETCH, "a tensor", function, args, (buffer,), (), queue, [])
    issue(fetch, also)
    return fetch


def _hand_over(source: Source) -> Array:
    array = source.array
    if isinstance(source, Buffer) and source.is_last_read():
        return array
    out = CPU._empty(array.shape, array.dtype)
    CPU._map(assign, (array,), out)
    return out
