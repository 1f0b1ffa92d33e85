"""Shared state survives a failed write, and the writer's own scope gets no stale answer."""

import asyncio

import numpy as np
import pytest

import aioflow as af
from tests.support import boom


@pytest.fixture(params=[4, 300_000])
async def cache(request, timing):
    cache = af.persistent(af.arange(request.param, dtype=af.float32))
    await cache.ready()
    return cache


async def is_untouched(cache):
    return np.array_equal(await cache, np.arange(cache.size))


async def test_the_scope_gets_the_failure_and_later_ones_work(cache):
    with pytest.raises(ValueError, match="boom"):
        async with af.scope():
            af.submit(boom, writes=cache)
    assert await is_untouched(cache)
    async with af.scope():
        cache[1:3] += 10
    assert list(await cache[:4]) == [0, 11, 12, 3]


@pytest.mark.parametrize("write", ["assign", "scatter_add"])
async def test_an_index_out_of_bounds_writes_nothing(cache, write):
    if str(cache.device) != "cpu":
        af.submit(boom, writes=cache)  # a GPU does not check indices
    else:
        index = af.asarray([*range(cache.size), cache.size])
        if write == "assign":
            cache[index] = -1
        else:
            af.scatter_add(cache, index, af.ones(index.shape, dtype=af.float32))
    assert await is_untouched(cache)
    with pytest.raises((IndexError, ValueError)):
        await af.drain()


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t,
        lambda t: t[1:],
        lambda t: t * 2 + 1,
        lambda t: af.topk(t, 1)[0],
        lambda t: t.ready(),
        lambda t: af.submit(len, t),
    ],
)
async def test_the_scope_gets_no_stale_answer_until_it_has_seen_why(cache, read):
    async with af.scope():
        failed = af.submit(boom, writes=cache)
        while not failed.done():
            await asyncio.sleep(0.001)
        with pytest.raises(ValueError, match="boom"):
            async with af.scope():
                await read(cache)
        assert await is_untouched(cache)


async def test_answers_issued_before_it_was_seen_all_fail(cache, gate):
    slow = af.ones(1, dtype=af.float32)
    gate.hold(slow)
    async with af.scope():
        af.submit(boom, writes=cache)
        first, second = cache + 1, cache + slow
        with pytest.raises(ValueError):
            await first
        gate.open()
        with pytest.raises(ValueError):
            await second


async def test_other_scopes_are_served_while_it_is_unseen(cache):
    issued, served = asyncio.Event(), asyncio.Event()

    async def bad_request():
        async with af.scope():
            af.submit(boom, writes=cache)
            cache[0] = 99  # NumPy would not have come this far
            issued.set()
            await served.wait()

    bad = asyncio.create_task(bad_request())
    await issued.wait()
    async with af.scope():
        cache[1] = 5
        assert list(await cache[:3]) == [0, 5, 2]
    served.set()
    with pytest.raises(ValueError, match="boom"):
        await bad


@pytest.mark.parametrize("seen_before", [False, True])
async def test_a_value_spoilt_elsewhere_fails_the_scope_that_writes_it(cache, seen_before):
    value = af.zeros(2, dtype=af.float32)
    failed = af.submit(boom, writes=value)
    if seen_before:
        with pytest.raises(ValueError):
            await failed
    with pytest.raises(ValueError, match="boom"):
        async with af.scope():
            cache[:2] = value
    assert await is_untouched(cache)
    with pytest.raises(ValueError):
        await failed


async def test_cancelled_writes_leave_it_usable(cache, gate):
    gate.hold(cache)
    with pytest.raises(TimeoutError):
        async with af.scope(timeout=0):
            cache += 1
            cache[...] = 7
            await asyncio.Event().wait()
    write = af.submit(boom, writes=cache)
    reader = asyncio.create_task(is_untouched(cache))
    await asyncio.sleep(0)
    write.cancel()
    gate.open()
    assert await reader


async def test_a_tensor_that_was_never_made_stays_failed(gate):
    source = af.zeros(3)
    gate.hold(source)
    failed = af.submit(boom, writes=source)
    state = af.persistent(source + 1)
    gate.open()
    for awaited in state, failed:
        with pytest.raises(ValueError, match="boom"):
            await awaited


def test_it_takes_tensors_only():
    with pytest.raises(TypeError, match=r"persistent: expected a tensor, not numpy\.ndarray"):
        af.persistent(np.zeros(3))
