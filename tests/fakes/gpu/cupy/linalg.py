"""Linear algebra. As in CuPy, a matrix that cannot be factorised raises nothing."""

import numpy as np

from ._core.routines import deferred as _deferred


def _identities(shape, dtype):
    if len(shape) < 2:
        return np.ones(shape, dtype)
    return np.broadcast_to(np.eye(*shape[-2:], dtype=dtype), shape)


def _always_complex(function):
    def complex_function(a):
        found, dtype = function(a), np.result_type(a.dtype, np.complex64)
        if isinstance(found, tuple):
            return tuple(each.astype(dtype) for each in found)
        return found.astype(dtype)

    return complex_function


_NAMES = "cholesky det eigh eigvalsh inv matrix_power qr slogdet svd"
globals().update(
    {name: _deferred(getattr(np.linalg, name), 1, _identities) for name in _NAMES.split()}
)
eig = _deferred(_always_complex(np.linalg.eig), 1, _identities)
eigvals = _deferred(_always_complex(np.linalg.eigvals), 1, _identities)
_solve = _deferred(np.linalg.solve, 2, _identities)


def solve(a, b):
    if b.ndim > 1 and a.shape[:-1] != b.shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    return _solve(a, b)
