import asyncio
import threading

import psutil
import pytest

import aioflow as af
from tests.support import LIMIT, Gate, boom

CHAIN = 100_000


def test_readers_wait_for_the_writer_and_the_next_writer_for_them(gate):
    file, log, both_reading = af.Resource("file"), [], threading.Barrier(2)

    def read():
        both_reading.wait(LIMIT)
        log.append("read")

    gate.hold(file)
    af.submit(log.append, "first", writes=[file])
    af.submit(read, reads=[file])
    af.submit(read, reads=[file])
    af.submit(log.append, "second", writes=[file], stream=af.Stream())
    assert log == []
    gate.open()
    af.synchronize()
    assert log == ["first", "read", "read", "second"]


def test_a_waiting_instruction_does_not_hold_up_its_stream(gate):
    stream = af.Stream()
    waiting = af.submit(str, gate.hold(), stream=stream)
    assert af.submit(int, "7", stream=stream).result(LIMIT) == 7
    assert not waiting.done()
    gate.open()


def test_a_stream_starts_ready_work_in_issue_order(gate):
    stream, log = af.Stream(), []

    async def note(value):
        log.append(value)

    first = gate.hold(stream=stream)
    af.submit(log.append, 1, stream=stream)
    af.submit(note, 2, stream=stream)
    af.submit(log.append, 3, stream=stream, reads=[first])
    af.submit(log.append, 4, stream=stream)
    gate.open()
    af.synchronize()
    assert log == [1, 2, 3, 4]


def test_independent_work_uses_every_core_and_no_more(aioflow_session):
    af.configure(cores=3)
    gates = [Gate() for _ in range(3)]
    for gate in gates:
        af.submit(gate)
    extra = af.submit(int)
    for gate in gates:
        gate.wait_until_reached()
    assert aioflow_session.stats().threads == 3 and not extra.done()
    gates[1].open()
    assert extra.result(LIMIT) == 0  # not stranded behind either of the others
    for gate in gates:
        gate.open()


def test_a_chain_stays_on_one_thread():
    both = threading.Barrier(2)
    for each in [af.submit(both.wait, LIMIT), af.submit(both.wait, LIMIT)]:
        each.result()
    last = af.submit(set)
    for step in range(3000):
        last = af.submit(lambda seen: seen | {threading.get_ident()}, last)
        if step % 100 == 0:
            last.result()
    assert len(last.result()) == 1


def test_coroutines_run_while_every_core_is_taken():
    gates = [Gate(), Gate()]
    for gate in gates:
        af.submit(gate)
    assert af.submit(asyncio.sleep, 0, "awake").result(LIMIT) == "awake"
    for gate in gates:
        gate.open()


def test_a_draining_stream_gives_its_coroutines_a_turn():
    stream, ticked = af.Stream(), threading.Event()

    async def tick():
        await asyncio.sleep(0.001)
        ticked.set()

    def again():
        if not ticked.is_set():
            af.submit(again, stream=stream)

    af.submit(tick, stream=stream)
    af.submit(again, stream=stream)
    assert ticked.wait(LIMIT)


@pytest.mark.parametrize("ending", ["finish", "fail", "cancel first", "cancel all"])
def test_long_chains_hit_no_recursion_limit(gate, ending):
    af.configure(high_water=2 * CHAIN)
    chain = [af.submit(boom if ending == "fail" else lambda _: 0, gate.hold())]
    for _ in range(CHAIN):
        chain.append(af.submit(lambda value: value + 1, chain[-1]))
    for instruction in {"cancel first": chain[:1], "cancel all": chain[::-1]}.get(ending, []):
        assert instruction.cancel()
    last = chain[-1]
    del chain
    gate.open()
    if ending == "finish":
        assert last.result() == CHAIN
    else:
        with pytest.raises(ValueError if ending == "fail" else af.InstructionCancelled):
            last.result()
    af.synchronize()
    assert af.session().stats().pending == 0


def test_threads_that_update_one_tensor_lose_nothing():
    counters = [af.zeros(size) for size in (4, 4000, 20_000)]

    def count():
        for counter in counters * 200:
            counter += 1
            assert len(set((counter + 0)[:: counter.size - 1].numpy())) == 1

    results = [af.submit(count, stream=af.Stream()) for _ in range(3)]
    count()
    for result in results:
        result.result()
    assert [set(counter.numpy()) for counter in counters] == [{800}] * 3


def test_an_idle_session_never_wakes():
    stream = af.Stream()
    for each in [af.submit(int), af.submit(int, stream=stream), af.submit(asyncio.sleep, 0)]:
        each.result()
    ours = [psutil.Process(t.native_id) for t in threading.enumerate() if "aioflow" in t.name]
    assert len(ours) == 4  # with the control socket's

    def switches_during_a_pause():
        before = sum(sum(thread.num_ctx_switches()) for thread in ours)
        threading.Event().wait(0.25)
        return sum(sum(thread.num_ctx_switches()) for thread in ours) - before

    assert any(switches_during_a_pause() == 0 for _ in range(4))


def test_a_finished_value_is_fetched_while_every_core_is_taken():
    large, gates = af.ones(100_000), [Gate(), Gate()]
    af.synchronize()
    for gate in gates:
        af.submit(gate)
        gate.wait_until_reached()
    queued = af.submit(int)
    assert large.numpy()[0] == 1 and not queued.done()
    for gate in gates:
        gate.open()
