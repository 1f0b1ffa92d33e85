"""The one defence against Ctrl-C, and any other signal whose handler raises.

Python runs handlers on the main thread, between any two bytecodes. Compiled code has no bytecodes,
and other threads get no signals. Everything else that must not stop halfway goes through
`uninterrupted`, which puts the handlers off until it has ended. The program's handlers are in
place at all other times, so `asyncio.run` still finds the default one.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
from functools import partial
from itertools import compress
from typing import Any, Final

_signal: Final[Any] = importlib.import_module("_signal")  # `signal` wraps each value in an enum
_get_handler: Final[Any] = _signal.getsignal
_set_handler: Final[Any] = _signal.signal
_sigaction: Final[Any] = ctypes.PyDLL(None).sigaction
_thread_id: Final[Any] = threading.get_ident
_SIGNALS: Final = tuple(sorted(_signal.valid_signals()))
_SIGACTION_BYTES: Final = 256  # more than any system's struct


class _Deferral:
    """Owned by the main thread."""

    def __init__(self) -> None:
        self.main_thread: object = threading.main_thread().ident
        self.active = False
        self.handlers: dict[int, Any] = {}  # the program's own, while they are replaced
        self.actions: dict[int, Any] = {}
        self.arrived: list[Any] = []


_deferral: Final = _Deferral()


def uninterrupted(function: Any, *args: Any) -> Any:
    """`function(*args)`, which must be brief. A signal that arrives is handled after it."""
    if _deferral.active or _thread_id() != _deferral.main_thread:
        return function(*args)
    try:
        _deferral.active = True
        _replace_handlers()
        return function(*args)
    finally:
        try:
            _restore_handlers()
        finally:
            _deferral.active = False
            _handle_arrived()


def _replace_handlers() -> None:
    for number in compress(_SIGNALS, map(callable, map(_get_handler, _SIGNALS))):
        if (handler := _get_handler(number)) is not _put_off:
            # Setting a handler also drops SA_RESTART, and any C handler put over Python's.
            if number not in _deferral.actions:
                _deferral.actions[number] = ctypes.create_string_buffer(_SIGACTION_BYTES)
            _sigaction(number, None, _deferral.actions[number])
            _deferral.handlers[number] = handler
            _set_handler(number, _put_off)


def _restore_handlers() -> None:
    for number, handler in list(_deferral.handlers.items()):
        try:
            _set_handler(number, handler)
        finally:
            _sigaction(number, _deferral.actions[number], None)
        del _deferral.handlers[number]


def _put_off(number: int, frame: Any) -> None:
    call = partial(_deferral.handlers[number], number, frame)
    if _deferral.active:
        _deferral.arrived.append(call)
    else:  # another signal cut the restoring short; the next call finishes that
        call()


def _handle_arrived() -> None:
    if _deferral.arrived:
        try:
            _deferral.arrived.pop(0)()
        finally:
            _handle_arrived()


def _become_main_thread() -> None:
    _deferral.main_thread = _thread_id()
    _deferral.active = False


os.register_at_fork(after_in_child=_become_main_thread)
