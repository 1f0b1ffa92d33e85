import asyncio
import contextlib
import threading

import anyio
import numpy as np
import pytest

import aioflow as af
from aioflow.runtime import pending_nodes
from tests.support import LIMIT, boom


async def forever(started, cleaned_up):
    try:
        started.set()
        await asyncio.Event().wait()
    finally:
        cleaned_up.append(True)


@pytest.fixture(params=["its own", "asyncio", "anyio"])
def brief_scope(request):
    """A scope that times out, in each of three ways."""

    @contextlib.asynccontextmanager
    async def scope():
        async with asyncio.timeout(0.001 if request.param == "asyncio" else None):
            with anyio.fail_after(0.001 if request.param == "anyio" else None):
                async with af.scope(timeout=0.001 if request.param == "its own" else None):
                    yield

    return scope


def test_a_cancelled_instruction_is_done_at_once_but_keeps_its_place(gate):
    file, ran = af.Resource("file"), []
    gate.hold(file)
    cancelled = af.submit(ran.append, "cancelled", writes=[file])
    after = af.submit(ran.append, "after", writes=[file])
    assert cancelled.cancel() and cancelled.done() and not cancelled.cancel()
    with pytest.raises(af.InstructionCancelled, match="append was cancelled"):
        cancelled.result()
    af.submit(int).result()
    assert not after.done()
    gate.open()
    af.synchronize()
    assert ran == ["after"]


async def test_a_tensor_that_cancelled_work_should_have_written_is_never_stale(gate):
    tensor = af.zeros(2)
    gate.hold(tensor)
    writer = af.submit(lambda array: array.fill(1), tensor, writes=[tensor])
    early = asyncio.ensure_future(tensor)
    await asyncio.sleep(0)
    writer.cancel()
    for waiting in (early, tensor, tensor.ready()):
        with pytest.raises(af.InstructionCancelled):
            await waiting
    gate.open()
    await af.drain()
    with pytest.raises(af.InstructionCancelled):
        await (tensor + 1)


def test_a_running_function_cannot_be_cancelled(gate):
    running = af.submit(gate, 1)
    gate.wait_until_reached()
    assert not running.cancel()
    gate.open()
    assert running.result() == 1


def test_a_running_coroutine_is_cancelled():
    started, cleaned_up = threading.Event(), []
    running = af.submit(forever, started, cleaned_up)
    assert started.wait(LIMIT) and running.cancel()
    with pytest.raises(af.InstructionCancelled):
        running.result()
    assert cleaned_up == [True]


def test_a_coroutine_can_be_cancelled_at_any_moment_of_its_start():
    for spins in range(300):
        starting = af.submit(asyncio.sleep, LIMIT)
        for _ in range(spins % 5):
            threading.Event().wait(1e-6)
        assert starting.cancel()
        with pytest.raises(af.InstructionCancelled):
            starting.result(LIMIT)


async def test_cancelling_an_awaiter_cancels_no_work(gate):
    shared = af.submit(str, gate.hold())
    impatient, patient = asyncio.ensure_future(shared), asyncio.ensure_future(shared)
    await asyncio.sleep(0)
    impatient.cancel("reason")
    with pytest.raises(asyncio.CancelledError, match="reason"):
        await impatient
    gate.open()
    assert await patient == "None"


async def test_a_scope_waits_for_its_work_and_that_of_child_tasks(gate):
    async def child():
        return af.submit(str, gate.hold())

    async with af.scope():
        issued = await asyncio.create_task(child())
        asyncio.get_running_loop().call_soon(gate.open)
    assert issued.done()


async def test_a_scope_raises_its_own_unseen_failures_only():
    outside = af.submit(lambda: 1 / 0)
    with pytest.raises(ValueError, match="boom"):
        async with af.scope():
            af.submit(boom)
    with pytest.raises(ZeroDivisionError):
        await af.drain()
    assert outside.done()


async def test_a_drain_leaves_another_tasks_failure_to_its_scope():
    issued, leave = asyncio.Event(), asyncio.Event()

    async def request():
        async with af.scope():
            af.submit(boom)
            issued.set()
            await leave.wait()

    task = asyncio.create_task(request())
    await issued.wait()
    await af.drain()
    leave.set()
    with pytest.raises(ValueError):
        await task


async def test_a_failure_survives_a_scope_that_ends_in_another_exception(gate):
    with pytest.raises(KeyError):
        async with af.scope():
            af.submit(lambda: boom(gate()))
            gate.wait_until_reached().open()
            raise KeyError
    with pytest.raises(ValueError):
        await af.drain()


@pytest.mark.parametrize(
    "ending",
    ["exception", "timeout", "timeout on leaving", "cancellation", "anyio", "anyio on leaving"],
)
async def test_an_abandoned_scope_cancels_what_it_can_and_waits_for_the_rest(gate, ending):
    started, cleaned_up, work = threading.Event(), [], {}

    async def open_when_cancelled():
        with pytest.raises(af.InstructionCancelled):
            await work["queued"]
        for _ in range(200):
            await asyncio.sleep(0)
        assert not task.done()
        assert task.cancelling() < 5, "it is cancelled at every turn of the loop, which so spins"
        gate.open()

    async def request():
        with anyio.CancelScope() as around:
            await scoped(around)
        assert around.cancelled_caught and not task.cancelling()
        raise EOFError

    async def scoped(around):
        async with af.scope(timeout=0.001 if "timeout" in ending else None):
            work["running"] = gate.hold()
            work["queued"] = af.submit(str, work["running"])
            work["coroutine"] = af.submit(forever, started, cleaned_up)
            assert started.wait(LIMIT)
            if ending == "exception":
                raise KeyError
            if ending == "cancellation":
                task.cancel()
            if "anyio" in ending:
                around.cancel()
            if "on leaving" not in ending:
                await asyncio.Event().wait()

    task, opener = asyncio.create_task(request()), asyncio.create_task(open_when_cancelled())
    raised = {"exception": KeyError, "cancellation": asyncio.CancelledError, "anyio": EOFError}
    with pytest.raises(raised.get(ending.split()[0], TimeoutError)):
        await task
    await opener
    assert all(each.done() for each in work.values()) and cleaned_up == [True]


