"""What is known of a tensor at issue."""

from __future__ import annotations

import math
from typing import Any, Final

from aioflow.devices import Device
from aioflow.devices.interface import DType, Shape

_MOST_REMEMBERED: Final = 4096
_remembered: Final[dict[Any, Spec]] = {}


class Spec:
    """Shape, dtype and device; None for what depends on data. Make one with `spec_of`.

    Equal specs are usually one object, so plans are found by identity, with no shapes to hash.
    """

    __slots__ = ("device", "dtype", "nbytes", "ndim", "shape", "size")

    def __init__(
        self, shape: Shape | None, dtype: DType | None, device: Device, ndim: int | None
    ) -> None:
        self.shape = shape
        self.ndim = ndim if shape is None else len(shape)  # often known when the lengths are not
        self.dtype = dtype
        self.device = device
        self.size: int = -1 if shape is None else math.prod(shape)
        self.nbytes: int = -1 if shape is None or dtype is None else self.size * dtype.itemsize


def spec_of(
    shape: Shape | None, dtype: DType | None, device: Device, ndim: int | None = None
) -> Spec:
    key: Any = ndim if shape is None else shape, dtype, device.name
    spec = _remembered.get(key)
    # NumPy finds float64 equal to None, so a match on the key alone is not enough.
    if spec is None or (spec.dtype is None) != (dtype is None):
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        spec = _remembered[key] = Spec(shape, dtype, device, ndim)
    return spec
