"""Requests and streams that are given up at random, among resets. Also run as benchmarks."""

import asyncio
import random
from collections import Counter

import numpy as np

import aioflow as af
from tests.support import LIMIT

CALLERS = 200
BAD_EVERY = 499
RESET_EVERY = 1000


def compute(items):
    if bad := [number for number, _ in items if number % BAD_EVERY == 0]:
        raise ValueError(bad[0])
    return af.asarray(np.stack([payload for _, payload in items])) * 3 + 1


async def compute_later(items):
    await asyncio.sleep(0)
    return compute(items)


class Resets:
    """Resets of each kind in turn. It counts those that cancel."""

    def __init__(self, at_each):
        self.begun, self.ended, self._at_each = 0, 0, at_each

    async def run(self, turn):
        cancel = turn % 4 >= 2
        self.begun += cancel
        if turn % 2:
            await af.session().areset(cancel=cancel)
        else:
            await asyncio.to_thread(af.session().reset, cancel=cancel)
        self.ended += cancel
        self._at_each()


async def soak(requests, at_each_reset=lambda: None, seed=0):
    """How many requests ended in each way. Each carries 4 KiB, so that a leak of them shows."""
    chance, numbers = random.Random(seed), iter(range(1, requests + 1))
    options = {"max_size": 16, "max_wait": 0.001, "key": lambda item: item[0] % 3, "pad_to": [4]}
    functions = af.batched(compute, **options), af.batched(compute_later, **options)
    counts = Counter(dict.fromkeys(["answered", "cancelled", "bad", "reset", "wrong", "lost"], 0))
    resets = Resets(at_each_reset)

    async def ask(number):
        resets_ended = resets.ended
        task = asyncio.create_task(chance.choice(functions)((number, np.full(512, number))))
        if doomed := chance.random() < 0.2:
            await asyncio.sleep(chance.choice([0, chance.random() * 0.01]))
            task.cancel()
        await asyncio.wait([task], timeout=LIMIT)
        if not task.done():
            return "lost"
        if task.cancelled():
            return "cancelled" if doomed else "lost"
        if isinstance(error := task.exception(), af.InstructionCancelled):
            return "reset" if resets.begun > resets_ended else "lost"
        if number % BAD_EVERY == 0:
            return "bad" if isinstance(error, ValueError) and error.args == (number,) else "wrong"
        return "answered" if error is None and (task.result() == 3 * number + 1).all() else "wrong"

    async def caller():
        for number in numbers:
            if number % RESET_EVERY == 0:
                await resets.run(number // RESET_EVERY)
            outcome = await ask(number)
            counts[outcome] += 1

    await asyncio.gather(*[caller() for _ in range(CALLERS)])
    await af.drain()  # raises any failure that was left unseen
    return counts


SLOTS = 16
STREAMS_PER_RESET = 500


class ToyModel:
    """Keeps each request's running value in a shared tensor, so that a crossed slot shows."""

    def __init__(self):
        self.cache = af.persistent(af.zeros(SLOTS, dtype=af.int64))
        self.holders, self.faults, self.joined, self.left = {}, 0, 0, 0

    def release(self, request):
        self.faults += self.holders.pop(request.slot, None) is not request
        self.left += 1

    def step(self, active):
        for request in active:
            if not request.steps:
                self.faults += self.holders.setdefault(request.slot, request) is not request
                self.joined += 1
        for request in active:
            if not request.steps:
                self.cache[request.slot] = request.item[0] * 100
        slots = af.asarray([request.slot for request in active])
        self.cache[slots] += 1
        return self.cache[slots]

    @af.streaming(max_size=SLOTS, max_buffer=4, on_leave=release, priority=lambda item: item[0] % 3)
    def plain(self, active):
        self._emit(active, self.step(active).numpy())

    @af.streaming(max_size=SLOTS, max_buffer=4, on_leave=release)
    async def later(self, active):
        self._emit(active, await self.step(active))

    def _emit(self, active, values):
        for request, value in zip(active, values.tolist(), strict=True):
            request.emit(value)
            if request.steps + 1 == request.item[1]:
                request.finish()


async def soak_streams(streams, at_each_reset=lambda: None, seed=0):
    """How many streams ended in each way, a third being abandoned, and how many slots leaked."""
    chance, numbers = random.Random(seed), iter(range(1, streams + 1))
    models = ToyModel(), ToyModel()
    functions = models[0].plain, models[1].later
    counts = Counter(dict.fromkeys(["finished", "abandoned", "reset", "wrong", "lost"], 0))
    resets = Resets(at_each_reset)

    async def read(item, values, way, after):
        stream = chance.choice(functions)(item)
        async for value in stream:
            values.append(value)
            if len(values) == after and way == "break":
                break
            if len(values) == after and way == "aclose":
                await stream.aclose()
            if chance.random() < 0.02:
                await asyncio.sleep(0.002)

    async def ask(number):
        length, values, resets_ended = chance.randint(1, 12), [], resets.ended
        way = chance.choice(["break", "aclose", "cancel"]) if number % 3 == 0 else None
        item = number, length, np.full(512, number)  # 4 KiB, so that a leak shows
        task = asyncio.create_task(read(item, values, way, chance.randint(1, length)))
        if way == "cancel":
            await asyncio.sleep(chance.choice([0, chance.random() * 0.01]))
            task.cancel()
        await asyncio.wait([task], timeout=LIMIT)
        if values != [100 * number + step + 1 for step in range(len(values))]:
            return "wrong"
        if not task.done():
            return "lost"
        if not task.cancelled() and (error := task.exception()) is not None:
            was_reset = isinstance(error, af.InstructionCancelled) and resets.begun > resets_ended
            return "reset" if was_reset else "wrong"
        return "abandoned" if way else "finished" if len(values) == length else "lost"

    async def caller():
        for number in numbers:
            if number % STREAMS_PER_RESET == 0:
                await resets.run(number // STREAMS_PER_RESET)
            outcome = await ask(number)
            counts[outcome] += 1

    await asyncio.gather(*[caller() for _ in range(4 * SLOTS)])
    await af.drain()  # raises any failure that was left unseen
    leaked = sum(each.stats().running + each.stats().queued for each in functions)
    return counts, leaked + sum(each.faults + each.joined - each.left for each in models)
