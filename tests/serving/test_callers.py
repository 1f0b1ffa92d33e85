"""Who may call: methods, threads, loops, other batches, and processes that end or fork."""

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import functools
import gc
import inspect
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import aioflow as af
from aioflow.runtime import entered_stream, threads_of
from tests.monitor.jobs import look
from tests.serving.models import NEVER, Model, outcomes, started, until
from tests.support import LIMIT, run_python


@dataclasses.dataclass(slots=True, weakref_slot=True)
class Scaler:  # unhashable, equal to others, and with no dict
    factor: int = dataclasses.field(compare=False)

    @af.batched(max_size=2, max_wait=NEVER)
    def plain(self, items):
        return [(self.factor * item, len(items)) for item in items]

    @af.batched(max_size=2, max_wait=NEVER)
    async def later(self, items):
        return Scaler.plain.__wrapped__(self, items)

    @af.batched(max_wait=0)
    @classmethod
    def of_class(cls, items):
        return [cls] * len(items)

    @staticmethod
    @af.batched
    def of_nothing(items):
        return items


@pytest.mark.parametrize("method", ["plain", "later"])
async def test_each_instance_has_its_own_batches_and_is_not_kept_alive(method):
    two, ten = Scaler(2), copy.deepcopy(Scaler(10))
    calls = [getattr(each, method)(item) for item in (1, 2) for each in (two, ten)]
    assert await asyncio.gather(*calls) == [(2, 2), (10, 2), (4, 2), (20, 2)]
    alive = weakref.ref(two), weakref.ref(ten)
    del two, ten
    assert [each() for each in alive] == [None, None]


async def test_other_kinds_of_callable():
    class Adder:
        async def __call__(self, items, extra=1):
            return [item + extra for item in items]

    assert (await Scaler.of_class(1), await Scaler(1).of_nothing(2)) == (Scaler, 2)
    assert await af.batched(Adder())(1) == 2
    assert await af.batched(functools.partial(Adder(), extra=5))(1) == 6
    assert await af.batched(list)(1) == 1
    assert inspect.iscoroutinefunction(Scaler(1).plain) and Scaler.plain.__name__ == "plain"


@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        ({"max_size": 0}, ValueError, "max_size must be at least 1"),
        ({"max_size": 2.0}, TypeError, "max_size must be a whole number"),
        ({"max_wait": float("nan")}, ValueError, "max_wait must be 0 or more"),
        ({"max_wait": "5ms"}, TypeError, "number of seconds"),
        ({"max_queue": 0}, ValueError, "max_queue"),
        ({"key": "shape"}, TypeError, "key must be a function"),
        ({"pad_to": 8}, TypeError, "must list batch sizes"),
        ({"pad_to": [8, 64]}, ValueError, "has 64, but max_size is 32"),
        ({"retry": 3}, TypeError, "True or False"),
        ({"stream": "cpu"}, TypeError, "af.Stream"),
    ],
)
def test_bad_options_are_refused_where_they_are_written(options, kind, said):
    with pytest.raises(kind, match=said):
        af.batched(**options)


async def test_bad_functions_and_keys():
    async def yields(items):
        yield items

    for function, said in [(8, "by keyword"), (lambda a, b: a, "one list"), (yields, "generator")]:
        with pytest.raises(TypeError, match=said):
            af.batched(function)
    call = af.batched(list, key=lambda item: item[0], max_wait=0)
    tasks = await started(call([[]]), call([]), call([1]))
    assert await outcomes(tasks) == [TypeError, IndexError, [1]]
    assert "something hashable" in str(tasks[0].exception())


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_batch_has_nothing_of_its_first_caller(is_async):
    user = contextvars.ContextVar("user", default=None)

    def plain(items):
        return [(user.get(), entered_stream.get(), threading.current_thread().name)]

    async def later(items):
        return plain(items)

    user.set("first")
    stream = af.Stream(name="mine")
    with stream:
        variable, entered, thread = await af.batched(later if is_async else plain, max_wait=0)(1)
    assert (variable, entered) == (None, None)
    assert thread == "MainThread" if is_async else thread.startswith("aioflow-cpu")
    where = af.batched(later if is_async else plain, max_wait=0, stream=stream)
    assert (await where(1))[2].startswith("aioflow-mine")
    stream.close()
    with pytest.raises(af.ClosedError):
        await where(1)


def test_loops_on_several_threads_share_a_plain_functions_batch():
    double = Model("plain", max_size=4, max_wait=NEVER)
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            on_stream = af.submit(double.call, 3)
            assert list(pool.map(asyncio.run, map(double.call, range(3)))) == [0, 2, 4]
            assert on_stream.result(LIMIT) == 6
    assert list(map(sorted, double.batches)) == [[0, 1, 2, 3]] * 2


