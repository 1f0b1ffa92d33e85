"""The connection to a client whose request is slow, and so is served on a thread of its own."""

from __future__ import annotations

import contextlib
import select
import socket

CLIENT_TIMEOUT = 5.0  # seconds after which a client that neither sends nor reads is dropped
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a client that has left must not kill the job


class Refused(Exception):
    """The request was not carried out, for the reason given."""


class Peer:
    """Belongs to the request's thread, but any thread may `interrupt`."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, data: bytes) -> None:
        self.connection.settimeout(CLIENT_TIMEOUT)
        try:
            self.connection.sendall(data, NO_SIGPIPE)
        except OSError:
            self.connection.close()  # so that no further send waits for the timeout
            raise

    def is_connected(self) -> bool:
        return self.connection.fileno() >= 0 and not self._poll(select.POLLHUP, 0)

    def wait(self, seconds: float) -> None:
        """Sleep, but only until the client hangs up or shuts down its sending side."""
        self._poll(select.POLLIN, seconds)

    def interrupt(self) -> None:
        """End `wait`. The reply can still be sent."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RD)

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self.connection, events)
        return bool(poller.poll(seconds * 1000))
