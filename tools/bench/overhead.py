"""What one small piece of work costs."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop
from harness import Figure, against, medians

import aioflow as af

OPS = 20_000
ROUND_TRIPS = 2_000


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
                f"chain of trivial `submit` calls, linked by {link}", seconds, 0.15, per=OPS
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


BENCHMARKS = [submit_chain, round_trip]
