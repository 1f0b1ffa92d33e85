"""Prefetch, leaving early, scopes, resets and exit."""

import asyncio
import contextvars
import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aioflow as af
from aioflow.data import Loader
from aioflow.runtime import threads_of
from tests.data.helpers import (
    KINDS,
    AsyncCounting,
    Counting,
    Mapped,
    activities,
    leftovers,
    lists,
    plain,
    until,
)
from tests.support import LIMIT, boom, run_python


def held_from(first, gate):
    return lambda index: gate(index) if index >= first else index


@pytest.mark.parametrize("kind", KINDS)
def test_prefetch_goes_as_far_as_it_may_and_no_further(kind):
    loaded, dataset = [], kind(100)
    batches = iter(Loader(dataset, 2, prefetch=3, transform=lambda x: loaded.append(x) or x))
    for taken in range(3):
        until(lambda: activities()[0]["ready"] == 3)
        af.session().reset()
        assert len(loaded) == getattr(dataset, "read", len(loaded)) == 2 * (3 + taken)
        next(batches)


def test_no_workers_means_the_callers_thread():
    here = threading.get_ident()
    assert lists(Loader(Counting(1), workers=0, transform=lambda _: threading.get_ident())) == [
        [here]
    ]


async def test_a_dataset_sees_context_variables_and_may_run_a_loop_of_its_own():
    variable = contextvars.ContextVar("variable")
    variable.set(7)
    dataset = Mapped(1, lambda _: asyncio.run(asyncio.sleep(0, variable.get())))
    assert [plain(batch) async for batch in Loader(dataset)] == [[7]]


@pytest.mark.parametrize("kind", KINDS)
def test_leaving_a_for_loop_frees_everything_at_once(kind):
    def breaking(loader):
        for _ in loader:
            break

    def raising(loader):
        with pytest.raises(ValueError, match="boom") as caught:
            for _ in loader:
                boom()
        return caught

    def closing(loader):
        next(batches := iter(loader))
        batches.close()
        assert list(batches) == []
        return batches

    for leave in (breaking, raising, closing, list):
        dataset = kind(50)
        kept = leave(loader := Loader(dataset, 2)), loader
        assert not leftovers() and not activities(), kept
        assert getattr(dataset, "closed", True)


@pytest.mark.parametrize("kind", KINDS)
async def test_leaving_an_async_for_loop_frees_everything(kind):
    async def breaking(loader):
        async for _ in loader:
            break

    async def cancelled(loader):
        async for _ in loader:
            asyncio.current_task().cancel()

    for leave in (breaking, cancelled):
        dataset = kind(50)
        await asyncio.wait([task := asyncio.create_task(leave(Loader(dataset, 2)))])
        assert not activities(), task
        await asyncio.to_thread(until, lambda: not leftovers() and getattr(dataset, "closed", 1))  # noqa: B023
    batches = aiter(Loader(dataset := kind(50), 2))
    await anext(batches)
    await batches.aclose()
    assert not leftovers() and getattr(dataset, "closed", True)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("workers", [0, 2])
async def test_a_slow_sample_blocks_no_loop_and_a_timeout_loses_no_batch(gate, workers):
    batches = aiter(Loader(Mapped(3, gate), workers=workers))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(batches), 0.01)
    gate.open()
    assert lists(await asyncio.gather(*[anext(batches) for _ in range(3)])) in map(
        list, itertools.permutations([[0], [1], [2]])
    )
    assert await anext(batches, None) is None


async def test_an_async_iterable_stays_on_the_callers_loop():
    queue = asyncio.Queue()

    async def items():
        while True:
            assert asyncio.get_running_loop() is loop
            yield await queue.get()

    loop, batches = asyncio.get_running_loop(), aiter(Loader(items))
    for number in range(3):
        queue.put_nowait(number)
        assert plain(await anext(batches)) == [number]
    await batches.aclose()


def test_an_async_iterable_whose_loop_has_ended_is_an_error():
    async def take(batches, count):
        return [await anext(batches) for _ in range(count)]

    batches = aiter(Loader(AsyncCounting(50)))
    asyncio.run(take(batches, 1))
    with pytest.raises(af.AioflowError, match="its event loop has ended"):
        asyncio.run(take(batches, 20))


async def test_scopes_and_drains_neither_wait_for_prefetch_nor_hear_of_its_failures(gate):
    def load(index):
        return boom() if index == 2 else gate(index) if index == 3 else index

    async with af.scope():
        batches = aiter(Loader(Mapped(9, load), workers=1, prefetch=3))
        await anext(batches)
        gate.wait_until_reached()
    await af.drain()
    af.synchronize()
    gate.open()
    await batches.aclose()
    await af.drain()


async def test_a_cancelled_scope_leaves_a_longer_lived_iteration_alone(gate):
    with pytest.raises(TimeoutError):
        async with af.scope(timeout=0.01):
            batches = aiter(Loader(Mapped(4, lambda index: af.asarray(gate(index)) + 1), 2))
            await anext(batches)
    gate.open()
    assert [plain(batch) async for batch in batches] == [[1, 2], [3, 4]]


