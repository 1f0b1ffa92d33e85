"""`aioflow trace`: has a running process record a timeline, and saves what it sends back."""

import contextlib
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from aioflow.monitor import protocol
from aioflow.monitor.client import reports, rpc
from aioflow.monitor.protocol import Record
from aioflow.monitor.socket_dir import SocketDir, socket_dir_path

_SILENCE_TIMEOUT = 30.0  # generous, as a busy process formats its trace slowly


class TraceFailed(Exception):
    """No trace was saved, for the reason given."""


def choose_session(pid: int | None) -> Record:
    """The summary of the session of `pid`, or of the only one. It has just answered."""
    replies = rpc.ask(rpc.listed_pids(pid), rpc.snapshot_request())
    sessions = [reports.summary(each, replies[each]) for each in sorted(replies)]
    if not sessions:
        raise (
            TraceFailed("no aioflow session is running") if pid is None else rpc.NoSuchSession(pid)
        )
    if len(sessions) > 1:
        raise rpc.SeveralSessions({each["pid"]: each["name"] for each in sessions}, "--pid")
    (session,) = sessions
    if session["problem"]:
        raise TraceFailed(f"cannot trace process {session['pid']}: {session['problem']}")
    return session


def record(pid: int, seconds: float, path: str, on_start: Callable[[], None]) -> Record:
    """Returns `seconds`, `spans`, `truncated` and `interrupted`.

    Ctrl-C ends the recording early, and it is still saved. If this raises, as after a second
    Ctrl-C, a file that was at `path` is unchanged.
    """
    with _output(path) as spool:
        try:
            return _download(pid, seconds, spool, on_start)
        except (EOFError, ConnectionError):
            problem = "it ended or hung up before it had sent the trace"
        except (TimeoutError, BlockingIOError):
            problem = "it stopped answering"
        raise TraceFailed(f"cannot trace process {pid}: {problem}")


def _download(pid: int, seconds: float, out: IO[bytes], on_start: Callable[[], None]) -> Record:
    with SocketDir(socket_dir_path()) as directory:
        connection = directory.connect(pid)
    if connection is None:
        raise EOFError
    with connection, connection.makefile("rb") as incoming:
        connection.settimeout(_SILENCE_TIMEOUT)
        rpc.send(connection, pid, protocol.encode({"ask": "trace", "seconds": float(seconds)}))
        _read_reply(pid, incoming)
        interrupted = False
        try:
            on_start()
            connection.settimeout(seconds + _SILENCE_TIMEOUT)
            incoming.peek(1)
        except KeyboardInterrupt:
            interrupted = True
            connection.shutdown(socket.SHUT_WR)
        connection.settimeout(_SILENCE_TIMEOUT)
        summary = _read_reply(pid, incoming)
        shutil.copyfileobj(incoming, out)
    out.seek(max(out.tell() - len(protocol.TRACE_END), 0))
    if out.read() != protocol.TRACE_END:
        raise EOFError
    return summary | {"interrupted": interrupted}


def _read_reply(pid: int, incoming: IO[bytes]) -> Record:
    if not (line := incoming.readline()).endswith(b"\n"):
        raise EOFError
    answer, problem, _ = rpc.decode(line)
    if answer is None:
        if str(problem).startswith("bad request"):
            problem = "it runs an older aioflow, which cannot be traced from outside"
        raise TraceFailed(f"cannot trace process {pid}: {problem}")
    return answer


@contextlib.contextmanager
def _output(path: str) -> Iterator[IO[bytes]]:
    """A temporary file, copied to `path` if the block succeeds. A bad path fails before it."""
    is_new = not os.path.lexists(path)
    try:
        with open(path, "ab") as file, tempfile.TemporaryFile() as spool:
            yield spool
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.truncate(0)
            spool.seek(0)
            shutil.copyfileobj(spool, file)
    except BaseException as error:
        if is_new:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if isinstance(error, OSError):
            raise TraceFailed(f"cannot write {path}: {error.strerror or error}") from None
        raise
