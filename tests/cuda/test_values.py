"""Where CuPy, cuSOLVER or NVRTC would answer otherwise than NumPy: corrected or documented."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aioflow as af
from tests.cuda.nvrtc import assert_compiles


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint16"])
def test_integers_wrap_around_in_generated_kernels(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.max, limits.max // 3, 5], dtype)

    def mix(xp, x):
        scrambled = x * (limits.max // 2) + limits.max - abs(-x)
        return xp.where(scrambled < 0, x, scrambled), xp.sum(x * x, dtype=dtype)

    graph = af.graph(lambda x: mix(af, x))
    for _ in range(3):
        for ours, expected in zip(graph(af.asarray(x)), mix(np, x), strict=True):
            assert_array_equal(ours.numpy(), expected)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_a_nan_spoils_only_its_part_of_a_convolution(mode, dtype):
    signal, taps = np.arange(12).astype(dtype), np.array([1, 2, 4, 8], dtype)
    if signal.dtype.kind == "c":
        signal, taps = signal + 1j, taps - 2j
    signal[1] = np.nan
    for pair in ((signal, taps), (taps, signal), (signal[2:], signal[:4])):
        assert_array_equal(af.convolve(*map(af.asarray, pair), mode), np.convolve(*pair, mode))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nvrtc_compiles_the_convolution(dtype):
    from aioflow.devices.cuda.namespace import _convolution

    assert_compiles(_convolution(np.dtype(dtype)))


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn"])
def test_lengths_that_equal_the_shape_still_follow_their_axes(name):
    x = np.arange(15.0).reshape(3, 5)
    ours = getattr(af.fft, name)(af.asarray(x), s=x.shape, axes=(1, 0))
    assert_allclose(ours.numpy(), getattr(np.fft, name)(x, x.shape, (1, 0)), atol=1e-9)


def test_a_negative_zero_keeps_its_sign():
    assigned, part = af.ones(3), af.ones((2, 3))
    assigned[...] = -0.0
    part[1] = -0.0
    padded = af.pad(af.ones(1), 2, constant_values=-0.0)
    for each in (af.full(3, -0.0), af.full_like(part, -0.0), assigned, part[1], padded[:2]):
        assert np.signbit(each.numpy()).all()


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_only_the_matrices_that_have_no_cholesky_factor_give_nan(dtype, scale):
    stack = scale * np.array([[[4, 2], [2, 3]], [[1, 2], [2, 1]], [[0, 0], [0, 1]]], dtype)
    found = af.linalg.cholesky(af.asarray(stack)).numpy()
    assert_allclose(found[0], np.linalg.cholesky(stack[0]), rtol=1e-5)
    assert np.isnan(found[1:]).all()
    assert np.isnan(af.linalg.cholesky(af.asarray(stack[1])).numpy()).all()


def test_float16_is_accumulated_in_float32():
    x = af.asarray(np.tile(np.float16([0, 2]), 4000))
    assert (af.sum(x).item(), af.var(x).item(), af.std(x).item()) == (8000, 1, 1)
    assert af.sum(x.astype(af.float32), dtype=af.float16).item() == 8000
    assert af.prod(af.asarray(np.float16([512, 512, 1 / 512]))).item() == 512


@pytest.mark.parametrize("name", ["logical_and", "logical_or", "logical_xor", "logical_not"])
def test_complex_values_have_a_truth(name):
    x = np.array([0, 1j, 2, 0])
    operands = [x, x[::-1].real][: getattr(np, name).nin]
    assert_array_equal(getattr(af, name)(*map(af.asarray, operands)), getattr(np, name)(*operands))


@pytest.mark.parametrize(
    ("table", "sought"),
    [(np.int32([-1, 3]), np.uint32([2**32 - 1, 3])), (np.int64([2**24 + 1]), np.float32([2**24]))],
)
def test_searches_compare_in_the_promoted_dtype(table, sought):
    ours = af.asarray(table), af.asarray(sought)
    assert_array_equal(af.isin(*ours), np.isin(table, sought))
    assert_array_equal(af.searchsorted(*ours, side="right"), table.searchsorted(sought, "right"))


def test_float32_subnormals_are_flushed_by_arithmetic_but_survive_copies():
    tiny = af.asarray(np.float32([1e-40, 2e-38]))
    assert (tiny * 0.25).tolist() == [0, 0]
    assert tiny[::-1].copy().numpy()[1] > 0
    assert (af.asarray([1e-310]) * 0.25).item() > 0


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_a_negative_float_becomes_an_unsigned_zero(dtype):
    x = af.asarray([-3.0, 3.0])
    graph = af.graph(lambda x: (x * 2).astype(dtype) + 1)
    assert x.astype(dtype).tolist() == [0, 3]
    assert [graph(x).tolist() for _ in range(3)] == [[1, 7]] * 3


def test_decompositions_reconstruct_their_matrix():
    matrix = np.random.default_rng(0).normal(size=(4, 4, 2)) @ [1, 1j]
    u, values, vh = (each.numpy() for each in af.linalg.svd(af.asarray(matrix)))
    assert_allclose(u * values @ vh, matrix)
    for decompose, x in ((af.linalg.eig, matrix), (af.linalg.eigh, matrix + matrix.conj().T)):
        values, vectors = (each.numpy() for each in decompose(af.asarray(x)))
        assert_allclose(vectors * values @ np.linalg.inv(vectors), x)


@pytest.mark.parametrize("shape", [(4, 6), (3, 5)])
def test_irfftn_inverts_the_spectrum_of_a_real_signal(shape):
    x = np.random.default_rng(0).normal(size=shape)
    assert_allclose(af.fft.irfftn(af.fft.rfftn(af.asarray(x)), s=shape, axes=(0, 1)), x)