@pytest.mark.parametrize("cancel", [False, True])
@pytest.mark.parametrize("kind", KINDS)
async def test_an_iteration_goes_on_across_resets_that_free_its_threads(kind, cancel):
    session, expected = af.session(), [[n, n + 1] for n in range(0, 12, 2)]
    seen = []
    for batch in Loader(kind(12), 2):
        session.reset(cancel=cancel)
        assert not leftovers() and session.stats().threads == session.stats().pending == 0
        seen.append(plain(batch))
    async for batch in Loader(kind(12), 2):
        await session.areset(cancel=cancel)
        assert not leftovers()
        seen.append(plain(batch))
    assert seen == expected * 2


@pytest.mark.parametrize("kind", KINDS)
def test_resets_from_another_thread_lose_and_repeat_nothing(kind):
    def through_the_runtime(index):
        return af.submit(int, index).result()

    def keep_resetting():
        rng = random.Random(0)
        while not done.wait(rng.random() * 0.004):
            af.session().reset(cancel=rng.random() < 0.7)

    done, count = threading.Event(), int(os.environ.get("AIOFLOW_TEST_SAMPLES", 600))
    with ThreadPoolExecutor(1) as pool:
        resetting = pool.submit(keep_resetting)
        try:
            seen = lists(Loader(kind(count), 3, workers=3, transform=through_the_runtime))
        finally:
            done.set()
        resetting.result()
    assert seen == np.arange(count).reshape(-1, 3).tolist()


def test_a_reset_does_not_wait_for_an_iterable_that_blocks(gate):
    batches = iter(Loader(map(held_from(1, gate), range(3))))
    assert plain(next(batches)) == [0]
    gate.wait_until_reached()
    af.session().reset()
    gate.open()
    assert lists(batches) == [[1], [2]]


def test_instructions_may_loop_over_a_loader_and_blocking_mode_works():
    async def asynchronously():
        return [plain(batch) async for batch in Loader(AsyncCounting(2))]

    af.configure(cores=1, blocking=1)
    dataset = Mapped(2, lambda index: af.submit(int, index).result())
    assert af.submit(lambda: lists(Loader(dataset))).result(LIMIT) == [[0], [1]]
    assert af.submit(asynchronously).result(LIMIT) == lists(Loader(AsyncCounting(2))) == [[0], [1]]


def test_kept_workers_serve_every_epoch_until_closed():
    loader = Loader(Mapped(2, lambda _: threading.get_native_id()), workers=1, keep_workers=True)
    assert len({tid for _ in range(50) for (tid,) in lists(loader)}) == 1
    loader.close()
    assert not leftovers()
    assert len(lists(loader)) == 2 and leftovers()
    del loader
    assert not leftovers()


def test_the_thread_limit_is_an_error():
    af.configure(max_threads=2)
    with pytest.raises(af.ThreadLimitError, match="load-range"):
        list(Loader(range(99), 8, workers=8))


def test_inspection(gate):
    batches = iter(Loader(Mapped(9, held_from(2, gate)), workers=1, prefetch=2))
    next(batches)
    gate.wait_until_reached()
    (record,) = activities()
    assert record.pop("made_at").startswith(__file__) and record.pop("waited_seconds") >= 0
    counts = {"epoch": 0, "batches": 1, "ready": 1, "skipped": 0, "workers": 1, "processes": 0}
    assert record == {"name": "Mapped", **counts}
    (worker,) = threads_of()
    assert (worker.queue.owner, worker.current.name) == ("loader", "load Mapped")
    gate.open()


def test_exit_cancels_prefetch_quietly_and_later_code_may_still_loop():
    done = run_python("""
        import itertools
        from aioflow.data import Loader

        def blocked():
            yield 0
            threading.Event().wait()

        async def waiting():
            try:
                yield 0
                await asyncio.Event().wait()
            finally:
                print("closed")

        def slow(index):
            time.sleep(0.05 * bool(index))
            return 1 / (index - 1)

        kept = [iter(Loader(range(9999), transform=slow, prefetch=9999))]
        kept += [iter(Loader(each)) for each in (blocked, waiting, itertools.count())]
        [next(each) for each in kept]
        atexit.register(lambda: print([int(next(kept[-1])[0]) for _ in range(4)]))
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[1, 2, 3, 4]\nclosed\n", "")


def test_exit_names_a_sample_that_never_ends():
    source = """
        reached = threading.Event()
        kept = iter(af.data.Loader([0], transform=lambda _: (reached.set(), time.sleep(999))))
        reached.wait()
    """
    done = run_python(source, env={"AIOFLOW_SHUTDOWN_TIMEOUT": "0.05"})
    assert done.returncode == 0
    assert "1 instruction(s) stuck:\n  'load list' (running" in done.stderr
