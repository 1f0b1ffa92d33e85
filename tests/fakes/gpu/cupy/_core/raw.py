"""RawKernel. Its CUDA C runs on the host, unless a Python body is registered under its name.

A pointer to const counts as a read of its array, any other as a write. Touching memory outside the
arrays is a fault. Threads run in rising or falling order, as the seed decides.
"""

import math

import numpy as np

from .._host.program import Program
from .._machine import errors
from .._machine.blocks import Region
from .._machine.machine import launch_kernel, machine
from ..cuda import function, runtime
from . import elementwise
from .array import ndarray

bodies = {}  # by kernel name: the function, and the positions of the arguments that it writes
_MOST_THREADS = 1024


class RawKernel:
    def __init__(self, code, name, options=(), backend="nvrtc"):
        if not isinstance(options, tuple):
            raise TypeError("Argument 'options' has incorrect type (expected tuple)")
        self.code, self.name, self.options, self.backend = code, name, options, backend
        self._program = None

    def compile(self, log_stream=None):
        runtime.getDevice()
        function._load(self.name)
        if self.name not in bodies and self._program is None:
            self._program = Program(self.code, self.name)

    def __call__(self, grid, block, args, *, shared_mem=0):
        self.compile()
        if not all(isinstance(each, tuple) for each in (grid, block, args)):
            raise TypeError("grid, block and args must be tuples")
        if min(*grid, *block) < 1 or math.prod(block) > _MOST_THREADS:
            raise errors.CUDADriverError(errors.INVALID_VALUE)
        operands = [elementwise.operand(each) for each in args]
        if self.name in bodies:
            self._launch_body(operands)
        else:
            self._launch_program(grid, block, operands)

    def _launch_program(self, grid, block, operands):
        program = self._program
        values = [x._view if isinstance(x, ndarray) else np.asarray(x)[()] for x in operands]
        program.check(values)
        reads = [each for at, each in enumerate(operands) if at not in program.written]
        writes = [operands[at] for at in program.written]

        def run():
            program.run(grid, block, values, machine.engine.random.random() < 0.5)

        launch_kernel(self.name, run, elementwise.regions(reads), elementwise.regions(writes))

    def _launch_body(self, operands):
        body, written = bodies[self.name]
        passed = [_as_passed(each) for each in operands]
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
