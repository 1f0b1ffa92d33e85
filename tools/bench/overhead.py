"""What one small piece of work costs."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import uvloop
from harness import Figure, against, medians

import aioflow as af

OPS = 20_000
ROUND_TRIPS = 2_000


def _add_chain(total: Any, step: Any) -> Any:
    for _ in range(OPS):
        total = total + step
    return np.asarray(total)


def small_ops() -> Iterator[Figure]:
    import torch

    ours, theirs = af.ones(16, dtype=af.float32), torch.ones(16)

    def pytorch() -> Any:
        with torch.inference_mode():
            return _add_chain(theirs, theirs)

    seconds = medians({"aioflow": lambda: _add_chain(ours, ours), "PyTorch": pytorch})
    yield against("chain of 16-float adds", seconds, 1.0, per=OPS)


def small_ops_on_a_stream() -> Iterator[Figure]:
    import jax.numpy as jnp

    ours, theirs, stream = af.ones(16, dtype=af.float32), jnp.ones(16), af.Stream()

    def aioflow() -> Any:
        with stream:
            return _add_chain(ours, ours)

    seconds = medians({"aioflow": aioflow, "JAX": lambda: _add_chain(theirs, theirs)})
    yield against("the same chain on a named stream", seconds, 1.0, per=OPS)


def submit_chain() -> Iterator[Figure]:
    def increment(value: int) -> int:
        return value + 1

    def aioflow() -> int:
        last = af.submit(increment, 0)
        for _ in range(OPS - 1):
            last = af.submit(increment, last)
        return last.result()

    def by_resource() -> int:
        counter = af.Resource("counter")
        for value in range(OPS):
            last = af.submit(increment, value, writes=[counter])
        return last.result()

    def executor() -> int:
        for value in range(OPS):
            last = pool.submit(increment, value)
        return last.result()

    with ThreadPoolExecutor(1) as pool:
        for link, chain in (("results", aioflow), ("a resource", by_resource)):
            seconds = medians({"aioflow": chain, "ThreadPoolExecutor(1)": executor})
            yield against(
                f"chain of trivial `submit` calls, linked by {link}", seconds, 0.6, per=OPS
            )


def round_trip() -> Iterator[Figure]:
    def one() -> int:
        return 1

    async def trips(send: Any) -> int:
        total = 0
        for _ in range(ROUND_TRIPS):
            total += await send(one)
        return total

    for name, factory in (("asyncio", None), ("uvloop", uvloop.new_event_loop)):
        with asyncio.Runner(loop_factory=factory) as runner:
            seconds = medians(
                {
                    "aioflow": lambda: runner.run(trips(af.submit)),
                    "to_thread": lambda: runner.run(trips(asyncio.to_thread)),
                }
            )
        yield against(f"`await af.submit(f)` on {name}", seconds, 0.7, per=ROUND_TRIPS)


BENCHMARKS = [small_ops, small_ops_on_a_stream, submit_chain, round_trip]
