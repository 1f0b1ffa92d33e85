"""Runs a Starlette or FastAPI app inside a job: on localhost, and stopping as the job does."""

import asyncio
import contextlib
import socket
import sys
from typing import Any

import uvicorn
from starlette.types import ASGIApp

import aioflow as af


def listen(port: int) -> socket.socket:
    if not 0 <= port < 1 << 16:
        sys.exit(f"port must be from 0 to 65535, not {port}")
    # Named in full, as asyncio turns off Nagle's 40 ms delay only for such sockets.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("127.0.0.1", port))
        listener.listen()
    except OSError as error:
        listener.close()
        sys.exit(f"cannot listen on port {port}: {error.strerror}; --set args.port=0 takes any")
    return listener


async def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until cancelled, as by SIGTERM or Ctrl-C; then finish the requests in flight."""
    grace = 0.7 * af.session().options.shutdown_timeout  # the runner gives up at the whole
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=grace)
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    except asyncio.CancelledError:
        server.should_exit = True
        while not serving.done():
            await af.drain()  # so that no batch waits for more requests
            await asyncio.wait([serving], timeout=0.1)
        serving.result()
        raise


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return contextlib.nullcontext()  # `aioflow run` has them, and cancels the job

    async def startup(self, sockets: Any = None) -> None:
        await super().startup(sockets)
        host, port = sockets[0].getsockname()
        print(f"listening on http://{host}:{port}", flush=True)
