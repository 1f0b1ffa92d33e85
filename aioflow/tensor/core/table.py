"""The basic ops on values, as rows, and the makings of those that other modules add."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from aioflow.devices import Device
from aioflow.devices.cpu import matmul, multipass, reductions, selection
from aioflow.devices.dtypes import is_bfloat16
from aioflow.devices.interface import Array, DType, Shape, assign, reduce
from aioflow.tensor.core import shapes
from aioflow.tensor.core.op import Op, Operand
from aioflow.tensor.core.spec import Spec

# The standard's name for each, then NumPy's and CuPy's where that differs.
_UFUNC_NAMES = """
    abs:absolute acos:arccos acosh:arccosh add asin:arcsin asinh:arcsinh atan:arctan atan2:arctan2
    atanh:arctanh bitwise_and bitwise_invert:invert bitwise_left_shift:left_shift bitwise_or
    bitwise_right_shift:right_shift bitwise_xor ceil conj:conjugate copysign cos cosh divide equal
    exp expm1 floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal
    log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
    multiply negative nextafter not_equal positive pow:power reciprocal remainder sign signbit sin
    sinh sqrt square subtract tan tanh trunc
"""
UFUNCS: dict[str, np.ufunc] = {
    entry.split(":")[0]: getattr(np, entry.split(":")[-1]) for entry in _UFUNC_NAMES.split()
}

# Nanoseconds for an element of float32, beyond arithmetic's; rounded up from measurements.
_ARITHMETIC, _VECTORISED, _LIBRARY_CALL = 0.25, 1.5, 12.0
_PACES = dict.fromkeys(["cos", "exp", "log", "sin", "tanh"], _VECTORISED)
_PACES |= dict.fromkeys(["divide", "sqrt"], 2 * _ARITHMETIC)
_PACES |= dict.fromkeys(
    """
    abs add bitwise_and bitwise_invert bitwise_or bitwise_xor ceil equal floor greater greater_equal
    isfinite isinf isnan less less_equal logical_and logical_not logical_or maximum minimum multiply
    negative not_equal positive square subtract trunc
    """.split(),  # noqa: SIM905
    _ARITHMETIC,
)
_REDUCERS: dict[str, np.ufunc] = {
    "all": np.logical_and,
    "any": np.logical_or,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "sum": np.add,
}
_OPERATORS = {
    "add": operator.add,
    "divide": operator.truediv,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "multiply": operator.mul,
    "subtract": operator.sub,
}
_DOT_ELEMENTS = 4096
_THREADED_PRODUCTS = 1 << 22  # from here a product is worth several cores, and so a stream
_RUN_ELEMENTS = 128  # starting a run of a reduction takes as long as adding this many


def _ufunc(name: str, ufunc: np.ufunc) -> Op:
    own_name = ufunc.__name__
    large: Any = partial(selection.extreme, ufunc) if name in ("maximum", "minimum") else ufunc

    def compute(device: Device, out: Array, *inputs: Any) -> None:
        device._map(large if device._xp is np else getattr(device._xp, own_name), inputs, out)

    def direct(result: Spec, *operands: Operand) -> Any:
        if not _has_tensor(*operands) or is_bfloat16(result.dtype):
            return None
        if result.ndim == 0 and name in _OPERATORS:
            return _of_scalars(_OPERATORS[name], *operands) or ufunc
        return ufunc if result.size < selection.FEWEST_ELEMENTS else large

    return Op(
        name,
        shapes.broadcast,
        lambda *ones: ufunc(*ones).dtype,
        {"nextafter": _nextafter, "remainder": _remainder}.get(name, compute),
        elementwise=True,
        cost=_broadcast_cost,
        pace=_PACES.get(name, _LIBRARY_CALL),
        direct=direct,
        takes_bfloat16=name == "nextafter",
    )


def _of_scalars(operation: Any, left: Operand, right: Operand) -> Any:
    """NumPy's float scalars do arithmetic in a tenth of a ufunc's time. Integers' would warn."""
    if not isinstance(left, Spec) or left.dtype is None or left.dtype.char not in "fd":
        return None
    if right is left:
        return lambda x, y: operation(x[()], y[()])
    return (lambda x, y: operation(x[()], y)) if right is float else None


def _has_tensor(*operands: Operand) -> bool:
    """Among Python numbers alone, NumPy lets the values choose the dtype."""
    return any(isinstance(each, Spec) for each in operands)


def _broadcast_cost(result: Spec, *operands: Spec) -> int:
    """Operands of other shapes or dtypes are stepped through in short runs, or converted."""
    alike = len({(each.shape, each.dtype) for each in operands if each.size > 1}) < 2
    return result.size * (1 if alike else 4)


