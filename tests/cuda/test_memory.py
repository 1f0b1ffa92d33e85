import threading

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cuda import transfers
from aioflow.devices.cuda.launcher import CudaLauncher
from aioflow.testing import assert_close
from tests.cuda.test_streams import launched

ELEMENTS = 1 << 17
NBYTES = 8 * ELEMENTS


def live_bytes():
    return af.default_device()._memory()[0]


@pytest.mark.parametrize("protected", [True, False])
def test_memory_in_use_on_another_stream_is_not_reused(
    hold, simulator, monkeypatch, gate, protected
):
    if not protected:
        monkeypatch.setattr(CudaLauncher, "_is_last_use", lambda _, record: record.weight.orphaned)
    source, other = af.ones(ELEMENTS), af.Stream("cuda")
    af.synchronize()
    _, release = hold(stream=other)
    gate.hold(stream=other)
    with other:
        total = af.sum(source)
    del source
    gate.open()
    launched(total, stream=other)
    af.zeros(ELEMENTS).numpy()
    release()
    assert (total.item() == ELEMENTS) == protected
    assert bool(simulator.races) != protected
    simulator.races.clear()


def test_a_result_in_a_buffer_from_another_stream_is_not_reused_early(hold, gate):
    source, other = af.ones(ELEMENTS), af.Stream("cuda")
    af.synchronize()
    _, release = hold(stream=other)
    gate.hold(stream=other)
    with other:
        total = af.sum(source * 2)
    del source
    gate.open()
    launched(total, stream=other)
    af.zeros(ELEMENTS).numpy()
    release()
    assert total.item() == 2 * ELEMENTS


def test_temporaries_on_one_stream_are_reused_before_they_complete(hold, gate):
    total, before = af.ones(ELEMENTS), live_bytes()
    _, release = hold(total)
    gate.hold(total)
    for _ in range(50):
        total = total + 1
    gate.open()
    launched(total)
    assert live_bytes() - before <= 3 * NBYTES
    release()
    assert total.numpy()[0] == 51


def test_copies_overlap_a_kernel_that_is_still_running(hold):
    earlier = af.ones(ELEMENTS)
    af.synchronize()
    kernel, release = hold(af.ones(1))
    assert earlier.numpy()[0] == 1
    assert af.asarray(np.full(ELEMENTS, 3.0)).numpy()[0] == 3
    assert not kernel.done()
    release()


def test_no_more_is_pinned_than_is_counted_and_evicted_buffers_are_unpinned(simulator):
    from aioflow.devices.cuda.transfers import staging

    af.configure(cache_bytes=3 << 20)
    for megabytes in (1.1, 2.1, 2.4, 4.2, 0.6):
        af.ones(int(megabytes * 2**20), dtype=af.uint8).numpy()
        af.synchronize()
    af.ones(1).numpy()
    af.synchronize()
    assert 0 < simulator.counts.pinned_bytes <= staging.cached_bytes + staging.leased_bytes


def test_a_stream_that_another_library_holds_outlives_a_reset(cupy):
    from aioflow.devices.cuda.launcher import running_launcher

    def lend():
        return running_launcher().lend_stream()

    handles = set()
    for _ in range(3):
        handles.add(af.submit(lend, stream=af.Stream("cuda")).result())
        af.session().reset()
        assert [cupy.cuda.runtime.streamQuery(each) for each in handles] == [0]
    af.ones(1).device._lent_streams.clear()


def test_pinned_buffers_are_pooled_and_never_reach_the_user(simulator):
    for step in range(20):
        value = (af.asarray(np.full(ELEMENTS, step)) + 1).numpy()
        assert value[-1] == step + 1 and not transfers.staging.owns(value)
        af.synchronize()
    assert simulator.counts.pinned_allocations <= 4
    assert all(name.endswith("watcher") for name in simulator.counts.host_waits)


@pytest.mark.parametrize("size", [0, 6, ELEMENTS])
def test_strided_tensors_move_between_all_devices(size):
    array = np.arange(size).reshape(2, -1 if size else 0)
    tensor = af.asarray(array, device="cpu")
    for device in [f"cuda:{index}" for index in range(af.cuda.device_count())] + ["cuda", "cpu"]:
        tensor, array = tensor.T[::-1].to_device(device), array.T[::-1]
    assert_close(tensor, array)


def test_a_host_tensor_may_be_changed_right_after_its_upload():
    host = af.ones(ELEMENTS, device="cpu")
    uploaded = host.to_device("cuda")
    host += 1
    assert (uploaded.numpy()[-1], host.numpy()[-1]) == (1, 2)


def test_out_of_memory_waits_for_pending_frees(hold, simulator, monkeypatch):
    simulator.set_memory_limit(live_bytes() + NBYTES * 3 // 2)
    large, other = af.ones(ELEMENTS), af.Stream("cuda")
    _, release = hold(large, stream=other)
    del large
    starving = threading.Event()
    monkeypatch.setattr("gc.collect", lambda: starving.set())
    second = af.full(ELEMENTS, 2.0)
    starving.wait()
    release()
    assert second[0].item() == 2


def test_out_of_memory_fails_one_instruction(simulator):
    simulator.set_memory_limit(live_bytes() + NBYTES // 2)
    with pytest.raises(af.OutOfMemoryError, match=r"cuda:0: could not allocate 1,048,576 .* free"):
        af.ones(ELEMENTS).numpy()
    assert af.ones(2).numpy().tolist() == [1, 1]


def test_reset_returns_memory_and_threads_and_keeps_values(aioflow_session):
    kept = af.asarray(np.ones(ELEMENTS)) * 2 + af.ones(ELEMENTS)
    kept.numpy()
    cached = af.default_device()._memory()[1]
    aioflow_session.reset()
    assert af.default_device()._memory()[1] < cached
    assert transfers.staging.cached_bytes == aioflow_session.stats().threads == 0
    assert not [thread for thread in threading.enumerate() if "aioflow-cuda" in thread.name]
    assert (kept + 1).numpy()[0] == 4


def test_dropped_streams_are_reused(simulator):
    for _ in range(50):
        stream = af.Stream("cuda")
        af.submit(int, stream=stream).result()
        stream.close()
    assert simulator.counts.streams_alive == 1
