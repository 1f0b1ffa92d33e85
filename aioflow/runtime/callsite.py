"""Where something was issued: recorded for every instruction, formatted for very few.

A call site alternates code objects and bytecode offsets, innermost first. It holds no frames, so it
keeps no locals alive and is safe to format while the interpreter exits.
"""

import asyncio
import os
import threading
import traceback
from types import CodeType
from typing import Any

Callsite = list[Any]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JOB_RUNNER = os.path.join(_PACKAGE, "jobs", "")
_HIDDEN_PATHS = (
    _PACKAGE,
    os.path.dirname(asyncio.__file__) + os.sep,
    threading.__file__,
    "<frozen ",
)


def format_stack(callsite: Callsite) -> str:
    """The user's frames as a traceback prints them, outermost first."""
    return "".join(traceback.format_list(_frames(callsite)[::-1])).rstrip("\n")


def format_line(callsite: Callsite) -> str:
    """The innermost frame as `file:line`."""
    frames = _frames(callsite)
    return f"{frames[0].filename}:{frames[0].lineno}" if frames else "an unrecorded line"


def user_frame(callsite: Callsite) -> Callsite:
    """Just the frame that `format_line` shows, or nothing."""
    for index in range(0, len(callsite), 2):
        if callsite[index].co_filename.startswith(_JOB_RUNNER):
            break
        if not callsite[index].co_filename.startswith(_HIDDEN_PATHS):
            return callsite[index : index + 2]
    return []


def locate(callsite: Callsite) -> str | None:
    """`format_line` without reading the source, which would give up the GIL."""
    frame = user_frame(callsite)
    return f"{frame[0].co_filename}:{_line(*frame)}" if frame else None


def _frames(callsite: Callsite) -> list[traceback.FrameSummary]:
    frames = []
    for code, offset in zip(callsite[::2], callsite[1::2], strict=True):
        if code.co_filename.startswith(_JOB_RUNNER):
            break  # beyond it is the command line, not the job
        if not code.co_filename.startswith(_HIDDEN_PATHS):
            line = _line(code, offset)
            frames.append(traceback.FrameSummary(code.co_filename, line, code.co_name))
    return frames


def _line(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno
