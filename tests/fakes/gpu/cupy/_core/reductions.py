"""Reductions and matmul. Their results are arrays even when they have no axes."""

import math
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..cuda import device, get_current_stream
from . import elementwise
from .array import require_array


def reduce(name, array, axis, out, keepdims, **options):
    array = elementwise.operand(array)
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim)
    count = math.prod(array.shape[each] for each in axes)
    if not count and name in ("min", "max", "argmin", "argmax"):
        raise ValueError(f"zero-size array to reduction operation cupy_{name} has no identity")
    shape = tuple(
        1 if each in axes else length
        for each, length in enumerate(array.shape)
        if keepdims or each not in axes
    )
    function = partial(getattr(np, name), axis=axis, keepdims=keepdims, **options)
    no_ddof = {"ddof": 0} if "ddof" in options else {}
    dtype = function(np.ones((1,) * array.ndim, array.dtype), **no_ddof).dtype
    if name in ("mean", "var", "std") and count <= max(0, options.get("ddof", 0)):
        function = _not_a_number  # with no warning, and also where NumPy gives infinity
    elif dtype == np.float16 and count and name in ("sum", "prod", "var", "std"):
        function = partial(_in_half_precision, name, tuple(axes), shape, options.get("ddof", 0))
    out = elementwise.output(out, shape, dtype, "unsafe")
    return elementwise.launch(f"cupy_{name}", function, (array,), out)


def _in_half_precision(name, axes, shape, ddof, x):
    """CUB's sums and products, and CuPy's variance, round to float16 after every step."""
    if name in ("var", "std"):
        x = np.square(x - x.mean(axes, keepdims=True))
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*shape, -1).astype(np.float16)
    total = (np.multiply if name == "prod" else np.add).accumulate(rows, -1)[..., -1]
    if name in ("var", "std"):
        total = total.astype(np.float32) / (rows.shape[-1] - ddof)
    return np.sqrt(total) if name == "std" else total


def _not_a_number(_):
    return np.nan


def _as_function(name):
    def function(a, *args, **options):
        require_array(a, "a")
        return getattr(a, name)(*args, **options)

    function.__name__ = name
    return function


_NAMES = "all any argmax argmin max mean min nonzero prod std sum take var"
BY_NAME = {name: _as_function(name) for name in _NAMES.split()}


def matmul(x1, x2, /, out=None):
    if get_current_stream().is_capturing():
        raise NotImplementedError(
            "calling cuBLAS API during stream capture is currently unsupported"
        )
    require_array(x1, "x1")
    require_array(x2, "x2")
    left, right = elementwise.operand(x1), elementwise.operand(x2)
    if not (left.ndim and right.ndim):
        raise ValueError("Scalar operands are not allowed, use '*' instead")
    if left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise ValueError(f"shapes {left.shape} and {right.shape} not aligned")
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, *left.shape[-2:-1], *(right.shape[-1:] if right.ndim > 1 else ()))
    if isinstance(out, tuple):
        (out,) = out
    out = elementwise.output(out, shape, np.promote_types(left.dtype, right.dtype), "same_kind")
    device.get_cublas_handle()
    return elementwise.launch("matmul", np.matmul, (left, right), out)
