"""The array API standard's linear algebra. Leading axes are a stack of matrices.

On the CPU a matrix that cannot be factorised fails its results with `LinAlgError`. A GPU does not
check, and gives NaN or infinity.
"""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, overload

from numpy.linalg import LinAlgError

from aioflow.devices.dtypes import kind_of
from aioflow.tensor.core import checks, shapes
from aioflow.tensor.core.shapes import blaming
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import TensorLike, as_tensor, as_tensors, call
from aioflow.tensor.ops import creation, elementwise, numpy_compat, reductions, views
from aioflow.tensor.ops import linalg as rows
from aioflow.tensor.ops.einsum import matmul, tensordot, vecdot
from aioflow.tensor.ops.reductions import Axes
from aioflow.tensor.ops.views import matrix_transpose

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

MatrixOrder = float | Literal["fro", "nuc"] | None


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower, or upper, triangular factor of a positive definite matrix."""
    return call(rows.CHOLESKY, x, upper=bool(upper))


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of length 3 along `axis`."""
    return call(rows.CROSS, x1, x2, axis=checks.whole_number("cross", "axis", axis))


def det(x: Tensor, /) -> Tensor:
    """The determinant."""
    return call(rows.DET, x)


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A read-only view of a diagonal of each matrix."""
    return views.diagonal(x, offset, -2, -1)


def eig(x: Tensor, /) -> EigResult:
    """The eigenvalues, and the eigenvectors as columns. Both are always complex."""
    return EigResult(*rows.eig(x))


def eigh(x: Tensor, /) -> EigResult:
    """`eig` of a symmetric or Hermitian matrix, with real eigenvalues in ascending order."""
    return EigResult(*rows.eigh(x))


def eigvals(x: Tensor, /) -> Tensor:
    """The eigenvalues of `eig` alone."""
    return call(rows.EIGVALS, x)


def eigvalsh(x: Tensor, /) -> Tensor:
    """The eigenvalues of `eigh` alone."""
    return call(rows.EIGVALSH, x)


def inv(x: Tensor, /) -> Tensor:
    """The inverse."""
    return call(rows.INV, x)


def lstsq(a: Tensor, b: Tensor, /, rcond: float | None = None) -> tuple[Tensor, ...]:
    """NumPy's: the least-squares solution, its squared residuals, the rank, the singular values.

    The residuals are empty unless `a` has full rank and more rows than columns.
    """
    a, b = as_tensors("lstsq", (a, b))
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise LinAlgError(f"lstsq: needs a matrix and a right side, not {a.ndim}-d and {b.ndim}-d")
    if a._spec.shape and b._spec.shape and len(a) != len(b):
        raise LinAlgError(f"lstsq: shapes {a.shape} and {b.shape} do not align")
    solution, rank = pinv(a, rtol=rcond) @ b, matrix_rank(a, rtol=rcond)
    squares = numpy_compat.atleast_1d((abs(a @ solution - b) ** 2).sum(0))
    # Counted by ops, because the shape may depend on data.
    rows, columns = (creation.ones_like(a.any(axis)).sum() for axis in (1, 0))
    determined, _ = views.broadcast_arrays((rank == columns) & (rows > columns), squares)
    return solution, squares[determined], rank, svdvals(a)


def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """`x` multiplied by itself `n` times; for a negative `n`, its inverse is."""
    return call(rows.POWER, x, n=checks.whole_number("matrix_power", "n", n))


def matrix_rank(x: Tensor, /, *, rtol: TensorLike | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the greatest; by default, rounding error."""
    return call(rows.RANK, x, *([] if rtol is None else [rtol]))


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The outer product of two vectors."""
    left, right = as_tensors("outer", (x1, x2))
    if {left._spec.ndim, right._spec.ndim} - {1, None}:
        raise ValueError(f"outer: needs two vectors, not {left.ndim} and {right.ndim} dimensions")
    return numpy_compat.outer(left, right)


def pinv(x: Tensor, /, *, rtol: TensorLike | None = None) -> Tensor:
    """The pseudoinverse, from the singular values that `matrix_rank` counts."""
    return call(rows.PINV, x, *([] if rtol is None else [rtol]))


def qr(x: Tensor, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q` with orthonormal columns and upper triangular `R`, whose product is `x`."""
    checks.check_choice("qr", "mode", mode, ("reduced", "complete"))
    return QRResult(*rows.qr(x, mode=mode))


