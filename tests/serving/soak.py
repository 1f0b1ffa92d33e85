"""Requests that are cancelled at random, among bad items and resets. Also run as a benchmark."""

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


async def soak(requests, at_each_reset=lambda: None, seed=0):
    """How many requests ended in each way. Each carries 4 KiB, so that a leak of them shows."""
    chance, numbers = random.Random(seed), iter(range(1, requests + 1))
    options = {"max_size": 16, "max_wait": 0.001, "key": lambda item: item[0] % 3, "pad_to": [4]}
    functions = af.batched(compute, **options), af.batched(compute_later, **options)
    counts = Counter(dict.fromkeys(["answered", "cancelled", "bad", "reset", "wrong", "lost"], 0))
    cancelling = Counter()  # resets that cancel: those begun, and those ended

    async def ask(number):
        resets_ended = cancelling["ended"]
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
            return "reset" if cancelling["begun"] > resets_ended else "lost"
        if number % BAD_EVERY == 0:
            return "bad" if isinstance(error, ValueError) and error.args == (number,) else "wrong"
        return "answered" if error is None and (task.result() == 3 * number + 1).all() else "wrong"

    async def reset(turn):
        cancel = turn % 4 >= 2
        cancelling["begun"] += cancel
        if turn % 2:
            await af.session().areset(cancel=cancel)
        else:
            await asyncio.to_thread(af.session().reset, cancel=cancel)
        cancelling["ended"] += cancel
        at_each_reset()

    async def caller():
        for number in numbers:
            if number % RESET_EVERY == 0:
                await reset(number // RESET_EVERY)
            outcome = await ask(number)
            counts[outcome] += 1

    await asyncio.gather(*[caller() for _ in range(CALLERS)])
    await af.drain()  # raises any failure that was left unseen
    return counts
