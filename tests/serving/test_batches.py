"""How batches form, and what leaving or failing does to them."""

import asyncio
import time

import pytest

import aioflow as af
from tests.serving.models import NEVER, Model, fixture_of, newest_record, outcomes, until

Cancelled = asyncio.CancelledError
model = fixture_of(Model)


async def test_a_full_batch_goes_at_once_and_each_caller_gets_its_own(model):
    double = model(max_size=3, max_wait=NEVER)
    assert await outcomes(await double.ask(*range(6))) == [0, 2, 4, 6, 8, 10]
    assert double.batches == [[0, 1, 2], [3, 4, 5]]
    assert af.session().stats().pending == 0


async def test_a_short_batch_goes_after_max_wait(model):
    double = model(max_size=8, max_wait=0.02)
    began = time.monotonic()
    assert await double.call(4) == 8
    assert time.monotonic() - began >= 0.02


async def test_the_next_batch_forms_while_one_runs(model):
    double = model(held=True, max_size=3, max_wait=0)
    tasks = await double.ask(0)
    await double.has_begun()
    for item in range(1, 6):
        tasks += await double.ask(item)
    assert (newest_record()["running"], newest_record()["queued"]) == (1, 5)
    assert double.batches == [[0]]
    double.release()
    assert await outcomes(tasks) == [0, 2, 4, 6, 8, 10]
    assert double.batches == [[0], [1, 2, 3], [4, 5]]


async def test_a_caller_that_leaves_the_line_is_not_computed(model):
    double = model(max_size=3, max_wait=NEVER)
    first, second = await double.ask(1, 2)
    first.cancel()
    assert await outcomes([first]) == [Cancelled]
    assert await outcomes([second, *await double.ask(3, 4)]) == [4, 6, 8]
    assert double.batches == [[2, 3, 4]]


async def test_when_all_have_left_the_line_nothing_stays_pending(model):
    double = model(max_wait=NEVER)
    with pytest.raises(TimeoutError):
        async with af.scope(timeout=0.005):
            await double.call(1)
    await until(lambda: af.session().stats().pending == 0)
    assert double.batches == []


async def test_the_first_callers_scope_ends_while_the_batch_runs(model):
    double = model(held=True, max_size=2, max_wait=NEVER)

    async def scoped():
        async with af.scope():
            await double.call(1)

    first = asyncio.create_task(scoped())
    (second,) = await double.ask(2)
    await double.has_begun()
    first.cancel()
    assert await outcomes([first]) == [Cancelled]  # with the batch still held
    double.release()
    assert await second == 4
    assert double.batches == [[1, 2]]


async def test_a_batch_that_all_have_left_is_cancelled_if_it_can_be(model):
    double = model(held=True, max_size=2, max_wait=NEVER)
    leavers = await double.ask(1, -2)
    await double.has_begun()
    later = await double.ask(3, 4)
    for task in leavers:
        task.cancel()
    await outcomes(leavers)
    if model.kind != "plain":
        await double.has_begun(2)
    double.release()
    assert await outcomes(later) == [6, 8]
    assert double.finished == [[1, -2]] * (model.kind == "plain") + [[3, 4]]
    await af.drain()  # a failure whose callers have all gone is nobody's


async def test_only_the_items_at_fault_fail(model):
    double = model(max_size=8, max_wait=NEVER)
    tasks = await double.ask(0, 1, -2, 3, 4, 5, 6, -7)
    assert await outcomes(tasks) == [0, 2, ValueError, 6, 8, 10, 12, ValueError]
    assert [str(tasks[index].exception()) for index in (2, 7)] == ["bad item -2", "bad item -7"]
    assert len(double.batches) == 11
    record = newest_record()
    assert (record["batches"], record["retries"], record["failed"]) == (1, 10, 2)
    await af.drain()


async def test_without_retry_the_function_runs_once_and_all_fail(model):
    double = model(max_size=3, max_wait=NEVER, retry=False)
    assert await outcomes(await double.ask(1, -2, 3)) == [ValueError] * 3
    assert double.batches == [[1, -2, 3]]
    assert await outcomes(await double.ask(1, 2, 3)) == [2, 4, 6]
    await af.drain()


