"""How requests join and leave the steps of a streaming function."""

import asyncio
import contextlib
import gc

import anyio
import pytest

import aioflow as af
from tests.serving.models import (
    Counter,
    counted,
    fixture_of,
    newest_record,
    outcomes,
    read,
    started,
    until,
)
from tests.support import LIMIT

Cancelled = asyncio.CancelledError
ENDLESS = 10**9
model = fixture_of(Counter)


async def test_requests_join_and_leave_between_steps(model):
    count = model(held=True, max_size=2)
    tasks = await count.ask(4)
    await count.has_begun()
    tasks += await count.ask(1, 2)
    count.allow()
    assert await outcomes(tasks) == [counted(4), counted(1), counted(2)]
    assert count.steps == [[4], [4, 1], [4, 2], [4, 2]]
    assert count.left == [1, 4, 2]  # before their callers heard of the end
    assert af.session().stats().pending == 0
    stats = count.call.stats()
    assert (stats.kind, stats.requests, stats.batches, stats.emitted) == ("streaming", 3, 4, 7)
    assert (stats.size.sum, stats.wait_seconds.count, stats.run_seconds.count) == (7, 3, 4)


async def by_break(stream):
    async for _ in stream():
        break


async def by_aclose(stream):
    kept = stream()
    await anext(kept)
    await kept.aclose()
    assert await read(kept) == []
    return kept


async def by_with(stream):
    async with stream() as kept:
        await anext(kept)
    return kept


async def by_collection(stream):
    cycle = [stream()]
    cycle.append(cycle)
    await anext(cycle[0])
    del cycle
    await asyncio.to_thread(gc.collect)


async def by_timeout(stream):
    kept = stream()
    await anext(kept)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(kept), 0.001)
    return kept


async def by_scope(stream):
    kept = stream()
    await anext(kept)
    with pytest.raises(TimeoutError):
        async with af.scope(timeout=0.001):
            await read(kept)
    return kept


async def by_anyio(stream):
    with anyio.CancelScope() as scope:
        async with stream() as kept:
            async for _ in kept:
                scope.cancel()
    assert scope.cancelled_caught
    return kept


async def by_cancellation_between_reads(stream):
    kept = stream()

    async def reader():
        async for _ in kept:
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    assert await outcomes(await started(reader())) == [Cancelled]
    with pytest.raises(af.InstructionCancelled, match="task reading it was cancelled"):
        await anext(kept)
    return kept


WAYS = [by_break, by_aclose, by_with, by_collection, by_timeout, by_scope, by_anyio]


@pytest.mark.parametrize("leave", [*WAYS, by_cancellation_between_reads])
async def test_a_caller_that_leaves_frees_its_slot_before_the_next_step(model, leave):
    count = model(held=True, max_size=1)
    count.allow(1)
    _kept = await leave(lambda: count.call(ENDLESS))
    later = await count.ask(1)
    count.allow()
    assert await outcomes(later) == [counted(1)]
    assert count.steps in ([[ENDLESS], [1]], [[ENDLESS], [ENDLESS], [1]])  # one may have begun
    assert (count.left, count.call.stats().cancelled) == ([ENDLESS, 1], 1)


async def test_a_request_that_never_had_a_step_has_no_on_leave(model):
    count = model(held=True, max_size=1)
    unread = count.call(7)
    (first,) = await count.ask(1)
    await count.has_begun()
    (waiting,) = await count.ask(2)
    waiting.cancel()
    assert await outcomes([waiting]) == [Cancelled]
    count.allow()
    assert await first == counted(1)
    del unread
    await af.drain()
    assert (count.steps, count.left) == ([[1]], [1])


async def test_a_slow_reader_sits_out_steps_and_loses_nothing(model):
    count = model(max_size=2, max_buffer=3)
    slow = await count.call(20)
    await af.drain()  # which does not wait for the reader
    assert count.steps == [[20]] * 3
    assert (newest_record()["running"], newest_record()["paused"]) == (1, 1)
    assert await read(count.call(5)) == counted(5)
    await af.session().areset()
    assert (count.steps[3:], af.session().stats().threads) == ([[5]] * 5, 0)
    assert await read(slow) == counted(20)


async def test_a_request_that_fails_has_its_values_first_and_harms_no_other(model):
    count = model()
    others, stream = await count.ask(5), count.call(-2)
    assert [await anext(stream), await anext(stream)] == counted(-2)
    with pytest.raises(ValueError, match="-2"):
        await anext(stream)
    assert (await read(stream), await outcomes(others)) == ([], [counted(5)])
    assert (sorted(count.left), count.call.stats().failed) == ([-2, 5], 1)


