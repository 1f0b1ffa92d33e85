"""Activations and normalisation. Each keeps a float's dtype, and computes 16 bits as float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import is_half
from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor.core import checks, dtypes, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.spec import Spec
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import TensorLike, as_tensor, call

# The normal distribution function is (1 + tanh(x f(x²))) / 2, where f(s) = scale (s + offset + r).
# The usual approximation has r = 0. A minimax fit of r as a continued fraction is good to 1.3e-7.
GELU_ROUGH = 0.044715 * math.sqrt(2 / math.pi), 1 / 0.044715
GELU_FITTED = 0.01745677551, 70.43075968
GELU_FRACTIONS = ((655.7502226, 33.455287), (-234.1741975, -10.1294061))  # innermost first
_PACE = 3.0  # nanoseconds for an element: an exponential and a few passes of arithmetic
_FARTHEST_TAIL = 26.5  # erfc underflows beyond it


def softmax(x: TensorLike, /, axis: int | tuple[int, ...] | None = -1) -> Tensor:
    """`exp(x)` scaled to add up to 1 along `axis`. Mask an entry out with `-inf`."""
    return call(_SOFTMAX, x, axis=checks.optional_axes("softmax", axis))


def log_softmax(x: TensorLike, /, axis: int | tuple[int, ...] | None = -1) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    return call(_LOG_SOFTMAX, x, axis=checks.optional_axes("log_softmax", axis))


def sigmoid(x: TensorLike, /) -> Tensor:
    """`1 / (1 + exp(-x))` of each element."""
    return call(_SIGMOID, x)


def relu(x: TensorLike, /) -> Tensor:
    """Each element, or 0 if it is negative."""
    x = as_tensor("relu", x)
    if x._spec.dtype is not None and x._spec.dtype.kind == "c":
        raise TypeError(f"relu: not defined for {x.dtype}")
    return apply(OPS["maximum"], (x, 0))


def gelu(x: TensorLike, /, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2` of each element, or its usual approximation by `tanh`."""
    checks.check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return call(_GELU, x, rough=approximate == "tanh")


