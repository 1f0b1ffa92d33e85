"""What a step function and `on_leave` may be and do, and processes that end or fork."""

import asyncio
import copy
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aioflow as af
from aioflow.runtime import hooks
from tests.serving.models import KINDS, Counter, counted, outcomes, read, started
from tests.support import LIMIT, boom, run_python


def once(active):
    for request in active:
        request.emit(request.item)
        request.finish()


class Scaler:
    def __init__(self, factor):
        self.factor, self.left = factor, []
        self.bound = af.streaming(self.step, on_leave=self.release)

    def release(self, request):
        self.left.append((request.slot, request.state))

    def step(self, active):
        for request in active:
            request.state = (request.state or request.item) * self.factor
            request.emit(request.state)
            if request.steps:
                request.finish()

    plain = af.streaming(step, on_leave=release)

    @af.streaming(on_leave=release)
    async def later(self, active):
        self.step(active)


@pytest.mark.parametrize("method", ["plain", "later"])
async def test_each_instance_has_its_own_slots_and_is_not_kept_alive(method):
    two, ten = Scaler(2), Scaler(10)
    del two.bound, ten.bound
    streams = [getattr(each, method)(1) for each in (two, ten)]
    assert await asyncio.gather(*map(read, streams)) == [[2, 4], [10, 100]]
    assert (two.left, ten.left) == ([(0, 4)], [(0, 100)])
    alive = weakref.ref(two), weakref.ref(ten)
    del two, ten
    await af.session().areset()
    assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
async def test_a_copy_of_a_model_streams_its_own_method(copier):
    twin = copier(model := Scaler(2))
    twin.factor = 3
    assert await read(twin.bound(1)) == [3, 9]
    assert (twin.left, model.left) == ([(0, 9)], [])


def test_bad_functions():
    def yields(active):
        yield active

    with pytest.raises(TypeError, match=r"yields is a generator.*af\.iterate"):
        af.streaming(yields)
    with pytest.raises(TypeError, match="one list of requests"):
        af.streaming(lambda a, b: a)
    with pytest.raises(TypeError, match="on_leave must take one request"):
        af.streaming(once, on_leave=lambda: None)


class Stop(BaseException):
    pass