def _expression(name: str, expression: Callable[..., Array], **quick: Any) -> Op:
    """An elementwise op that NumPy offers only as a function that returns its result."""

    def compute(device: Device, out: Array, *inputs: Any, **params: Any) -> None:
        def piece(*parts: Any, out: Array) -> None:
            out[...] = expression(device._xp, *parts, **params)

        device._map(piece, inputs, out)

    def dtype(*ones: Any, **params: Any) -> DType:
        found: DType = np.asarray(expression(np, *ones, **params)).dtype
        return found

    return Op(name, shapes.broadcast, dtype, compute, elementwise=True, **quick)


def _reduction(name: str, shape_rule: Callable[..., Shape] = shapes.reduced) -> Op:
    def dtype(one: Array, *, axis: Any, keepdims: bool, ddof: float = 0, **options: Any) -> DType:
        found: DType = reduce(name, one, (0,), **options).dtype
        return found

    def compute(
        device: Device, out: Array, x: Array, *, axis: Shape | None, keepdims: bool, **options: Any
    ) -> None:
        kept = out.reshape(shapes.reduced(x.shape, axis=axis, keepdims=True))
        device._reduce(name, x, shapes.axes_of(axis, x.ndim), kept, **options)

    def cost(result: Spec, x: Spec) -> int:
        runs = max(result.size, x.size // result.size) if result.size > 1 else 1
        return x.size + _RUN_ELEMENTS * runs

    pace = _VECTORISED if name in ("prod", "std", "var") else _ARITHMETIC
    return Op(
        name,
        shape_rule,
        dtype,
        compute,
        cost=cost,
        pace=pace,
        direct=partial(_reducer, name),
    )


def _reducer(
    name: str, result: Spec, x: Spec, *, axis: Shape | None, keepdims: bool, **options: Any
) -> Callable[[Array], Array] | None:
    assert x.dtype is not None and x.ndim is not None
    if x.size >= 2 * reductions.PIECE_ELEMENTS:
        return None  # these two must round as they do on a stream
    if name in ("sum", "mean") and x.size >= multipass.FEWEST_SUMMED_BY_ROWS:
        axes, shape = shapes.axes_of(axis, x.ndim), result.shape
        return lambda x: reductions.reduce(name, x, axes, **options).reshape(shape)
    if name in ("argmax", "argmin"):
        at = None if axis is None else axis[0]
        find = getattr(np.ndarray, name)
        return (
            partial(find, axis=at, keepdims=True)
            if keepdims
            else find
            if at is None
            else lambda x: find(x, at)
        )
    if name == "mean" and x.dtype.char in "fd" and x.size:
        total: Any = np.add.reduce
        count = x.dtype.type(x.size // result.size)
        return lambda x: total(x, axis, None, None, keepdims) / count
    if (
        name in ("std", "var")
        and x.dtype.char in "fd"
        and x.size
        and x.size > options["ddof"] * result.size
    ):
        return _spreader(name == "std", x.size // result.size, axis, keepdims, **options)
    if name not in _REDUCERS:
        return None
    combine: Any = _REDUCERS[name].reduce
    dtype = result.dtype
    return lambda x: combine(x, axis, dtype, None, keepdims)


def _spreader(
    root: bool, count: int, axis: Any, keepdims: bool, ddof: float
) -> Callable[[Array], Array]:
    """The steps of NumPy's `var`, less the 12 µs that it spends in Python."""
    total: Any = np.add.reduce

    def spread(x: Array) -> Array:
        deviations = x - total(x, axis, None, None, True) / count
        deviations *= deviations
        variance = total(deviations, axis, None, None, keepdims) / (count - ddof)
        return np.sqrt(variance) if root else variance

    return spread


def _matmul_cost(result: Spec, left: Spec, right: Spec) -> int:
    assert left.shape and left.dtype and right.dtype
    products = result.size * left.shape[-1]
    matrices = math.prod((result.shape or ())[:-2])
    uses_blas = left.dtype == right.dtype and left.dtype.char in "fdFD"
    if not uses_blas:
        return 8 * products
    return (
        products // 12 + 4 * _RUN_ELEMENTS * matrices if products < _THREADED_PRODUCTS else products
    )


def _multiplier(result: Spec, left: Spec, right: Spec) -> Callable[[Array, Array], Array] | None:
    """`dot` starts in half the time. It may round differently, so it serves only products so
    brief that a stream uses this kernel too."""
    assert left.shape and right.shape and result.dtype
    if matmul.is_special(left, right, result) or is_bfloat16(result.dtype):
        return None
    brief = 0 < max(left.size, right.size) <= _DOT_ELEMENTS and result.size <= _DOT_ELEMENTS // 4
    plain = max(len(left.shape), len(right.shape)) <= 2 and left.dtype == right.dtype
    return np.ndarray.dot if brief and plain and result.dtype.char in "fd" else np.matmul


def _undispatched(function: Any) -> Any:
    """A function of NumPy's, less its search for other libraries' arrays, which takes 0.2 µs."""
    return getattr(function, "__wrapped__", function)


def _selector(result: Spec, condition: Operand, x1: Operand, x2: Operand) -> Any:
    if not _has_tensor(x1, x2):
        return None
    return _undispatched(np.where) if result.size < selection.FEWEST_ELEMENTS else selection.select


def _clipper(result: Spec, x: Operand, *bounds: Operand) -> Any:
    return np.ndarray.clip if isinstance(x, Spec) and x.ndim else None


def _stacker(result: Spec, *operands: Spec, axis: int) -> Any:
    """`np.stack` spends 3 µs in Python."""
    alike = all(each.dtype == result.dtype for each in operands)
    return (lambda *arrays: np.array(arrays)) if axis == 0 and alike else None


def _concatenator(result: Spec, *operands: Spec, axis: int) -> Callable[..., Array]:
    join = _undispatched(np.concatenate)
    if any(is_bfloat16(each.dtype) for each in operands):  # NumPy may not know how it promotes
        return lambda *arrays: join(arrays, axis, dtype=result.dtype, casting="unsafe")
    return lambda *arrays: join(arrays, axis)


def _filler(result: Spec, _: type, **params: Any) -> Callable[[Any], Array]:
    shape, dtype = result.shape or (), result.dtype

    def full(value: Any) -> Array:
        out = np.empty(shape, dtype)
        out[...] = value
        return out

    return full


def _join(device: Device, out: Array, *arrays: Array, axis: int, stacking: bool) -> None:
    outer, start = (slice(None),) * (axis % out.ndim), 0
    for array in arrays:
        length = 1 if stacking else array.shape[axis]
        place = start if stacking else slice(start, start + length)
        device._map(assign, (array,), out[(*outer, place, ...)])
        start += length


def promoted(*ones: Any, **_: Any) -> DType:
    return np.result_type(*ones)


def _assign(device: Device, out: Array, value: Any, **_: Any) -> None:
    device._map(assign, (value,), out)


def _given_shape(*_: Any, shape: Shape, **params: Any) -> Shape:
    return shape


def _given_dtype(*_: Any, dtype: DType, **params: Any) -> DType:
    return dtype


def generated(name: str, compute: Callable[..., Array], **options: Any) -> Op:
    """An op whose `shape` and `dtype` are among its parameters."""
    return Op(name, _given_shape, _given_dtype, compute, **options)


def routine(
    name: str,
    shape: Callable[..., Shape | shapes.Unknown],
    dtype: Callable[..., Any],
    function: Callable[..., Array],
    cost: Callable[..., int] | None = None,
    **options: Any,
) -> Op:
    """An op whose `function(xp, *arrays, **params)` returns a new array, never a view of one."""

    def compute(device: Device, _: None, *arrays: Array, **params: Any) -> Array:
        return function(device._xp, *arrays, **params)

    return Op(name, shape, dtype, compute, fills=False, cost=cost, **options)


def costing(passes: int) -> Callable[..., int]:
    """The cost rule of an op that takes about as long as this many additions."""
    return lambda *specs: passes * max(spec.size for spec in specs)


def same_dtype(first: Array, /, *_: Any, **params: Any) -> DType:
    found: DType = first.dtype
    return found


def positions_dtype(*_: Any, **params: Any) -> DType:
    return np.dtype(np.int64)


def _arange(device: Device, _: None, *args: Any, shape: Shape, dtype: DType) -> Array:
    return device._xp.arange(*args, dtype=dtype)


def _eye(device: Device, _: None, n: int, m: int, k: int, *, shape: Shape, dtype: DType) -> Array:
    if device._xp is not np:
        return device._xp.eye(n, m, k, dtype=dtype)
    out = np.zeros(shape, dtype)  # NumPy's own holds the GIL through every page fault
    out.reshape(-1)[max(k, -k * m) :: m + 1][: max(min(n, m, n + k, m - k), 0)] = 1
    return out


def _clip(device: Device, out: Array, x: Any, low: Any, high: Any) -> None:
    xp = device._xp
    if xp is np:
        device._map(np.clip, (x, low, high), out)
    else:
        out[...] = xp.minimum(xp.maximum(x, low), high)  # CuPy's own ignores a bound that is NaN


def _remainder(device: Device, out: Array, x: Any, y: Any) -> None:
    xp = device._xp
    if xp is np or out.dtype.kind != "f":
        device._map(xp.remainder, (x, y), out)
        return
    # CuPy's `x - floor(x / y) * y` is NaN for an infinite `y`, and loses the sign of a zero.
    left = xp.remainder(x, y)
    left = xp.where(xp.isinf(y) & xp.isfinite(x), xp.where(xp.multiply(x, y) < 0, y, x), left)
    out[...] = xp.where(left == 0, xp.copysign(left, y), left)


def _nextafter(device: Device, out: Array, *inputs: Any) -> None:
    if is_bfloat16(out.dtype):  # a step of float32 would be rounded away
        inputs = tuple(device._xp.asarray(each, out.dtype) for each in inputs)
    device._map(device._xp.nextafter, inputs, out)


def _linspace(
    device: Device, _: None, start: Any, stop: Any, *args: Any, shape: Shape, dtype: DType
) -> Array:
    between = device._xp.linspace
    if device._xp is np or complex not in (type(start), type(stop)):
        return between(start, stop, *args, dtype=dtype)
    # CuPy takes only real ends.
    values = between(start.real, stop.real, *args) + 1j * between(start.imag, stop.imag, *args)
    return values.astype(dtype, copy=False)


def _copying(name: str, dtype: Callable[..., DType], direct: Callable[..., Any]) -> Op:
    return Op(
        name,
        shapes.broadcast,
        dtype,
        _assign,
        elementwise=True,
        pace=2 * _ARITHMETIC,
        direct=direct,
        takes_bfloat16=True,
    )


_ROWS = [
    *[_ufunc(name, ufunc) for name, ufunc in UFUNCS.items()],
    _expression(
        "where",
        lambda xp, *operands: (selection.select if xp is np else xp.where)(*operands),
        pace=_VECTORISED,
        direct=_selector,
    ),
    Op(
        "clip",
        shapes.broadcast,
        lambda *ones: np.clip(*ones).dtype,
        _clip,
        elementwise=True,
        pace=2 * _ARITHMETIC,
        direct=_clipper,
    ),
    _expression("spread", lambda xp, x, *others: x),
    _expression("floating", lambda xp, x: x.astype(np.result_type(x.dtype, 1.0), copy=False)),
    _expression("full_like", lambda xp, x, value: xp.full_like(x, value)),
    _expression(
        "round",
        lambda xp, x: x if x.dtype.kind in "biu" else xp.rint(x),
        pace=2 * _ARITHMETIC,
        direct=lambda _, x: np.ndarray.copy if x.dtype.kind in "biu" else np.rint,
    ),
    _expression("round_to", lambda xp, x, decimals: xp.round(x, decimals)),
    _expression("isclose", lambda xp, x1, x2, **limits: xp.isclose(x1, x2, **limits)),
    _expression("real", lambda xp, x: x.real),
    _expression("imag", lambda xp, x: x.imag),
    *[_reduction(name) for name in ("all", "any", "mean", "prod", "std", "sum", "var")],
    *[_reduction(name, shapes.reduced_nonempty) for name in ("argmax", "argmin", "max", "min")],
    Op(
        "matmul",
        shapes.matmul,
        lambda left, right: np.matmul(left, right).dtype,
        lambda device, out, left, right: device._matmul(left, right, out),
        cost=_matmul_cost,
        pace=_ARITHMETIC,
        direct=_multiplier,
        time=matmul.few_rows_nanoseconds,
        takes_bfloat16=True,
    ),
    _copying("astype", _given_dtype, lambda _, x, dtype: operator.methodcaller("astype", dtype)),
    _copying("copy", promoted, lambda _, x: np.ndarray.copy),
    Op(
        "concat",
        shapes.concatenated,
        promoted,
        partial(_join, stacking=False),
        pace=_ARITHMETIC,
        direct=_concatenator,
        takes_bfloat16=True,
    ),
    Op(
        "stack",
        shapes.stacked,
        promoted,
        partial(_join, stacking=True),
        pace=_ARITHMETIC,
        direct=_stacker,
        takes_bfloat16=True,
    ),
    generated("full", _assign, pace=_ARITHMETIC, direct=_filler, takes_bfloat16=True),
    generated(
        "empty",
        lambda device, out, **_: None,
        pace=_ARITHMETIC,
        direct=lambda _, shape, dtype: partial(np.empty, shape, dtype),
        takes_bfloat16=True,
    ),
    generated(
        "arange",
        _arange,
        fills=False,
        pace=_VECTORISED,
        direct=lambda *_, shape, dtype: partial(np.arange, dtype=dtype),
    ),
    generated("eye", _eye, fills=False, pace=_ARITHMETIC),
    generated("linspace", _linspace, fills=False),
]
OPS = {op.name: op for op in _ROWS}
# Plans made before a kernel was compiled keep its products off the caller.
matmul.native.on_compiled.append(OPS["matmul"].forget_plans)