def layer_norm(
    x: TensorLike,
    /,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis."""
    if not eps >= 0:
        raise ValueError(f"layer_norm: eps must be 0 or more, not {eps!r}")
    given = [each for each in (weight, bias) if each is not None]
    return call(_LAYER_NORM, x, *given, weighted=weight is not None, eps=float(eps))


def _real_float(*ones: Any, **_: Any) -> DType:
    dtype = np.result_type(*ones, 1.0)
    if dtype.kind != "f":
        raise TypeError
    return dtype


def _in_blocks(
    device: Device, block: Callable[[Array, Array], object], x: Array, out: Array, whole: Shape
) -> None:
    """Run `block(x, out)` on arrays of one dtype, float32 or float64, with at least one axis."""

    def widened(x: Array, out: Array) -> None:
        if not is_half(out.dtype):
            block(x.astype(out.dtype, copy=False), out)
            return
        wide = device._empty(out.shape, dtypes.float32)
        block(x.astype(dtypes.float32), wide)
        with np.errstate(under="ignore"):
            out[...] = wide

    if not out.ndim:
        widened(x[None], out[None])
    elif out.size:
        device._map_blocks(widened, x, out, whole)


def _in_one_block(result: Spec, x: Spec, block: Callable[[Array, Array], object]) -> Any:
    """What `_in_blocks` comes to for a small array that needs no converting."""
    if x is not result or not x.ndim or not x.size or is_half(x.dtype):
        return None

    def kernel(x: Array) -> Array:
        out = np.empty_like(x)
        block(x, out)
        return out

    return kernel


def _along_axes(name: str, block: Callable[[Device, Shape, Array, Array], None]) -> Op:
    def compute(device: Device, out: Array, x: Array, *, axis: Shape | None) -> None:
        axes = shapes.axes_of(axis, x.ndim)
        _in_blocks(device, functools.partial(block, device, axes), x, out, axes)

    def direct(result: Spec, x: Spec, *, axis: Shape | None) -> Any:
        return _in_one_block(
            result, x, functools.partial(block, CPU, shapes.axes_of(axis, x.ndim or 0))
        )

    return Op(
        name, shapes.unchanged, _real_float, compute, pace=_PACE, direct=direct, takes_bfloat16=True
    )


def _of_elements(name: str, block: Callable[..., None], pace: float) -> Op:
    # It may overflow on the way to a result that is in range.
    quiet = np.errstate(over="ignore", under="ignore")(block)

    def compute(device: Device, out: Array, x: Array, **params: Any) -> None:
        _in_blocks(device, functools.partial(quiet, device, **params), x, out, ())

    def direct(result: Spec, x: Spec, **params: Any) -> Any:
        return _in_one_block(result, x, functools.partial(quiet, CPU, **params))

    return Op(
        name,
        shapes.broadcast,
        _real_float,
        compute,
        elementwise=True,
        pace=pace,
        direct=direct,
        takes_bfloat16=True,
    )


@np.errstate(under="ignore")
def _softmax(device: Device, axes: Shape, x: Array, out: Array) -> None:
    sums = device._exponentials(x, axes, out)
    out *= device._xp.reciprocal(sums)


def _log_softmax(device: Device, axes: Shape, x: Array, out: Array) -> None:
    xp = device._xp
    xp.subtract(x, x.max(axis=axes, keepdims=True), out=out)
    with np.errstate(under="ignore"):
        out -= xp.log(device._sum_along(xp.exp(out), axes))


def _sigmoid(device: Device, x: Array, out: Array) -> None:
    xp = device._xp
    xp.exp(xp.negative(x, out=out), out=out)
    out += 1
    xp.reciprocal(out, out=out)


def _gelu(device: Device, x: Array, out: Array, *, rough: bool) -> None:
    xp = device._xp
    if x.dtype == dtypes.float64 and not rough:
        tail = _erfc(xp, abs(x) * math.sqrt(0.5)) / 2
        xp.multiply(x, xp.where(x > 0, 1 - tail, tail), out=out)
        return
    scale, offset = GELU_ROUGH if rough else GELU_FITTED
    share = device._empty(x.shape, x.dtype)
    level = squares = xp.square(x, out=device._empty(x.shape, x.dtype))
    for numerator, shift in () if rough else GELU_FRACTIONS:
        xp.divide(numerator, xp.add(level, shift, out=share), out=share)
        level = xp.add(share, squares, out=share)
    xp.add(level, offset, out=share)
    share *= scale
    share *= x
    xp.tanh(share, out=share)
    share *= 0.5
    share += 0.5
    xp.multiply(x, share, out=out)


def _erfc(xp: Any, z: Array) -> Array:
    """Of `z >= 0`, to double precision. NumPy has no error function."""
    t = 3 / (3 + xp.minimum(z, _FARTHEST_TAIL))
    u, last, before = 4 * t - 2, 0.0, 0.0
    constant, *terms = _erfc_terms()
    for term in reversed(terms):  # Clenshaw's recurrence
        last, before = u * last - before + term, last
    return t * xp.exp(-z * z) * (u * last / 2 - before + constant)


@functools.cache
def _erfc_terms() -> list[float]:
    """The Chebyshev series of `erfc(z) * exp(z²) / t` in `t = 3 / (3 + z)`."""
    t = 0.55 + 0.45 * np.cos(np.linspace(0, np.pi, 200))
    z = np.minimum(3 / t - 3, _FARTHEST_TAIL).astype("f4").astype("f8")  # so that z² is exact
    t = 3 / (3 + z)
    smooth = [math.erfc(each) * math.exp(each * each) for each in z] / t
    terms: list[float] = np.polynomial.chebyshev.chebfit(2 * t - 1, smooth, 22).tolist()
    return terms


def _normalised_shape(x: Shape, *others: Shape, **_: Any) -> Shape:
    if not x:
        raise ValueError("needs at least 1 dimension")
    for shape in others:
        if shape != x[-1:]:
            raise ValueError(f"weight and bias must have shape {x[-1:]} for {x}, not {shape}")
    return x


def _layer_norm(
    device: Device, out: Array, x: Array, *others: Array, weighted: bool, eps: float
) -> None:
    xp, axes, length = device._xp, (x.ndim - 1,), x.shape[-1]

    def block(x: Array, out: Array) -> None:
        xp.subtract(x, device._sum_along(x, axes) / length, out=out)
        out *= 1 / xp.sqrt(device._sum_along(out, axes, squares=True) / length + eps)
        if weighted:
            out *= others[0]
        if len(others) > weighted:
            out += others[-1]

    _in_blocks(device, block, x, out, axes)


_SOFTMAX = _along_axes("softmax", _softmax)
_LOG_SOFTMAX = _along_axes("log_softmax", _log_softmax)
_SIGMOID = _of_elements("sigmoid", _sigmoid, _PACE)
_GELU = _of_elements("gelu", _gelu, 6 * _PACE)
_LAYER_NORM = Op(
    "layer_norm", _normalised_shape, _real_float, _layer_norm, pace=_PACE, takes_bfloat16=True
)
