"""Decides when a program switches from NumPy to native code.

Compiling takes a while, so a program starts on NumPy and switches once that will pay. The point is
estimated from shapes and call counts, never from a clock, so that results can be reproduced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import numpy as np

from aioflow.devices.cpu import jit
from aioflow.graphs.backends.native import QUIET_MODES
from aioflow.graphs.execution.resources import Resources
from aioflow.runtime import state

_ELEMENTS_PER_MICROSECOND = 2000
_LOADING_MICROSECONDS = 100_000
_MICROSECONDS_PER_NODE = 1000


def _find_errstate_variable() -> Any:
    """NumPy keeps its `errstate` in a context variable. Seeing it unset saves `geterr`'s 1.5 µs."""
    context = Context()
    context.run(np.seterr, all="warn")
    (variable,) = context
    return variable


_get_errstate: Callable[[None], object] = _find_errstate_variable().get


class Countdown:
    """Ends when a program's calls have taken about as long as compiling it would, and all calls of
    its graph as long as loading the compiler. It has no lock: a race only moves the switch."""

    def __init__(self, op_sizes: Sequence[int], resources: Resources) -> None:
        self._resources = resources
        self._per_call = len(op_sizes) + sum(op_sizes) / _ELEMENTS_PER_MICROSECOND
        possible = op_sizes and jit.is_installed()
        self._left = _MICROSECONDS_PER_NODE * len(op_sizes) if possible else math.inf
        self._needs_loading = True

    def count_call(self) -> bool:
        """Whether this call is to run native code."""
        if self._microseconds_left() <= 0:
            return may_run_native()
        self._left -= self._per_call
        self._resources.numpy_microseconds += self._per_call
        return False

    def skip(self) -> None:
        """Switch at the next call."""
        if self._left < math.inf:
            self._left, self._needs_loading = 0, False

    @property
    def calls_left(self) -> float:
        left = self._microseconds_left()
        return math.inf if left == math.inf else max(math.ceil(left / self._per_call), 0)

    def _microseconds_left(self) -> float:
        loading = _LOADING_MICROSECONDS - self._resources.numpy_microseconds
        return max(self._left, loading) if self._needs_loading else self._left


def may_run_native() -> bool:
    """Whether the options, and the caller's `np.errstate`, allow native code."""
    if not state.options.native:
        return False
    return _get_errstate(None) is None or QUIET_MODES.issuperset(np.geterr().values())
