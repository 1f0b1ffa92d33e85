"""The array API standard's Fourier transforms. Single precision stays single.

`n` and `s` are the lengths of the signal, to which the input is cut or padded with zeros. `norm`
says which direction is divided by the length, or with "ortho" that both are by its square root.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from aioflow import devices
from aioflow.devices.dtypes import kind_of
from aioflow.tensor.core import checks, dtypes
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import call
from aioflow.tensor.ops import elementwise
from aioflow.tensor.ops import fft as rows
from aioflow.tensor.ops.creation import DeviceLike

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

Norm = Literal["backward", "ortho", "forward"] | None
Numbers = Sequence[int] | None

_OPPOSITE: dict[Norm, Norm] = {None: "forward", "backward": "forward", "forward": "backward"}


def fft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The discrete Fourier transform along one axis."""
    return _transform("fft", "fftn", x, n, axis, norm)


def ifft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _transform("ifft", "ifftn", x, n, axis, norm)


def rfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """`fft` of a real signal, without the negative frequencies."""
    return _transform("rfft", "rfftn", x, n, axis, norm)


def irfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. Without `n`, the signal's length is taken to be even."""
    return _transform("irfft", "irfftn", x, n, axis, norm)


def hfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real spectrum of a Hermitian signal, given its first half."""
    return _transform("hfft", "irfftn", elementwise.conj(x), n, axis, _OPPOSITE.get(norm, norm))


def ihfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return elementwise.conj(_transform("ihfft", "rfftn", x, n, axis, _OPPOSITE.get(norm, norm)))


def fftn(x: Tensor, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward") -> Tensor:
    """`fft` along several axes, by default all."""
    return _transform("fftn", "fftn", x, s, axes, norm)


def ifftn(x: Tensor, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _transform("ifftn", "ifftn", x, s, axes, norm)


def rfftn(x: Tensor, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward") -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _transform("rfftn", "rfftn", x, s, axes, norm)


def irfftn(
    x: Tensor, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfftn`."""
    return _transform("irfftn", "irfftn", x, s, axes, norm)


def fft2(
    x: Tensor, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`fftn`, by default along the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(
    x: Tensor, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`ifftn`, by default along the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(
    x: Tensor, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`rfftn`, by default along the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(
    x: Tensor, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`irfftn`, by default along the last two axes."""
    return irfftn(x, s, axes, norm)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device, signed=True)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """The frequency of each result of `rfft`."""
    return _frequencies("rfftfreq", n, d, dtype, device, signed=False)


def fftshift(x: Tensor, /, axes: int | Numbers = None) -> Tensor:
    """A spectrum rolled so that frequency zero is in the middle."""
    return call(rows.SHIFT, x, axis=checks.optional_axes("fftshift", axes))


def ifftshift(x: Tensor, /, axes: int | Numbers = None) -> Tensor:
    """The inverse of `fftshift`."""
    return call(rows.UNSHIFT, x, axis=checks.optional_axes("ifftshift", axes))


def _transform(name: str, kind: str, x: Tensor, lengths: Any, axes: Any, norm: Norm) -> Tensor:
    checks.check_choice(name, "norm", norm, ("backward", "ortho", "forward", None))
    if lengths is not None:
        lengths = checks.whole_numbers(name, "lengths", lengths)
        if name != kind and min(lengths) < 1:  # only `s` may hold -1, for the input's length
            raise ValueError(f"{name}: cannot transform {min(lengths)} points")
    axes = checks.optional_axes(name, axes)
    return call(rows.transform(name, kind), x, lengths=lengths, axes=axes, norm=norm)


def _frequencies(
    name: str, n: int, d: float, dtype: Any, device: DeviceLike, *, signed: bool
) -> Tensor:
    n, dtype = checks.whole_number(name, "n", n), dtypes.supported(name, dtype)
    if n < 1 or d == 0:
        raise ValueError(f"{name}: {n} samples that are {d} apart have no frequencies")
    if kind_of(dtype) != "f":
        raise TypeError(f"{name}: frequencies are real floats, not {dtype}")
    params = {"shape": (n if signed else n // 2 + 1,), "dtype": dtype, "signed": signed}
    return apply(rows.FREQUENCIES, (n, float(d)), params, devices.find(device))
