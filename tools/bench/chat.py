"""The server of configs/chat.yaml beside the transformers library, and llama.cpp if it is here.

The servers are asked over HTTP by the `openai` client, while transformers is called in process.
"""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import llama_server
import numpy as np
import psutil
from harness import JOBS, ROOT, Figure, against, medians

import aioflow as af

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GAP = 0.2  # seconds between clients
_TOPICS = ["a lighthouse", "bread", "the moon", "rivers", "chess", "owls", "winter", "old trains"]
_CHATS = [[{"role": "user", "content": f"Write a long essay about {each}."}] for each in _TOPICS]
_LENGTHS = [64, 40, 56, 48, 64, 40, 56, 48]  # of the replies, none of which ends sooner
_CONTEXT = 100  # tokens before a decode step


def _reference(dtype: str = "float32") -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=getattr(torch, dtype))


def _loading() -> Any:
    sys.path.insert(0, str(JOBS))
    from llm import loading

    return loading


@contextlib.contextmanager
def _server(dtype: str = "float32") -> Iterator[tuple[str, int]]:
    """Its address and process id."""
    command = [sys.executable, "-m", "aioflow_cli", "run", ROOT / "configs/chat.yaml"]
    command += ["--set=args.port=0", f"--set=args.dtype={dtype}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.terminate()


def _clients(ask: Callable[[int], Any]) -> list[Any]:
    def arrive(index: int) -> Any:
        time.sleep(index * _GAP)
        return ask(index)

    with ThreadPoolExecutor(len(_CHATS)) as threads:
        return list(threads.map(arrive, range(len(_CHATS))))


def _over_http(address: str) -> Callable[[int], str]:
    import openai

    create = openai.OpenAI(base_url=f"{address}/v1", api_key="none").chat.completions.create

    def ask(index: int) -> str:
        settings = {"max_tokens": _LENGTHS[index], "temperature": 0, "stream": True}
        chunks = create(model=_MODEL, messages=_CHATS[index], **settings)
        choices = [chunk.choices[0] for chunk in chunks]
        assert choices[-1].finish_reason == "length"
        return "".join(choice.delta.content or "" for choice in choices)

    return ask


def chat_clients() -> Iterator[Figure]:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, padding_side="left")
    encode = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=True)
    model, paged, cores = _reference(), _reference(), torch.get_num_threads()

    @torch.inference_mode()
    def generate(indices: list[int]) -> list[str]:
        batch = encode([_CHATS[i] for i in indices], padding=True, return_tensors="pt")
        longest = max(_LENGTHS[i] for i in indices)
        rows = model.generate(**batch, max_new_tokens=longest, do_sample=False)[:, -longest:]
        return [tokenizer.decode(row[: _LENGTHS[i]]) for i, row in zip(indices, rows, strict=True)]

    def in_threads() -> list[str]:
        torch.set_num_threads(1)  # the clients' threads fill the cores already
        texts = _clients(lambda index: generate([index])[0])
        torch.set_num_threads(cores)
        return texts

    def static() -> list[str]:
        """One batch of all eight, which is faster here than batching those that are waiting."""
        return generate(_clients(int))

    def continuous(manager: Any) -> list[str]:
        def add(index: int) -> str:
            prompt = encode(_CHATS[index])["input_ids"]
            return manager.add_request(prompt, max_new_tokens=_LENGTHS[index])

        names = _clients(add)
        tokens = {each.request_id: each.generated_tokens for each in itertools.islice(manager, 8)}
        return [tokenizer.decode(tokens[name]) for name in names]

    def checksums(run: Callable[[], list[str]]) -> Callable[[], list[int]]:
        return lambda: [zlib.crc32(text.encode()) for text in run()]

    batching = paged.continuous_batching_context_manager(
        transformers.GenerationConfig(do_sample=False, eos_token_id=tokenizer.eos_token_id),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=64, max_batch_tokens=256, allow_block_sharing=False
        ),
    )
    with _server() as (address, _), batching as manager:
        ours = partial(_clients, _over_http(address))
        ours(), generate([0, 1]), continuous(manager)  # to warm up
        contenders = {"aioflow": ours, "threads": in_threads, "static": static}
        contenders["continuous"] = partial(continuous, manager)
        contenders = {name: checksums(run) for name, run in contenders.items()}
        seconds = medians(contenders, rounds=3, warmups=0, settle=0.1)
    if llama_server.PROGRAM:  # apart, since it rounds keys to float16 and so may write other words
        with llama_server.running(_loading().find_model(_MODEL), len(_CHATS)) as address:
            ask = _over_http(address)
            seconds |= medians({"llama.cpp": lambda: len(_clients(ask))}, rounds=3, warmups=1)
    rates = {name: f"{name} {sum(_LENGTHS) / each:.0f} tokens/s" for name, each in seconds.items()}
    aside = rates.get("llama.cpp", "no llama-server on the PATH")
    for work, peers, target in [
        ("`generate` in a thread each", ["threads"], 3),
        ("transformers' batching", ["static", "continuous"], 1),
    ]:
        detail = f"{', '.join(rates[name] for name in ['aioflow', *peers])}; {aside}"
        ratio = min(seconds[name] for name in peers) / seconds["aioflow"]
        yield Figure(f"8 chat clients, against {work}", detail, ratio, "x", target, at_least=True)


