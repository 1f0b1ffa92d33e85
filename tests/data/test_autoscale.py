"""More threads than cores: the extra ones keep out of the way, but never when they are needed."""

import random
import threading
import time

import pytest

import aioflow as af
from aioflow.data import Loader
from aioflow.data.engine import autoscale
from aioflow.data.engine.threads import ThreadStage
from tests.data.helpers import Mapped, leftovers, lists, plain
from tests.support import LIMIT


@pytest.fixture
def cores_seem_busy(monkeypatch):
    """Returns a semaphore that counts the measurements of the base threads."""
    measurements, measure = threading.Semaphore(0), autoscale.Autoscaler._busy_share

    def busy(self):
        measure(self)
        measurements.release()
        return 1.0

    monkeypatch.setattr(autoscale.Autoscaler, "_busy_share", busy)
    return measurements


def meeting(threads, rounds):
    barrier = threading.Barrier(threads, timeout=LIMIT)
    return Mapped(threads * rounds, lambda index: (barrier.wait(), index)[1])


@pytest.mark.parametrize("boosts_lapse_at_once", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4, 30])
def test_samples_that_wait_get_every_worker(batch_size, boosts_lapse_at_once, monkeypatch):
    monkeypatch.setattr(autoscale, "_STALL_TIMEOUT", 2 * LIMIT)
    if boosts_lapse_at_once:
        monkeypatch.setattr(autoscale, "_SHORTEST_BOOST", 0)
    batches = lists(Loader(meeting(6, 5), batch_size, workers=6))
    assert [index for batch in batches for index in batch] == list(range(30))


def test_samples_that_spin_until_others_load_get_every_worker(cores_seem_busy):
    assert lists(Loader(meeting(5, 2), 10, workers=5)) == [list(range(10))]


def test_all_work_where_threads_have_no_clocks(monkeypatch):
    monkeypatch.delattr(time, "pthread_getcpuclockid")
    monkeypatch.setattr(autoscale, "_STALL_TIMEOUT", 2 * LIMIT)
    assert lists(Loader(meeting(4, 1), 4, workers=4)) == [[0, 1, 2, 3]]


def test_samples_that_compute_get_a_thread_for_each_core(cores_seem_busy, monkeypatch):
    def load(index):
        assert index >= 4 or cores_seem_busy.acquire(timeout=LIMIT)
        return threading.get_ident()

    monkeypatch.setattr(autoscale, "_STALL_TIMEOUT", 2 * LIMIT)
    (threads,) = lists(Loader(Mapped(12, load), 12, workers=6))
    assert len(set(threads)) <= 2
    assert not leftovers()


def test_extra_threads_that_wait_heed_a_reset_and_come_back(cores_seem_busy, monkeypatch):
    def load(index):
        return af.submit(int, index).result()

    monkeypatch.setattr(autoscale, "_SAMPLE_PERIOD", 0.001)
    rng, seen = random.Random(0), []
    for batch in Loader(Mapped(60, load), 3, workers=6):
        af.session().reset(cancel=rng.random() < 0.5)
        assert not leftovers()
        seen += plain(batch)
    assert seen == list(range(60))


def test_a_worker_that_is_just_leaving_comes_back_for_a_sample_that_another_awaits(
    gate, monkeypatch
):
    begun, work = [threading.Event() for _ in range(3)], ThreadStage._work

    def load(index):
        begun[index].set()
        assert index == 2 or begun[index + 1].wait(LIMIT)
        return index

    def second_goes_first_and_lingers(stage, number, stop):
        assert number == 1 or begun[0].wait(LIMIT)
        work(stage, number, stop)
        if number == 1:
            gate()

    monkeypatch.setattr(ThreadStage, "_work", second_goes_first_and_lingers)
    batches = iter(Loader(Mapped(3, load), workers=2, prefetch=2))
    gate.wait_until_reached()
    assert plain(next(batches)) == [0]
    gate.open()
    assert begun[2].wait(LIMIT)  # with no further request, which would wake the workers again
    assert lists(batches) == [[1], [2]]
