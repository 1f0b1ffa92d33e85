import contextlib
import functools
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import aioflow as af
from aioflow.torch import from_torch, submit, to_torch, work
from tests.support import REAL_GPU, run_python


def test_tensors_pass_on_the_same_memory():
    theirs = torch.arange(6.0).reshape(2, 3).T.requires_grad_()
    ours = from_torch(theirs)
    ours += 1
    assert to_torch(ours).data_ptr() == theirs.data_ptr()
    assert theirs.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert to_torch(ours[::-1]).tolist() == theirs.flip(0).tolist()


async def test_a_module_runs_on_a_stream_with_our_tensors(gate):
    module, x = torch.nn.Linear(3, 2), af.ones((4, 3), dtype=af.float32)
    gate.hold(x)
    output = submit(module, x)
    x += 1
    assert not output.done()
    gate.open()
    assert torch.equal(await output, module(torch.ones(4, 3)))
    assert await submit(threading.get_ident) != threading.get_ident()


async def test_a_tensor_is_written_in_place_and_instructions_arrive_as_results():
    x = af.zeros(3)
    submit(functools.partial(torch.Tensor.add_, other=submit(torch.ones, 3)), x, writes=x)
    assert (await x).tolist() == [1, 1, 1]
    assert (await submit(torch.clone, af.arange(3)[::-1])).tolist() == [2, 1, 0]
    assert (await submit(torch.sum, af.broadcast_to(x, (2, 3)))).item() == 6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
async def test_the_callers_modes_hold_for_the_call_alone(mode):
    module, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    with af.Stream():
        with mode(), torch.autocast("cpu", torch.bfloat16):
            inside, expected = submit(module, x), module(x)
        found, after = await inside, await submit(module, x)
    assert (found.dtype, found.requires_grad) == (torch.bfloat16, expected.requires_grad)
    assert found.is_inference() == expected.is_inference()
    assert (after.dtype, after.requires_grad) == (torch.float32, True)


async def test_calls_take_turns_unless_they_say_what_they_use(gate):
    one, other, log = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), []
    with af.Stream():
        submit(gate), submit(gate, writes=one)
    gate.wait_until_reached()
    held = [submit(list.append, log, "undeclared"), submit(log.append, "reader", reads=[one])]
    await submit(log.append, "free", writes=other)
    assert log == ["free"]
    gate.open()
    await af.drain()
    assert all(each.done() for each in held) and len(log) == 3


async def test_a_failure_shows_the_issuing_line():
    failed = submit(torch.nn.Linear(3, 2), torch.ones(5))
    with pytest.raises(RuntimeError, match="shapes") as caught:
        await failed
    assert "failed = submit(torch.nn.Linear" in "".join(traceback.format_exception(caught.value))


@pytest.mark.skipif(REAL_GPU, reason="stands in for torch's CUDA streams")
async def test_on_a_gpu_torch_gets_the_streams_cuda_stream_after_the_callers_work(monkeypatch):
    """This torch has no CUDA, so CuPy's simulated streams play the part of its own."""
    import cupy

    callers, event = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event()
    with callers:
        x = cupy.full(1000, 3.0)

    def record_event():
        event.record(callers)
        return SimpleNamespace(cuda_event=event.ptr, device=torch.device("cuda:0"))

    current = SimpleNamespace(device=torch.device("cuda:0"), record_event=record_event)
    entered = []
    stand_in = SimpleNamespace(
        current_stream=lambda device: current,
        ExternalStream=lambda pointer, device: pointer,
        stream=lambda pointer: contextlib.nullcontext(entered.append(pointer)),
    )
    monkeypatch.setattr(work.torch, "cuda", stand_in)
    stream = af.Stream("cuda:0")
    pointer, doubled = await submit(
        lambda: (cupy.cuda.get_current_stream().ptr, x * 2), stream=stream
    )
    assert entered == [pointer] and pointer not in (0, callers.ptr)
    np.testing.assert_array_equal(doubled.get(), 6.0)


@pytest.mark.skipif(not (REAL_GPU and torch.cuda.is_available()), reason="needs torch with CUDA")
async def test_a_training_step_on_a_real_gpu():
    module, x = torch.nn.Linear(64, 1).cuda(), af.ones((8, 64), dtype=af.float32, device="cuda")
    await submit(lambda batch: module(batch).sum().backward(), x * 2)
    assert (await from_torch(module.weight.grad)).tolist() == [[16] * 64]


def test_bfloat16_is_shared_both_ways():
    theirs = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    for ours in from_torch(theirs.T).T, af.from_dlpack(theirs), af.asarray(theirs, copy=False):
        assert ours.dtype == af.bfloat16
        ours += 1
        for back in to_torch(ours), torch.from_dlpack(ours), torch.from_dlpack(ours.__dlpack__()):
            assert (back.dtype, back.data_ptr()) == (torch.bfloat16, theirs.data_ptr())
    assert theirs.tolist() == af.asarray(theirs).tolist() == [[3, 4, 5], [6, 7, 8]]
    assert submit(lambda t: (t.dtype, t.sum().item()), ours).result() == (torch.bfloat16, 33)


async def coroutine():
    raise AssertionError


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: submit(coroutine), "must be a plain function"),
        (lambda: from_torch(np.ones(2)), "expected a torch tensor, not numpy.ndarray"),
        (lambda: to_torch(torch.ones(2)), "expected an aioflow tensor"),
    ],
)
def test_bad_input(call, text):
    with pytest.raises(TypeError, match=text):
        call()


def test_missing_torch_names_the_extra():
    done = run_python("sys.modules['torch'] = None; import aioflow.torch")
    assert done.returncode == 1 and "the `torch` extra" in done.stderr
