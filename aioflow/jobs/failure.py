"""An exception as a job reports it, without the frames of aioflow, asyncio and importlib."""

import asyncio
import importlib
import os
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType

from aioflow._platform import is_our_file
from aioflow.runtime import CollectiveError

__all__ = ["Failure", "user_stack"]

_HIDDEN_PATHS = (
    os.path.dirname(asyncio.__file__) + os.sep,
    os.path.dirname(importlib.__file__) + os.sep,
    "<frozen importlib",
    "uvloop/",
)


@dataclass(frozen=True)
class Failure:
    type: str
    message: str
    traceback: str | None = None  # the whole report, ending with the type, message and notes
    rank: int | None = None  # in a job of several ranks
    blames: tuple[int, ...] = ()  # the ranks that made a collective fail, if that is the cause

    def headline(self) -> str:
        """One line. A failure with no traceback has a message that needs no type before it."""
        line = self.message.partition("\n")[0].removesuffix(":")  # of a list that follows
        return f"{self.type}: {line}".removesuffix(": ") if self.traceback else line

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, SystemExit) and not hasattr(error, "__notes__"):
            # The job meant to exit, so a traceback would be noise.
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
        return cls(type(error).__name__, message, "".join(report.format()), blames=_blamed(error))


def _blamed(error: BaseException) -> tuple[int, ...]:
    """The ranks named by the first `CollectiveError` among `error` and its causes."""
    chain = [error]
    for link in chain:
        if isinstance(link, CollectiveError) and link.ranks:
            return tuple(map(int, link.ranks))
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for earlier in (link.__cause__, link.__context__, *members):
            if earlier is not None and not any(earlier is each for each in chain):
                chain.append(earlier)
    return ()


def user_stack(frame: FrameType) -> str:
    """Where the job is, given the innermost frame of the thread that runs it."""
    frames = list(traceback.extract_stack(frame))
    while frames and not is_our_file(frames[0].filename):
        del frames[0]  # the command line, which called the runner
    return "".join(_user_frames(frames).format())


def _user_frames(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    return traceback.StackSummary.from_list(
        [
            frame
            for frame in frames
            if not (is_our_file(frame.filename) or frame.filename.startswith(_HIDDEN_PATHS))
        ]
    )
