import asyncio
import threading

import pytest

import aioflow as af
from tests.support import LIMIT


async def test_nested_work_takes_its_parents_place(gate):
    tensor = af.ones(3)

    async def parent():
        tensor.__imul__(2)
        return (await tensor).tolist()

    gate.hold(tensor)
    seen = af.submit(parent, writes=[tensor])
    tensor += 10
    gate.open()
    assert await seen == [2, 2, 2]
    assert (await tensor).tolist() == [12, 12, 12]


def test_successors_wait_for_nested_work_that_nobody_awaits(gate):
    file, log = af.Resource("file"), []

    def child():
        af.submit(lambda: log.append(gate("grandchild")), writes=[file])

    parent = af.submit(lambda: af.submit(child, writes=[file]), writes=[file])
    after = af.submit(log.append, "after", reads=[file], stream=af.Stream())
    parent.result().result()
    gate.wait_until_reached()
    assert not after.done()
    gate.open()
    af.synchronize()
    assert log == ["grandchild", "after"]


def test_a_reader_cannot_issue_a_write():
    file = af.Resource("file")
    with pytest.raises(af.DeadlockError, match="add it to the writes"):
        af.submit(lambda: af.submit(int, writes=[file]), reads=[file]).result()


def test_nested_work_cannot_need_its_parents_successor(gate):
    file, later = af.Resource("file"), []
    parent = af.submit(lambda: af.submit(str, gate(later)[0], writes=[file]), writes=[file])
    later.append(af.submit(int, reads=[file]))
    gate.open()
    with pytest.raises(af.DeadlockError, match="takes the place of"):
        parent.result(LIMIT)


def test_drain_covers_work_issued_by_pending_work():
    log = []

    def countdown(n):
        log.append(n)
        if n:
            af.submit(countdown, n - 1)

    af.submit(countdown, 3000)
    af.synchronize()
    assert len(log) == 3001


def test_blocking_on_nested_work_goes_deeper_than_the_cores():
    def depth(n):
        return n and 1 + af.submit(depth, n - 1).result()

    assert af.submit(depth, 8).result(LIMIT) == 8
    af.session().reset()
    af.configure(max_threads=3)
    with pytest.raises(af.DeadlockError):
        af.submit(depth, 3).result(LIMIT)
    af.synchronize()


def test_a_stream_cannot_wait_on_itself():
    stream = af.Stream(name="lonely")
    waiter = af.submit(lambda: af.submit(int, stream=stream).result(), stream=stream)
    with pytest.raises(af.DeadlockError, match="blocks stream 'lonely'"):
        waiter.result(LIMIT)


@pytest.mark.parametrize(
    "wait", [af.synchronize, af.drain, lambda: af.session().reset(cancel=True)]
)
def test_an_instruction_cannot_wait_for_everything(wait):
    with pytest.raises(af.DeadlockError):
        af.submit(wait).result(LIMIT)


@pytest.mark.parametrize("style", ["blocking", "awaiting"])
def test_an_instruction_cannot_wait_for_its_own_successor(gate, style):
    later = []

    async def awaiting():
        await gate(later)[0]

    first = af.submit(awaiting if style == "awaiting" else lambda: gate(later)[0].result())
    later.append(af.submit(str, first))
    gate.open()
    with pytest.raises(af.DeadlockError, match="cannot finish before it does"):
        first.result(LIMIT)


def test_two_streams_cannot_wait_on_each_other():
    left, right, both = af.Stream(), af.Stream(), threading.Barrier(2)

    def wait_on(other):
        both.wait(LIMIT)
        try:
            return af.submit(str, "fine", stream=other).result()
        except af.DeadlockError:
            return "refused"

    waits = [af.submit(wait_on, right, stream=left), af.submit(wait_on, left, stream=right)]
    assert sorted(each.result(LIMIT) for each in waits) == ["fine", "refused"]


def test_a_coroutine_may_await_work_on_its_own_stream():
    stream = af.Stream()

    async def parent():
        return await asyncio.gather(*[af.submit(int, n, stream=stream) for n in "12"])

    assert af.submit(parent, stream=stream).result(LIMIT) == [1, 2]
