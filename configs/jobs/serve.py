"""Classifies handwritten digits over HTTP. Requests that come together share one batch."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import digit_model
import numpy as np
from digit_model import DARKEST, PIXELS

import aioflow as af
from aioflow.serving import ClientDisconnected, while_connected

try:
    import http_server
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route
except ModuleNotFoundError as missing:
    sys.exit(f"the server needs {missing.name}: install the `examples` extra")

LONGEST_BODY = 1 << 16
SEVEN = ".######. .....##. ....##.. ..#####. ...##... ...##... ..##.... ..##...."
EXAMPLE = [[DARKEST * (mark == "#") for mark in row] for row in SEVEN.split()]

Answer = dict[str, float]


async def main(
    port: int = 8000,
    model: Path | None = None,
    epochs: int = 20,
    max_size: int = 64,
    max_wait: float = 0.002,
    max_queue: int = 1024,
) -> None:
    if min(epochs, max_size, max_queue) < 1 or not max_wait >= 0:
        sys.exit("epochs, max_size and max_queue must be positive, and max_wait not negative")
    with http_server.listen(port) as listener:
        perceptron = await digit_model.obtain(model, epochs)

        @af.batched(max_size=max_size, max_wait=max_wait, max_queue=max_queue)
        def classify(images: list[np.ndarray]) -> list[Answer]:
            _, log_probabilities = perceptron.forward(af.asarray(np.stack(images)))
            rows = af.exp(log_probabilities).numpy()  # blocks a stream's thread, not the loop
            return [{"digit": int(row.argmax()), "probability": float(row.max())} for row in rows]

        await http_server.serve(make_app(classify), listener)


def make_app(classify: Callable[[np.ndarray], Awaitable[Answer]]) -> Starlette:
    async def predict(request: Request) -> Response:
        try:
            image = parse_image(await read_body(request))
            return JSONResponse(await while_connected(request, classify(image)))
        except (af.Overloaded, af.InstructionCancelled) as refusal:  # the second, after a reset
            raise HTTPException(503, str(refusal), {"Retry-After": "1"}) from None
        except asyncio.CancelledError:  # uvicorn's way to say that it can wait no longer
            raise HTTPException(503, "the server is stopping") from None
        except (ClientDisconnect, ClientDisconnected):  # during its body, or after
            return Response(status_code=499)  # nobody reads it

    async def example(request: Request) -> Response:
        return JSONResponse({"pixels": EXAMPLE})

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def refuse(request: Request, error: Any) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/example", example),
        Route("/health", health),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: refuse})


async def read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LONGEST_BODY:
            raise HTTPException(400, f"the body is longer than {LONGEST_BODY} bytes")
    return body


def parse_image(body: bytes) -> np.ndarray:
    """Checked here, a bad request costs the batch nothing."""
    try:
        message = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    pixels = message.get("pixels") if isinstance(message, dict) else None
    if not isinstance(pixels, list):
        raise HTTPException(400, f'expected {{"pixels": [...]}}, with {PIXELS} numbers or 8 rows')
    if all(isinstance(row, list) and len(row) == 8 for row in pixels):
        pixels = [value for row in pixels for value in row]
    if len(pixels) != PIXELS:
        raise HTTPException(400, f"expected {PIXELS} pixels or 8 rows of 8, not {len(pixels)}")
    for index, value in enumerate(pixels):
        if type(value) not in (int, float) or not 0 <= value <= DARKEST:
            raise HTTPException(400, f"pixel {index} is not a number from 0 to {DARKEST}")
    return np.array(pixels, np.float32) / DARKEST
