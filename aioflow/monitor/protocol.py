"""What passes over a control socket, between processes of one user.

A request is one line of JSON whose "ask" is "snapshot", "reset" or "trace". The reply is one line
of JSON, with "error" if the request was refused. For a trace, that line says that recording has
begun; a second line says that it has ended, and the bytes of the trace file follow.
"""

import json
import os
import socket
import struct
from typing import Any

Record = dict[str, Any]

VERSION = 1
MAX_REQUEST_BYTES = 1024
TOPICS = ("threads", "streams", "instructions", "memory", "ranks")
MAX_LISTED = 10_000
MAX_SECONDS = 86_400.0  # of a reset's timeout or a trace
TRACE_END = b"\n]}\n"  # the last bytes of a complete trace file

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def encode(message: Record) -> bytes:
    return json.dumps({"protocol": VERSION, **message}).encode("ascii") + b"\n"


def peer_is_this_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    uid: int = _CREDENTIALS.unpack(credentials)[1]
    return uid == os.geteuid()