async def test_a_full_line_refuses_and_a_leaver_makes_room(model):
    double = model(held=True, max_size=1, max_queue=2)
    tasks = await double.ask(0)
    await double.has_begun()
    tasks += await double.ask(1, 2)
    with pytest.raises(af.Overloaded, match="2 requests waiting"):
        await double.call(3)
    tasks[1].cancel()
    await outcomes([tasks[1]])
    tasks += await double.ask(4)
    double.release()
    assert await outcomes(tasks) == [0, Cancelled, 4, 8]
    record = newest_record()
    assert (record["requests"], record["refused"], record["cancelled"]) == (4, 1, 1)


async def test_keys_keep_items_apart_and_a_full_group_overtakes(model):
    double = model(max_size=2, max_wait=NEVER, key=lambda item: item % 2)
    odd, *even = await double.ask(1, 2, 4)
    assert await outcomes(even) == [4, 8]
    assert await outcomes([odd, *await double.ask(3)]) == [2, 6]
    assert double.batches == [[2, 4], [1, 3]]


async def test_an_overdue_group_is_not_starved_by_full_ones(model):
    double = model(held=True, max_size=2, max_wait=0, key=lambda item: item % 2)
    tasks = await double.ask(0)
    await double.has_begun()
    tasks += await double.ask(1, 2, 4, 6, 8)
    double.release()
    await outcomes(tasks)
    assert double.batches == [[0], [1], [2, 4], [6, 8]]


async def test_padding_repeats_the_last_item_also_in_retries(model):
    double = model(max_size=6, max_wait=NEVER, pad_to=[4, 2])
    assert await outcomes(await double.ask(1, 2, 3, 4, 5, -6)) == [2, 4, 6, 8, 10, ValueError]
    assert double.batches[1:4] == [[1, 2, 3, 3], [4, 5, -6, -6], [4, 4]]
    assert {len(batch) for batch in double.batches} == {2, 4, 6}


async def test_a_drain_and_a_reset_answer_all_that_wait(model):
    double = model(max_size=2, max_wait=NEVER, key=lambda item: item % 3)
    for finish in (af.drain, af.session().areset):
        double.finished.clear()
        tasks = await double.ask(*range(8))
        await asyncio.wait_for(finish(), 30)
        assert sum(map(len, double.finished)) == 8
        assert await outcomes(tasks) == list(range(0, 16, 2))
    assert af.session().stats().threads == 0


async def test_a_drain_ends_under_constant_load(model):
    double = model(max_size=2, max_wait=0)

    async def keep_asking():
        while True:
            await double.call(1)

    load = [asyncio.create_task(keep_asking()) for _ in range(8)]
    await double.has_begun(3)
    await asyncio.wait_for(af.drain(), 30)
    for task in load:
        task.cancel()
    assert await outcomes(load) == [Cancelled] * 8


async def test_a_cancelling_reset_fails_those_that_wait_at_once(model):
    double = model(held=True, max_size=2, max_wait=NEVER)
    tasks = await double.ask(*range(5))
    await double.has_begun()
    reset = asyncio.create_task(af.session().areset(cancel=True))
    assert await outcomes(tasks[2:]) == [af.InstructionCancelled] * 3
    later = await double.ask(5, 6)
    double.release()
    await reset
    running = [0, 2] if model.kind == "plain" else [af.InstructionCancelled] * 2
    assert await outcomes(tasks[:2] + later) == [*running, 10, 12]
    await af.drain()


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_reset_that_blocks_the_callers_loop_returns(model, cancel):
    double = model(max_size=2, max_wait=NEVER)
    tasks = await double.ask(1)
    af.session().reset(cancel=cancel)
    later = await double.ask(2, 3) if cancel else []
    assert await outcomes(tasks + later) == ([af.InstructionCancelled, 4, 6] if cancel else [2])