async def test_a_timeout_does_not_wait_for_work_outside_the_scope(gate, brief_scope):
    outside = gate.hold()
    with pytest.raises(TimeoutError):
        async with brief_scope():
            await af.submit(str, outside)
    assert not outside.done()
    gate.open()


async def test_a_timeout_while_unwinding_does_not_hide_the_exception(gate):
    with pytest.raises(KeyError):
        async with af.scope(timeout=0.001):
            gate.hold()
            asyncio.get_running_loop().call_later(0.02, gate.open)
            raise KeyError
    assert asyncio.current_task().cancelling() == 0


async def test_shielded_work_still_runs(gate, brief_scope):
    state, held = af.zeros(1), gate.hold()
    with pytest.raises(TimeoutError):
        async with brief_scope():
            unshielded = af.submit(str, held)
            async with af.scope(shield=True):
                af.submit(lambda array, _: array.fill(1), state, held, writes=[state])
                try:
                    await asyncio.Event().wait()
                finally:
                    asyncio.get_running_loop().call_soon(gate.open)
    assert (await state).tolist() == [1] and unshielded.done()


async def test_an_outer_scope_cancels_inner_ones_in_other_tasks_unless_shielded(gate):
    held, work = gate.hold(), {}

    async def child(shield):
        async with af.scope(shield=shield):
            work[shield] = af.submit(str, held)

    async def open_afterwards():
        await children[0]
        gate.open()

    with pytest.raises(KeyError):
        async with af.scope():
            children = [asyncio.create_task(child(shield)) for shield in (False, True)]
            opener = asyncio.create_task(open_afterwards())
            await asyncio.sleep(0)
            raise KeyError
    await asyncio.gather(opener, *children)
    assert "cancelled" in repr(work[False]) and work[True].result() == "None"


async def test_a_task_that_outlives_its_scope_can_still_issue():
    go = asyncio.Event()

    async def straggler():
        await go.wait()
        return await af.submit(int, "3")

    with pytest.raises(KeyError):
        async with af.scope():
            task = asyncio.create_task(straggler())
            raise KeyError
    go.set()
    assert await task == 3


async def test_closing_a_generator_inside_a_scope_cancels_its_work(gate):
    async def produce():
        async with af.scope():
            yield [af.submit(str, held)]

    held, generator = gate.hold(), produce()
    (queued,) = await anext(generator)
    await generator.aclose()
    assert "cancelled" in repr(queued)
    gate.open()


async def test_a_timeout_cancels_around_a_shield_but_spares_what_it_needs(gate):
    weights, data = af.zeros(2), af.ones(2)
    held = gate.hold(data)

    async def open_once_cancelled(instruction):
        with pytest.raises(af.InstructionCancelled):
            await instruction
        gate.open()

    with pytest.raises(TimeoutError):
        async with af.scope(timeout=0.001):
            opener = asyncio.create_task(open_once_cancelled(af.submit(str, held)))
            step = data * 2 + 1
            async with af.scope(shield=True):
                weights -= step
    await opener
    assert (await weights).tolist() == [-3, -3]


async def test_shielded_work_still_runs_when_an_anyio_task_group_is_cancelled(gate):
    state, held = af.zeros(1), gate.hold()

    async def update():
        async with af.scope(shield=True):
            af.submit(lambda array, _: array.fill(1), state, held, writes=[state])
            group.cancel_scope.cancel()
            try:
                await anyio.sleep_forever()
            finally:
                asyncio.get_running_loop().call_soon(gate.open)

    async with anyio.create_task_group() as group:
        group.start_soon(update)
    assert (await state).tolist() == [1]


async def test_a_timeout_leaves_no_fetch_or_coroutine_behind(gate, brief_scope):
    tensor, started, cleaned_up = af.ones(3), threading.Event(), []
    gate.hold(tensor)
    with pytest.raises(TimeoutError):
        async with brief_scope():
            af.submit(forever, started, cleaned_up)
            assert started.wait(LIMIT)
            await (tensor + 1)
    assert cleaned_up == [True] and queued() == 1
    gate.open()


def queued():
    return len(pending_nodes())


async def test_waits_that_time_out_leave_nothing_queued(gate):
    tensor = af.ones(3)
    held = gate.hold(tensor)
    waits = [asyncio.wait_for(each, 0.001) for _ in range(200) for each in (tensor, tensor.ready())]
    assert {type(e) for e in await asyncio.gather(*waits, return_exceptions=True)} == {TimeoutError}
    assert queued() == 1 and not held._node.successors
    gate.open()
    assert (await tensor).tolist() == [1, 1, 1]


async def test_cancelled_ops_leave_the_queue_and_let_go_of_their_inputs(gate):
    weights = af.ones(1 << 17)
    gate.hold(weights)
    before = weights + 1
    for _ in range(50):
        with pytest.raises(KeyError):
            async with af.scope():
                af.submit(slice, weights * np.ones(1 << 17), bytes(1 << 20))
                weights -= np.ones(1 << 17)
                raise KeyError
        with pytest.raises(af.InstructionCancelled):
            await weights
    assert queued() == 3 and af.session().stats().pending_bytes == 0
    weights[...] = 7
    gate.open()
    assert (await before)[0] == 2 and (await weights)[0] == 7