@pytest.mark.parametrize(
    ("raised", "arrives"),
    [
        (KeyError, KeyError),
        (Stop, Stop),
        (asyncio.CancelledError, af.InstructionError),
        (StopAsyncIteration, af.InstructionError),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_step_that_raises_fails_those_in_it_and_the_next_start_afresh(
    raised, arrives, is_async
):
    def plain(active):
        for request in active:
            request.emit((request.slot, request.steps))
        if len(active) == 2:
            raise raised
        if active[0].item == "next":
            active[0].finish()

    async def later(active):
        plain(active)

    async def keep(stream):
        async for slot, _ in stream:
            assert slot == 0, "the second request was only in the step that raised"

    left = []
    step = later if is_async else plain
    call = af.streaming(step, max_size=2, max_buffer=10**9, on_leave=left.append)
    tasks = await started(keep(call("a")), keep(call("b")), read(call("next")))
    assert await outcomes(tasks) == [arrives, arrives, [(0, 0)]]
    assert tasks[0].exception() is not tasks[1].exception()
    assert [request.item for request in left] == ["a", "b", "next"]
    await af.drain()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_tensors_arrive_ready_and_a_spoilt_one_fails_only_its_request(device):
    @af.streaming
    def double(active):
        for request in active:
            request.state = (request.state if request.steps else request.item["x"]) * 2
            if request.steps == request.item["fails at"]:
                af.submit(boom, writes=request.state)
            request.emit({"x": request.state})
            if request.steps == 2:
                request.finish()

    good, bad = (double({"x": af.ones(1 << 16, device=device), "fails at": n}) for n in (9, 1))
    (reading,) = await started(read(good))
    assert (await (await anext(bad))["x"])[-1] == 2
    with pytest.raises(ValueError, match="boom"):
        await anext(bad)
    assert [(await each["x"])[-1] for each in await reading] == [2, 4, 8]
    await af.drain()


@pytest.mark.parametrize("xp", [af, np])
async def test_later_steps_change_no_value_that_waits_to_be_read(xp):
    cache = xp.zeros((1, 2))

    @af.streaming
    def count(active):
        cache[0] += 1
        active[0].emit((cache[0], {"all": cache}))
        if active[0].steps == 2:
            active[0].finish()

    stream = await count(None)
    await af.drain()
    assert [(float(row[0]), float(rest["all"][0, 1])) async for row, rest in stream] == [
        (n, n) for n in (1, 2, 3)
    ]


async def test_on_leave_runs_where_the_steps_do_and_may_be_async_and_emit():
    threads = []

    def step(active):
        threads.append(threading.current_thread())
        once(active)

    async def on_leave(request):
        await asyncio.sleep(0)
        threads.append(threading.current_thread())
        request.emit("last")

    stream = af.Stream()
    assert await read(af.streaming(step, on_leave=on_leave, stream=stream)(1)) == [1, "last"]
    assert threads[0] is threads[1] is not threading.current_thread()


async def test_a_failure_of_on_leave_goes_to_the_caller_or_else_to_a_drain():
    def step(active):
        for request in active:
            request.emit(request.slot)
            if request.item:
                request.finish()

    call = af.streaming(step, max_size=1, on_leave=boom)
    assert await outcomes(await started(read(call(True)))) == [ValueError]
    await af.drain()
    assert await anext(call(False)) == 0
    with pytest.raises(ValueError, match="boom"):
        await af.drain()
    assert call.stats().running == 0


async def test_closing_its_stream_fails_the_requests_and_still_frees_them():
    count = Counter("async on a stream", max_buffer=1)
    stream = await count.call(5)
    await af.drain()
    count.stream.close()
    assert await anext(stream) == (5, 0)
    with pytest.raises(af.ClosedError):
        await anext(stream)
    assert count.left == [5]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_loops_on_several_threads_never_share_a_slot(kind):
    count = Counter(kind, max_size=3)

    async def several(first):
        return await outcomes(await count.ask(*range(first, first + 4)))

    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(asyncio.run, map(several, range(1, 10))))
    assert answers == [[*map(counted, range(first, first + 4))] for first in range(1, 10)]
    assert len(count.left) == 36


async def test_a_step_cannot_read_its_own_function():
    @af.streaming
    async def recurse(active):
        await anext(recurse(0))

    assert await outcomes(await started(read(recurse(1)))) == [af.DeadlockError]


def test_a_writer_that_reads_a_stream_whose_steps_read_the_same():
    weights = af.ones(1)
    call = af.streaming(lambda active: active[0].emit(weights * 2))

    async def tune():
        with pytest.raises(af.DeadlockError, match="step of"):
            await anext(call(0))

    af.submit(tune, writes=[weights]).result(LIMIT)
    af.synchronize()
    assert call.stats().running == 0


@pytest.mark.parametrize("decorator", [af.batched, af.streaming])
async def test_a_tracer_sees_the_size(decorator, monkeypatch):
    sizes = {}
    monkeypatch.setattr(hooks, "tracer", lambda ran, *_: sizes.update({ran.name: ran.batch_size}))

    async def model(listed):
        return once(listed) if decorator is af.streaming else listed

    call = decorator(model, name="model")
    await asyncio.gather(*[call(n) if decorator is af.batched else read(call(n)) for n in range(3)])
    assert sizes == {"batch of model" if decorator is af.batched else "step of model": 3}


ENDING = """
    def step(active):
        for request in active:
            request.emit(request.steps)

    async def later(active):
        step(active)

    def on_leave(request):
        os.write(1, b"%d " % request.item)

    async def on_leave_later(request):
        await asyncio.sleep(0)
        on_leave(request)

    async def start():
        for function in step, later:
            for leave in on_leave, on_leave_later:
                call = af.streaming(function, on_leave=leave, max_buffer=2)
                streams.append(call(len(streams)))
                await anext(streams[-1])
        await af.drain()

    streams = []
    asyncio.run(start())
"""


@pytest.mark.parametrize("fails", [False, True])
def test_exit_calls_on_leave_for_streams_that_are_still_open(fails):
    done = run_python(ENDING + "    1 / 0" * fails)
    assert sorted(done.stdout.split()) == ["0", "1", "2", "3"]
    assert done.stderr.endswith("division by zero\n") if fails else done.stderr == ""


def test_a_forked_child_leaves_its_parents_streams_alone():
    done = run_python("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        @af.streaming(max_size=1, max_buffer=1, on_leave=lambda r: print(r.item, flush=True))
        def slots(active):
            active[0].emit(active[0].slot)

        def numbers():
            try:
                yield from range(99)
            finally:
                print("closed", flush=True)

        async def start():
            streams = await slots("parent"), await af.iterate(numbers, max_buffer=1)
            await af.drain()
            return streams

        async def in_child():
            for stream in inherited:
                try:
                    [each async for each in stream]
                except af.ForkError:
                    print("refused", flush=True)
            await anext(slots("child"))

        inherited = asyncio.run(start())
        if not (child := os.fork()):
            asyncio.run(in_child())
            sys.exit()
        os.waitpid(child, 0)
    """)
    lines = done.stdout.split()
    assert (lines[:3], sorted(lines[3:])) == (["refused", "refused", "child"], ["closed", "parent"])
    assert done.stderr == ""


async def test_on_leave_can_fail_a_request_after_its_values():
    @af.streaming(on_leave=lambda request: request.fail(KeyError("late")))
    def once(active):
        for request in active:
            request.emit(request.item)
            request.finish()

    stream = once(7)
    assert await anext(stream) == 7
    with pytest.raises(KeyError, match="late"):
        await anext(stream)
