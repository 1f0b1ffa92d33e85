"""`af.iterate`: where a generator runs, how far ahead, and when it is closed."""

import asyncio
import contextvars
import itertools
import threading

import pytest

import aioflow as af
from aioflow.runtime import ThreadWorker
from tests.serving.models import outcomes, read, started, until
from tests.support import LIMIT, boom


class Numbers:
    def __init__(self):
        self.made, self.closed, self.threads = 0, 0, set()

    def __call__(self, count=None, each=int):
        try:
            for number in itertools.islice(itertools.count(), count):
                self.threads.add(threading.current_thread())
                each(number)
                self.made += 1
                yield number
        finally:
            self.threads.add(threading.current_thread())
            self.closed += 1


@pytest.mark.parametrize("max_buffer", [1, 2, 16])
async def test_it_gives_every_value_from_one_other_thread(max_buffer):
    numbers = Numbers()
    assert await read(af.iterate(numbers, 300, max_buffer=max_buffer)) == list(range(300))
    (thread,) = numbers.threads
    assert thread is not threading.current_thread()
    await asyncio.to_thread(thread.join, LIMIT)
    assert not thread.is_alive()


async def test_arguments_and_values_pass_as_they_are():
    x = af.ones(2)
    assert (await read(af.iterate(lambda *args: args, x, None)))[0] is x
    assert await read(af.iterate(range, 0)) == []


async def test_it_runs_a_bounded_way_ahead_and_outlasts_a_reset():
    numbers = Numbers()
    stream = await af.iterate(numbers, 20, max_buffer=4)
    await af.session().areset()
    assert (numbers.made, numbers.closed, af.session().stats().threads) == (4, 0, 0)
    assert await read(stream) == list(range(20))


async def test_break_and_aclose_close_it_on_its_thread():
    numbers = Numbers()
    async for _ in af.iterate(numbers):
        break
    await af.drain()
    assert (numbers.closed, len(numbers.threads)) == (1, 1)
    async with af.iterate(numbers) as stream:
        await anext(stream)
    assert numbers.closed == 2


async def test_a_cancelled_reader_leaves_at_once_and_the_generator_at_its_next_yield(gate):
    numbers = Numbers()
    reading = await started(read(af.iterate(numbers, None, gate)))
    gate.wait_until_reached()
    reading[0].cancel()
    assert (await outcomes(reading), numbers.closed) == ([asyncio.CancelledError], 0)
    gate.open()
    await af.drain()
    assert (numbers.made, numbers.closed) == (1, 1)


async def test_a_failure_comes_after_the_values_before_it():
    stream = af.iterate(Numbers(), 9, lambda number: 1 / (2 - number))
    assert [await anext(stream), await anext(stream)] == [0, 1]
    with pytest.raises(ZeroDivisionError) as caught:
        await anext(stream)
    assert caught.traceback[-1].name == "<lambda>"
    await af.drain()


async def test_a_failure_beyond_where_the_reader_left_is_nobodys(gate):
    def ahead():
        yield 0
        gate()
        boom()

    stream = af.iterate(ahead)
    assert await anext(stream) == 0
    gate.wait_until_reached()
    del stream
    gate.open()
    await af.drain()


async def test_a_failure_while_closing_goes_to_the_next_drain():
    def untidy():
        try:
            yield from itertools.count()
        finally:
            boom()

    await anext(af.iterate(untidy))
    with pytest.raises(ValueError, match="boom"):
        await af.drain()


async def test_a_cancelling_reset_closes_it():
    numbers = Numbers()
    stream = af.iterate(numbers)
    await anext(stream)
    await af.session().areset(cancel=True)
    assert (numbers.closed, af.session().stats().threads) == (1, 0)
    with pytest.raises(af.InstructionCancelled):
        await read(stream)


async def test_a_drain_ends_while_an_endless_one_is_read():
    numbers = Numbers()

    async def consume():
        async for _ in af.iterate(numbers):
            pass

    reading = await started(consume())
    await until(lambda: numbers.made > 100)
    await asyncio.wait_for(af.drain(), LIMIT)
    reading[0].cancel()
    assert await outcomes(reading) == [asyncio.CancelledError]


async def test_it_has_the_callers_context_and_stream():
    variable = contextvars.ContextVar("variable")

    def look():
        for _ in range(3):
            yield variable.get(), threading.current_thread().name.split("-")[1]
            variable.set(variable.get() + 1)

    variable.set(5)
    with af.Stream(name="mine"):
        entered = af.iterate(look, max_buffer=1)
    named = af.iterate(look, stream=af.Stream(name="mine"))
    assert await read(entered) == await read(named) == [(5, "mine"), (6, "mine"), (7, "mine")]


async def test_more_generators_than_threads_share_them():
    af.configure(max_threads=8)
    streams = [af.iterate(range, 50, max_buffer=2) for _ in range(40)]
    assert await asyncio.gather(*map(read, streams)) == [list(range(50))] * 40


async def test_generators_never_take_the_pools_threads(gate):
    af.configure(max_threads=12)

    def blocked():
        yield gate(threading.get_ident())

    streams = [await af.iterate(blocked) for _ in range(20)]
    of_pool = await asyncio.wait_for(af.submit(threading.get_ident), LIMIT)
    gate.open()
    used = {thread for (thread,) in await asyncio.gather(*map(read, streams))}
    assert len(used) == 6 and of_pool not in used


async def test_a_thread_that_cannot_start_is_the_readers_error(monkeypatch):
    refusal = RuntimeError("can't start new thread")
    monkeypatch.setattr(ThreadWorker, "start", lambda worker: worker._refused(refusal))
    with pytest.raises(af.ThreadLimitError):
        await asyncio.wait_for(read(af.iterate(range, 3)), LIMIT)


async def test_bad_arguments():
    async def later():
        yield

    for arguments, said in [([Numbers()()], r"af\.iterate\(fn, \*args\)"), ([later], "is async")]:
        with pytest.raises(TypeError, match=said):
            af.iterate(*arguments)
    with pytest.raises(ValueError, match="max_buffer must be at least 1"):
        af.iterate(range, 1, max_buffer=0)
    with pytest.raises(TypeError, match="int must yield, but returned int"):
        await read(af.iterate(int))
