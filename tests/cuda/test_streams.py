import asyncio
import threading

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cuda.launcher import CudaLauncher
from aioflow.runtime import pending_nodes
from aioflow.testing import assert_close
from tests.cuda.kernels import AXPY
from tests.support import LIMIT, Gate


def launched(*reads, stream=None):
    """Blocks until an instruction that follows `reads` has been launched."""
    gate = Gate()
    gate.open()
    instruction = af.submit(gate, reads=reads, stream=stream)
    gate.wait_until_reached()
    return instruction


def test_each_stream_launches_on_a_non_blocking_stream_of_its_own(cupy):
    async def current():
        with cupy.cuda.Stream():
            pass
        await asyncio.sleep(0)
        stream = cupy.cuda.get_current_stream()
        return stream.ptr, stream.is_non_blocking

    streams = [af.Stream("cuda"), af.Stream("cuda")]
    (first, non_blocking), (second, _) = [af.submit(current, stream=s).result() for s in streams]
    assert non_blocking and 0 != first != second


@pytest.mark.parametrize("where", ["same stream", "other stream", "other GPU"])
def test_a_dependant_is_launched_before_its_producer_completes(hold, simulator, where):
    tensor = af.ones(100_000)
    producer, release = hold(tensor)
    waits = simulator.counts.event_waits
    stream = af.Stream("cuda") if where == "other stream" else None
    doubled = tensor.to_device("cuda:1") * 2 if where == "other GPU" else tensor
    follower = launched(doubled, stream=stream)
    assert not producer.done() and not follower.done()
    assert (simulator.counts.event_waits > waits) == (where != "same stream")
    release()
    assert doubled.numpy()[0] == (2 if where == "other GPU" else 1)


def test_host_work_waits_for_completion(hold):
    file = af.Resource("file")
    producer, release = hold(file, stream=af.Stream("cuda"))
    on_host = af.submit(producer.done, reads=[file])
    af.submit(int).result()
    assert not on_host.done()
    release()
    assert on_host.result(LIMIT)


def test_a_chain_makes_no_host_wait_and_few_events(simulator, monkeypatch):
    monkeypatch.setattr("aioflow.devices.cuda.launcher._IDLE_TIMEOUT", LIMIT)
    total = step = af.ones(16)
    for _ in range(1000):
        total = total + step
    launched(total)
    assert not simulator.counts.host_waits
    assert total.numpy()[0] == 1001
    counts = simulator.counts
    assert counts.event_records <= 20 and counts.event_waits == 0
    assert all(name.endswith("watcher") for name in counts.host_waits)
    assert counts.device_syncs == counts.spinning_waits == 0


def test_events_are_pooled(simulator):
    for _ in range(100):
        af.submit(int, reads=[af.ones(2)]).result()
    assert simulator.counts.event_records >= 100 > 20 * simulator.counts.events_created


async def test_a_slow_kernel_holds_up_no_loop_and_no_other_stream(hold):
    slow, stream = af.ones(100_000), af.Stream("cuda")
    _, release = hold(slow, stream=stream)
    download = asyncio.ensure_future(slow)
    await asyncio.sleep(0)
    launched(slow, stream=stream)
    assert (await (af.ones(100_000) + 1))[0] == 2
    assert not download.done()
    release()
    assert (await download)[0] == 1


def test_work_that_nobody_awaits_is_still_retired(aioflow_session):
    instruction = launched(af.ones(3))
    pause = threading.Event()
    while not instruction.done():
        pause.wait(0.01)
    assert aioflow_session.stats().pending == 0


def test_run_ahead_is_bounded(hold, aioflow_session):
    af.configure(high_water=50)
    tensor, deepest = af.zeros(4), []
    _, release = hold(tensor)

    def issue():
        for _ in range(500):
            tensor.__iadd__(1)
            deepest.append(aioflow_session.stats().pending)
            if deepest[-1] == 50:
                release()

    issue()
    assert max(deepest) == 50 and tensor.numpy()[0] == 500


def test_a_cancelled_writer_still_orders_those_around_it(hold, gate):
    tensor = af.zeros(100_000)
    _, release = hold(tensor)
    tensor += 1
    assert af.submit(int, af.submit(gate), writes=[tensor]).cancel()
    gate.open()
    with af.Stream("cuda"):
        tensor[...] = 5
    release()
    assert tensor.numpy()[0] == 5