def slogdet(x: Tensor, /) -> SlogdetResult:
    """The determinant as its sign and the logarithm of its magnitude."""
    return SlogdetResult(*rows.slogdet(x))


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`. Only an `x2` with one axis is taken as a vector."""
    return call(rows.SOLVE, x1, x2)


@overload
def svd(
    x: Tensor, /, full_matrices: bool = True, compute_uv: Literal[True] = True
) -> SVDResult: ...
@overload
def svd(x: Tensor, /, full_matrices: bool = True, *, compute_uv: Literal[False]) -> Tensor: ...
def svd(x: Tensor, /, full_matrices: bool = True, compute_uv: bool = True) -> SVDResult | Tensor:
    """The singular value decomposition, with the values in descending order."""
    if not compute_uv:
        return svdvals(x)
    return SVDResult(*rows.svd(x, full=bool(full_matrices)))


def svdvals(x: Tensor, /) -> Tensor:
    """The singular values alone."""
    return call(rows.SVDVALS, x)


def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a diagonal of each matrix."""
    return numpy_compat.trace(x, offset, -2, -1, dtype)


def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`, or its limit. Order 0 counts what is not zero."""
    if isinstance(ord, str) or math.isnan(ord):
        raise ValueError(f"vector_norm: ord must be a number, not {ord!r}")
    x, ord = as_tensor("vector_norm", x), float(ord)
    axes, dtype = checks.optional_axes("vector_norm", axis), x._spec.dtype
    if x._spec.shape is not None:
        with blaming("vector_norm"):
            shapes.axes_of(axes, x.ndim)
    if dtype is None or kind_of(dtype) not in "fc":
        x = call(OPS["floating"], x)
    sizes = x if ord == 2 and dtype is not None and dtype.kind != "c" else abs(x)
    if ord == math.inf:
        return call(rows.LARGEST_MAGNITUDE, sizes, axis=axes, keepdims=bool(keepdims))
    if ord == -math.inf:
        return reductions.min(sizes, axes, keepdims=keepdims)
    if ord == 2:
        return elementwise.sqrt(reductions.sum(sizes * sizes, axes, keepdims=keepdims))
    if ord == 0:
        ones = elementwise.where(sizes == 0, sizes, 1)
        return reductions.sum(ones, axes, keepdims=keepdims)
    if ord == 1:
        return reductions.sum(sizes, axes, keepdims=keepdims)
    return reductions.sum(sizes**ord, axes, keepdims=keepdims) ** (1 / ord)


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: MatrixOrder = "fro") -> Tensor:
    """The Frobenius or nuclear norm, or the one that a vector norm induces."""
    orders = (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    checks.check_choice("matrix_norm", "ord", ord, orders)
    if ord is None or ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord == "nuc":
        norms = reductions.sum(svdvals(x), -1)
    else:
        lines = (
            svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
        )
        norms = vector_norm(lines, axis=-1, ord=math.copysign(math.inf, ord))
    return norms[..., None, None] if keepdims else norms


def norm(
    x: Tensor, /, ord: MatrixOrder = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """NumPy's form: `vector_norm` along one axis, `matrix_norm` along two."""
    x, axes = as_tensor("norm", x), checks.optional_axes("norm", axis)
    if ord is None:
        return vector_norm(x, axis=axes, keepdims=keepdims)
    axes = tuple(range(x.ndim)) if axes is None else axes
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"norm: ord {ord!r} is not defined along {len(axes)} axes")
    norms = matrix_norm(views.moveaxis(x, axes, (-2, -1)), ord=ord)
    return views.expand_dims(norms, axes) if keepdims else norms
