"""An exception as its user needs to read it: their frames and the notes, without the machinery."""

import asyncio
import importlib
import os
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType

__all__ = ["Failure", "user_stack"]

_MACHINERY = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(asyncio.__file__) + os.sep,
    os.path.dirname(importlib.__file__) + os.sep,
    "<frozen importlib",
    "uvloop/",
)
_THIS_PACKAGE = os.path.dirname(__file__) + os.sep
# A frame as tracebacks print it, perhaps behind an exception group's margin, with its source.
_PRINTED_FRAME = re.compile(r'^([ |]*)File "(.*)", line (\d+), in .*\n(?:\1  .*\n)*', re.MULTILINE)


@dataclass(frozen=True)
class Failure:
    type: str
    message: str
    traceback: str | None = None  # the whole report, ending with the type, message and notes

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Call this from the runner, whose callers are left out of stacks in the notes."""
        if isinstance(error, SystemExit) and not hasattr(error, "__notes__"):
            # A decision rather than an accident, so there is no traceback.
            is_status = isinstance(error.code, int)
            message = f"the job exited with status {error.code}" if is_status else str(error.code)
            return cls("SystemExit", message)
        report = traceback.TracebackException.from_exception(error)
        message = str(report)
        chained = [report]
        while chained:
            link = chained.pop()
            link.stack = _user_frames(link.stack)
            chained += filter(None, [link.__cause__, link.__context__, *(link.exceptions or ())])
        return cls(type(error).__name__, message, _without_launcher("".join(report.format())))


def user_stack(frame: FrameType) -> str:
    """Where the job is, given the innermost frame of the thread that runs it."""
    frames = list(traceback.extract_stack(frame))
    while frames and not frames[0].filename.startswith(_THIS_PACKAGE):
        del frames[0]  # the command line, which called the runner
    return "".join(_user_frames(frames).format())


def _user_frames(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    return traceback.StackSummary.from_list(
        [frame for frame in frames if not frame.filename.startswith(_MACHINERY)]
    )


def _without_launcher(text: str) -> str:
    """An issuing stack is text already, and may run on past the job into what started it."""
    launcher = {(frame.filename, str(frame.lineno)) for frame in traceback.extract_stack()}

    def keep_if_users(frame: re.Match[str]) -> str:
        return "" if frame.group(2, 3) in launcher or frame[2].startswith(_MACHINERY) else frame[0]

    return _PRINTED_FRAME.sub(keep_if_users, text)
