"""The control socket and its one thread, which sleeps in `poll` until a client connects."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time

from aioflow._platform import name_this_thread, start_daemon
from aioflow.monitor import protocol
from aioflow.monitor.server import handlers
from aioflow.monitor.server.peer import CLIENT_TIMEOUT, NO_SIGPIPE, Peer
from aioflow.monitor.socket_dir import SocketDir, socket_dir_path

_MAX_CLIENTS = 16
_MAX_TRACES = 4  # at once; each takes up to 40 MB while it is sent
_ACCEPT_PAUSE = 0.25
_JOIN_TIMEOUT = 1.0


class _Client:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.deadline = time.monotonic() + CLIENT_TIMEOUT
        self.request = b""
        self.unsent: memoryview | None = None


class ControlSocket:
    """After `open`, its thread owns the sockets."""

    def __init__(self) -> None:
        self._path = socket_dir_path()
        self._listener = socket.socket(socket.AF_UNIX)
        self._inode = 0
        self._clients: dict[int, _Client] = {}  # by descriptor, oldest first
        # Slow requests. Each thread removes its own entry, so others read a copy.
        self._handed_over: dict[Peer, threading.Thread] = {}
        self._closing = False
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        try:
            self._listener.setblocking(False)
            with SocketDir(self._path, create=True) as directory:
                directory.listen(self._listener)
                self._inode = directory.status(os.getpid()).st_ino
        except BaseException as error:
            self._abandon(error)
            raise
        start_daemon(self._main, "aioflow-control", self._abandon)

    def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError), SocketDir(self._path) as directory:
            directory.remove(os.getpid(), self._inode)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        if self._thread is not None and self._thread.ident != threading.get_ident():
            self._thread.join(_JOIN_TIMEOUT)
        traces, deadline = self._traces(), time.monotonic() + CLIENT_TIMEOUT
        for peer in traces:  # each ends early, and its client gets what has been recorded
            peer.interrupt()
        for thread in traces.values():
            if thread.is_alive():
                thread.join(deadline - time.monotonic())

    def close_descriptors(self) -> None:
        """All that a forked child may do: a shutdown or an unlink would end the parent's socket."""
        self._close_own_descriptors()
        for peer in self._handed_over.copy():
            with contextlib.suppress(OSError):
                peer.connection.close()

    def _close_own_descriptors(self) -> None:
        for each in (self._listener, *[client.connection for client in self._clients.values()]):
            with contextlib.suppress(OSError):
                each.close()

    def _traces(self) -> dict[Peer, threading.Thread]:
        threads = self._handed_over.copy()
        return {peer: each for peer, each in threads.items() if each.name == "aioflow-trace"}

    def _abandon(self, cause: BaseException) -> None:
        self.close()
        self.close_descriptors()

    def _main(self, thread: threading.Thread | None) -> None:
        self._thread = thread
        name_this_thread("af-control")
        with contextlib.suppress(OSError), SocketDir(self._path) as directory:
            directory.remove_dead()
        try:
            while not self._closing:
                self._serve_ready()
        finally:
            self._close_own_descriptors()

    def _serve_ready(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        for descriptor, client in self._clients.items():
            poller.register(descriptor, select.POLLIN if client.unsent is None else select.POLLOUT)
        oldest = next(iter(self._clients.values()), None)
        wait = None if oldest is None else max(oldest.deadline - time.monotonic(), 0) * 1000
        for descriptor, events in poller.poll(wait):
            if descriptor in self._clients:
                self._advance(self._clients[descriptor])
            elif descriptor == self._listener.fileno() and not self._closing:
                self._accept(events)
        for client in list(self._clients.values()):
            if len(self._clients) > _MAX_CLIENTS or client.deadline <= time.monotonic():
                self._hang_up(client)

    def _accept(self, events: int) -> None:
        if events & select.POLLNVAL:  # the job has closed every descriptor, as daemons do
            self._listener.detach()
            self._closing = True
            return
        try:
            connection = self._listener.accept()[0]
        except (OSError, MemoryError):
            time.sleep(_ACCEPT_PAUSE)  # out of descriptors: the client stays queued, so do not spin
            return
        client = self._clients[connection.fileno()] = _Client(connection)
        connection.setblocking(False)
        if protocol.peer_is_this_user(connection):
            self._advance(client)
        else:
            self._hang_up(client)

    def _advance(self, client: _Client) -> None:
        try:
            if client.unsent is None:
                self._receive(client)
            if client.unsent is not None:
                sent = client.connection.send(client.unsent, NO_SIGPIPE)
                client.unsent = client.unsent[sent:]
                if not client.unsent:
                    self._hang_up(client)
        except BlockingIOError:
            pass
        except (OSError, EOFError, MemoryError):
            self._hang_up(client)

    def _receive(self, client: _Client) -> None:
        received = client.connection.recv(protocol.MAX_REQUEST_BYTES + 1 - len(client.request))
        if not received:
            raise EOFError
        client.request += received
        if b"\n" not in received and len(client.request) <= protocol.MAX_REQUEST_BYTES:
            return
        reply = handlers.handle(client.request)
        if isinstance(reply, bytes):
            client.unsent = memoryview(reply)
        else:
            self._hand_over(client, reply)

    def _hand_over(self, client: _Client, request: handlers.SlowRequest) -> None:
        if request.kind == "trace" and len(self._traces()) >= _MAX_TRACES:
            client.unsent = memoryview(handlers.refuse(f"{_MAX_TRACES} traces are being recorded"))
            return
        peer, descriptor = Peer(client.connection), client.connection.fileno()

        def serve() -> None:
            name_this_thread(f"af-{request.kind}")
            with contextlib.suppress(OSError), peer.connection:
                request.serve(peer)
            del self._handed_over[peer]

        thread = threading.Thread(target=serve, name=f"aioflow-{request.kind}", daemon=True)
        self._handed_over[peer] = thread
        try:
            thread.start()
        except RuntimeError as refusal:
            del self._handed_over[peer]
            client.unsent = memoryview(handlers.refuse(f"no thread could start for it: {refusal}"))
        else:
            del self._clients[descriptor]

    def _hang_up(self, client: _Client) -> None:
        descriptor = client.connection.fileno()
        with contextlib.suppress(OSError):
            client.connection.close()
        self._clients.pop(descriptor, None)
