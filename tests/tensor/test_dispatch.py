"""One route for every op: whether it runs in the caller or is queued must not show."""

import asyncio
import gc
import itertools
import re
import threading
import warnings
import weakref

import numpy as np
import pytest

import aioflow as af
from aioflow.tensor import UFUNCS

pytestmark = pytest.mark.parametrize("aioflow_device", ["cpu"], indirect=True)

ARRANGEMENTS = {
    "whole": lambda xp, x: x,
    "transposed": lambda xp, x: x.T,
    "reversed": lambda xp, x: x[::-1, ::-1],
    "one row repeated": lambda xp, x: xp.broadcast_to(x[0], x.shape),
    "one column repeated": lambda xp, x: xp.broadcast_to(x[:, :1], x.shape),
}
OPS = [
    "x + y",
    "x * 2",
    "x > y",
    "xp.abs(x)",
    "xp.where(x > y, x, y)",
    "xp.where(x > y, x, 0)",
    "xp.where(x > y, 1.5, y)",
    "xp.sum(x, axis=0)",
    "xp.sum(x, axis=1, keepdims=True)",
    "xp.sum(x)",
    "xp.sum(xp.stack([x, y]).transpose(2, 0, 1), axis=1)",
    "xp.mean(x)",
    "xp.mean(x, axis=-1)",
    "xp.max(x, axis=0)",
    "xp.any(x, axis=1)",
    "xp.argmax(x)",
    "xp.argmin(x, axis=0, keepdims=True)",
    "x @ y",
    "x @ y[0]",
    "x[0] @ y[1]",
    "xp.concat([x, y])",
    "xp.concat([x, y], axis=1)",
    "x.astype(xp.float64)",
    "x.copy()",
    "x[1, 2]",
    "x[1, 2] * y[0, 0] / 1.5",
    "x[1, 2] >= y[0, 0]",
    "xp.full(x.shape, 3, x.dtype)",
    "xp.ones_like(x)",
    "xp.arange(len(x))",
    "xp.eye(len(x), 4, 1)",
    "x ** 2 if x.dtype != bool else x.copy()",
    "xp.clip(x, 1, 2)",
    "xp.maximum(x, 1)",
    "xp.minimum(x, 1.5)",
    "xp.round(x) if x.dtype != bool else x.copy()",
    "xp.var(x, axis=0, ddof=1)",
    "xp.std(x, keepdims=True)",
    "xp.cumsum(x, axis=1)",
    "xp.stack([x, y])",
    "xp.repeat(x, 2, axis=1)",
    "x[x > y]",
    "x[xp.asarray([2, 0, -1])]",
    "x[:, xp.asarray([2, 0, -1])]",
    "xp.take(x, xp.asarray([2, 0, -1]))",
    "xp.dot(x[0], y)",
    "xp.einsum('ij,jk->ik', x[:3], y)",
]


def issued():
    return af.session().stats().issued


@pytest.mark.parametrize(
    ("dtype", "side"),
    [
        *itertools.product(["bool", "int8", "int64", "float16", "float32", "complex128"], [3, 70]),
        ("float32", 260),  # only floats have other kernels from 65,536 elements
    ],
)
def test_the_caller_and_a_stream_give_the_same_contiguous_result(dtype, side):
    hosts = (np.random.default_rng(0).random((2, side, side)) * 3).astype(dtype)
    stream = af.Stream()
    for source, arrange in itertools.product(OPS, ARRANGEMENTS.values()):

        def run(xp, source=source, arrange=arrange):
            x, y = (arrange(xp, xp.asarray(each)) for each in hosts)
            return eval(source, {"xp": xp, "x": x, "y": y})

        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            expected, here = np.asarray(run(np)), run(af)
            with stream:
                queued = run(af)
            af.synchronize()
        for result in (here, queued):
            array = result._buffer.array
            assert type(array) is np.ndarray and array.flags.c_contiguous, source
            assert (array.shape, array.dtype) == (expected.shape, expected.dtype), source
        if side < 100 or not re.search("@|dot|einsum", source):  # else it turns on BLAS's threads
            np.testing.assert_array_equal(here.numpy(), queued.numpy(), source)
        rounding = {"float16": 0.05, "float32": 1e-5, "complex128": 1e-12}.get(dtype, 1e-12)
        for result in (here, queued):
            np.testing.assert_allclose(result.numpy(), expected, rtol=rounding, err_msg=source)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "sigmoid", "gelu", "relu"])
