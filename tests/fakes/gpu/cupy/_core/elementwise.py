"""What every kernel does with its arguments, and the launch of an elementwise one."""

import warnings

import numpy as np

from .._machine.machine import launch_kernel
from ..cuda import function as function_module
from ..cuda import runtime
from . import interchange
from .array import ndarray


def operand(value):
    """`value` as a kernel takes it: an array on the current device, or a scalar."""
    if not isinstance(value, ndarray):
        is_bfloat16 = isinstance(value, np.generic) and value.dtype.name == "bfloat16"
        if is_bfloat16 or isinstance(value, (int, float, complex, np.number, np.bool_)):
            if isinstance(value, int) and not -(2**63) <= value < 2**64:
                raise OverflowError("Python int too large to convert to C long")
            return value
        if not hasattr(value, "__cuda_array_interface__"):
            raise TypeError(f"Unsupported type {type(value)}")
        value = interchange.adopt(value)
    current = runtime.getDevice()
    if value.data.device_id != current:
        raise ValueError(
            f"The device where the array resides ({value.data.device_id}) is different from the "
            f"current device ({current}). Peer access is unavailable between these devices."
        )
    return value


def regions(operands):
    return [each._region() for each in operands if isinstance(each, ndarray) and each.size]


def values(operands):
    """What queued work may hold: nothing that keeps pool memory in use."""
    return [each._view if isinstance(each, ndarray) else each for each in operands]


def output(out, shape, dtype, casting):
    if out is None:
        return ndarray(shape, dtype)
    if not isinstance(operand(out), ndarray):
        raise TypeError("Output arguments type must be cupy.ndarray")
    out = operand(out)
    if out.shape != shape:
        raise ValueError("Out shape is mismatched")
    if not np.can_cast(dtype, out.dtype, casting):
        raise TypeError(f"Cannot cast output operand from {dtype} to {out.dtype} by {casting!r}")
    if dtype.kind == "c" and out.dtype.kind not in "bc":
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=3)
    return out


def launch(name, function, inputs, out):
    """Queue `out[...] = function(*inputs)`."""
    arguments, target = values(inputs), out._view

    def run():
        result = np.asarray(function(*arguments))
        drops_imaginary = result.dtype.kind == "c" and target.dtype.kind not in "bc"
        result = result.real if drops_imaginary else result
        if result.dtype.kind == "f" and target.dtype.kind == "u":
            result = np.fmax(result, 0)  # the conversion saturates
        np.copyto(target, result, "unsafe")

    if out.size:
        function_module._load(name)
        launch_kernel(name, run, regions(inputs), regions([out]))
    return out


def may_share_bounds(first, second):
    return first._block is second._block and np.may_share_memory(first._view, second._view)


def apply(name, function, inputs, out, casting="same_kind"):
    inputs = [operand(each) for each in inputs]
    shapes = {each.shape for each in (*inputs, out) if isinstance(each, ndarray)}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    empties = [np.empty(0, x.dtype) if isinstance(x, ndarray) else x for x in inputs]
    with np.errstate(all="ignore"):
        dtype = np.asarray(function(*empties)).dtype
    out = output(out, shape, dtype, casting)
    # CuPy goes by identity, so even an equal view of `out` costs a temporary.
    inputs = [
        x.copy() if isinstance(x, ndarray) and x is not out and may_share_bounds(x, out) else x
        for x in inputs
    ]
    return launch(name, function, inputs, out)


def copy(source, target):
    return apply("copy", np.asarray, (source,), target, "unsafe")
