"""A scope inside an async generator owns the generator's work, and none of its consumer's."""

import asyncio
import contextlib
import threading

import pytest

import aioflow as af
from aioflow.runtime import entered_stream
from tests.support import boom


async def issue_behind(held):
    return [af.submit(str, held)]


async def produce(held, **options):
    async with af.scope(**options):
        while True:
            await asyncio.sleep(0)
            yield [af.submit(str, held), *(await asyncio.gather(issue_behind(held)))[0]]


@pytest.mark.parametrize("leaving", ["closed", "dropped"])
async def test_leaving_early_cancels_the_generators_work_alone(gate, leaving):
    held = gate.hold()
    generator = produce(held)
    theirs = await anext(generator)
    ours = [af.submit(str, held), *await af.submit(lambda: [af.submit(str, held)])]
    task = asyncio.create_task(issue_behind(held))  # it runs during the generator's next step
    theirs += await anext(generator)
    ours += await task
    if leaving == "closed":
        await generator.aclose()
    del generator
    await asyncio.wait(theirs)
    ours.append(af.submit(str, held))
    gate.open()
    assert all(each.cancelled() for each in theirs)
    assert await asyncio.gather(*ours) == ["None"] * 4


async def test_interleaved_generators_and_their_consumer_keep_their_own_scopes(gate):
    held = gate.hold()
    first, second = produce(held), produce(held)
    firsts, seconds = [], []
    for _ in range(2):
        firsts += await anext(first)
        seconds += await anext(second)
    with pytest.raises(ValueError, match="boom"):
        async with af.scope():
            await first.aclose()
            af.submit(boom)
    assert all(each.cancelled() for each in firsts) and not any(each.done() for each in seconds)
    await second.aclose()
    assert all(each.cancelled() for each in seconds)
    gate.open()


async def test_a_timeout_at_a_yield_is_raised_in_the_generator(gate):
    generator = produce(gate.hold(), timeout=0.2)
    await asyncio.wait(await anext(generator))
    assert asyncio.current_task().cancelling() == 0
    with pytest.raises(TimeoutError):
        async for _ in generator:
            pass
    assert asyncio.current_task().cancelling() == 0
    gate.open()


async def test_a_timeout_interrupts_a_generator_that_waits():
    async def stuck():
        async with af.scope(timeout=0.001):
            yield await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        await anext(stuck())


async def test_a_context_manager_lends_its_scope_to_its_block(gate):
    @contextlib.asynccontextmanager
    async def request():
        async with af.scope():
            yield

    held = gate.hold()
    with pytest.raises(KeyError):
        async with request():
            queued = af.submit(str, held)
            raise KeyError
    assert queued.cancelled()
    gate.open()


@pytest.mark.parametrize("leaving", ["closed", "dropped"])
async def test_a_generators_stream_is_not_its_consumers(leaving):
    def where():
        return threading.current_thread().name.split("-")[1]

    async def in_child():
        return await af.submit(where)

    async def produce():
        with af.Stream(name="theirs"):
            while True:
                yield [await af.submit(where), *await asyncio.gather(in_child())]

    generator = produce()
    with af.Stream(name="ours"):
        assert await anext(generator) == ["theirs"] * 2
        assert [await af.submit(where), *await asyncio.gather(in_child())] == ["ours"] * 2
    assert await af.submit(where) == "cpu"
    assert await anext(generator) == ["theirs"] * 2
    if leaving == "closed":
        await generator.aclose()
    del generator
    for _ in range(3):  # asyncio closes a dropped generator from a task of its own
        assert await af.submit(where) == "cpu"
        await asyncio.sleep(0)
    assert entered_stream.get() is None


@pytest.mark.parametrize("kept_in", ["variable", "list", "task group"])
async def test_it_owns_the_work_of_tasks_that_the_generator_keeps(gate, kept_in):
    held, queue = gate.hold(), asyncio.Queue()

    async def feed():
        queue.put_nowait(af.submit(str, held))

    async def results():
        async with af.scope(), asyncio.TaskGroup() as group:
            if kept_in == "task group":
                group.create_task(feed())
                yield await queue.get()
            else:
                kept = asyncio.create_task(feed())
                kept = [kept] if kept_in == "list" else kept
                yield await queue.get()

    generator = results()
    theirs = await anext(generator)
    await asyncio.create_task(feed())
    with contextlib.suppress(BaseExceptionGroup):  # a task group wraps the GeneratorExit
        await generator.aclose()
    gate.open()
    assert theirs.cancelled() and await queue.get_nowait() == "None"


async def test_a_task_group_that_the_consumer_passes_in_stays_the_consumers(gate):
    held = gate.hold()

    async def results(group):
        async with af.scope():
            yield

    async with asyncio.TaskGroup() as group:
        generator = results(group)
        await anext(generator)
        (ours,) = await group.create_task(issue_behind(held))
        await generator.aclose()
    gate.open()
    assert await ours == "None"
