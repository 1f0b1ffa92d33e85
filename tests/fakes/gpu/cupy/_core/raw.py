"""RawKernel. The CUDA C is never read: a Python body registered under its name runs instead."""

import math

import numpy as np

from .._machine import errors
from .._machine.blocks import Region
from .._machine.machine import launch_kernel
from ..cuda import runtime
from . import elementwise
from .array import ndarray

bodies = {}  # by kernel name: the function, and the positions of the arguments that it writes
_MOST_THREADS = 1024


class RawKernel:
    def __init__(self, code, name, options=(), backend="nvrtc"):
        if not isinstance(options, tuple):
            raise TypeError("Argument 'options' has incorrect type (expected tuple)")
        self.code, self.name, self.options, self.backend = code, name, options, backend

    def compile(self, log_stream=None):
        runtime.getDevice()
        if self.name not in bodies:
            raise LookupError(f"simulator: call register_kernel({self.name!r}, body) first")

    def __call__(self, grid, block, args, *, shared_mem=0):
        self.compile()
        if not all(isinstance(each, tuple) for each in (grid, block, args)):
            raise TypeError("grid, block and args must be tuples")
        if min(*grid, *block) < 1 or math.prod(block) > _MOST_THREADS:
            raise errors.CUDADriverError(errors.INVALID_VALUE)
        body, written = bodies[self.name]
        passed = [_as_passed(elementwise.operand(each)) for each in args]
        reads, writes = [], []
        for position, each in enumerate(passed):
            if isinstance(each, Region):
                each.view.flags.writeable = position in written
                (writes if position in written else reads).append(each)
        arguments = [each.view if isinstance(each, Region) else each for each in passed]
        launch_kernel(self.name, lambda: body(*arguments), reads, writes)


def _as_passed(value):
    """A kernel gets a bare pointer, and so knows nothing of an array's shape or strides."""
    if not isinstance(value, ndarray):
        return np.asarray(value)[()]
    if not value.size:
        return np.empty(0, value.dtype)
    region = value._block.region(value.data.ptr, value.nbytes)
    return region._replace(view=region.view.view(value.dtype))