def chat_step() -> Iterator[Figure]:
    loading = _loading()
    for dtype in ("float32", "bfloat16"):
        _, model = asyncio.run(loading.load_model(loading.find_model(_MODEL), getattr(af, dtype)))
        reference = _reference(dtype)
        for size in (1, 2, 4, 8):
            seconds = _decode_step(model, reference, size, 1e-3 if dtype == "float32" else 0.05)
            yield against(f"one decode step, batch {size}, {dtype}", seconds, 1.0, unit="ms")


def _decode_step(model: Any, reference: Any, size: int, tolerance: float) -> dict[str, float]:
    """Every sequence is the same, so that each side need read the prompt only once."""
    import torch
    from llm.kv_cache import KVCache

    prompt, cache = list(range(1000, 1000 + _CONTEXT)), KVCache(model.config)
    model({0: prompt}, cache)
    cache.extend(dict.fromkeys(range(1, size), _CONTEXT))
    cache.shared[:, :, 1:] = cache.shared[:, :, :1]
    with torch.inference_mode():
        past = reference(torch.tensor([prompt]), logits_to_keep=1).past_key_values
        past.batch_repeat_interleave(size)
    ours, theirs = itertools.count(prompt[-1] + 1), itertools.count(prompt[-1] + 1)

    def relative(logits: Any) -> Any:
        some = logits[:, ::100]
        return (some - some.mean()) / np.ptp(some)

    def aioflow() -> Any:
        return relative(model(dict.fromkeys(range(size), (next(ours),)), cache).numpy())

    @torch.inference_mode()
    def pytorch() -> Any:
        logits = reference(torch.full((size, 1), next(theirs)), cache=past).logits
        return relative(logits[:, 0].float().numpy())

    return medians({"aioflow": aioflow, "transformers": pytorch}, tolerance=tolerance, settle=0.05)


def chat_memory() -> Iterator[Figure]:
    """Of the whole process, once it has answered a client.

    The ratio leaves out mapped files: the code of Python, LLVM and other libraries, which is the
    same for any model and is shared between processes.
    """
    allocated, details = {}, []
    for dtype in ("bfloat16", "float32"):
        with _server(dtype) as (address, pid):
            _over_http(address)(1)
            memory = psutil.Process(pid).memory_info()
        allocated[dtype] = memory.rss - memory.shared
        details += [f"{dtype} {allocated[dtype] >> 20} MiB ({memory.rss >> 20} with mapped code)"]
    ratio = allocated["bfloat16"] / allocated["float32"]
    yield Figure("the chat server's memory in bfloat16", ", ".join(details), ratio, "x", 0.6)


BENCHMARKS = [chat_clients, chat_step, chat_memory]
