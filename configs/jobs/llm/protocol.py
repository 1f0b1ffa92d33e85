"""The messages of OpenAI's chat completions protocol."""

import json
import time
import uuid
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

Json = dict[str, Any]


class Body(BaseModel, strict=True, allow_inf_nan=False):
    """Fields that are null take their defaults, and unknown ones are ignored."""

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        return {key: value for key, value in given.items() if value is not None}


class TextPart(Body):
    type: Literal["text"]
    text: str


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], BeforeValidator(as_parts)]

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class StreamOptions(Body):
    include_usage: bool = False


class PlainText(Body):
    type: Literal["text"]


StopString = Annotated[str, Field(min_length=1, max_length=256)]


class ChatRequest(Body):
    messages: list[Message] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    stop: Annotated[list[StopString], BeforeValidator(as_list)] = Field([], max_length=16)
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    # Not implemented. To ignore these would give a caller something other than it asked for.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    logit_bias: Json = Field({}, max_length=0)
    tools: list[Any] = Field([], max_length=0)
    functions: list[Any] = Field([], max_length=0)
    tool_choice: Literal["none", "auto"] = "none"
    response_format: PlainText | None = None


class Delta(NamedTuple):
    """What one token adds to a reply."""

    text: str
    finish_reason: str | None
    prompt_tokens: int
    completion_tokens: int  # so far

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


class Completion:
    """Writes the answer to one request, whole or as server-sent events."""

    def __init__(self, model: str, options: ChatRequest) -> None:
        self.header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self.header["model"] = model
        self.with_usage = options.stream_options and options.stream_options.include_usage

    def whole(self, deltas: list[Delta]) -> Json:
        message = {"role": "assistant", "content": "".join(each.text for each in deltas)}
        choices = one_choice(deltas[-1].finish_reason, message=message)
        usage = deltas[-1].usage()
        return self.header | {"object": "chat.completion", "choices": choices, "usage": usage}

    def first_event(self) -> str:
        return self.chunk(one_choice(None, delta={"role": "assistant", "content": ""}))

    def events(self, delta: Delta) -> str:
        events = self.chunk(one_choice(None, delta={"content": delta.text})) if delta.text else ""
        if delta.finish_reason:
            events += self.chunk(one_choice(delta.finish_reason, delta={}))
            if self.with_usage:
                events += self.chunk([], delta.usage())
        return events

    def chunk(self, choices: list[Json], usage: Json | None = None) -> str:
        body = self.header | {"object": "chat.completion.chunk", "choices": choices}
        return event(body | {"usage": usage} if self.with_usage else body)


def one_choice(finish_reason: str | None, **content: Json) -> list[Json]:
    return [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]


def event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        raise ApiError(400, describe(error), str(place[0]) if place else None) from None


def describe(error: ValidationError) -> str:
    """Its first problem, in one line."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "literal_error":
        message += f", not {problem['input']!r:.60}"
    elif problem.get("ctx", {}).get("max_length") == 0 or problem["type"] == "none_required":
        message = "not supported"
    return f"{place}: {message}" if place else message
