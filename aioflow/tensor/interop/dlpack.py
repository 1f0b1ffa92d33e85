"""Sharing memory with other libraries, by DLPack and `__cuda_array_interface__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow import devices
from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.runtime import (
    FETCH,
    KERNEL,
    ThreadWakeup,
    block,
    current_node,
    get_options,
    issue,
    prepare,
    result_of,
    type_name,
)
from aioflow.tensor.core import dtypes
from aioflow.tensor.core.dispatch import queue_for
from aioflow.tensor.core.fetch import block_until_ready
from aioflow.tensor.core.layout import Layout
from aioflow.tensor.core.spec import spec_of
from aioflow.tensor.core.storage import Buffer, Source, view_of
from aioflow.tensor.core.tensor import Tensor, tensor_on, tensor_through
from aioflow.tensor.interop import numpy_dlpack
from aioflow.tensor.interop.from_host import from_host, share_host

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13


def from_dlpack(
    x: Any, /, *, device: Device | str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor on the memory of another library's array, or with `copy=True` on a copy of it.

    On a GPU, our ops wait for the work that its library has queued so far.
    """
    if isinstance(x, Tensor):
        return placed("from_dlpack", x, device, copy)
    if not hasattr(x, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: {type_name(x)} does not support DLPack")
    kind, index = x.__dlpack_device__()
    if kind in (_DLPACK_CPU, _DLPACK_PINNED):
        array = numpy_dlpack.to_array(x)
        target = devices.find(device or CPU)
        if copy or (target is not CPU and copy is None):
            return from_host("from_dlpack", array, target)
        return placed("from_dlpack", share_host(array, None), device, copy)
    if kind not in (_DLPACK_CUDA, _DLPACK_MANAGED):
        raise BufferError(f"from_dlpack: DLPack device type {int(kind)} is not a CPU or CUDA GPU")
    gpu: Any = devices.find(f"cuda:{index}")
    from aioflow.devices.cuda import interop

    shared = _adopt(gpu, *interop.import_dlpack(x, gpu))
    return detached(placed("from_dlpack", shared, device, copy), shared)


def detached(result: Tensor, shared: Tensor) -> Tensor:
    """`result`, once it no longer depends on foreign memory that its owner is free to change."""
    if result is not shared:
        block_until_ready(result)
    return result


def from_gpu_array(source: Any) -> Tensor | None:
    """A tensor on the memory of `source`, if that is another library's array on a GPU."""
    if isinstance(source, (np.ndarray, list, tuple, int, float)):
        return None
    # DLPack first: torch's array interface does not say which stream its work is on.
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == _DLPACK_CUDA:
        return from_dlpack(source)
    if not hasattr(source, "__cuda_array_interface__"):
        return None
    get_options()
    devices.cuda.require("asarray")
    from aioflow.devices.cuda import interop

    return _adopt(*interop.import_array_interface(source))


def placed(caller: str, x: Tensor, device: Device | str | None, copy: bool | None) -> Tensor:
    """`x` on `device`, under the standard's rules for `copy`."""
    target = x.device if device is None else devices.find(device)
    if target is x.device:
        return x.__copy__() if copy else x
    if copy is False:
        raise ValueError(f"{caller}: copy=False, but it takes a copy to reach {target}")
    return x.to_device(target)


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    gpu: Any = tensor.device
    return (_DLPACK_CPU, 0) if gpu is CPU else (_DLPACK_CUDA, gpu.index)


def to_dlpack(
    tensor: Tensor, stream: int | None, max_version: Any, dl_device: Any, copy: bool | None
) -> Any:
    if dl_device is not None and tuple(dl_device) != dlpack_device(tensor):
        if tuple(dl_device) != (_DLPACK_CPU, 0) or copy is False:
            raise BufferError(f"cannot export a tensor on {tensor.device} to device {dl_device}")
        tensor, stream = tensor.to_device(CPU), None
    elif copy:
        tensor = tensor.__copy__()
    array, ready = _lend_out(tensor)
    if copy is None and min(array.strides, default=0) < 0:  # torch would abort the process
        array, ready = _lend_out(tensor.__copy__())
    gpu: Any = tensor.device
    if gpu is CPU:
        return numpy_dlpack.to_capsule(array, stream=stream, max_version=max_version)
    from aioflow.devices.cuda import interop

    return interop.export_dlpack(gpu, array, ready, stream, max_version=max_version)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    gpu: Any = tensor.device
    if gpu is CPU:
        raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
    from aioflow.devices.cuda import interop

    return interop.export_array_interface(gpu, *_lend_out(tensor))


def _adopt(gpu: Device, array: Array, ready: Any) -> Tensor:
    from aioflow.devices.cuda import interop

    spec = spec_of(tuple(array.shape), dtypes.supported("from_dlpack", array.dtype), gpu)
    if any(step % array.itemsize for step in array.strides):
        raise BufferError("from_dlpack: strides of part of an element are not supported")
    buffer = Buffer(spec, array)
    buffer.shared = True
    tensor = tensor_on(buffer)
    if not array.flags.c_contiguous:
        layout = Layout(0, tuple(array.shape), tuple(n // array.itemsize for n in array.strides))
        tensor = tensor_through(tensor, view_of(buffer, layout, not layout.repeats_elements), spec)
    wait = interop.wait_on_running_stream
    issue(prepare(KERNEL, "from_dlpack", wait, (ready,), (), (buffer,), queue_for(gpu)))
    return tensor


def _lend_out(tensor: Tensor) -> tuple[Array, Any]:
    """The tensor's own array, and on a GPU an event after which it is ready.

    It blocks until all earlier work on the tensor is done or, on a GPU, launched. That includes
    readers, since the borrower may write.
    """
    buffer, device = tensor._record(), tensor.device
    lent: list[tuple[Array, Any]] = []
    handed_over = ThreadWakeup()

    def hand_over(source: Source, writable: bool) -> None:
        ready = None
        if device is not CPU:
            from aioflow.devices.cuda import interop

            ready = interop.record_on_running_stream()
        lent.append((device._lend(source.array, writable=writable), ready))
        handed_over()

    view = tensor._view
    arguments = view or buffer, view is None or view.writable
    if buffer.is_ready() and not buffer.readers and device is CPU:
        hand_over(*arguments)
        return lent[0]
    # Cancelling a writer would spoil the tensor, so this one belongs to no scope.
    writes = (buffer,) if current_node() is None else ()
    export = prepare(
        FETCH, "export", hand_over, arguments, (buffer,), writes, queue_for(device), []
    )
    issue(export)
    block(export, None, handed_over)
    return lent[0] if lent else result_of(export)  # which raises
