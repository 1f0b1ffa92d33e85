"""Where something was issued: recorded for every instruction, formatted for very few.

An origin alternates code objects and bytecode offsets, innermost first. It holds no frames, so it
keeps no locals alive and is safe to format while the interpreter exits.
"""

import asyncio
import os
import threading
import traceback
from sys import _getframe
from types import CodeType
from typing import Any

from aioflow.runtime.ledger import ledger

Origin = list[Any]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAUNCHER = os.path.join(_PACKAGE, "jobs", "")
_PLUMBING = (_PACKAGE, os.path.dirname(asyncio.__file__) + os.sep, threading.__file__, "<frozen ")


def capture(skip: int = 1) -> Origin:
    """The calling stack outwards from the user's line, which is `skip` frames above the caller."""
    origin: Origin = []
    if steps := ledger.stack_steps:
        try:
            frame: Any = _getframe(skip + 1)
        except ValueError:  # called straight from C, as an atexit handler is
            return origin
        for _ in steps:
            origin += frame.f_code, frame.f_lasti
            frame = frame.f_back
            if frame is None:
                break
    return origin


def capture_outside(at_least: int) -> Origin:
    """`capture` for a caller that is `at_least` this many of our own frames deep."""
    if not ledger.stack_steps:
        return []
    skip = at_least
    try:
        while _getframe(skip + 1).f_code.co_filename.startswith(_PACKAGE):
            skip += 1
    except ValueError:
        return []
    return capture(skip + 1)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def format_stack(origin: Origin) -> str:
    """The user's frames as a traceback prints them, outermost first."""
    return "".join(traceback.format_list(_frames(origin)[::-1])).rstrip("\n")


def format_line(origin: Origin) -> str:
    """The innermost frame as `file:line`."""
    frames = _frames(origin)
    return f"{frames[0].filename}:{frames[0].lineno}" if frames else "an unrecorded line"


def user_frame(origin: Origin) -> Origin:
    """Just the frame that `format_line` shows, or nothing."""
    for index in range(0, len(origin), 2):
        if origin[index].co_filename.startswith(_LAUNCHER):
            break
        if not origin[index].co_filename.startswith(_PLUMBING):
            return origin[index : index + 2]
    return []


def locate(origin: Origin) -> str | None:
    """`format_line` without reading the source, which would give up the GIL."""
    frame = user_frame(origin)
    return f"{frame[0].co_filename}:{_line(*frame)}" if frame else None


def _frames(origin: Origin) -> list[traceback.FrameSummary]:
    frames = []
    for code, offset in zip(origin[::2], origin[1::2], strict=True):
        if code.co_filename.startswith(_LAUNCHER):
            break  # beyond it is the command line, not the job
        if not code.co_filename.startswith(_PLUMBING):
            line = _line(code, offset)
            frames.append(traceback.FrameSummary(code.co_filename, line, code.co_name))
    return frames


def _line(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno
