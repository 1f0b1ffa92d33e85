"""What passes over a control socket: one line of JSON each way, between processes of one user."""

import json
import os
import socket
import struct
from typing import Any

Record = dict[str, Any]

VERSION = 1
LONGEST_REQUEST = 1024  # bytes
TOPICS = ("threads", "streams", "instructions", "memory")
MOST_LISTED = 10_000
LONGEST_RESET = 86_400.0  # seconds

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def encode(message: Record) -> bytes:
    return json.dumps(message).encode("ascii") + b"\n"


def peer_is_this_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    uid: int = _CREDENTIALS.unpack(credentials)[1]
    return uid == os.geteuid()