async def test_awaiting_a_stream_tells_whether_it_is_refused(model):
    count = model(held=True, max_size=2, max_queue=1)
    *running, waiting, refused = [asyncio.ensure_future(count.call(n)) for n in (1, 2, 3, 4)]
    with pytest.raises(af.Overloaded, match="1 requests waiting"):
        await refused
    await count.has_begun()
    assert not waiting.done()
    count.allow()
    assert [await read(await each) for each in (*running, waiting)] == [*map(counted, (1, 2, 3))]


async def test_a_drain_and_a_reset_finish_the_streams(model):
    count = model(max_size=2)
    for finish in (af.drain, af.session().areset):
        count.left.clear()
        tasks = await count.ask(3, 4, 5)
        await asyncio.wait_for(finish(), LIMIT)
        assert count.left == [3, 4, 5]
        assert await outcomes(tasks) == [*map(counted, (3, 4, 5))]
    assert af.session().stats().threads == 0


async def test_a_drain_ends_under_constant_load(model):
    count = model(max_size=2)

    async def keep_asking():
        while True:
            await read(count.call(3))

    load = await started(*[keep_asking() for _ in range(4)])
    await count.has_begun(5)
    await asyncio.wait_for(af.drain(), LIMIT)
    for task in load:
        task.cancel()
    assert await outcomes(load) == [Cancelled] * 4


async def test_a_cancelling_reset_ends_running_paused_and_waiting_requests(model):
    count = model(held=True, max_size=2, max_buffer=1)
    count.allow(1)
    paused = await count.call(ENDLESS)
    await af.drain()
    tasks = await count.ask(5, 6)
    await count.has_begun(2)
    (reset,) = await started(af.session().areset(cancel=True))
    assert await outcomes(tasks[1:]) == [af.InstructionCancelled]
    if model.kind == "plain":  # which cannot be cut short
        count.allow()
    await asyncio.wait_for(reset, LIMIT)
    assert (count.left, count.slots) == ([ENDLESS, 5], {})
    assert await outcomes(tasks) == [af.InstructionCancelled] * 2
    assert await anext(paused) == (ENDLESS, 0)
    with pytest.raises(af.InstructionCancelled):
        await anext(paused)
    count.allow()
    assert await read(count.call(2)) == counted(2)
    await af.drain()


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_reset_that_blocks_the_callers_loop_returns(model, cancel):
    count = model(max_buffer=2)
    tasks = await count.ask(9)
    af.session().reset(cancel=cancel)
    tasks += await count.ask(2)
    assert await outcomes(tasks) == [af.InstructionCancelled if cancel else counted(9), counted(2)]
    assert not count.slots


def test_a_loop_that_ends_with_open_streams_frees_their_slots(model):
    count = model(max_size=2, max_buffer=2)

    async def leave():
        paused = await count.call(ENDLESS)
        await af.drain()
        await count.ask(ENDLESS + 1)
        await count.has_begun(3)
        return paused

    paused = asyncio.run(leave())
    del paused

    async def again():
        return await outcomes(await count.ask(1, 2))

    assert asyncio.run(again()) == [counted(1), counted(2)]
    af.synchronize()
    assert sorted(count.left) == [1, 2, ENDLESS, ENDLESS + 1]


async def test_two_tasks_cannot_wait_on_one_stream_but_one_may_close_it(model):
    count = model(held=True)
    stream = count.call(3)
    reading = await started(read(stream))
    with pytest.raises(RuntimeError, match="already reading"):
        await anext(stream)
    async with contextlib.aclosing(stream):
        await count.has_begun()
    assert await outcomes(reading) == [[]]
    count.allow()
    await until(lambda: count.left == [3])


async def test_a_task_that_raises_frees_its_slot_though_its_error_is_kept(model):
    count = model(max_size=1)

    async def fail_while_reading():
        stream = await count.call(ENDLESS)
        async for _ in stream:
            raise ValueError

    tasks = await started(fail_while_reading(), read(count.call(1)))
    assert await outcomes(tasks) == [ValueError, [(1, 0)]]
    assert count.left == [ENDLESS, 1]


async def test_a_stream_whose_read_timed_out_does_not_seem_complete(model):
    count = model(held=True)
    stream = await count.call(3)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stream), 0.001)
    count.allow()
    with pytest.raises(af.InstructionCancelled, match="a read of it was cancelled or timed out"):
        await anext(stream)
