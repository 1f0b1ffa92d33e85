"""Ties the control socket to the session's life: open on first use, closed at exit."""

from __future__ import annotations

import contextlib
import socket
import threading
from typing import TYPE_CHECKING

from aioflow.runtime import get_options, hooks, is_shutting_down

if TYPE_CHECKING:
    from aioflow.monitor.server.control_socket import ControlSocket

_lock = threading.RLock()  # guards _socket
_socket: ControlSocket | None = None


def install() -> None:
    if hasattr(socket, "SO_PEERCRED"):  # needed to check the client's user
        hooks.configured.append(_apply_option)
        hooks.closed.append(_close)
        hooks.forked.append(_after_fork)


def _apply_option() -> None:
    global _socket
    if not get_options().inspect:
        _close()
        return
    # A job that cannot be inspected still runs.
    with _lock, contextlib.suppress(OSError, ValueError, RuntimeError, MemoryError):
        if _socket is None and not is_shutting_down():
            from aioflow.monitor.server.control_socket import ControlSocket  # for a quick import

            _socket = ControlSocket()
            try:
                _socket.open()
            except BaseException:
                _close()
                raise


def _close() -> None:
    global _socket
    with _lock:
        closing, _socket = _socket, None
    if closing is not None:
        closing.close()


def _after_fork() -> None:
    global _lock, _socket
    if _socket is not None:
        _socket.close_descriptors()
    _lock, _socket = threading.RLock(), None
