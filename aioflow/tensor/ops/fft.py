"""The op rows behind `af.fft`: pocketfft on the CPU, cuFFT on a GPU."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from aioflow.devices import Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor.core import dtypes, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.table import costing, generated, routine, same_dtype
from aioflow.tensor.ops import manipulation


def _signal(kind: str, shape: Shape, lengths: Shape | None, axes: Shape | None) -> dict[int, int]:
    """The length of the whole signal along each axis to transform, in the order given."""
    if axes is None and lengths is not None:
        axes = tuple(range(-len(lengths), 0))
    axes = shapes.axes_of(axes, len(shape))
    if not axes and kind in ("rfftn", "irfftn"):
        raise IndexError("needs at least one axis")
    if lengths is None:
        signal = {axis: shape[axis] for axis in axes}
        if kind == "irfftn":
            signal[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    elif len(lengths) != len(axes):
        raise ValueError(f"lengths {lengths} do not match axes {axes}")
    else:
        signal = {at: shape[at] if n == -1 else n for at, n in zip(axes, lengths, strict=True)}
    if min(signal.values(), default=1) < 1:
        raise ValueError(f"cannot transform {min(signal.values())} points")
    return signal


def _shape(
    kind: str, shape: Shape, *, lengths: Shape | None, axes: Shape | None, **_: Any
) -> Shape:
    signal = _signal(kind, shape, lengths, axes)
    if kind == "rfftn":
        axis, length = signal.popitem()
        signal[axis] = length // 2 + 1
    return tuple(signal.get(axis, length) for axis, length in enumerate(shape))


def _dtype(kind: str, x: Array, **_: Any) -> DType:
    if kind == "rfftn" and x.dtype.kind == "c":
        raise TypeError
    single = x.dtype in (dtypes.float16, dtypes.float32, dtypes.complex64)
    if kind == "irfftn":
        return dtypes.float32 if single else dtypes.float64
    return dtypes.complex64 if single else dtypes.complex128


def _transform(
    kind: str, xp: Any, x: Array, *, lengths: Shape | None, axes: Shape | None, norm: str
) -> Array:
    signal, dtype = _signal(kind, x.shape, lengths, axes), _dtype(kind, x)
    if not x.size:
        return xp.zeros(_shape(kind, x.shape, lengths=lengths, axes=axes), dtype)
    if not signal:
        return x.astype(dtype)
    x = x.astype(dtype.char.lower() if kind == "rfftn" else dtype.char.upper(), copy=False)
    result = getattr(xp.fft, kind)(x, s=tuple(signal.values()), axes=tuple(signal), norm=norm)
    return result.astype(dtype, copy=False)


@cache
def transform(name: str, kind: str) -> Op:
    """The op called `name` that runs "fftn", "ifftn", "rfftn" or "irfftn"."""
    return routine(
        name, partial(_shape, kind), partial(_dtype, kind), partial(_transform, kind), costing(4)
    )


def _shift(direction: int, device: Device, out: Array, x: Array, *, axis: Shape | None) -> None:
    axes = shapes.axes_of(axis, x.ndim)
    halves = [direction * (n // 2) if each in axes else 0 for each, n in enumerate(x.shape)]
    manipulation.roll_into(device, out, x, halves)


def _frequencies(
    device: Device, out: Array, n: int, spacing: float, *, signed: bool, **_: Any
) -> None:
    cycles = device._xp.arange(out.size, dtype=np.float64)
    if signed:
        cycles[(n + 1) // 2 :] -= n
    out[...] = cycles * (1 / (n * spacing))


SHIFT = Op("fftshift", shapes.unchanged, same_dtype, partial(_shift, 1))
UNSHIFT = Op("ifftshift", shapes.unchanged, same_dtype, partial(_shift, -1))
FREQUENCIES = generated("fftfreq", _frequencies)
