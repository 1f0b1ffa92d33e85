"""A bad request's write to a persistent tensor fails that batch or step, and no later one."""

import asyncio
from concurrent.futures import Future

import numpy as np
import pytest

import aioflow as af
from tests.serving.models import NEVER, outcomes, read, started

ROWS = 8
BAD = 99  # a token id beyond the table


@pytest.fixture(params=[("index", 2), ("index", 1 << 16), ("value", 1 << 16)], ids=str)
def store(request):
    """Sets each token's row of a cache to 1. A bad id spoils the write's index, or its value."""
    spoilt, width = request.param
    cache, table = af.persistent(af.zeros((ROWS, width))), af.ones((ROWS, width))

    def store(tokens):
        ids = af.asarray(tokens)
        if spoilt == "index":
            cache[ids] = 1
        else:
            cache[ids % ROWS] = table[ids]
        return cache

    return store


def as_kind(function, is_async):
    async def later(listed):
        return function(listed)

    return later if is_async else function


# Only the first needs the write, but none may be given before that is known to have succeeded.
ANSWERS = {
    "tensor": lambda cache, token: cache[token % ROWS, 0] + 0,
    "blocking": lambda cache, token: cache[token % ROWS, 0].item(),
    "unrelated": lambda cache, token: 1,
}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_batch_gets_the_failure_of_its_write(store, answer, is_async):
    def model(tokens):
        cache = store(tokens)
        return [answer(cache, token) for token in tokens]

    call = af.batched(as_kind(model, is_async), max_size=3, max_wait=NEVER)
    first, bad, last = await outcomes(await started(*map(call, [0, BAD, 1])))
    assert (float(first), bad, float(last)) == (1, IndexError, 1)
    assert [*map(float, await asyncio.gather(*map(call, [2, 3, 4])))] == [1, 1, 1]
    assert (await store([7]))[:, 0].tolist() == [1, 1, 1, 1, 1, 0, 0, 1]
    await af.drain()


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_step_gets_the_failure_of_its_write(store, answer, is_async):
    def step(active):
        tokens = [request.item[request.steps] for request in active]
        cache = store(tokens)
        for request, token in zip(active, tokens, strict=True):
            request.emit(answer(cache, token))
            if request.steps + 1 == len(request.item):
                request.finish()

    generate = af.streaming(as_kind(step, is_async))
    stream = generate([0, BAD, 1])
    assert float(await anext(stream)) == 1
    with pytest.raises(IndexError):
        await anext(stream)
    assert [*map(float, await read(generate([2, 3])))] == [1, 1]
    assert (await store([7]))[:, 0].tolist() == [1, 0, 1, 1, 0, 0, 0, 1]
    await af.drain()


async def test_a_step_may_deal_with_the_failure_itself(store):
    @af.streaming
    def step(active):
        for request in active:
            try:
                request.emit(store([request.item])[0, 0].item())
                request.finish()
            except IndexError as error:
                request.fail(error)

    assert await outcomes(await started(read(step(BAD)), read(step(0)))) == [IndexError, [1]]
    await af.drain()


@pytest.mark.parametrize("decorator", [af.batched, af.streaming])
async def test_no_answer_follows_a_write_that_a_reset_cancelled(decorator, gate):
    cache = af.persistent(af.zeros(2))
    earlier = gate.hold(cache)

    def model(listed):
        cache[...] += 1
        issued.set_result(None)
        assert reset_began.result()
        if decorator is af.streaming:
            listed[0].emit("stale")
        return ["stale"]

    issued, reset_began = Future(), Future()
    call = decorator(model, stream=af.Stream())
    asking = await started(call(0) if decorator is af.batched else anext(call(0)))
    gate.wait_until_reached()
    await asyncio.wrap_future(issued)
    (reset,) = await started(af.session().areset(cancel=True))
    reset_began.set_result(True)
    assert await outcomes(asking) == [af.InstructionCancelled]
    gate.open()
    await asyncio.gather(reset, earlier)
    assert np.array_equal(await cache, [0, 0])
