"""Serves a chat model in the protocol of OpenAI's API. Replies in progress share each step."""

import sys
from typing import Literal

import aioflow as af

try:
    import http_server
    from llm.app import ChatApi
    from llm.generation import make_generate
    from llm.loading import BadModel, find_model, load_model
except ModuleNotFoundError as missing:
    sys.exit(f"the server needs {missing.name}: install the `examples` extra")


async def main(
    port: int = 8000,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: Literal["float32", "bfloat16"] = "float32",
    context: int = 8192,
    max_size: int = 8,
    max_queue: int = 64,
    prefill: int = 64,
) -> None:
    if min(context, max_size, max_queue, prefill) < 1:
        sys.exit("context, max_size, max_queue and prefill must be positive")
    with http_server.listen(port) as listener:
        try:
            template, llama = await load_model(find_model(model), getattr(af, dtype))
        except BadModel as error:
            sys.exit(str(error))
        generate = make_generate(llama, max_size, max_queue, prefill)
        context = min(context, llama.config.max_position_embeddings)
        await http_server.serve(ChatApi(model, template, generate, context).app(), listener)
