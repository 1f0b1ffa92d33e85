"""Tensors among NumPy arrays, torch tensors and Python's own protocols."""

import asyncio
import copy
import operator
import warnings

import numpy as np
import pytest

import aioflow as af
from aioflow.runtime import waiting
from aioflow.testing import assert_close
from tests.tensor.standard import ONE_OF_EACH_KIND

on_the_cpu = pytest.mark.parametrize("aioflow_device", ["cpu"], indirect=True)

ARITHMETIC = [
    "add",
    "and_",
    "floordiv",
    "lshift",
    "matmul",
    "mod",
    "mul",
    "or_",
    "pow",
    "rshift",
    "sub",
    "truediv",
    "xor",
]
COMPARISONS = ["eq", "ge", "gt", "le", "lt", "ne"]


def test_asarray_gives_a_copy_of_the_value():
    tensor = af.arange(4)[::-1]
    array = np.asarray(tensor)
    array[0] = 9
    assert type(array) is np.ndarray and tensor.tolist() == [3, 2, 1, 0]
    assert np.array([tensor, tensor], np.float32).dtype == np.float32
    with pytest.raises(ValueError, match="always handed over as a copy"):
        np.asarray(tensor, copy=False)


def test_a_tensor_anywhere_in_a_list_counts_as_its_value():
    assert af.asarray([*range(50), af.asarray(0.5) * 2]).tolist() == [*range(50), 1.0]


def test_operators_take_an_ndarray_on_either_side_and_do_not_wait(gate):
    values, array = np.array([[1, 2], [3, 4]]), np.array([[2, 1], [3, 2]], np.int8)
    tensor, results = af.asarray(values), []
    gate.hold(tensor)
    for name in ARITHMETIC + COMPARISONS:
        function = getattr(operator, name)
        for other in [array] if name == "matmul" else [array, array[0], array[0, 0]]:
            results.append((function(tensor, other), function(values, other)))
            results.append((function(other, tensor), function(other, values)))
    array[:] = 0  # it was read at issue
    gate.open()
    for ours, theirs in results:
        assert isinstance(ours, af.Tensor) and ours.device == tensor.device
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_in_place_operators_change_the_left_side():
    tensor, array = af.ones(2), np.ones(2)
    same_tensor, same_array = tensor, array
    tensor += array
    array += tensor
    assert tensor is same_tensor and array is same_array
    assert (tensor.tolist(), array.tolist()) == ([2, 2], [3, 3])


def test_plain_ufunc_calls_give_tensors_and_do_not_wait(gate):
    tensor, total = af.asarray([1.0, 4.0]), af.zeros(2)
    gate.hold(tensor)
    results = [np.sqrt(tensor), np.maximum(np.array([2, 2]), tensor), np.matmul(tensor, tensor)]
    assert np.multiply(tensor, 2, out=total) is total
    np.add.at(total, [0, 0], tensor)
    gate.open()
    assert [each.tolist() for each in (*results, total)] == [[1, 2], [2, 4], 17, [7, 8]]
    assert {type(each) for each in results} == {af.Tensor}


def test_the_rest_of_numpy_works_on_the_value():
    array = np.array([1.0, 8.0, 3.0])
    for function in [
        np.cbrt,
        np.add.accumulate,
        np.sum,
        np.sort,
        np.linalg.norm,
        lambda x: np.multiply.outer(x, array),
        lambda x: np.add(x, 1, out=np.zeros(3), where=x > 2),
        lambda x: np.concatenate([array, x]),
        lambda x: np.polyfit(array, x, 1),
    ]:
        result = function(af.asarray(array))
        assert type(result) is type(function(array))
        np.testing.assert_array_equal(result, function(array))
    with pytest.raises(TypeError, match=r"numpy\.cbrt cannot write into a tensor"):
        np.cbrt(array, out=af.zeros(3))


@on_the_cpu
@pytest.mark.parametrize("name", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
def test_dlpack_shares_memory_both_ways(name, dtype, gate):
    library = pytest.importorskip(name)
    theirs = library.zeros((3, 4), dtype=getattr(library, dtype))
    ours = af.from_dlpack(theirs.T[::2])
    assert (ours.shape, ours.dtype) == ((2, 3), dtype)
    gate.hold(ours)
    ours[1, 1] = 1
    gate.open()
    back = library.from_dlpack(ours[1])  # it waits for the write
    assert back.tolist() == [0, 1, 0] and theirs[1, 2] == 1
    back[0] = 1
    assert ours[1].tolist() == [1, 1, 0]
    copies = af.from_dlpack(theirs, copy=True), af.asarray(theirs)
    theirs[:] = 0
    assert [af.count_nonzero(each).item() for each in (*copies, ours)] == [2, 2, 0]


@on_the_cpu
def test_exported_memory_outlives_its_tensor_and_is_not_reused():
    torch = pytest.importorskip("torch")
    lent = [library.from_dlpack(af.ones(100_000) * 2) for library in (np, torch)]
    for _ in range(3):
        (af.zeros(100_000) + 5).numpy()
    assert [float(each.max()) for each in lent] == [2, 2]


@on_the_cpu
def test_a_reversed_view_is_exported_as_a_copy_because_torch_would_abort():
    torch = pytest.importorskip("torch")
    backwards = af.arange(3)[::-1]
    assert torch.from_dlpack(backwards).tolist() == [2, 1, 0]
    assert np.from_dlpack(backwards, copy=False).strides == (-8,)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, af.Tensor.copy])
