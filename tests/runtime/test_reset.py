import asyncio
import gc
import random
import threading

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cpu import memory
from tests.support import LIMIT, boom, run_python


@pytest.mark.parametrize("style", ["reset", "areset"])
def test_reset_frees_threads_and_caches_and_keeps_values(aioflow_session, style):
    stream, resets = af.Stream(), aioflow_session.stats().resets
    with stream:
        tensor = af.ones(1_000_000) * 2 + af.ones(1_000_000)
    sleeper = af.submit(asyncio.sleep, 0.01)
    aioflow_session.reset() if style == "reset" else asyncio.run(aioflow_session.areset())
    stats = aioflow_session.stats()
    assert (stats.threads, stats.streams, stats.pending, stats.resets) == (0, 0, 0, resets + 1)
    assert sleeper.done() and memory.cache.cached_bytes == 0
    assert [t.name for t in threading.enumerate() if "aioflow" in t.name] == ["aioflow-control"]
    assert af.session() is aioflow_session
    assert af.submit(min, tensor[:3], stream=stream).result() == 3


async def test_reset_can_cancel_and_still_admits_nested_clean_up(aioflow_session):
    started, cleaned_up = threading.Event(), []

    async def serve():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await af.submit(cleaned_up.append, True)

    queued = af.submit(str, af.submit(serve))
    assert started.wait(LIMIT)
    await aioflow_session.areset(cancel=True)
    assert cleaned_up == [True] and "cancelled" in repr(queued)


def test_reset_keeps_unseen_failures(aioflow_session):
    af.submit(boom)
    aioflow_session.reset()
    with pytest.raises(ValueError):
        af.synchronize()


def test_reset_is_safe_while_others_issue_and_await(aioflow_session):
    stream, results = af.Stream(), []

    async def count(seed):
        choose, total = random.Random(seed).choice, af.zeros(20_000)
        for step in range(1, 301):
            with choose([stream, af.Stream()]):
                total += 1
            assert await af.submit(choose([int, lambda n: asyncio.sleep(0, n)]), step) == step
        results.append(set(await total))

    threads = [threading.Thread(target=asyncio.run, args=(count(seed),)) for seed in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        aioflow_session.reset()
    assert results == [{300}] * 3


def test_finalizers_may_run_anywhere_and_issue_work():
    total, ran = af.zeros(3), []

    class Litter:
        def __init__(self):
            self.cycle, self.stream, self.large = self, af.Stream(), af.ones(20_000)
            af.submit(int, stream=self.stream)

        def __del__(self):
            total.__iadd__(1)
            af.submit(ran.append, 1)

    thresholds = gc.get_threshold()
    gc.set_threshold(3, 1, 1_000_000)
    try:
        for _ in range(300):
            af.submit(lambda _: None, Litter())
    finally:
        gc.set_threshold(*thresholds)
    af.session().reset()
    gc.collect()
    af.synchronize()
    assert len(ran) == 300 and total.numpy().tolist() == [300] * 3


def test_a_finalizer_inside_the_lock_can_issue_but_not_wait():
    from aioflow.runtime.session_state import lock

    tensor = af.ones(2)
    with lock:
        af.submit(np.ndarray.fill, tensor, 3, writes=[tensor])
        tensor -= 1
        doubled = tensor + tensor
        with pytest.raises(af.DeadlockError, match="interrupted aioflow itself"):
            doubled.numpy()
    assert doubled.numpy().tolist() == [4, 4]


def test_a_thousand_resets_leave_nothing_behind():
    done = run_python(
        """
        import psutil
        process, stream = psutil.Process(), af.Stream()

        def rounds(count):
            for _ in range(count):
                with stream:
                    tensor = af.ones(300_000) + 1
                af.submit(asyncio.sleep, 0, af.sum(tensor))
                af.session().reset()
            return threading.active_count(), process.num_fds(), process.memory_info().rss

        before, after = rounds(5), rounds(1000)
        print(after[0], after[1] - before[1], after[2] - before[2] < 10e6)
        """
    )
    assert done.stdout == "2 0 True\n", done.stderr  # the main thread and the control socket's
