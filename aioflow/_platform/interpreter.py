"""What CPython can do but has no public call for."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

# Unlike `get_running_loop`, it does not raise when there is none.
running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
# Hiding a thread's loop lets a plain function call `asyncio.run` there.
set_running_loop: Callable[[asyncio.AbstractEventLoop | None], None] = asyncio._set_running_loop


def when_freed(token: object, callback: Callable[[Any], object]) -> weakref.ref[Any]:
    """Call `callback` once `token` is really gone, if the reference returned is still held.

    The cycle collector runs finalizers and weak callbacks for objects that a finalizer may then
    bring back. It never does so for an object that it does not track, which `token` must be.
    """
    assert not gc.is_tracked(token)
    return weakref.ref(token, callback)


def lock_ownership_test(lock: Any) -> Callable[[], bool]:
    """Whether the calling thread holds this `RLock`, as a finalizer inside it does."""
    test: Callable[[], bool] = lock._is_owned
    return test


def reset_lock(lock: Any) -> None:
    """Free a lock whose holder will never run again: after a fork, or as the interpreter ends."""
    lock._at_fork_reinit()


def make_sequence(kind: type) -> None:
    """Let C code index `kind` as a sequence, as `reversed` and `bisect` do.

    A compiled class fills only the slots of a mapping. Assigning Python functions fills both, and
    the sequence's stay when the class's own methods are put back.
    """
    for name in ("__getitem__", "__setitem__"):
        own = vars(kind)[name]
        setattr(kind, name, lambda *_: None)
        setattr(kind, name, own)


def never_free(*objects: object) -> None:
    """Keep their destructors from running, even as the interpreter ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def reference_count(box: list[Any]) -> int:
    """How many references there are to the one item of `box`, besides the box's own."""
    return _count(box) - _count([object()])


def _count(box: list[Any]) -> int:
    return sys.getrefcount(box[0])


def frames_of_threads() -> dict[int, FrameType]:
    """The innermost frame of every thread, by its identifier."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # Python 3.11 may collect, and so run finalizers, with its list of threads locked
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def before_threads_are_joined(hook: Callable[[], None]) -> None:
    """An exit hook that runs while executors still work. `atexit` handlers run too late for that.

    Raises `RuntimeError` if exit has begun.
    """
    # Their hooks stop all executors, and hooks run last first: ours must be registered later.
    import concurrent.futures.process
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(hook)  # type: ignore[attr-defined]


def end_by_sigint() -> None:
    """After an uncaught Ctrl-C, Python notes that it must end by SIGINT. Any `exec` of text since,
    as for a dataclass that an instruction imports, wipes that note. This writes it again."""
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt", {})


def multiprocessing_child_failed() -> bool | None:
    """Whether an exception ended this child of `multiprocessing`; None in any other process."""
    module = sys.modules.get("multiprocessing.process")
    if module is None or module.parent_process() is None:
        return None
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not module.BaseProcess._bootstrap.__code__:
        frame = frame.f_back
    # That call catches the exception and keeps no record, but imports this only to print one.
    return None if frame is None else "traceback" in frame.f_locals
