"""Linear algebra. As in CuPy, a matrix that cannot be factorised raises nothing."""

import numpy as np

from ._core.routines import deferred as _deferred


def _identities(shape, dtype):
    if len(shape) < 2:
        return np.ones(shape, dtype)
    return np.broadcast_to(np.eye(*shape[-2:], dtype=dtype), shape)


def _cholesky(a):
    """It stops at a pivot that is not positive, and leaves the rest of the matrix as it was."""
    lower = np.tril(a).astype(a.dtype if a.dtype.kind in "fc" else float)
    for matrix in (lower[index] for index in np.ndindex(a.shape[:-2])):
        for at in range(len(matrix)):
            column = matrix[at:, at] - matrix[at:, :at] @ matrix[at, :at].conj()
            if not column[0].real > 0:
                break
            matrix[at:, at] = column / np.sqrt(column[0].real)
    return lower


def _phases(count, dtype):
    """Factors that leave vectors as valid as LAPACK's, but unlike them."""
    return ((1j if dtype.kind == "c" else -1) ** np.arange(1, count + 1)).astype(dtype)


def _eigh(a):
    values, vectors = np.linalg.eigh(a)
    return values, vectors * _phases(a.shape[-1], vectors.dtype)


def _svd(a, full_matrices=True, compute_uv=True):
    if not compute_uv:
        return np.linalg.svd(a, compute_uv=False)
    u, values, vh = np.linalg.svd(a, full_matrices)
    left, right = _phases(u.shape[-1], u.dtype), _phases(vh.shape[-2], u.dtype)
    return u * left, values, vh * right.conj()[:, None]


def _eig(a):
    """Always complex, and in an order of its own."""
    values, vectors = np.linalg.eig(a)
    dtype = np.result_type(values.dtype, np.complex64)
    return values[..., ::-1].astype(dtype), vectors[..., ::-1] * _phases(a.shape[-1], dtype)


_NAMES = "det eigvalsh inv matrix_power qr slogdet"
globals().update(
    {name: _deferred(getattr(np.linalg, name), 1, _identities) for name in _NAMES.split()}
)
cholesky, eigh, svd, eig = (
    _deferred(each, 1, _identities) for each in (_cholesky, _eigh, _svd, _eig)
)
eigvals = _deferred(lambda a: _eig(a)[0], 1, _identities)
_solve = _deferred(np.linalg.solve, 2, _identities)


def solve(a, b):
    if b.ndim > 1 and a.shape[:-1] != b.shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    return _solve(a, b)