@pytest.mark.parametrize("side", [3, 70, 200])
def test_activations_agree_in_the_caller_and_on_a_stream(name, side):
    host = np.random.default_rng(0).standard_normal((side, side), np.float32) * 3
    host[0, :2], host[1, 0] = (200, -200), np.nan
    here = getattr(af, name)(af.asarray(host))
    with af.Stream():
        queued = getattr(af, name)(af.asarray(host))
    np.testing.assert_array_equal(here.numpy(), queued.numpy())
    assert np.isnan(here.numpy()[1, 0]) and not np.isnan(here.numpy()[0]).any()


def test_where_keeps_every_bit():
    special = np.array([np.nan, -0.0, 0.0, np.inf, -np.inf, 5e-324] * 1000)
    mask = np.random.default_rng(0).random(special.size) > 0.5
    for other in (special[::-1], -0.0, np.nan):
        ours = af.where(af.asarray(mask), af.asarray(special), other)
        assert ours.tobytes() == np.where(mask, special, other).tobytes()


def test_every_kind_of_cheap_op_runs_in_the_caller():
    x, before = af.ones((4, 4)), issued()
    for source in OPS:
        eval(source, {"xp": af, "x": x, "y": x})
    for name in ("add", "exp", "logaddexp", "isnan"):
        getattr(af, name)(*[x] * UFUNCS[name].nin)
    x += 1
    x[1:] *= x[:-1]
    x[[0, 1]] = 5
    af.softmax(x), af.sort(x), x[x.argmax(0)], af.zeros(3), af.random.normal((3,))
    assert issued() == before


@pytest.mark.parametrize(
    "source",
    [
        "x @ x",
        "x**x",
        "af.sort(x)",
        "af.linalg.inv(x)",
        "x.astype(af.float16) * 2",
        "x[..., None] * x",
    ],
)
def test_a_costly_op_is_queued_though_its_operands_are_small(source):
    x = af.asarray(np.random.default_rng(0).random((200, 200), np.float32))
    before = issued()
    eval(source, {"af": af, "x": x})
    assert issued() > before


async def test_a_burst_of_middling_ops_holds_a_loop_only_briefly():
    x = af.asarray(np.ones(200_000, np.float32))
    for _ in range(2):  # each turn of the loop has its budget anew
        before = issued()
        results = [x + x for _ in range(100)]
        assert 80 < issued() - before < 100
        await asyncio.gather(*[each.ready() for each in results])


def test_an_op_in_the_caller_is_atomic_though_numpy_lets_go_of_the_gil():
    counter, torn = af.zeros(30_000), []

    def count():
        for _ in range(300):
            counter.__iadd__(1)
            torn.append(af.max(counter) - af.min(counter))

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(counter.numpy()) == {900}
    counter_reads = af.stack(torn).numpy()
    assert counter_reads.max() <= 0  # a later minimum may be greater, but none is ever less


@pytest.mark.parametrize("pending", [False, True])
def test_every_position_of_a_key_is_checked(gate, pending):
    host = np.arange(60).reshape(3, 4, 5)
    x = af.asarray(host)
    if pending:
        gate.hold(x)
    keys = [(i, ..., None, j) for i in range(-3, 3) for j in range(-5, 5)]
    parts = [x[::-1][key] for key in keys]
    for key in ((3, ..., None, 0), (0, ..., None, -6), (1 << 80, ..., None, 0)):
        with pytest.raises(IndexError, match=r"index: index .* is out of bounds"):
            x[::-1][key]
    x[1:]
    with pytest.raises(TypeError):
        x[1.0:]  # which equals a key that has a plan
    gate.open()
    assert [each.tolist() for each in parts] == [host[::-1][key].tolist() for key in keys]


def test_parameters_that_are_equal_but_not_the_same_do_not_share_a_kernel():
    x = af.ones(1)
    signs = [af.signbit(af.pad(x, 1, constant_values=zero))[0].item() for zero in (0.0, -0.0)]
    assert signs == [False, True]


def test_a_tensor_that_a_finalizer_brings_back_keeps_its_value():
    class Slot:
        def __del__(self):
            pool.append(self.tensor)

    pool, slot = [], Slot()
    slot.tensor, slot.cycle = af.ones(1_000_000), slot
    del slot
    af.synchronize()
    gc.collect()
    assert ((pool[0] + 41).numpy()[0], pool[0].numpy()[0]) == (42, 1)


async def test_an_array_is_not_handed_over_while_a_weak_reference_can_reach_its_tensor(gate):
    box = [af.ones(1_000_000)]
    gate.hold(box[0])
    weak = weakref.ref(box[0])
    fetching = asyncio.ensure_future(box.pop())
    tensor = weak()
    await asyncio.sleep(0)
    gate.open()
    (await fetching)[0] = 7
    assert tensor.numpy()[0] == 1
