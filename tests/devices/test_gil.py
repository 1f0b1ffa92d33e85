"""Long ops let go of the GIL, so that the caller's loop runs meanwhile."""

import itertools
import threading

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cpu import gufuncs, lapack, scatter

pytestmark = pytest.mark.parametrize("aioflow_device", ["cpu"], indirect=True)
DTYPES = ["int32", "float32", "float64", "complex64", "complex128"]


@pytest.fixture(autouse=True)
def on_the_cpu(aioflow_device):
    pass


@pytest.fixture
def kernels_run(monkeypatch):
    """The names of the kernels that ran without the GIL."""
    names, run = [], gufuncs.run

    def recording(gufunc, inputs, outputs):
        if ran := run(gufunc, inputs, outputs):
            names.append(gufunc.__name__)
        return ran

    monkeypatch.setattr(gufuncs, "run", recording)
    return names


def sample(shape, dtype="float64"):
    real, imag = np.random.default_rng(0).normal(0, 2, (2, *shape))
    return (real + 1j * imag if "complex" in dtype else real).astype(dtype)


def assert_same(found, expected):
    if not isinstance(expected, tuple):
        found, expected = (found,), (expected,)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_another_thread_runs_while_a_kernel_does():
    left, out = np.ones((20, 200_000), np.int64), np.zeros((20, 20), np.int64)
    thread = threading.Thread(target=gufuncs.run, args=(np.matmul, [left, left.T], [out]))
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(np.count_nonzero(out))
    assert seen - {0, out.size}, "the result was never seen half written"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["svdvals", "eigvals", "eigvalsh", "det", "slogdet"])
def test_square_matrices_give_numpys_very_bits(name, dtype, kernels_run):
    stack = sample((2, 3, 9, 18), dtype)[::-1, :, :, ::2]
    for x in (stack, stack[0, 0].T, np.broadcast_to(stack[0, 0], (2, 9, 9))):
        expected = getattr(np.linalg, name)(x)
        if name == "eigvals":
            expected = expected.astype(np.result_type(expected, np.complex64))
        assert_same(getattr(lapack, name)(x), expected)
    assert len(kernels_run) == 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(12, 5), (5, 12), (2, 7, 7)])
def test_other_shapes_give_numpys_very_bits(shape, dtype, kernels_run):
    x = sample(shape, dtype)
    assert_same(lapack.svdvals(x), np.linalg.svdvals(x))
    for mode in ("reduced", "complete"):
        assert_same(lapack.qr(x, mode), np.linalg.qr(x, mode))
    a, b = x[..., :5, :5], sample((*shape[:-2], 5, 2), "float32")
    assert_same(lapack.solve(a, b), np.linalg.solve(a, b))
    np.testing.assert_array_equal(x, sample(shape, dtype))
    assert len(kernels_run) == 4


@pytest.mark.parametrize(
    ("kernel", "call"),
    [
        ("svd", lambda xp, x: xp.linalg.svdvals(x)),
        ("svd", lambda xp, x: xp.linalg.matrix_rank(x)),
        ("svd", lambda xp, x: xp.linalg.lstsq(x, x[0])[0]),
        ("svd", lambda xp, x: xp.linalg.norm(x, 2)),
        ("eigvals", lambda xp, x: xp.sort(abs(xp.linalg.eigvals(x)))),
        ("eigvalsh_lo", lambda xp, x: xp.linalg.eigvalsh(x)),
        ("det", lambda xp, x: xp.linalg.det(x)),
        ("slogdet", lambda xp, x: xp.linalg.slogdet(x)[1]),
        ("solve", lambda xp, x: xp.linalg.solve(x, x[0])),
        ("qr_r_raw", lambda xp, x: xp.linalg.qr(x)[1]),
        ("matmul", lambda xp, x: xp.tile(x[:20], 400) @ xp.tile(x[:20], 400).T),
        ("matmul", lambda xp, x: xp.tile(x[:20] > 0, (2, 1, 400)) @ xp.tile(x[:12], 400).T),
    ],
)
def test_large_ops_with_few_results_run_without_the_gil(kernel, call, kernels_run):
    x = sample((100, 100))
    np.testing.assert_allclose(call(af, af.asarray(x)).numpy(), call(np, x), rtol=1e-8, atol=1e-8)
    af.synchronize()  # the solution of lstsq does not wait for its singular values
    assert kernel in kernels_run


def test_failures_are_still_reported():
    spoilt, huge = af.full((100, 100), np.nan), af.eye(100) * 1e200
    for failing in (af.linalg.svdvals, af.linalg.eigvals, af.linalg.eigvalsh):
        with pytest.raises(np.linalg.LinAlgError):
            failing(spoilt).numpy()
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        af.linalg.solve(af.zeros((100, 100)), af.ones(100)).numpy()
    for overflowing in (af.linalg.det, lambda x: af.tile(x[:20], 400) @ af.tile(x[:20], 400).T):
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            overflowing(huge).numpy()


def test_numpy_serves_when_it_offers_no_kernel(monkeypatch):
    monkeypatch.setattr(lapack, "_KERNELS", None)
    x = sample((6, 6))
    assert_same(lapack.svdvals(x), np.linalg.svdvals(x))
    assert_same(lapack.qr(x, "reduced"), np.linalg.qr(x))


def test_scattering_in_blocks_adds_as_numpy_does(monkeypatch):
    monkeypatch.setattr(scatter, "_VECTOR_BLOCK", 7)
    monkeypatch.setattr(scatter, "_BLOCK_ELEMENTS", 7)
    places = np.random.default_rng(0).integers(-30, 30, (5, 6))
    for shape, key, value in [
        ((30,), (places,), lambda _: sample((6,))),
        ((30,), (..., places), lambda _: np.array(2.0)),
        ((30,), (places.ravel(),), lambda out: out),
        ((30,), (places.ravel() > 0,), lambda out: out[:1]),
        ((30, 2, 4), (places,), lambda _: sample((6, 1, 4))),
    ]:
        ours, theirs = sample(shape), sample(shape)
        scatter.add_at(ours, key, value(ours))
        np.add.at(theirs, key, np.broadcast_to(value(theirs), theirs[key].shape).copy())
        assert_same(ours, theirs)


def test_a_vector_of_values_broadcasts_over_a_matrix_of_positions():
    assert af.scatter_add(af.zeros(2), [[0, 1], [0, 1]], [1.0, 10.0]).tolist() == [2, 20]


def test_every_diagonal_of_eye():
    for rows, columns, k in itertools.product(range(4), range(4), range(-5, 6)):
        assert_same(af.eye(rows, columns, k).numpy(), np.eye(rows, columns, k))
