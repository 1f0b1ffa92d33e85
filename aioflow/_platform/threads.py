"""Starting a thread where `Thread.start` alone would go wrong: under Ctrl-C, and during exit."""

from __future__ import annotations

import _thread
import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from aioflow._platform.interpreter import never_free

Result = TypeVar("Result")
Main = Callable[[threading.Thread | None], None]

# A finalizer may have interrupted `threading` itself, whose lock the starter then waits for.
_STARTER_TIMEOUT = 1.0
_REFUSED = -1


def start_daemon(main: Main, name: str, refused: Callable[[BaseException], None]) -> None:
    """Run `main` on a new thread, which it is given if it can be joined; or else call `refused`."""
    attempted = threading.Lock()
    attempted.acquire()

    def on_refusal(refusal: BaseException) -> None:
        too_late = "interpreter shutdown" in str(refusal) and not sys.is_finalizing()
        if not (too_late and _start_during_exit(main)):
            refused(refusal)

    def start() -> None:
        try:
            threading.Thread(
                target=lambda: main(threading.current_thread()), name=name, daemon=True
            ).start()
        except (RuntimeError, MemoryError) as refusal:
            on_refusal(refusal)
        attempted.release()

    if threading.get_ident() != threading.main_thread().ident:
        start()
        return
    # Signals are handled on the main thread, and Ctrl-C in `Thread.start` can strand the new one.
    try:
        _thread.start_new_thread(start, ())
    except (RuntimeError, MemoryError) as refusal:
        on_refusal(refusal)
    else:
        attempted.acquire(timeout=_STARTER_TIMEOUT)


class HelperThread(Generic[Result]):
    """Runs `action` on a thread that ends with it, or here if none can be started."""

    def __init__(self, action: Callable[[], Result], name: str) -> None:
        self.outcome: Future[Result] = Future()
        self._action = action
        self._thread: threading.Thread | None = None
        start_daemon(self._main, name, refused=lambda _: self._main(None))

    def result(self) -> Result:
        """Block until the thread has gone too."""
        self.outcome.exception()
        if self._thread is not None:
            self._thread.join()
        return self.outcome.result()

    def _main(self, thread: threading.Thread | None) -> None:
        self._thread = thread
        try:
            self.outcome.set_result(self._action())
        except BaseException as error:
            self.outcome.set_exception(error)


_late_mains: deque[Main] = deque()
_run_late_main = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: _late_mains.popleft()(None))


def _start_during_exit(main: Main) -> bool:
    """Python 3.12.0 to 3.12.2 refuse threads as soon as the main one ends; their C API does not."""
    start = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
        ("PyThread_start_new_thread", ctypes.pythonapi)
    )
    never_free(_run_late_main)  # the thread may outlast modules
    _late_mains.append(main)
    if start(_run_late_main, None) != _REFUSED:
        return True
    _late_mains.remove(main)
    return False
