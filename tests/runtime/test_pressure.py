import asyncio
import copy
import dataclasses
import threading
import time
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import aioflow as af
from aioflow.devices.cpu import memory
from aioflow.runtime import pending_nodes
from aioflow.runtime.execution import standstill
from tests.support import LIMIT

MEGABYTE = 1 << 20


def stats():
    return af.session().stats()


def test_plain_code_waits_at_the_high_water_mark():
    af.configure(high_water=50)
    counter, deepest = af.Resource("counter"), 0
    for _ in range(3000):
        af.submit(int, writes=[counter])
        deepest = max(deepest, stats().pending)
    assert deepest <= 50


async def test_throttle_and_scopes_wait_without_blocking_the_loop(gate):
    async def enter_scope():
        async with af.scope():
            pass

    af.configure(high_water=10)
    held = gate.hold()
    for _ in range(20):
        af.submit(str, held)
    waiting = [asyncio.create_task(af.throttle()), asyncio.create_task(enter_scope())]
    for _ in range(10):
        await asyncio.sleep(0)
    assert not any(task.done() for task in waiting)
    gate.open()
    await asyncio.gather(*waiting)
    assert stats().pending <= 5


async def test_a_loop_that_never_throttles_is_held_with_one_warning(monkeypatch):
    monkeypatch.setattr("aioflow.runtime.backpressure._warned", False)
    monkeypatch.setattr("aioflow.runtime.backpressure._BRIEF_TIMEOUT", 5)
    af.configure(high_water=4)
    counter, deepest = af.Resource("counter"), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(400):
            af.submit(asyncio.sleep, 0.001, writes=[counter])
            deepest = max(deepest, stats().pending)
    assert deepest <= 64
    assert [(w.category, w.filename) for w in caught] == [(af.BackPressureWarning, __file__)]


@pytest.mark.parametrize("on_loop", [False, True])
def test_a_stuck_queue_is_refused_at_the_cap_and_recovers(gate, on_loop):
    af.configure(high_water=10, max_pending=300, stall_timeout=0.002)
    held, issued = gate.hold(name="the blocker"), []

    def flood():
        with pytest.raises(af.Overloaded, match="the oldest is the blocker"):
            while True:
                issued.append(af.submit(str, held))

    async def flood_on_loop():
        flood()

    asyncio.run(flood_on_loop()) if on_loop else flood()
    assert len(issued) == 299
    gate.open()
    af.synchronize()
    assert af.submit(int).result() == 0


async def test_throttle_gives_way_when_the_caller_is_what_the_queue_waits_for(gate):
    af.configure(high_water=10, stall_timeout=0.002)
    held = gate.hold()
    for _ in range(50):
        af.submit(str, held)
        await af.throttle()
    assert stats().pending == 51
    gate.open()


def test_only_memory_that_the_queue_alone_keeps_counts(gate):
    weights, data = af.asarray(np.ones(MEGABYTE, np.uint8)), bytes(MEGABYTE)
    held = gate.hold()
    af.submit(slice, weights, held)
    assert stats().pending_bytes == 0
    af.submit(slice, data, held)
    af.submit(slice, [data], held)
    assert stats().pending_bytes == MEGABYTE
    del weights
    assert stats().pending_bytes == 2 * MEGABYTE
    gate.open()
    af.synchronize()
    assert stats().pending_bytes == 0


