"""Sends a request to many sessions at once, so that an unresponsive one delays no other."""

import contextlib
import json
import os
import selectors
import socket
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from aioflow._platform import procfs
from aioflow.monitor import protocol
from aioflow.monitor.protocol import Record
from aioflow.monitor.socket_dir import SocketDir, socket_dir_path

REPLY_TIMEOUT = 1.5  # seconds of silence after which a session counts as unresponsive

_STOPPED = "the process is stopped"
_SILENT = "it did not answer; a thread may be holding the GIL"


class Reply(NamedTuple):
    answer: Record | None
    problem: str | None = None  # why there is no answer
    age: float = 0.0  # of the session, in seconds


class NoSuchSession(LookupError):
    def __init__(self, pid: int) -> None:
        if procfs.process(pid) is None:
            super().__init__(f"there is no process {pid}; `aioflow inspect sessions` lists them")
        else:
            super().__init__(
                f"process {pid} has no aioflow session in {socket_dir_path()}: it has not used "
                "aioflow yet, or has AIOFLOW_INSPECT=0, another AIOFLOW_RUNTIME_DIR or another user"
            )


class SeveralSessions(LookupError):
    def __init__(self, names: dict[int, str], options: str) -> None:
        listed = ", ".join(f"{pid} ({name})" for pid, name in names.items())
        super().__init__(f"{len(names)} sessions are running; give {options}: {listed}")


def socket_dir_problem() -> str | None:
    """Why sessions cannot listen in the socket directory, if that is so."""
    path = socket_dir_path()
    try:
        with SocketDir(path):
            return None
    except FileNotFoundError:
        nearest = next(parent for parent in Path(path).parents if parent.exists())
        if os.access(nearest, os.W_OK):
            return None  # the first session makes it
        cause = f"{nearest} is not writable"
    except OSError as error:
        cause = error.strerror or str(error)
    return (
        f"sessions cannot be seen in {path}: {cause}; "
        "set AIOFLOW_RUNTIME_DIR to a folder of your own, here and for the job"
    )


def listed_pids(only: int | None = None) -> list[int]:
    """The processes that have a socket. Some may have died; asking them tells."""
    try:
        with SocketDir(socket_dir_path()) as directory:
            return [pid for pid in directory.pids() if only in (None, pid)]
    except OSError:
        return []


def snapshot_request(topics: Iterable[str] = (), *, stacks: bool = False, limit: int = 0) -> Record:
    return {"ask": "snapshot", "topics": list(topics), "stacks": stacks, "limit": limit}


def ask(pids: Collection[int], request: Record, timeout: float = REPLY_TIMEOUT) -> dict[int, Reply]:
    """The replies by pid. Sessions that have ended are left out."""
    line = protocol.encode(request)
    replies: dict[int, Reply] = {}
    with contextlib.ExitStack() as stack:
        try:
            directory = stack.enter_context(SocketDir(socket_dir_path()))
        except OSError:
            return {}
        selector = stack.enter_context(selectors.DefaultSelector())
        for pid in pids:
            age = 0.0
            try:
                age = max(time.time() - directory.status(pid).st_mtime, 0)
                if connection := directory.connect(pid):
                    send(stack.enter_context(connection), pid, line)
                    selector.register(connection, selectors.EVENT_READ, (pid, bytearray()))
                    replies[pid] = Reply(None, _SILENT, age)
            except BlockingIOError:
                replies[pid] = Reply(None, _STOPPED if _is_stopped(pid) else _SILENT, age)
            except (FileNotFoundError, ConnectionError):
                continue
            except OSError as error:
                replies[pid] = Reply(None, error.strerror or str(error), age)
        for pid, received in _collect(selector, timeout).items():
            if received.endswith(b"\n"):
                replies[pid] = decode(received)._replace(age=replies[pid].age)
            elif _has_ended(directory, pid):
                del replies[pid]
            else:
                replies[pid] = Reply(None, "it hung up without an answer", replies[pid].age)
    return replies


def send(connection: socket.socket, pid: int, line: bytes) -> None:
    if not protocol.peer_is_this_user(connection):
        raise PermissionError("its socket belongs to another user")
    if _is_stopped(pid):  # it would act on the request much later
        raise BlockingIOError
    connection.sendall(line)


def _is_stopped(pid: int) -> bool:
    # Every thread: a tracer such as strace stops one at a time, for a moment.
    main = procfs.process(pid)
    if main is None or main.state != "stopped":
        return False
    return all(thread.state == "stopped" for thread in procfs.threads(pid).values())


def _collect(selector: selectors.BaseSelector, timeout: float) -> dict[int, bytes]:
    """What was received from those that finished a line or hung up in time."""
    deadline = time.monotonic() + timeout
    finished = {}
    while selector.get_map() and (left := deadline - time.monotonic()) > 0:
        for key, _ in selector.select(left):
            pid, received = key.data
            assert isinstance(key.fileobj, socket.socket)
            try:
                chunk = key.fileobj.recv(1 << 20)
            except OSError:
                chunk = b""
            received += chunk
            if not chunk or chunk.endswith(b"\n"):
                selector.unregister(key.fileobj)
                finished[pid] = bytes(received)
    return finished


def _has_ended(directory: SocketDir, pid: int) -> bool:
    with contextlib.suppress(OSError):
        connection = directory.connect(pid)
        if connection is None:
            return True
        connection.close()
    return False


def decode(line: bytes) -> Reply:
    try:
        answer = json.loads(line)
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict) or answer.get("protocol") != protocol.VERSION:
        return Reply(None, "its answer was not understood; it may run another version of aioflow")
    return Reply(None, str(answer["error"])) if "error" in answer else Reply(answer)
