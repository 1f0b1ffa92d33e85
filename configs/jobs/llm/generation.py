"""Continuous batching: each step reads a piece of the new prompts and extends the other replies."""

from collections.abc import Callable

import numpy as np
from model_folder import Tokenizer

import aioflow as af
from aioflow.serving import Reader, Request
from llm.kv_cache import KVCache
from llm.llama import Llama
from llm.protocol import ChatRequest, Delta
from llm.sampling import Sampler
from llm.text import Detokenizer, StopStrings

Generate = Callable[["Reply"], Reader[Delta]]


class Reply:
    """One request's progress. Once it is handed to `generate`, only the steps touch it."""

    def __init__(self, prompt: list[int], limit: int, options: ChatRequest, tokenizer: Tokenizer):
        self.unread = prompt  # what the model must read before it can go on
        self.prompt_tokens, self.tokens, self.limit = len(prompt), 0, limit
        self.options = options
        self.sampler = Sampler(options)
        self.detokenizer = Detokenizer(tokenizer)
        self.stops = StopStrings(options.stop)

    def extend(self, logits: np.ndarray, end_tokens: list[int]) -> Delta:
        token = self.sampler.choose(logits)
        self.unread = [token]
        self.tokens += 1
        ended = token in end_tokens
        last = ended or self.tokens == self.limit
        text = self.stops.add(self.detokenizer.add([] if ended else [token], last), last)
        reason = "stop" if ended or self.stops.found else "length" if last else None
        return Delta(text, reason, self.prompt_tokens, self.tokens)


def make_generate(model: Llama, max_size: int, max_queue: int, prefill: int) -> Generate:
    cache = KVCache(model.config)

    def release(request: Request[Reply]) -> None:
        cache.release(request.slot)

    @af.streaming(name="chat", max_size=max_size, max_queue=max_queue, on_leave=release)
    def generate(active: list[Request[Reply]]) -> None:
        active = sorted(active, key=lambda request: request.slot)
        pieces = take_pieces({request.slot: request.item for request in active}, prefill)
        logits = model(pieces, cache).numpy()  # blocks a stream's thread, not the loop
        for request, row in zip(active, logits, strict=True):
            if request.item.unread:
                continue
            try:
                delta = request.item.extend(row, model.config.eos_token_id)
            except FloatingPointError as error:
                request.fail(error)
                continue
            request.emit(delta)
            if delta.finish_reason:
                request.finish()

    return generate


def take_pieces(replies: dict[int, Reply], budget: int) -> dict[int, list[int]]:
    """The tokens for one step, by slot: one each, and `budget` more shared among the prompts.

    The shares are even, but what a short prompt leaves goes to the longer ones.
    """
    pieces = {}
    for slot, reply in sorted(replies.items(), key=lambda entry: len(entry[1].unread)):
        count = min(len(reply.unread), 1 + budget // (len(replies) - len(pieces)))
        pieces[slot], reply.unread = reply.unread[:count], reply.unread[count:]
        budget -= count - 1
    return pieces
