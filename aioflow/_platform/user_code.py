"""Tells the user's own frames from those of libraries, such as torch and the trainers on it."""

from __future__ import annotations

import functools
import os
from types import FrameType

from aioflow._platform.frames import is_our_file

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_TORCH = f"{os.sep}torch{os.sep}"
_INSTALLED = tuple(f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_USER, _LIBRARY, _PLUMBING = range(3)


def users_frame(innermost: FrameType | None) -> FrameType | None:
    """The innermost frame that is not in an installed package.

    If the program is itself installed, it is the innermost outside torch, aioflow and Python's own.
    """
    frame, in_library = innermost, None
    while frame is not None:
        kind = _kind(frame.f_code.co_filename)
        if kind == _USER:
            return frame
        if kind == _LIBRARY and in_library is None:
            in_library = frame
        frame = frame.f_back
    return in_library


@functools.lru_cache(4096)
def _kind(filename: str) -> int:
    if is_our_file(filename) or filename.startswith(("<frozen ", "<eval_with_key")):
        return _PLUMBING
    if "aioflow_cli" in filename or os.path.basename(filename) == "aioflow":  # our command
        return _PLUMBING
    for folder in _INSTALLED:
        if folder in filename:
            return _PLUMBING if folder[:-1] + _TORCH in filename else _LIBRARY
    return _PLUMBING if filename.startswith(_STANDARD_LIBRARY) else _USER
