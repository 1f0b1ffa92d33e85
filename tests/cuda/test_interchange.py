import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import aioflow as af
from aioflow import devices
from aioflow.testing import assert_close


class OnlyInterface:
    def __init__(self, array):
        self.array = array

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__


@pytest.mark.parametrize("take", [af.from_dlpack, lambda x: af.asarray(OnlyInterface(x))])
def test_an_import_shares_memory_and_follows_the_producers_stream(cupy, take):
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        array = cupy.arange(12).reshape(3, 4) * 2
        tensor = take(array[:, 1::2])
        tensor += 1
        assert_close(tensor.T, (np.arange(12).reshape(3, 4)[:, 1::2] * 2 + 1).T)
        assert array.get()[0].tolist() == [0, 3, 4, 7]
    theirs.synchronize()


@pytest.mark.parametrize("take", ["from_dlpack", "asarray"])
def test_an_export_shares_memory_and_orders_the_consumers_stream(cupy, take):
    tensor = af.arange(100_000) * 2
    earlier_reader = tensor + 0
    with cupy.cuda.Stream(non_blocking=True):
        array = getattr(cupy, take)(tensor[1:])
        array += 1
        assert array.get()[0] == 3
    assert (earlier_reader.numpy()[1], tensor.numpy()[1]) == (2, 3)


def test_hand_over_makes_no_host_wait(cupy, simulator, hold):
    tensor = af.ones(100_000)
    _, release = hold(tensor)
    with cupy.cuda.Stream(non_blocking=True):
        borrowed = cupy.from_dlpack(tensor)
        back = af.asarray(borrowed * 2) + af.asarray(OnlyInterface(borrowed * 3))
    assert "MainThread" not in simulator.counts.host_waits
    release()
    assert back.numpy()[0] == 5


def test_a_spoilt_tensor_is_not_exported(cupy):
    tensor = af.ones(2)
    af.submit(lambda: 1 / 0, writes=[tensor])
    with pytest.raises(ZeroDivisionError):
        cupy.from_dlpack(tensor)
    assert not hasattr(af.ones(2, device="cpu"), "__cuda_array_interface__")


def like_torch(stream, event):
    device = SimpleNamespace(index=0)
    return {
        "torch stream": SimpleNamespace(cuda_stream=stream.ptr, device=device),
        "torch event": SimpleNamespace(cuda_event=event.ptr, device=device),
    }


@pytest.mark.parametrize("kind", ["stream", "event", "torch stream", "torch event"])
async def test_a_foreign_stream_or_event_is_awaited(cupy, simulator, kind):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kernel = simulator.hold()
        event = stream.record()
    waiting = af.cuda.wait(({"stream": stream, "event": event} | like_torch(stream, event))[kind])
    task = asyncio.ensure_future(waiting)
    await af.cuda.wait(cupy.cuda.Stream(non_blocking=True))
    assert (await af.ones(1))[0] == 1 and not task.done()
    kernel.release()
    await task
    assert "MainThread" not in simulator.counts.host_waits


def test_gpu_work_can_follow_a_foreign_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        array = cupy.ones(100_000) * 3
    total = af.submit(
        lambda: float(array.sum()), reads=[af.cuda.wait(theirs)], stream=af.Stream("cuda")
    )
    assert total.result() == 300_000
    with pytest.raises(TypeError, match="stream or event, not int"):
        af.cuda.wait(3)


def test_a_copy_of_a_foreign_array_is_made_before_its_owner_goes_on(cupy):
    theirs, host = cupy.ones(4), np.ones(4)
    copies = [
        af.asarray(theirs, copy=True),
        af.asarray(theirs, dtype=af.float32),
        af.from_dlpack(theirs, device="cpu"),
        af.from_dlpack(host, device="cuda"),
    ]
    theirs[...] = host[...] = 7
    assert [each.numpy()[0] for each in copies] == [1] * 4


def test_an_op_that_returns_borrowed_memory_gets_a_copy(cupy):
    tensor = af.ones(2)
    result = af.op(cupy.from_dlpack)(tensor)
    result += 5
    assert tensor.numpy()[0] == 1


def test_a_rank_that_owns_another_gpu_never_touches_gpu_0(cupy, simulator, monkeypatch):
    for module in devices.cuda, devices.cuda.discovery:
        monkeypatch.setattr(module, "own_gpu", lambda: (1, 2))
    chosen, choose = set(), cupy.cuda.runtime.setDevice

    def on_a_new_thread(action):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(action).result()

    def theirs():
        cupy.cuda.Device(1).use()
        event = cupy.cuda.Event()
        event.record()
        return cupy.ones(3), cupy.ones(0), event

    array, empty, event = on_a_new_thread(theirs)
    interfaces = [{"__cuda_array_interface__": x.__cuda_array_interface__} for x in (array, empty)]
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda i: chosen.add(i) or choose(i))
    for interface in interfaces:
        tensor = on_a_new_thread(partial(af.asarray, SimpleNamespace(**interface)))
        assert tensor.device == "cuda:1" and tensor.numpy().all()
    on_a_new_thread(lambda: af.cuda.wait(event).result())
    on_a_new_thread(lambda: af.ones(2).__cuda_array_interface__)
    af.synchronize()
    assert chosen == {1}
