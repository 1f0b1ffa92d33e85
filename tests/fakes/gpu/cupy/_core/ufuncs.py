"""Elementwise functions: NumPy's, except where CuPy's kernels compute something else."""

from functools import partial

import numpy as np

from . import elementwise, indexing

_NAMES = """
    absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor ceil conjugate copysign cos cosh divide equal exp expm1 floor floor_divide greater
    greater_equal hypot invert isfinite isinf isnan left_shift less less_equal log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply negative
    nextafter not_equal positive power reciprocal remainder right_shift rint sign signbit sin sinh
    sqrt square subtract tan tanh trunc abs conj mod true_divide
"""
_LEAST_NORMAL = np.finfo(np.float32).smallest_normal


class ufunc:
    def __init__(self, name, nin, function):
        self.name = self.__name__ = f"cupy_{name}"
        self.nin, self.nout, self.nargs = nin, 1, nin + 1
        self._function = function

    def __repr__(self):
        return f"<ufunc '{self.name}'>"

    def __call__(self, *args, out=None, dtype=None, casting="same_kind"):
        if len(args) == self.nargs and out is None:
            *args, out = args
        if len(args) != self.nin:
            raise TypeError(f"Wrong number of arguments for {self.name!r}")
        if isinstance(out, tuple):
            (out,) = out
        function = self._function if dtype is None else partial(_in_dtype, self._function, dtype)
        return elementwise.apply(self.name, function, args, out, casting)


def _in_dtype(function, dtype, *inputs):
    return function(*[np.asarray(each, dtype) for each in inputs])


def _promote(*inputs):
    """Raises OverflowError for a Python integer that the common dtype cannot hold."""
    dtype = np.result_type(*inputs)
    return [np.asarray(each, dtype) for each in inputs]


def _refuse_complex(function, *inputs):
    if any(map(np.iscomplexobj, inputs)):
        raise TypeError(f"Wrong type of arguments for {function.__name__}: complex")
    return function(*inputs)


def _floor_divide(x, y):
    exact = np.floor_divide(x, y)
    return np.floor(np.divide(x, y)) if exact.dtype.kind == "f" else exact


def _remainder(x, y):
    exact = np.remainder(x, y)
    return x - _floor_divide(x, y) * y if exact.dtype.kind == "f" else exact


def _power(x, y):
    if np.result_type(x, y).kind != "i":
        return np.power(x, y)
    x, y = _promote(x, y)
    return np.where(y < 0, (abs(x) == 1) * x ** (y & 1), x ** np.maximum(y, 0))


def _reciprocal(x):
    result = np.reciprocal(x)
    return result * (x != 0) if result.dtype.kind in "iu" else result


def _where(condition, x, y):
    return np.where(condition, *_promote(x, y))


def _clip(x, low, high):
    x, low, high = _promote(x, low, high)  # a NaN bound fails each comparison, and so is ignored
    return np.where(low > high, high, np.where(x < low, low, np.where(x > high, high, x)))


_UNLIKE_NUMPY = {
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.power: _power,
    np.reciprocal: _reciprocal,
    **{
        logical: partial(_refuse_complex, logical)
        for logical in (np.logical_and, np.logical_not, np.logical_or, np.logical_xor)
    },
}


def _flushed(x):
    if getattr(x, "dtype", None) != np.float32:
        return x
    return np.where(abs(x) < _LEAST_NORMAL, np.copysign(np.float32(0), x), x)


def _flushing(function, *inputs):
    """CuPy compiles with `-ftz=true`: float32 subnormals count as zero, going in and coming out."""
    return _flushed(function(*map(_flushed, inputs)))


def _modelled(original):
    function = _UNLIKE_NUMPY.get(original, original)
    if original not in (np.positive, np.conjugate, np.copysign):  # these only move bits
        function = partial(_flushing, function)
    return ufunc(original.__name__, original.nin, function)


BY_NAME = {name: _modelled(getattr(np, name)) for name in _NAMES.split()}
BY_NAME["add"].at = indexing.add_at


def where(condition, x=None, y=None):
    if x is None and y is None:
        return condition.nonzero()
    if x is None or y is None:
        raise ValueError("Must provide both 'x' and 'y' or neither.")
    return elementwise.apply("cupy_where", _where, (condition.astype("?", copy=False), x, y), None)


def clip(a, a_min, a_max, out=None):
    return a.clip(a_min, a_max, out=out)


def clip_between(array, low, high, out):
    dtype = array.dtype
    if dtype.kind == "f":
        least, most = dtype.type("-inf"), dtype.type("inf")
    elif dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        least = most = None
    inputs = (array, least if low is None else low, most if high is None else high)
    return elementwise.apply("cupy_clip", partial(_refuse_complex, _clip), inputs, out)
