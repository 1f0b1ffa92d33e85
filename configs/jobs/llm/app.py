"""The chat server's HTTP routes."""

import asyncio
import logging
import time

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import aioflow as af
from aioflow.metrics import Collector
from aioflow.serving import ClientDisconnected, Reader, while_connected
from llm.generation import Generate, Reply
from llm.prompts import BadConversation, ChatTemplate
from llm.protocol import ApiError, Completion, Delta, event, parse_request

BYTES_PER_TOKEN = 64  # of a body; far more than any text takes, even in JSON's escapes
SPARE_BYTES = 1 << 16
EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class ChatApi:
    def __init__(self, name: str, template: ChatTemplate, generate: Generate, context: int) -> None:
        self.name, self.template, self.generate, self.context = name, template, generate, context
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "user"}
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(Collector())

    def app(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self.complete, methods=["POST"]),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.show_model),
            Route("/metrics", self.metrics),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: refuse})

    async def complete(self, request: Request) -> ASGIApp:
        try:
            return await while_connected(request, self.answer(await self.read_body(request)))
        except (ClientDisconnect, ClientDisconnected):  # during its body, or after
            return Response(status_code=499)  # nobody reads it
        except (Exception, asyncio.CancelledError) as error:
            return await refuse(request, error)

    async def read_body(self, request: Request) -> bytes:
        body, longest = bytearray(), SPARE_BYTES + BYTES_PER_TOKEN * self.context
        async for chunk in request.stream():
            body += chunk
            if len(body) > longest:
                raise too_long(f"the body is longer than {longest} bytes")
        return bytes(body)

    async def answer(self, body: bytes) -> ASGIApp:
        reply = await asyncio.to_thread(self.prepare, body)
        completion = Completion(self.name, reply.options)
        deltas = await self.generate(reply)  # until it has a slot, since it may yet be refused
        if reply.options.stream:
            return EventStream(completion, deltas)
        return JSONResponse(completion.whole([delta async for delta in deltas]))

    def prepare(self, body: bytes) -> Reply:
        """Checked here, a bad request costs the batch nothing."""
        options = parse_request(body)
        try:
            prompt = self.template.encode([message.plain() for message in options.messages])
        except BadConversation as error:
            raise ApiError(400, str(error), "messages") from None
        room = self.context - len(prompt)
        if room < (wanted := options.max_tokens or 1):
            raise too_long(
                f"the maximum context length is {self.context} tokens, but the messages take "
                f"{len(prompt)} and the reply {wanted}"
            )
        return Reply(prompt, options.max_tokens or room, options, self.template.tokenizer)

    async def list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self.card]})

    async def show_model(self, request: Request) -> Response:
        if request.path_params["name"] != self.name:
            raise HTTPException(404, f"the only model here is {self.name}")
        return JSONResponse(self.card)

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


class EventStream:
    """A response that sends a reply as it is written. However it ends, the slot is freed."""

    def __init__(self, completion: Completion, deltas: Reader[Delta]) -> None:
        self.completion, self.deltas = completion, deltas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def relay() -> None:
            await write(self.completion.first_event())
            async for delta in self.deltas:
                await write(self.completion.events(delta))

        try:
            async with self.deltas:
                await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
                await while_connected(receive, relay())
        except ClientDisconnected:
            pass
        except (Exception, asyncio.CancelledError) as error:  # too late for a status
            await write(event(explain(error).body), more=False)
        else:
            await write("data: [DONE]\n\n", more=False)


async def refuse(request: Request, error: BaseException) -> Response:
    problem = explain(error)
    headers = {"Retry-After": "1"} if problem.status == 503 else getattr(error, "headers", None)
    return JSONResponse(problem.body, problem.status, headers)


def explain(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case af.Overloaded() | af.InstructionCancelled():  # the second, after a reset
            return ApiError(503, str(error), code="overloaded")
        case asyncio.CancelledError():  # uvicorn's way to say that it can wait no longer
            return ApiError(503, "the server is stopping")
    logging.getLogger("chat").error("a request failed", exc_info=error)
    return ApiError(500, f"{type(error).__name__}: {error}")


def too_long(message: str) -> ApiError:
    return ApiError(400, message, "messages", "context_length_exceeded")
