"""The control socket and its one thread, which sleeps in `poll` until somebody calls."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
from functools import partial

from aioflow._platform import name_this_thread, start_daemon
from aioflow.monitor import protocol
from aioflow.monitor.server import handlers
from aioflow.monitor.socket_dir import Folder, folder_path

_MOST_CALLERS = 16
_CALLER_PATIENCE = 5.0
_ACCEPT_PAUSE = 0.25
_JOIN_PATIENCE = 1.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a caller that has left must not kill the job


class _Caller:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.deadline = time.monotonic() + _CALLER_PATIENCE
        self.request = b""
        self.unsent: memoryview | None = None


class ControlSocket:
    """After `open`, its thread owns the sockets."""

    def __init__(self) -> None:
        self._path = folder_path()
        self._listener = socket.socket(socket.AF_UNIX)
        self._inode = 0
        self._callers: dict[int, _Caller] = {}  # by descriptor, oldest first
        self._handed_over: set[socket.socket] = set()  # each belongs to a slow request's thread
        self._closing = False
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        try:
            self._listener.setblocking(False)
            with Folder(self._path, create=True) as folder:
                folder.listen(self._listener)
                self._inode = folder.status(os.getpid()).st_ino
        except BaseException as error:
            self._abandon(error)
            raise
        start_daemon(self._main, "aioflow-control", self._abandon)

    def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError), Folder(self._path) as folder:
            folder.remove(os.getpid(), self._inode)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        if self._thread is not None and self._thread.ident != threading.get_ident():
            self._thread.join(_JOIN_PATIENCE)

    def close_descriptors(self) -> None:
        """All that a forked child may do: a shutdown or an unlink would end the parent's socket."""
        callers = [caller.connection for caller in self._callers.values()]
        for each in (self._listener, *callers, *self._handed_over.copy()):
            with contextlib.suppress(OSError):
                each.close()

    def _abandon(self, cause: BaseException) -> None:
        self.close()
        self.close_descriptors()

    def _main(self, thread: threading.Thread | None) -> None:
        self._thread = thread
        name_this_thread("af-control")
        with contextlib.suppress(OSError), Folder(self._path) as folder:
            folder.remove_dead()
        try:
            while not self._closing:
                self._serve_ready()
        finally:
            self.close_descriptors()

    def _serve_ready(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        for descriptor, caller in self._callers.items():
            poller.register(descriptor, select.POLLIN if caller.unsent is None else select.POLLOUT)
        oldest = next(iter(self._callers.values()), None)
        wait = None if oldest is None else max(oldest.deadline - time.monotonic(), 0) * 1000
        for descriptor, events in poller.poll(wait):
            if descriptor in self._callers:
                self._advance(self._callers[descriptor])
            elif descriptor == self._listener.fileno() and not self._closing:
                self._accept(events)
        for caller in list(self._callers.values()):
            if len(self._callers) > _MOST_CALLERS or caller.deadline <= time.monotonic():
                self._hang_up(caller)

    def _accept(self, events: int) -> None:
        if events & select.POLLNVAL:  # the job has closed every descriptor, as daemons do
            self._listener.detach()
            self._closing = True
            return
        try:
            connection = self._listener.accept()[0]
        except (
            OSError,
            MemoryError,
        ):  # out of descriptors: the caller stays queued, so do not spin
            time.sleep(_ACCEPT_PAUSE)
            return
        caller = self._callers[connection.fileno()] = _Caller(connection)
        connection.setblocking(False)
        if protocol.peer_is_this_user(connection):
            self._advance(caller)
        else:
            self._hang_up(caller)

    def _advance(self, caller: _Caller) -> None:
        try:
            if caller.unsent is None:
                self._receive(caller)
            if caller.unsent is not None:
                sent = caller.connection.send(caller.unsent, _NO_SIGPIPE)
                caller.unsent = caller.unsent[sent:]
                if not caller.unsent:
                    self._hang_up(caller)
        except BlockingIOError:
            pass
        except (OSError, EOFError, MemoryError):
            self._hang_up(caller)

    def _receive(self, caller: _Caller) -> None:
        received = caller.connection.recv(protocol.LONGEST_REQUEST + 1 - len(caller.request))
        if not received:
            raise EOFError
        caller.request += received
        if b"\n" not in received and len(caller.request) <= protocol.LONGEST_REQUEST:
            return
        reply = handlers.answer(caller.request)
        if isinstance(reply, bytes):
            caller.unsent = memoryview(reply)
        else:
            self._hand_over(caller, reply)

    def _hand_over(self, caller: _Caller, work: handlers.SlowAnswer) -> None:
        """A reset may take long, and other callers must not find the session silent meanwhile."""
        connection = caller.connection
        descriptor = connection.fileno()

        def respond() -> None:
            name_this_thread("af-reset")
            with contextlib.suppress(OSError), connection:
                reply = work(partial(_is_connected, connection))
                connection.settimeout(_CALLER_PATIENCE)
                connection.sendall(reply, _NO_SIGPIPE)
            self._handed_over.discard(connection)

        self._handed_over.add(connection)
        try:
            threading.Thread(target=respond, name="aioflow-reset", daemon=True).start()
        except RuntimeError as refusal:
            self._handed_over.discard(connection)
            caller.unsent = memoryview(handlers.refuse(f"no thread could start for it: {refusal}"))
        else:
            del self._callers[descriptor]

    def _hang_up(self, caller: _Caller) -> None:
        descriptor = caller.connection.fileno()
        with contextlib.suppress(OSError):
            caller.connection.close()
        self._callers.pop(descriptor, None)


def _is_connected(connection: socket.socket) -> bool:
    if connection.fileno() < 0:
        return False
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return not poller.poll(0)