async def test_nested_work_on_another_stream_follows_its_parent():
    tensor, other = af.zeros(100_000), af.Stream("cuda")

    async def parent(array):
        array += 1
        with other:
            tensor.__imul__(10)

    af.submit(parent, tensor, writes=[tensor])
    assert (await (tensor + 2))[0] == 12


def test_a_result_of_cupy_code_can_go_to_another_stream(cupy):
    made = af.submit(cupy.full, 1000, 2.0, stream=af.Stream("cuda"))
    assert (
        af.submit(lambda x: float((x * x).sum()), made, stream=af.Stream("cuda")).result() == 4000
    )


def test_a_raw_kernel_runs_as_an_op(cupy):
    if hasattr(cupy, "simulator"):
        cupy.simulator.register_kernel(
            "axpy", lambda a, x, y, out, n: np.add(a * x, y, out=out), writes=[3]
        )
    kernel = cupy.RawKernel(AXPY, "axpy")

    @af.op(shape=lambda a, x, y: x)
    def axpy(a, x, y):
        out = cupy.empty_like(x)
        kernel((-(-x.size // 256),), (256,), (np.float32(a), x, y, out, np.int32(x.size)))
        return out

    x = af.arange(1000, dtype=af.float32)
    with af.Stream("cuda"):
        assert_close(axpy(2, x, x + 1), 3 * np.arange(1000) + 1)


def test_nvtx_ranges_carry_instruction_names(simulator):
    af.submit(len, af.tanh(af.ones(2)), name="count").result()
    assert simulator.nvtx_ranges == ["full", "tanh", "count"]


def test_devices_do_not_mix():
    on_gpu, on_cpu = af.ones(2), af.ones(2, device="cpu")
    with pytest.raises(ValueError, match="add: operands are on cuda:0 and cpu"):
        on_gpu + on_cpu
    with pytest.raises(ValueError, match="cannot work on a tensor on cuda:0"):
        af.submit(len, on_gpu, stream=af.Stream("cpu"))
    with af.Stream("cpu"):
        assert_close(on_gpu + np.ones(2), [2, 2])


def test_without_the_event_wait_the_race_detector_fires(simulator, monkeypatch, hold):
    monkeypatch.setattr(CudaLauncher, "_wait_for", lambda *_: None)
    tensor = af.ones(100)
    _, release = hold(tensor)
    tensor += 1
    with af.Stream("cuda") as stream:
        launched(tensor * 2, stream=stream)
    release()
    af.synchronize()
    assert simulator.races
    simulator.races.clear()


def fail_once(monkeypatch, cupy, owner, name):
    """The next call reports that memory is short."""

    def fail(*args, **kwargs):
        monkeypatch.undo()
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    monkeypatch.setattr(owner, name, fail)


def test_an_error_that_passes_does_not_lose_the_gpu(cupy, simulator, monkeypatch):
    fail_once(monkeypatch, cupy, cupy.cuda, "Stream")
    with pytest.raises(af.DeviceUnavailable, match="full or taken"):
        af.submit(int, stream=af.Stream("cuda")).result()
    fail_once(monkeypatch, cupy, cupy.cuda.Event, "record")
    assert af.ones(2).numpy()[0] == 1


async def test_a_gpu_that_is_not_used_is_never_made_current(cupy, simulator, monkeypatch):
    chosen, choose = [], cupy.cuda.runtime.setDevice

    def note(index):
        chosen.append(index)
        choose(index)

    await af.session().areset()
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", note)
    assert (await af.ones(100_000, device="cuda:1"))[0] == 1
    await af.session().areset()
    assert set(chosen) == {1}


def test_a_stream_works_even_if_its_second_thread_is_refused(monkeypatch):
    start = threading.Thread.start

    def start_unless_watcher(thread):
        if thread.name.endswith("watcher"):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_watcher)
    assert (af.ones(2) + 1).numpy()[0] == 2


async def test_a_wait_that_times_out_takes_its_download_with_it(gate):
    tensor = af.ones(3)
    gate.hold(tensor)
    queued = set(pending_nodes())
    for _ in range(5):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tensor, 0.001)
    assert set(pending_nodes()) <= queued
    gate.open()
    assert (await tensor).tolist() == [1, 1, 1]
