"""Scenarios: calls meet the right ones, and failures reach every rank. Each runs on every rank."""

import asyncio
import contextlib
import random
import time

import aioflow as af
from aioflow import dist
from aioflow.dist.engine import lifecycle
from tests.support import Gate, boom


@contextlib.contextmanager
def _raises(kind, *texts):
    caught = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    assert caught, f"no {kind.__name__}"
    assert all(text in str(caught[0]) for text in texts), caught[0]


async def hundreds_with_random_delays(rank, ranks):
    shared, own = random.Random(0), random.Random(rank + 1)
    device = af.default_device()
    streams = [af.Stream(device) for _ in range(3)]
    totals = []
    for index in range(600 if device == "cpu" else 150):
        t = af.full((shared.choice([1, 7, 600]),), index + rank)
        if own.random() < 0.2:
            delay = own.random() / 500
            af.submit(time.sleep, delay, writes=[t], stream=own.choice(streams))
        with own.choice(streams):
            totals.append(dist.all_reduce(t, overlap=shared.random() < 0.5))
    for index, total in enumerate(totals):
        assert (await total == index * ranks + sum(range(ranks))).all()


async def launch_is_in_issue_order_but_compute_is_not(rank, ranks):
    late, gate = af.ones(3), Gate()
    if rank == 0:
        gate.hold(late)
    first, second = dist.all_reduce(late), dist.barrier()
    assert (await (af.ones(30_000) * 2) == 2).all()
    assert await dist.all_reduce(1, key="overtakes") == ranks
    assert not second.done()
    await dist.barrier(key="all have looked")
    gate.open()
    await second
    assert (await first == ranks).all()


async def without_overlap_it_takes_its_turn_on_the_stream(rank, ranks):
    stream, gate, t = af.Stream(af.default_device()), Gate(), af.ones(3)
    await t.ready()
    gate.hold(stream=stream)
    with stream:
        overlapped, in_stream = dist.all_reduce(t), dist.all_reduce(t, overlap=False)
    behind = dist.barrier()
    await overlapped
    await dist.barrier(key="time has passed")
    assert not behind.done()
    gate.open()
    assert (await in_stream == ranks).all()


async def keys_messages_and_groups_in_any_order(rank, ranks):
    own = random.Random(rank)
    twins = [dist.new_group(range(ranks)) for _ in range(2)]
    after, before = (rank + 1) % ranks, (rank - 1) % ranks

    async def task(key):
        for turn in range(2):
            await asyncio.sleep(own.random() / 200)
            t = af.full((600 + key,), key + turn)
            total = dist.all_reduce(t, key=key)
            dist.send(t, after, key=key)
            assert (await dist.recv(before, key=key) == key + turn).all()
            assert (await total == (key + turn) * ranks).all()

    keys = own.sample(range(20), 20)
    order = own.sample(range(2), 2)
    by_twin = {
        index: dist.all_reduce(af.full((700,), index), group=twins[index]) for index in order
    }
    await asyncio.gather(*map(task, keys))
    assert [(await by_twin[index])[0] for index in range(2)] == [0, ranks]


async def a_mismatch_names_every_line(rank, ranks):
    odd = rank == ranks - 1
    for usual, other, text in [
        (lambda: dist.all_reduce(af.ones(3)), lambda: dist.all_reduce(af.ones(9000)), "(9000,)"),
        (lambda: dist.all_reduce(af.ones(3)), lambda: dist.all_reduce(af.ones((3, 1))), "(3, 1)"),
        (lambda: dist.all_reduce(1.0), lambda: dist.all_reduce(1), "int64"),
        (lambda: dist.all_reduce(1), lambda: dist.all_reduce(1, "max"), "all_reduce(max)"),
        (lambda: dist.broadcast(1), lambda: dist.broadcast(1, 1), "root=1"),
        (lambda: dist.all_concat([1]), lambda: dist.all_concat([[1, 2]]), "(any, 2)"),
        (lambda: dist.broadcast_object(1), lambda: dist.broadcast_object(1, 1), "object(root=1)"),
        (lambda: dist.all_gather(1), lambda: dist.barrier(), "barrier"),
        (lambda: dist.all_gather(1, key=3), lambda: dist.all_reduce(1, key=3), "for key 3"),
    ]:
        lines = [
            f"{__file__}:{usual.__code__.co_firstlineno}",
            *map("rank {}:".format, range(ranks)),
        ]
        with _raises(af.CollectiveMismatch, text, *lines):
            await (other if odd else usual)()
        assert await dist.all_reduce(1) == ranks


