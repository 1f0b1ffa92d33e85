"""Batched and streaming functions that a test can hold up and look into."""

import asyncio
import math
import threading

import pytest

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


class Counter:
    """Streams `(item, 0)`, `(item, 1)` and so on, `abs(item)` times. If the item is negative it
    then fails its request. While `held`, each step waits for `allow`."""

    def __init__(self, kind, *, held=False, **options):
        self.steps, self.left, self.slots = [], [], {}
        self.allowed = 0 if held else math.inf
        self._changed = threading.Condition()

        def count(active):
            self._begin(active)
            with self._changed:
                assert self._changed.wait_for(self._may_go, LIMIT)
            self._emit(active)

        async def count_later(active):
            self._begin(active)
            await until(self._may_go)
            self._emit(active)

        if kind == "async on a stream":
            options["stream"] = af.Stream()
        self.stream = options.get("stream")
        step = count if kind == "plain" else count_later
        self.call = af.streaming(step, on_leave=self._on_leave, **options)

    def _may_go(self):
        return len(self.steps) <= self.allowed

    def _begin(self, active):
        for request in active:
            assert self.slots.setdefault(request.slot, request) is request
        self.steps.append([request.item for request in active])

    def _emit(self, active):
        for request in active:
            request.emit((request.item, request.steps))
            if request.steps + 1 == request.item:
                request.finish()
            elif request.steps + 1 == -request.item:
                request.fail(ValueError(request.item))

    def _on_leave(self, request):
        assert self.slots.pop(request.slot) is request
        self.left.append(request.item)

    def allow(self, steps=math.inf):
        with self._changed:
            self.allowed += steps
            self._changed.notify_all()

    release = allow

    async def ask(self, *items):
        """Returns a task that reads each item's stream, once all have joined."""
        return await started(*[read(self.call(item)) for item in items])

    async def has_begun(self, steps=1):
        await until(lambda: len(self.steps) >= steps)


async def read(stream):
    return [value async for value in stream]


def counted(item, count=None):
    return [(item, step) for step in range(abs(item) if count is None else count)]


def fixture_of(model):
    """A fixture that makes `model`s of each kind, and lets their work end."""

    @pytest.fixture(params=KINDS)
    def fixture(request):
        made = []

        def make(**options):
            made.append(model(request.param, **options))
            return made[-1]

        make.kind = request.param
        yield make
        for each in made:
            each.release()
            if each.stream:
                each.stream.close()

    return fixture
