"""CuPy, corrected where its answer is not NumPy's. Any name not defined here is CuPy's own."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from aioflow.devices.cuda.kernels import C_TYPES, Kernel, kernel
from aioflow.devices.interface import Array, DType

_CONVOLVE = """
extern "C" __global__ void convolve(const T* signal, long long length, const T* taps,
                                    long long width, T* out, long long start, long long count) {
    FOR_EACH(i, count) {
        const long long at = start + i, last = at < width ? at : width - 1;
        T total = 0;
        for (long long tap = at < length ? 0 : at - length + 1; tap <= last; tap++)
            total += signal[at - tap] * taps[tap];
        out[i] = total;
    }
}
"""


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(cupy, name))


def convolve(x1: Array, x2: Array, mode: str) -> Array:
    """CuPy takes floats through an FFT, where one NaN or huge value spoils every output."""
    dtype = np.result_type(x1.dtype, x2.dtype)
    if dtype.kind not in "fc":
        return cupy.convolve(x1, x2, mode=mode)
    if dtype.kind == "c":
        x1, x2 = x1.astype(dtype, copy=False), x2.astype(dtype, copy=False)
        real = convolve(x1.real, x2.real, mode) - convolve(x1.imag, x2.imag, mode)
        out = cupy.empty(real.shape, dtype)
        out.real[...] = real
        out.imag[...] = convolve(x1.real, x2.imag, mode) + convolve(x1.imag, x2.real, mode)
        return out
    working = np.promote_types(dtype, np.float32)
    taps, signal = sorted([cupy.ascontiguousarray(each, working) for each in (x1, x2)], key=len)
    length, width = len(signal), len(taps)
    start, count = {
        "full": (0, length + width - 1),
        "same": ((width - 1) // 2, length),
        "valid": (width - 1, length - width + 1),
    }[mode]
    out = cupy.empty(count, working)
    _convolution(working).launch_over(count, signal, length, taps, width, out, start, count)
    return out


def _convolution(dtype: DType) -> Kernel:
    return kernel(f"typedef {C_TYPES[dtype.name]} T;{_CONVOLVE}", "convolve")


def _cholesky(x: Array) -> Array:
    """NaN for each matrix that has no factor.

    CuPy ignores cuSOLVER's status, and reading that would make the host wait. But only a true
    factor has a positive diagonal, and rows whose squares add up to the matrix's diagonal.
    """
    lower = cupy.linalg.cholesky(x)
    wanted, pivots = x.diagonal(0, -2, -1).real, lower.diagonal(0, -2, -1).real
    error = cupy.absolute(cupy.square(cupy.absolute(lower)).sum(axis=-1) - wanted)
    rounding = 4 * (x.shape[-1] + 2) * float(np.finfo(lower.dtype).eps)
    valid = ((pivots > 0) & (error <= rounding * wanted)).all(axis=-1)
    return cupy.where(valid[..., None, None], lower, lower.dtype.type(np.nan))


def _taking_complex(ufunc: Any) -> Callable[..., Array]:
    def logical(*operands: Any, out: Array = None) -> Array:
        truths = [
            x != 0 if np.result_type(getattr(x, "dtype", x)).kind == "c" else x for x in operands
        ]
        return ufunc(*truths, out=out, casting="unsafe")

    return logical


def _promoting(search: Callable[..., Array]) -> Callable[..., Array]:
    """CuPy compares mixed dtypes by C's rules, under which an int32 -1 equals 2**32 - 1."""

    def promoted(x1: Array, x2: Array, **options: Any) -> Array:
        dtype = np.result_type(x1.dtype, x2.dtype)
        return search(x1.astype(dtype, copy=False), x2.astype(dtype, copy=False), **options)

    return promoted


def _cutting(transform: Callable[..., Array]) -> Callable[..., Array]:
    """Given a tuple equal to the shape, CuPy 14.2 cuts and pads nothing, whatever the axes."""
    return lambda x, s, axes, norm: transform(x, s=list(s), axes=axes, norm=norm)


logical_and, logical_or = _taking_complex(cupy.logical_and), _taking_complex(cupy.logical_or)
logical_xor, logical_not = _taking_complex(cupy.logical_xor), _taking_complex(cupy.logical_not)
isin, searchsorted = _promoting(cupy.isin), _promoting(cupy.searchsorted)
linalg = SimpleNamespace(**vars(cupy.linalg) | {"cholesky": _cholesky})
fft = SimpleNamespace(
    **{name: _cutting(getattr(cupy.fft, name)) for name in ("fftn", "ifftn", "rfftn", "irfftn")}
)
