"""A trace that another process asked for. It is sent back: this process writes no file."""

from __future__ import annotations

from time import monotonic

from aioflow.monitor import protocol
from aioflow.monitor.server.peer import Peer


def record(seconds: float, peer: Peer) -> None:
    """Stops early if the client asks, by shutting down its sending side, or has gone."""
    from aioflow.monitor.trace import capture, chrome  # most processes are never traced

    interval = capture.Capture()
    interval.start()
    try:
        peer.send(protocol.encode({"recording": True}))
        peer.wait(seconds)
    finally:
        ended, recording = monotonic(), interval.stop()
    summary = {
        "seconds": ended - recording.began,
        "spans": len(recording.spans),
        "truncated": recording.truncated,
    }
    peer.send(protocol.encode(summary))
    chrome.write(recording, peer.send)