async def a_shape_that_one_rank_refuses(rank, ranks):
    if rank == 0:
        with _raises(ValueError, "does not split evenly"):
            dist.reduce_scatter(af.ones(13))
    else:
        with _raises(af.CollectiveError, "rank 0", "does not split evenly"):
            await dist.reduce_scatter(af.ones(12))
    assert await dist.all_reduce(1) == ranks


async def an_object_that_one_rank_cannot_pickle(rank, ranks):
    with _raises(*((af.CollectiveError, "rank 0") if rank else (TypeError,)), "cannot pickle"):
        await dist.all_gather_object(rank or (each for each in ()))


async def a_message_that_does_not_fit(rank, ranks):
    if rank == 0:
        dist.send(af.ones(3), 1)
    elif rank == 1:
        with _raises(af.CollectiveMismatch, "rank 0: send of (3,)", "rank 1: recv of (4,)"):
            await dist.recv(0, out=af.ones(4))


async def a_failed_input_fails_it_everywhere(rank, ranks):
    t = af.ones(5000)
    if rank == 1:
        af.submit(boom, writes=[t])
        dist.send(t, 0)
    expected = (ValueError, "boom") if rank == 1 else (af.CollectiveError, "rank 1", "boom")
    with _raises(*expected) as caught:
        await dist.all_reduce(t, out=t)
    assert rank == 1 or caught[0].ranks == (1,)
    if rank == 0:
        with _raises(af.CollectiveError, "rank 1", "boom"):
            await dist.recv(1)
    dist.all_reduce(af.ones(5000), out=t)  # which heals it
    assert (await t == ranks).all()


async def a_cancelled_input_fails_it_everywhere(rank, ranks):
    t, gate = af.ones(3), Gate()
    gate.hold(t)
    writer = af.submit(len, t, writes=[t])
    total = dist.all_reduce(t)
    assert rank or writer.cancel()
    gate.open()
    with _raises(af.CollectiveError if rank else af.InstructionCancelled, "len", "was cancelled"):
        await total


async def a_cancelled_scope_does_not_wait_for_it(rank, ranks):
    t = af.ones(3)
    await t.ready()
    if rank == 0:
        with _raises(TimeoutError):
            async with af.scope(timeout=0.01):
                total, barrier = dist.all_reduce(t), dist.barrier()
                assert not barrier.cancel()
    await dist.barrier(key="rank 0 has left its scope")
    if rank != 0:
        total, barrier = dist.all_reduce(t), dist.barrier()
    assert (await total == ranks).all()
    await barrier


async def a_cancelled_scope_loses_no_message(rank, ranks):
    out = af.zeros(3)
    await out.ready()
    if rank == 0:
        with _raises(TimeoutError):
            async with af.scope(timeout=0.01):
                await dist.recv(1, out=out)
    await dist.barrier(key="rank 0 has left its scope")
    if rank == 1:
        dist.send(af.ones(3), 0)
    assert (await out == (rank == 0)).all()


async def a_backlog_holds_up_no_other_call(rank, ranks):
    """More sends than one poll looks at, received from the middle outwards."""
    keys = sorted(range(70), key=lambda key: abs(key - 35))
    for key in range(70) if rank == 0 else ():
        dist.send(af.full((5000,), key), 1, key=key)
    assert (await dist.all_reduce(af.ones(5000)) == ranks).all()
    for key in keys if rank == 1 else ():
        assert (await dist.recv(0, key=key) == key).all()


async def waiting_behind_itself_is_refused(rank, ranks):
    t, gate = af.ones(3, device="cpu"), Gate()

    def produce():
        gate()
        with _raises(af.DeadlockError):
            dist.barrier().result()

    af.submit(produce, writes=[t])
    total = dist.all_reduce(t)
    gate.open()
    assert (await total == ranks).all()


async def nothing_is_left_behind(rank, ranks):
    await af.drain()
    await dist.barrier()
    engine = lifecycle.engine
    with engine.mutex:
        assert not engine.issue_order.waiting and not engine.messages.mailbox.messages
        assert set(engine.channels) <= {""} and not engine.nccl.order._proposals
