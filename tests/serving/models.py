"""Batched functions that a test can hold up and look into."""

import asyncio
import math
import threading

import aioflow as af
from aioflow.runtime import hooks
from tests.support import LIMIT

NEVER = math.inf  # as `max_wait`: only a full batch goes
KINDS = ["plain", "async", "async on a stream"]


class Model:
    """Doubles its items and fails on a negative one. While `held`, batches wait for `release`."""

    def __init__(self, kind, *, held=False, **options):
        self.batches, self.finished = [], []
        self._go = threading.Event()
        if not held:
            self.release()

        def double(items):
            self.batches.append(list(items))
            assert self._go.wait(LIMIT)
            return self._compute(items)

        async def double_later(items):
            self.batches.append(list(items))
            await until(self._go.is_set)
            return self._compute(items)

        if kind == "async on a stream":
            options["stream"] = af.Stream()
        self.stream = options.get("stream")
        self.call = af.batched(double if kind == "plain" else double_later, **options)

    def _compute(self, items):
        self.finished.append(list(items))
        if bad := [item for item in items if item < 0]:
            raise ValueError(f"bad item {bad[0]}")
        return [2 * item for item in items]

    def release(self):
        self._go.set()

    async def ask(self, *items):
        """Returns a task for each item, once all have joined."""
        return await started(*map(self.call, items))

    async def has_begun(self, batches=1):
        await until(lambda: len(self.batches) >= batches)


async def started(*calls):
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(0)
    return tasks


async def outcomes(tasks):
    """Each result, or the type of each exception."""
    ended = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), LIMIT)
    return [type(each) if isinstance(each, BaseException) else each for each in ended]


async def until(condition):
    async with asyncio.timeout(LIMIT):
        while not condition():
            await asyncio.sleep(0.001)


def newest_record():
    return hooks.activities["batchers"]()[-1]
