"""Keeps Ctrl-C from being lost in our finalizers, or in those that our code sets off.

Python drops an exception raised in a finalizer, and no `try` covers a function's entry, where
signals are handled.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import partial

from aioflow._platform.frames import is_ours


def keep_interrupts_in_finalizers(unless: Callable[[], bool]) -> None:
    sys.unraisablehook = partial(_pass_on_interrupt, sys.unraisablehook, unless)


class _InterruptWhenDropped:
    """Its finalizer is C code, so the exception arrives in the frame that was interrupted."""

    __slots__ = ("__del__",)

    def __init__(self) -> None:
        self.__del__ = partial(
            ctypes.pythonapi.PyThreadState_SetAsyncExc,
            ctypes.c_ulong(threading.get_ident()),
            ctypes.py_object(KeyboardInterrupt),
        )


def _pass_on_interrupt(
    report: Callable[[sys.UnraisableHookArgs], object],
    unless: Callable[[], bool],
    dropped: sys.UnraisableHookArgs,
) -> object:
    if dropped.exc_type is KeyboardInterrupt and not unless():
        finalizer = dropped.exc_traceback and dropped.exc_traceback.tb_frame
        interrupted = sys._getframe().f_back
        if any(frame and is_ours(frame.f_code) for frame in (finalizer, interrupted)):
            return _InterruptWhenDropped()
    return report(dropped)
