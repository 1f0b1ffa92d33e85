"""How failures travel from a worker to the loop that reads its results."""

from __future__ import annotations

import os
import reprlib
from typing import Any, NamedTuple

from aioflow._platform import drop_our_frames
from aioflow.runtime import AioflowError, InstructionError, add_note, type_name

_MOST_SHOWN = 200  # characters of an item


class WorkerError(AioflowError, RuntimeError):
    """A worker process died or could not start, or something could not be sent to or from it."""


class Interrupted(BaseException):
    """A worker was told to stop. What it was working on is done again later."""


class Failed(NamedTuple):
    """Stands in for a result, so that the failure keeps its place in the order."""

    error: BaseException


def failed(error: BaseException) -> Failed:
    drop_our_frames(error)
    return Failed(error)


def never_silent(error: BaseException, culprit: str) -> BaseException:
    """`error`, wrapped if it would pass for the end of the user's loop or for its cancellation."""
    silent = isinstance(error, (StopIteration, StopAsyncIteration))
    if silent or not isinstance(error, (Exception, KeyboardInterrupt, SystemExit)):
        cause, error = error, InstructionError(f"{culprit} raised {error!r}")
        error.__cause__ = cause
    return error


def blame(error: BaseException, doing: str, **attributes: Any) -> BaseException:
    """`error` with a note of what raised it."""
    error = never_silent(error, doing)
    add_note(error, f"Raised while {doing}.")
    vars(error).update(attributes)
    return error


class _ShortRepr(reprlib.Repr):
    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, os.PathLike):
            return self.repr1(os.fspath(value), level)
        if isinstance(value, (bytes, bytearray)) and len(value) > 20:
            return f"<{len(value)} bytes>"
        if isinstance(value, (tuple, dict)):  # a subclass, whose own repr may be huge
            return self.repr1(tuple(value) if isinstance(value, tuple) else dict(value), level)
        if hasattr(type(value), "shape") and not isinstance(value, (int, float)):
            return f"<{type_name(value)}>"  # printing a tensor would wait for it
        return super().repr_instance(value, level)


def short_repr(item: Any) -> str:
    """For messages: enough to recognise the item by."""
    short = _ShortRepr()
    short.maxstring = short.maxother = _MOST_SHOWN
    short.maxlevel = 2
    try:
        return short.repr(item)
    except Exception:  # it must not hide the failure that it is to describe
        return f"<{type_name(item)}>"
