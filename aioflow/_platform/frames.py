"""Reads the live stack through `sys._getframe`: `traceback` takes a hundred times as long."""

from __future__ import annotations

import inspect
import os
import sys
from types import CodeType, FrameType
from typing import Any, Final

from aioflow._platform.compiled import PACKAGE

_PACKAGE: Final = os.path.join(PACKAGE, "")
_COMPILED_PACKAGE: Final = "aioflow/"  # how mypyc names our files in tracebacks
_RESUMABLE: Final[int] = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_getframe: Final[Any] = sys._getframe


def is_ours(code: CodeType) -> bool:
    return _is_in_package(code) or code.co_filename.startswith(_COMPILED_PACKAGE)


def is_our_file(filename: str) -> bool:
    """`is_ours` for the frames of `traceback`, which keep no code object."""
    return filename.startswith((_PACKAGE, _COMPILED_PACKAGE))


def _is_in_package(code: Any) -> bool:
    filename: str = code.co_filename
    return filename.startswith(_PACKAGE)


def drop_our_frames(error: BaseException) -> None:
    """Take our outermost frames off the traceback, before a bare `raise`, which adds none.

    Their variables lead to the error again, and that cycle would keep every frame's arrays.
    """
    frames: Any = error.__traceback__
    while frames is not None and is_ours(frames.tb_frame.f_code):
        frames = frames.tb_next
    BaseException.with_traceback(error, frames)


def clear_our_callers(error: BaseException) -> None:
    """Empty our frame that caught `error`, and those of its callers that have returned since.

    The frames of a traceback keep their callers, which would make the same cycle.
    """
    frames: Any = error.__traceback__
    frame: Any = None if frames is None else frames.tb_frame
    while frame is not None and is_ours(frame.f_code) and not frame.f_code.co_flags & _RESUMABLE:
        try:
            frame.clear()
        except RuntimeError:  # it is still running
            return
        frame = frame.f_back


def caller_frames(depth: int) -> list[Any]:
    """Code objects and bytecode offsets in turn, outwards from the first frame that is not ours.

    Compiled functions have no frames, so ours are told by their files and never counted.
    """
    found: list[Any] = []
    try:
        frame: Any = _getframe()
    except ValueError:  # called straight from C, as an atexit handler is
        return found
    while frame is not None:
        code: Any = frame.f_code
        if found or not _is_in_package(code):
            found.append(code)
            found.append(frame.f_lasti)
            if len(found) >= 2 * depth:
                break
        frame = frame.f_back
    return found


def stack_outwards() -> list[FrameType]:
    """The frames from an interpreted caller's own outwards, as `warnings.warn` counts them."""
    frames: list[FrameType] = []
    frame: FrameType | None = _getframe()
    while frame is not None:
        if frames or frame.f_code.co_filename != __file__:
            frames.append(frame)
        frame = frame.f_back
    return frames
