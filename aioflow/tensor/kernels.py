"""What an op's instruction runs: find memory for the result, then compute it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.runtime import scarcity
from aioflow.runtime.errors import OutOfMemoryError
from aioflow.runtime.resource import Weight
from aioflow.tensor import fusing
from aioflow.tensor.ops import Op, Operand
from aioflow.tensor.spec import Spec, spec_of
from aioflow.tensor.storage import Buffer, Scalar, Source


def produce(op: Op, result: Buffer, sources: Sequence[Source], params: dict[str, Any]) -> None:
    spec = result.spec
    device = spec.device
    large = spec.size >= fusing.FUSED_ELEMENTS and op.elementwise and device is CPU
    if large and fusing.run_expression(produce, op, result, sources, params):
        return
    arrays = [source.array for source in sources]
    if spec.nbytes < 0:
        spec = op.plan(device, describe(sources, arrays, device), params).spec
    if op.fills:
        assert spec.shape is not None and spec.dtype is not None
        out = _donated(sources, spec, result.weight) if op.elementwise and result.weight else None
        if out is None:
            out = device._empty(spec.shape, spec.dtype)
        try:
            op.compute(device, out, *arrays, **params)
        except MemoryError as shortage:
            again = partial(op.compute, device, out, *arrays, **params)
            _make_room(op, device, shortage, None if any(out is a for a in arrays) else again)
    else:
        out = own_result(op, device, arrays, params)
    result.fill(out)


def produce_small(ufunc: Callable[..., Array], result: Buffer, left: Source, right: Source) -> None:
    result.array = ufunc(left.array, right.array)


def update(
    write: Callable[..., object], buffer: Buffer, target: Source, sources: Sequence[Source]
) -> None:
    spec = buffer.spec
    if buffer.array is None:  # its producer failed, and it is being overwritten whole
        assert spec.shape is not None and spec.dtype is not None
        buffer.fill(spec.device._empty(spec.shape, spec.dtype))
    write(spec.device, target.array, *[source.array for source in sources])


def describe(sources: Sequence[Source], arrays: Sequence[Any], device: Device) -> list[Operand]:
    return [
        type(array) if type(source) is Scalar else spec_of(array.shape, array.dtype, device)
        for source, array in zip(sources, arrays, strict=True)
    ]


def _donated(sources: Sequence[Source], spec: Spec, heir: Weight) -> Array:
    """An input that nothing else can read again. Writing over it saves a pass through memory."""
    for source in sources:
        if (
            type(source) is Buffer
            and source.spec is spec
            and source.weight is not None
            and source.weight.orphaned
            and source.has_one_reader()
        ):
            heir.home = source.weight.home
            return source.array
    return None


def own_result(op: Op, device: Device, arrays: Sequence[Any], params: dict[str, Any]) -> Array:
    """Run an op that allocates for itself."""

    def compute() -> Array:
        return device._xp.asarray(op.compute(device, None, *arrays, **params), order="C")

    try:
        return compute()
    except MemoryError as shortage:
        return _make_room(op, device, shortage, compute)


def _make_room(
    op: Op, device: Device, shortage: MemoryError, again: Callable[[], Array] | None
) -> Array:
    """Repeat an op that lacked memory of its own, unless it has begun to overwrite its input."""
    if isinstance(shortage, OutOfMemoryError):  # that was the last try
        raise shortage
    message = f"out of memory on {device} in {op.name}: {shortage}; {device._usage()}"
    if again is None:
        raise OutOfMemoryError(message) from None
    shortage.__traceback__ = None  # its frames hold what the first try allocated
    return scarcity.retry(again, lambda: message)