def test_a_copy_is_taken_in_program_order_without_waiting(duplicate, gate):
    tensor = af.arange(4)
    gate.hold(tensor)
    taken = duplicate(tensor[::-2])
    tensor += 10
    taken += 1
    gate.open()
    assert (taken.tolist(), tensor.tolist()) == ([4, 2], [10, 11, 12, 13])
    first, second = copy.deepcopy([tensor, tensor])
    assert first is second is not tensor


def test_repr_shows_a_finished_value_or_says_why_not(gate, aioflow_device):
    tensor, spoilt = af.asarray([[1, 2]]), af.ones(1)
    af.synchronize()
    assert repr(tensor) == f"Tensor([[1, 2]], shape=(1, 2), dtype=int64, device={aioflow_device!r})"
    failing = af.submit(lambda: 1 / 0, writes=[spoilt])
    with pytest.raises(ZeroDivisionError):
        failing.result()
    assert repr(spoilt).startswith("Tensor(<failed>, shape=(1,)")
    gate.hold(tensor)
    assert repr(tensor[tensor > 1]).startswith("Tensor(<pending>, shape=?, dtype=int64")
    gate.open()


def test_plain_code_prints_what_numpy_would():
    with af.Stream(af.default_device()):
        tensor = af.arange(3) / 4
        assert (str(tensor), f"{tensor[1]} {tensor[2]:.2f}") == ("[0.   0.25 0.5 ]", "0.25 0.50")
        assert (round(tensor[1], 1), round(tensor.sum())) == (0.2, 1)
        assert tensor.tobytes() == (np.arange(3) / 4).tobytes()


async def test_printing_never_blocks_a_loop(gate, aioflow_device):
    tensor = af.arange(2)
    gate.hold(tensor)
    assert str(tensor) == f"{tensor}" == repr(tensor) and "<pending>" in str(tensor)
    gate.open()
    await tensor.ready()
    assert str(tensor) == "[0 1]" if aioflow_device == "cpu" else "<on the device>" in str(tensor)


FLOATING_POINT_FAULTS = {
    "operator": lambda x: 1 / x,
    "in place": lambda x: operator.itruediv(x + 1, x),
    "expression": lambda x: af.log(x * 2) + 1,
    "reduction": lambda x: af.sum(x + 1e308),
    "matmul": lambda x: (x + 1e200).reshape(-1, 2) @ af.full((2, 2), 1e200),
    "cast": lambda x: (x + 1e200).astype(af.float32),
}


@on_the_cpu
@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize("size", [4, 1 << 20])
@pytest.mark.parametrize("fault", FLOATING_POINT_FAULTS.values(), ids=FLOATING_POINT_FAULTS)
def test_errstate_at_issue_holds_where_the_op_runs(fault, size, pending, gate):
    zeros = af.zeros(size)
    if pending:
        gate.hold(zeros)
    with af.errstate(all="ignore"):
        ignoring = fault(zeros)
    with np.errstate(all="raise"):
        raising = fault(zeros)
    gate.open()
    with np.errstate(all="raise"):
        assert np.isinf(ignoring.numpy()).all()
    with pytest.raises(FloatingPointError):
        raising.numpy()


BLOCKING_READS = {
    "t.numpy()": "await t",
    "t.item()": "(await t).item()",
    "float(t)": "float(await t)",
    "bool(t)": "bool(await t)",
    "t.tolist()": "(await t).tolist()",
    "f'{t:.1f}'": "format(await t, ...)",
    "np.asarray(t)": "await t",
    "np.median(t)": "await t",
    "np.from_dlpack(t, device='cpu')": "await t.ready()",
    "t[t > 0].shape": "await t.ready()",
    "af.submit(len, t).result()": "await instruction",
    "af.synchronize()": "await af.drain()",
}


@pytest.mark.parametrize("aioflow_device", ONE_OF_EACH_KIND, indirect=True)
@pytest.mark.parametrize("debug", [True, False])
@pytest.mark.parametrize("read", BLOCKING_READS)
def test_debug_mode_warns_of_a_blocking_read(read, debug, gate, monkeypatch):
    def release_once_blocked(*args, subscribe=waiting.subscribe, **options):
        subscribe(*args, **options)
        gate.open()

    async def main():
        tensor = af.ones(1)
        gate.hold(tensor)
        exec(compile(f"\n\n{read}", "handler.py", "exec"), {"af": af, "np": np, "t": tensor})

    monkeypatch.setattr(waiting, "subscribe", release_once_blocked)
    with warnings.catch_warnings(record=True, action="always") as caught:
        asyncio.run(main(), debug=debug)
    assert bool(caught) == debug
    for warning in caught:
        assert (warning.filename, warning.lineno) == ("handler.py", 3)
        assert str(warning.message).endswith(f"at handler.py:3; use `{BLOCKING_READS[read]}`")


def test_debug_mode_is_silent_about_awaits_and_other_threads():
    async def main():
        with af.Stream(af.default_device()):
            tensor = af.ones(2) * 2
        return await tensor, await asyncio.to_thread((tensor + 1).numpy)

    assert_close(asyncio.run(main(), debug=True), ([2, 2], [3, 3]))
