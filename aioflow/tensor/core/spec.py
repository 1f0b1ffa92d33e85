"""What is known of a tensor at issue."""

from __future__ import annotations

import math
from typing import Any, Final

from aioflow.devices import Device
from aioflow.devices.interface import DType, Shape

_MOST_REMEMBERED: Final = 4096  # of one family
# By device and dtype, then by shape or number of axes. Shared without a lock, as plans are.
_families: Final[dict[Any, dict[Any, Spec]]] = {}


class Spec:
    """Shape, dtype and device; None for what depends on data. Make one with `spec_of`.

    Equal specs are usually one object, so plans are found by identity, with no shapes to hash.
    """

    __slots__ = ("device", "dtype", "family", "nbytes", "ndim", "shape", "size")

    def __init__(
        self, shape: Shape | None, dtype: DType | None, device: Device, ndim: int | None
    ) -> None:
        self.shape = shape
        self.ndim = ndim if shape is None else len(shape)  # often known when the lengths are not
        self.dtype = dtype
        self.device = device
        self.family = _families.setdefault(_kind(dtype, device), {})
        self.size: int = -1 if shape is None else math.prod(shape)
        self.nbytes: int = -1 if shape is None or dtype is None else self.size * dtype.itemsize

    def with_shape(self, shape: Shape) -> Spec:
        return self.family.get(shape) or spec_of(shape, self.dtype, self.device)


def spec_of(
    shape: Shape | None, dtype: DType | None, device: Device, ndim: int | None = None
) -> Spec:
    key: Any = ndim if shape is None else shape
    family = _families.get(_kind(dtype, device))
    spec = None if family is None else family.get(key)
    if spec is None:
        spec = Spec(shape, dtype, device, ndim)
        if len(spec.family) >= _MOST_REMEMBERED:
            spec.family.clear()
        spec.family[key] = spec
    return spec


def _kind(dtype: DType | None, device: Device) -> Any:
    """NumPy finds float64 equal to None, so those two must not meet in one place."""
    return device.name if dtype is None else (device.name, dtype)
