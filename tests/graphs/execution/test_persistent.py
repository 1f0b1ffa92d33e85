"""A call that fails to write a persistent tensor fails as a whole, and leaves the tensor usable."""

import asyncio

import pytest

import aioflow as af
from aioflow.graphs.execution import program
from aioflow.graphs.passes import partition
from aioflow.testing import assert_close


@af.op(shape=lambda x: x)
def checked(x):
    if (x < 0).any():
        raise ValueError("negative")
    return x


def step(cache, x):
    cache[0] += 1
    cache[1] = checked(x)
    cache[2] = 5 + cache[1]
    return af.sum(cache * 2), af.sum(af.exp(x * 0))


@pytest.fixture(params=["one task", "several tasks", "compiled by its call", "strided"])
def setting(request, backend, monkeypatch):
    """The graph, and the view of a persistent tensor that it updates."""
    cost = 0 if request.param in ("one task", "strided") else 1000
    monkeypatch.setattr(partition, "_cost", lambda *_: cost)
    if request.param == "compiled by its call":
        monkeypatch.setattr(program, "_MIN_OPS_TO_DEFER", 1)
    cache = af.persistent(af.zeros((3, 2)))
    af.synchronize()
    with af.graph(step) as graph:
        yield graph, cache[:, 0] if request.param == "strided" else af.reshape(cache, -1)[:3]
        assert ("task 2" in graph.explain()) == bool(cost)


async def test_every_result_fails_and_the_next_call_works(setting):
    graph, cache = setting
    bad = graph(cache, af.asarray(-1.0))
    good = graph(cache, af.asarray(3.0))
    for result in bad:
        with pytest.raises(ValueError, match="negative"):
            await result
    assert_close(af.stack(good), [26.0, 1.0])
    assert_close(cache, [2.0, 3.0, 8.0])


async def test_writes_after_the_failed_one_are_skipped_as_in_numpy(setting):
    graph, cache = setting
    graph(cache, checked(af.asarray(-1.0)))
    with pytest.raises(ValueError, match="negative"):
        await af.drain()
    assert_close(cache, [1.0, 0.0, 0.0])


async def test_its_scope_gets_no_stale_answer(setting):
    graph, cache = setting
    total = af.graph(lambda x: af.sum(x) + 1)
    with pytest.raises(ValueError, match="negative"):
        async with af.scope():
            failed = graph(cache, af.asarray(-1.0))
            stale = [total(cache), cache + 1, *graph(cache, af.asarray(3.0))]
    for result in (*failed, *stale):
        with pytest.raises((ValueError, af.InstructionCancelled)):
            await result
    await graph(cache, af.asarray(3.0))[0]
    assert_close(cache[1:], [3.0, 8.0])


async def test_a_cancelled_call_leaves_it_usable(setting, gate):
    (graph, cache), x = setting, af.asarray(3.0)
    gate.hold(x)
    with pytest.raises(asyncio.CancelledError):
        async with af.scope():
            cancelled, _ = graph(cache, x)
            raise asyncio.CancelledError
    gate.open()
    with pytest.raises(af.InstructionCancelled):
        await cancelled
    assert_close(cache[1:], [0.0, 0.0])


@pytest.mark.parametrize("backend", ["numpy", "native"], indirect=True)
@pytest.mark.parametrize("collective", [False, True])
def test_a_bad_token_in_a_brief_call_spares_a_captured_cache(backend, collective):
    embeddings, cache, steps = af.arange(3.0), af.zeros(2), af.zeros(())

    @af.graph
    def decode(token, position):
        cache[position] = embeddings[token]
        steps[...] += 1
        total = af.sum(cache)
        return af.dist.all_reduce(total) if collective else total

    assert float(decode(af.asarray([1]), af.asarray([0]))) == 1
    af.persistent(cache)  # marking it after the trace works too
    for token, position in [(9, 1), (2, 9)]:
        with pytest.raises(IndexError):
            float(decode(af.asarray([token]), af.asarray([position])))
    assert float(decode(af.asarray([2]), af.asarray([1]))) == 3 and float(steps) == 4
