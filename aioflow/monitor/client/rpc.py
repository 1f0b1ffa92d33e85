"""Asks sessions through their sockets, all at once, so that a silent one delays no other."""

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
from aioflow.monitor.socket_dir import Folder, folder_path

PATIENCE = 1.5  # seconds of silence after which a session counts as unresponsive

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
                f"process {pid} has no aioflow session in {folder_path()}: it has not used aioflow "
                "yet, or has AIOFLOW_INSPECT=0, another AIOFLOW_RUNTIME_DIR or another user"
            )


def folder_problem() -> str | None:
    """Why sessions cannot listen in the folder, if that is so."""
    path = folder_path()
    try:
        with Folder(path):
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


def listed_pids() -> list[int]:
    """The processes that have a socket. Some may have died; asking them tells."""
    try:
        with Folder(folder_path()) as folder:
            return folder.pids()
    except OSError:
        return []


def snapshot_request(topics: Iterable[str] = (), *, stacks: bool = False, limit: int = 0) -> Record:
    return {"ask": "snapshot", "topics": list(topics), "stacks": stacks, "limit": limit}


def ask(pids: Collection[int], request: Record, patience: float = PATIENCE) -> dict[int, Reply]:
    """The replies by pid. Sessions that have ended are left out."""
    line = protocol.encode({"protocol": protocol.VERSION, **request})
    replies: dict[int, Reply] = {}
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(Folder(folder_path()))
        except OSError:
            return {}
        selector = stack.enter_context(selectors.DefaultSelector())
        for pid in pids:
            age = 0.0
            try:
                age = max(time.time() - folder.status(pid).st_mtime, 0)
                if connection := folder.connect(pid):
                    _send(stack.enter_context(connection), pid, line)
                    selector.register(connection, selectors.EVENT_READ, (pid, bytearray()))
                    replies[pid] = Reply(None, _SILENT, age)
            except BlockingIOError:
                replies[pid] = Reply(None, _STOPPED if _is_stopped(pid) else _SILENT, age)
            except (FileNotFoundError, ConnectionError):
                continue
            except OSError as error:
                replies[pid] = Reply(None, error.strerror or str(error), age)
        for pid, received in _collect(selector, patience).items():
            if received.endswith(b"\n"):
                replies[pid] = _decode(received)._replace(age=replies[pid].age)
            elif _has_ended(folder, pid):
                del replies[pid]
            else:
                replies[pid] = Reply(None, "it hung up without an answer", replies[pid].age)
    return replies


def _send(connection: socket.socket, pid: int, line: bytes) -> None:
    if not protocol.peer_is_this_user(connection):
        raise PermissionError("its socket belongs to another user")
    if _is_stopped(pid):
        raise BlockingIOError
    connection.sendall(line)


def _is_stopped(pid: int) -> bool:
    # Every thread: a tracer such as strace stops one at a time, for a moment.
    main = procfs.process(pid)
    if main is None or main.state != "stopped":
        return False
    return all(thread.state == "stopped" for thread in procfs.threads(pid).values())


def _collect(selector: selectors.BaseSelector, patience: float) -> dict[int, bytes]:
    """What was received from those that finished a line or hung up in time."""
    deadline = time.monotonic() + patience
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


def _has_ended(folder: Folder, pid: int) -> bool:
    with contextlib.suppress(OSError):
        connection = folder.connect(pid)
        if connection is None:
            return True
        connection.close()
    return False


def _decode(line: bytes) -> Reply:
    try:
        answer = json.loads(line)
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict) or answer.get("protocol") != protocol.VERSION:
        return Reply(None, "its answer was not understood; it may run another version of aioflow")
    return Reply(None, str(answer["error"])) if "error" in answer else Reply(answer)