def test_an_async_function_runs_on_each_callers_own_loop():
    @af.batched(max_size=2, max_wait=NEVER)
    async def own_loop(loops):
        return [loop is asyncio.get_running_loop() for loop in loops]

    async def pair(_):
        return await asyncio.gather(*[own_loop(asyncio.get_running_loop()) for _ in range(2)])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(asyncio.run, map(pair, range(6)))) == [[True, True]] * 6


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_loop_that_ends_with_requests_in_flight_harms_no_later_one(kind):
    double = Model(kind, held=True, max_size=1)

    async def leave():
        await double.ask(1, 2)
        await double.has_begun()
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(leave())
    double.release()
    assert asyncio.run(double.call(3)) == 6
    assert double.batches == [[1], [3]]
    gc.collect()
    assert loop() is None


def test_a_stopped_loop_holds_up_no_drain_and_carries_on_later():
    double = Model("async", max_wait=NEVER)
    with asyncio.Runner() as runner:
        tasks = runner.run(double.ask(1))
        af.synchronize()
        assert runner.run(outcomes(tasks)) == [2]


async def test_one_batch_may_call_another_function_but_not_its_own():
    double = Model("plain", max_wait=0)

    @af.batched(max_wait=0)
    async def outer(items):
        return await asyncio.gather(*[double.call(item) if item else outer(1) for item in items])

    assert await outcomes(await started(outer(1), outer(0), outer(2))) == [2, af.DeadlockError, 4]


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_stalled_batch_shows_in_inspect(kind):
    double = Model(kind, held=True, max_size=2, max_wait=NEVER)
    tasks = await double.ask(1, 2, 3, 4)
    await double.has_begun()
    (session,) = await asyncio.to_thread(look, "instructions", os.getpid())
    assert any(each["name"].startswith("batch of double") for each in session["instructions"])
    (session,) = await asyncio.to_thread(look, "streams", os.getpid())
    record = session["batchers"][-1]
    assert (record["queued"], record["running"], record["mean_size"]) == (2, 2, 2)
    assert 0 < record["mean_wait_seconds"] <= record["longest_wait_seconds"]
    assert "models.py:" in record["made_at"]
    double.release()
    assert await outcomes(tasks) == [2, 4, 6, 8]


ENDING = """
    started, failing = threading.Event(), False

    @af.batched(max_size=2, max_wait=600)
    def say(items):
        if items == [0, 1]:
            started.set()
            while not af.is_shutting_down() or (failing and say.stats().queued):
                time.sleep(0.001)
        print(*items, flush=True)
        return items

    @af.batched(max_wait=600)
    async def never(items):
        await asyncio.Event().wait()

    loop = asyncio.new_event_loop()
    tasks = [loop.create_task(call) for call in (*map(say, range(5)), never(0))]
    while not started.is_set():
        loop.run_until_complete(asyncio.sleep(0.001))
    loop.set_exception_handler(lambda *_: None)
    atexit.register(loop.close)
"""


def test_exit_answers_waiting_requests_after_a_normal_end_and_cancels_after_a_bad_one():
    done = run_python(ENDING)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 1\n2 3\n4\n", "")
    done = run_python(ENDING + "    failing = True\n    1 / 0")
    assert done.stdout == "0 1\n" and done.stderr.endswith("division by zero\n")


def test_a_forked_child_starts_with_an_empty_line():
    done = run_python("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        whole = af.batched(lambda items: [items] * len(items), max_size=2, max_wait=600)

        async def ask(*items):
            return await asyncio.gather(*map(whole, items))

        with asyncio.Runner() as runner:
            waiting = runner.get_loop().create_task(whole("parent"))
            runner.run(asyncio.sleep(0))
            if not (child := os.fork()):
                print(asyncio.run(ask("a", "b"))[0], flush=True)
                os._exit(0)
            os.waitpid(child, 0)
            print(runner.run(ask("again"))[0])
    """)
    assert (done.stdout, done.stderr) == ("['a', 'b']\n['parent', 'again']\n", "")


@pytest.mark.parametrize("how", ["entered", "returned", "blocking"])
@pytest.mark.parametrize("columns", [4, 1 << 19])
async def test_a_model_on_its_own_stream_answers_while_the_shared_pool_is_full(gate, columns, how):
    stream = af.Stream()

    @af.batched(max_wait=0, stream=stream)
    def model(items):
        with stream if how == "entered" else contextlib.nullcontext():
            doubled = af.ones((len(items), columns)) * 2
            return doubled.numpy() if how == "blocking" else doubled

    af.configure(cores=1)
    af.submit(gate)
    gate.wait_until_reached()
    answer = await asyncio.wait_for(model(0), LIMIT / 2)
    assert answer.shape == (columns,) and answer[-1] == 2
    await until(lambda: af.session().stats().pending == 1)
    stream.close()
    assert not [each for each in threads_of() if each.queue.name.startswith(stream.name)]
    gate.open()
