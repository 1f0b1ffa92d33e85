"""The functions of `numpy.linalg` that would hold the GIL for long, with the same results.

NumPy's own serve where there are many results, and to raise the error when a kernel has failed.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices.cpu import gufuncs
from aioflow.devices.interface import Array, DType

_KERNELS = getattr(np.linalg, "_umath_linalg", None)


def is_long(x: Array) -> bool:
    """Whether factorising `x` takes long enough for these functions to be worth calling."""
    return bool(8 * x.size * min(x.shape[-2:]) >= gufuncs.LEAST_PRODUCTS)


def svdvals(x: Array) -> Array:
    values = np.empty((*x.shape[:-2], min(x.shape[-2:])))
    if _run("svd", [x], [values]) and not np.isnan(values).any():
        return values.astype(_real(x), copy=False)
    return np.linalg.svd(x, compute_uv=False)


def eigvals(x: Array) -> Array:
    values = np.empty(x.shape[:-1], np.complex128)
    if np.isfinite(x).all() and _run("eigvals", [x], [values]) and not np.isnan(values).any():
        return values.astype(np.result_type(_inexact(x), np.complex64), copy=False)
    return np.linalg.eigvals(x)


def eigvalsh(x: Array) -> Array:
    values = np.empty(x.shape[:-1])
    if _run("eigvalsh_lo", [x], [values]) and not np.isnan(values).any():
        return values.astype(_real(x), copy=False)
    return np.linalg.eigvalsh(x)


def slogdet(x: Array) -> tuple[Array, Array]:
    sign, logarithm = np.empty(x.shape[:-2], _double(x)), np.empty(x.shape[:-2])
    if _run("slogdet", [x], [sign, logarithm]):
        return sign.astype(_inexact(x)), logarithm.astype(_real(x))
    return np.linalg.slogdet(x)


def det(x: Array) -> Array:
    value = np.empty(x.shape[:-2], _double(x))
    if not _run("det", [x], [value]):
        return np.linalg.det(x)
    if np.isinf(value).any() and np.isfinite(x).all():
        np.exp(1e9)  # reports the overflow as `np.errstate` asks
    return value.astype(_inexact(x))


def solve(a: Array, b: Array) -> Array:
    """`b` is a matrix, and has the batch axes of `a`."""
    solution = np.empty(b.shape, _double(a, b))
    if _run("solve", [a, b], [solution]) and not np.isnan(solution).any():
        return solution.astype(_inexact(a, b), copy=False)
    return np.linalg.solve(a, b)


def qr(x: Array, mode: Any) -> tuple[Array, Array]:
    *batch, rows, columns = x.shape
    scales = np.empty((*batch, min(rows, columns)), _double(x))
    if gufuncs.keeps_gil(scales):
        packed = x.astype(scales.dtype)  # the kernel leaves R and its reflectors here
        complete = mode == "complete" and rows > columns
        expand = getattr(_KERNELS, "qr_complete" if complete else "qr_reduced", None)
        if expand is not None and _run("qr_r_raw", [packed], [scales]):
            with np.errstate(all="ignore"):
                q = expand(packed, scales)
            r = np.triu(packed[..., : q.shape[-1], :])
            return q.astype(_inexact(x), copy=False), r.astype(_inexact(x), copy=False)
    return np.linalg.qr(x, mode)


def _run(name: str, inputs: list[Array], outputs: list[Array]) -> bool:
    if not gufuncs.keeps_gil(outputs[0]):
        return False
    dtype = _double(*inputs)
    doubles = [each.astype(dtype, copy=False) for each in inputs]
    return gufuncs.run(getattr(_KERNELS, name, None), doubles, outputs)


def _inexact(*arrays: Array) -> DType:
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays])


def _real(x: Array) -> DType:
    return np.dtype(_inexact(x).char.lower())


def _double(*arrays: Array) -> DType:
    """NumPy factorises in double precision, whatever it is given."""
    return np.result_type(_inexact(*arrays), np.float64)