def test_bytes_are_bounded_as_well_as_counts(gate):
    af.configure(high_water_bytes="4MiB")
    total, most = af.zeros(MEGABYTE // 8), 0
    for _ in range(100):
        af.submit(asyncio.sleep, 0.001, writes=[total])
        total += np.ones(MEGABYTE // 8)
        most = max(most, stats().pending_bytes)
    assert most <= 6 * MEGABYTE and total.numpy()[0] == 100

    af.configure(max_pending_bytes="8MiB", stall_timeout=0.002)
    gate.hold(total)
    with pytest.raises(af.Overloaded):
        for _ in range(20):
            total += np.ones(MEGABYTE // 8)
    gate.open()


def test_temporaries_that_nothing_can_use_yet_are_not_all_made(gate):
    af.configure(high_water_bytes="4MiB")
    total, source, release = af.zeros(MEGABYTE // 8), af.ones(MEGABYTE // 8), type(gate)()
    gate.hold(total)
    release.hold(source)
    before = memory.cache.leased_bytes
    for _ in range(100):
        total += source * 2 + source * 3
    independent = af.sum(source * 2 + source * 3)
    release.open()
    assert independent.item() == 5 * source.size
    assert memory.cache.leased_bytes - before <= 12 * MEGABYTE
    gate.open()
    assert total.numpy()[0] == 500


class Producer:
    """Counts the results that it has made."""

    def __init__(self):
        self.made = []

    def __call__(self):
        self.made.append(None)
        return {"masks": [np.ones(MEGABYTE, np.uint8)]}


def test_a_result_counts_while_queued_work_is_to_receive_it(gate):
    held, result = gate.hold(), af.submit(Producer())
    af.submit(slice, result, held)
    result.result()
    af.submit(slice, result, held)
    assert stats().pending_bytes == MEGABYTE
    gate.open()
    af.synchronize()
    assert stats().pending_bytes == 0


@pytest.mark.parametrize("source", ["result", "two stages", "tensor", "graph"])
@pytest.mark.parametrize("slow", ["stream", "resource"])
def test_producers_do_not_run_far_ahead_of_a_slow_consumer(gate, source, slow):
    af.configure(high_water_bytes="4MiB")
    where = {"stream": af.Stream()} if slow == "stream" else {"writes": [af.Resource()]}
    start, sizes = af.ones(MEGABYTE // 8), []
    gate.hold(start)

    def consume(_):
        time.sleep(0.002)
        sizes.append(stats().pending_bytes)

    double = af.graph(lambda x: (x * 2, x + 2)) if source == "graph" else lambda x: x * 2
    for _ in range(100):
        of_ops = source in ("tensor", "graph")
        made = double(start) if of_ops else af.submit(Producer(), reads=[start])
        af.submit(consume, af.submit(copy.deepcopy, made) if "two" in source else made, **where)
    del made
    gate.open()
    af.synchronize()
    assert len(sizes) == 100 and max(sizes) <= 16 * MEGABYTE


@pytest.mark.parametrize("producers", ["on a stream", "coroutines"])
def test_producers_on_one_thread_are_held_back_too_and_keep_their_order(gate, producers):
    af.configure(high_water_bytes="4MiB")
    reader, writer = af.Stream() if producers == "on a stream" else None, af.Stream()
    started, order, sizes = gate.hold(), [], []

    def produce(number):
        order.append(number)
        return bytes(MEGABYTE)

    async def fetch(number):
        return produce(number)

    def consume(_):
        time.sleep(0.002)
        sizes.append(stats().pending_bytes)

    for number in range(100):
        made = af.submit(produce if reader else fetch, number, reads=started, stream=reader)
        af.submit(consume, made, stream=writer)
    del made
    gate.open()
    af.synchronize()
    assert order == list(range(100)) and max(sizes) <= 16 * MEGABYTE


def test_later_work_on_a_stream_never_overtakes_its_held_producers(gate):
    af.configure(high_water_bytes="2MiB", stall_timeout=2 * LIMIT)
    reader, writer, start, order = af.Stream(), af.Stream(), type(gate)(), []
    gate.hold(stream=writer)
    start.hold(stream=reader)
    for number in range(30):
        made = af.submit(lambda n: order.append(n) or bytes(MEGABYTE), number, stream=reader)
        af.submit(len, made, stream=writer)
    last = af.submit(order.append, 30, stream=reader)
    start.open()
    last.result(LIMIT)
    assert order == list(range(31))
    gate.open()


@pytest.mark.parametrize("needed_by", ["a wait", "new work", "an event"])
def test_a_held_producer_runs_when_something_needs_it(gate, monkeypatch, needed_by):
    monkeypatch.setattr(standstill, "_TIMEOUT", 0.01 if needed_by == "an event" else 2 * LIMIT)
    af.configure(high_water_bytes="2MiB", stall_timeout=2 * LIMIT)
    disk, produce, start = af.Stream(), Producer(), type(gate)()
    gate.hold(stream=disk)
    started = start.hold()
    results = [af.submit(produce, reads=[started]) for _ in range(30)]
    results.append(af.submit(gate.open if needed_by == "an event" else int, reads=[started]))
    written = [af.submit(bool, each, stream=disk) for each in results]
    start.open()
    if needed_by != "an event":
        af.submit(int, reads=[started]).result()  # the pool has then looked at all before it
        last = results[-1] if needed_by == "a wait" else af.submit(int, results[-1])
        assert last.result(LIMIT) == 0 and len(produce.made) < 10
        gate.open()
    assert all(each.result(LIMIT) for each in written[:-1])


@pytest.mark.parametrize("blocking", [False, True])
def test_a_drain_keeps_no_result_alive(gate, blocking):
    class Result:
        pass

    def check():
        while not pending_nodes()[-1].waiters:
            time.sleep(0.001)
        gate.open()
        return freed.wait(LIMIT)

    freed = threading.Event()
    made = af.submit(lambda _: Result(), gate.hold())
    af.submit(weakref.finalize, made, freed.set)
    del made
    last = af.submit(check, stream=af.Stream())
    af.synchronize() if blocking else asyncio.run(af.drain())
    assert last.result()


@dataclasses.dataclass
class Sample:
    pixels: object


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sample(np.ones(MEGABYTE, np.uint8)),
        lambda: {"tensor": af.ones(MEGABYTE, dtype=af.uint8)},
        lambda: Image.new("RGBA", (512, 512)),
        lambda: pd.DataFrame(np.ones((MEGABYTE // 16, 2))),
    ],
)
def test_results_of_other_common_kinds_count(gate, make):
    result = af.submit(make)
    af.synchronize()
    af.submit(slice, result, gate.hold())
    assert stats().pending_bytes == MEGABYTE
    gate.open()


@pytest.mark.parametrize("library", [np, af])
def test_results_that_share_an_array_count_once(gate, library):
    weights, turn = library.ones(MEGABYTE // 8), af.Resource()
    results = [af.submit(lambda: Sample((weights[:], 1)), writes=[turn]) for _ in range(5)]
    af.synchronize()
    af.submit(slice, results, gate.hold())
    assert stats().pending_bytes == MEGABYTE
    gate.open()


def test_one_large_result_holds_nobody_up(gate):
    af.configure(high_water_bytes="1MiB", max_pending_bytes="2MiB", stall_timeout=0.01)
    af.submit(gate, af.submit(np.ones, MEGABYTE), stream=af.Stream())
    gate.wait_until_reached()
    assert af.submit(int).result(LIMIT) == 0
    assert stats().pending_bytes == MEGABYTE // 2
    gate.open()
