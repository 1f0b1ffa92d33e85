"""Keeps a fork from splitting another thread's import.

Python locks each module while it is imported, and a forked child inherits those locks without the
threads that would release them. Parts of aioflow and NumPy load on first use, on any thread, so the
child would hang at its own first use. Only importlib's private table shows which locks are held.
"""

import sys
import threading
import time
from typing import Any

_TIMEOUT = 5.0  # the other thread may be waiting for the one that forks
_POLL_PERIOD = 0.002
_locks: dict[str, Any] = vars(sys.modules["_frozen_importlib"])["_module_locks"]


def wait_for_imports() -> None:
    """Before a fork: let other threads finish the imports that they have begun."""
    deadline = time.monotonic() + _TIMEOUT
    while _imported_by_others() and time.monotonic() < deadline:
        time.sleep(_POLL_PERIOD)


def forget_unfinished_imports() -> None:
    """In the child: have an import that was split all the same start again when it is needed."""
    for name in _imported_by_others():
        _locks.pop(name, None)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]


def _imported_by_others() -> list[str]:
    ours = (None, threading.get_ident())
    return [
        name for name, lock in _locks.copy().items() if getattr(lock(), "owner", None) not in ours
    ]
