"""Decides when a program switches from NumPy to native code.

Compiling takes a while, so a program starts on NumPy and switches once that will pay. The point is
estimated from shapes and call counts, never from a clock, so that results can be reproduced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import Context

import numpy as np

from aioflow.devices import CPU
from aioflow.devices.cpu import jit
from aioflow.graphs.backends.native import QUIET_MODES
from aioflow.graphs.execution.resources import Resources
from aioflow.graphs.ir import domain, products
from aioflow.graphs.passes.partition import Task
from aioflow.runtime import state

_ELEMENTS_PER_MICROSECOND = 2000
_LOADING_MICROSECONDS = 100_000
_MICROSECONDS_PER_NODE = 1000


def _find_error_modes() -> Callable[[None], object]:
    """NumPy keeps them in a context variable. Seeing that it is unset saves `geterr`'s 1.5 µs."""
    context = Context()
    context.run(np.seterr, all="warn")
    (variable,) = context
    return variable.get


_error_modes = _find_error_modes()


class Countdown:
    """Until a program's calls have taken about as long as compiling it would, and all its graph's
    calls as long as loading the compiler. Threads that race on it only move the change."""

    def __init__(self, tasks: Sequence[Task], resources: Resources) -> None:
        nodes = [node for task in tasks if task.device is CPU for node in task.nodes]
        nodes = [node for node in nodes if node.op is not None and products(node) is None]
        self._resources = resources
        self._per_call = sum(
            1 + math.prod(domain(node)) / _ELEMENTS_PER_MICROSECOND for node in nodes
        )
        self._left = (
            _MICROSECONDS_PER_NODE * len(nodes) if nodes and jit.is_installed() else math.inf
        )
        self._needs_loading = True

    def count_call(self) -> bool:
        """Whether this call is to run native code."""
        if self._microseconds() <= 0:
            return may_run_native()
        self._left -= self._per_call
        self._resources.microseconds += self._per_call
        return False

    def end(self) -> None:
        if self._left < math.inf:
            self._left, self._needs_loading = 0, False

    @property
    def calls(self) -> float:
        left = self._microseconds()
        return math.inf if left == math.inf else max(math.ceil(left / self._per_call), 0)

    def _microseconds(self) -> float:
        loading = _LOADING_MICROSECONDS - self._resources.microseconds
        return max(self._left, loading) if self._needs_loading else self._left


def may_run_native() -> bool:
    """Whether the options, and the caller's `np.errstate`, allow native code."""
    if not state.options.native:
        return False
    return _error_modes(None) is None or QUIET_MODES.issuperset(np.geterr().values())
