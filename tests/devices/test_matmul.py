"""Products of a few rows with a large matrix, and of 16-bit floats, with and without llvmlite."""

import itertools
import math
import threading
import tracemalloc

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cpu import blas, jit, memory
from aioflow.devices.cpu.matmul import blocked, native
from aioflow.runtime import HANDOVER_COST
from aioflow.tensor import OPS
from tests.support import run_python

pytestmark = pytest.mark.parametrize("aioflow_device", ["cpu"], indirect=True)
FLOATS = ["float32", "float16", "bfloat16"]


@pytest.fixture(autouse=True)
def on_the_cpu(aioflow_device):
    pass


@pytest.fixture(params=["native", "numpy"])
def either_way(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(native, "is_enabled", lambda: False)


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(native, "_compiled", {})
    OPS["matmul"].forget_plans()
    yield
    OPS["matmul"].forget_plans()


def whole_numbers(shape, dtype):
    """Their sums are exact in float32, in any order."""
    values = np.random.default_rng(shape).integers(-8, 9, shape, np.int8)
    return af.asarray(values.astype(getattr(af, dtype)))


def assert_exact(left, right, dtype):
    with blas.one_thread():  # its idle threads would spin
        wanted = left.numpy().astype("float32") @ right.numpy().astype("float32")
    found = (left @ right).numpy()
    assert (found.dtype, found.shape) == (getattr(af, dtype), wanted.shape)
    assert np.array_equal(found.astype("float32"), wanted.astype(found.dtype).astype("float32"))


@pytest.mark.parametrize(
    ("activations", "weights"),
    [*zip(FLOATS, FLOATS, strict=True), *itertools.product(FLOATS[:1], FLOATS[1:])],
)
def test_every_order_layout_and_edge(activations, weights, either_way):
    # Whole tiles on one thread, then ragged ones on several.
    for depth, columns, heights in (256, 512, (1, 8)), (331, 811, (2, 3, 7, 13, 50)):
        by_row = whole_numbers((depth, columns), weights)
        by_column = whole_numbers((columns, depth), weights)
        for rows, matrix in itertools.product(heights, (by_row, by_column.T)):
            x = whole_numbers((rows, depth), activations)
            assert_exact(x, matrix, activations)
            assert_exact(matrix.T, x.T, activations)
    x = whole_numbers((2, 3, depth), activations)
    for matrix in by_row, by_column.T:
        assert_exact(x[0, 0], matrix, activations)
        assert_exact(matrix.T, x[0, 0], activations)
        assert_exact(x[:, -1:], matrix, activations)
        assert_exact(x[..., 5:300], matrix[5:300, 3:], activations)
        assert_exact(x[..., ::-1], matrix[::-1], activations)
        assert_exact(x, matrix[:, ::-1], activations)
        assert_exact(matrix.T, x.mT, activations)
    assert_exact(x, af.broadcast_to(by_row[0], (depth, columns)), activations)
    assert_exact(x, af.stack([by_row, by_column.T]), activations)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((2000,), (2000,)),
        ((0, 5), (5, 300)),
        ((2, 300, 0), (0, 300)),
        ((4, 3, 2, 64), (4, 1, 64, 90)),
        ((5, 1, 70, 64), (7, 64, 400)),
        ((600, 70), (70, 1100)),
        ((1100, 70), (70, 600)),
    ],
    ids=str,
)
def test_other_products_of_halves_are_summed_in_float32(left, right, dtype):
    assert_exact(whole_numbers(left, dtype), whole_numbers(right, dtype), dtype)
    assert_exact(whole_numbers(left, "float32"), whole_numbers(right, dtype), "float32")


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_a_row_gets_the_same_bits_alone_in_a_batch_and_in_a_graph(dtype):
    rng = np.random.default_rng(0)
    x, weights = (af.asarray(rng.normal(size=(n, 300)), dtype=dtype) for n in (9, 1501))
    for matrix in weights.T, weights.T.copy():
        batch = (x @ matrix).numpy()
        assert (x[4:5] @ matrix).numpy().tobytes() == batch[4].tobytes()
        graph = af.graph(lambda row, matrix=matrix: row @ matrix)
        assert graph(x[:1]).numpy().tobytes() == batch[0].tobytes()


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_compiled_casts_equal_numpys_for_every_value_and_tie(dtype):
    dtype = getattr(af, dtype)
    assert native.kernels_for(dtype)
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)[None, 1:]
    wide = np.empty(halves.shape, np.float32)
    with np.errstate(all="ignore"):
        native.copy(halves, wide)
        np.testing.assert_array_equal(wide, halves.astype(np.float32))
        tie = 1 << (12 if dtype == af.float16 else 15)
        near = (wide.view(np.uint32) + np.uint32([[0], [tie - 1], [tie], [tie + 1]])).view("f4")
        narrow = np.empty(near.shape, dtype)
        native.copy(near, narrow)
        np.testing.assert_array_equal(narrow.astype("f4"), near.astype(dtype).astype("f4"))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_widening_without_llvmlite_is_exact(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(getattr(af, dtype))
    with np.errstate(all="ignore"):
        for x in halves, halves[np.isfinite(halves.astype(np.float32))]:
            blocked._widen_by_shifting(x, wide := np.empty(x.shape, np.float32))
            np.testing.assert_array_equal(wide, x.astype(np.float32))


def test_infinities_stay_where_they_are_and_overflow_can_raise(either_way):
    weights = np.ones((400, 331), np.float32)
    weights[7, 5] = np.inf  # in the lanes that the first vector masks
    x = af.ones((2, 331), dtype="float32")
    with np.errstate(all="ignore"):
        found = (x @ af.asarray(weights).T).numpy()
    assert np.array_equal(found[1], np.where(np.arange(400) == 7, np.inf, 331))
    for dtype, huge in ("float32", 1e30), ("float16", 100):
        big = af.full((400, 331), huge, dtype=dtype)
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            (big[:2] @ big.T).numpy()


@pytest.mark.parametrize("rows", [2, 100])
def test_no_float32_copy_of_the_matrix_is_made(rows, either_way, monkeypatch):
    weights, x = af.ones((8000, 512), dtype=af.bfloat16), af.ones((rows, 512), dtype=af.bfloat16)
    (x @ weights.T).numpy()
    sizes, empty = [], memory.empty
    monkeypatch.setattr(memory, "empty", lambda s, d: sizes.append(math.prod(s)) or empty(s, d))
    tracemalloc.start()  # for NumPy's own allocations
    try:
        assert (x @ weights.T).numpy()[-1, -1] == 512
        assert tracemalloc.get_traced_memory()[1] < weights.nbytes / 4
    finally:
        tracemalloc.stop()
    assert max(sizes) < weights.size / 4


def test_a_stream_compiles_and_then_a_brief_product_may_run_in_the_caller(uncompiled, monkeypatch):
    compilers, compile_ = [], jit.function

    def recording(*arguments, **options):
        compilers.append(threading.current_thread())
        return compile_(*arguments, **options)

    monkeypatch.setattr(jit, "function", recording)
    x, weights = whole_numbers((2, 256), "float32"), whole_numbers((256, 512), "float32")
    assert_exact(x, weights, "float32")
    assert compilers
    assert threading.current_thread() not in compilers
    plan = OPS["matmul"].plan(x.device, [x._spec, weights._spec], {})
    assert plan.cost < HANDOVER_COST


@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_kernels_for_other_processors(uncompiled, monkeypatch, vector_bytes):
    monkeypatch.setattr(jit, "vector_bytes", lambda: vector_bytes)
    x, weights = whole_numbers((7, 331), "bfloat16"), whole_numbers((331, 331), "bfloat16")
    assert_exact(x, weights, "bfloat16")
    assert_exact(x, weights.T, "bfloat16")


def test_ordinary_work_imports_neither_ml_dtypes_nor_llvmlite():
    source = """
        (af.ones((900, 900), af.float32) @ af.ones(900, af.float32) + 1).numpy()
        print([name for name in ("ml_dtypes", "llvmlite") if name in sys.modules])
    """
    assert run_python(source, env={"AIOFLOW_DEVICE": "cpu"}).stdout == "[]\n"


def test_numpy_serves_if_llvmlite_fails(uncompiled, monkeypatch):
    def refuse():
        raise OSError("no executable memory")

    monkeypatch.setattr(jit, "_engine", refuse)
    x, weights = whole_numbers((2, 256), "float16"), whole_numbers((256, 256), "float16")
    with pytest.warns(RuntimeWarning, match="no executable memory"):
        assert_exact(x, weights, "float16")
    assert_exact(x, weights, "float16")
