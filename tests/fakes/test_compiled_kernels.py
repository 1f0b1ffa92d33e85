"""The simulator runs CUDA C, and notices what a kernel must not do."""

import numpy as np
import pytest

from aioflow.devices.cuda.kernels import Kernel, steps
from tests.cuda.nvrtc import assert_compiles, nvrtc_errors
from tests.support import REAL_GPU

pytestmark = pytest.mark.skipif(REAL_GPU, reason="tests the simulator")

MOVE = Kernel(
    """
    extern "C" __global__ void move(const float16* x, long long step, double* out, long long n) {
        FOR_EACH(i, n) out[i] = float16(x[i * step] * 3);
    }
    """,
    "move",
)
TOTAL = Kernel(
    """
    extern "C" __global__ void total(const float* x, float* out, long long n) {
        __shared__ float of_warps[4];
        float sum = 0;
        FOR_EACH(i, n) sum += sqrt(x[i]);
        for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
        if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
        __syncthreads();
        if (threadIdx.x < blockDim.x / 32) atomicAdd(out, of_warps[threadIdx.x]);
    }
    """,
    "total",
)


@pytest.fixture
def cupy():
    import cupy

    cupy.simulator.reset()
    yield cupy
    cupy.simulator.reset()


def fault_of(cupy):
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="illegal memory") as caught:
        cupy.cuda.Device().synchronize()
    return str(caught.value.__cause__)


def test_nvrtc_takes_the_prelude_and_refuses_nonsense():
    assert_compiles(MOVE)
    assert_compiles(TOTAL)
    assert "nonsense" in nvrtc_errors("__global__ void broken() { nonsense; }")


def test_every_float16_converts_as_numpys_does(cupy):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x, out = cupy.asarray(values)[::-1], cupy.empty(values.size)
    MOVE.launch_over(x.size, x, *steps(x), out, x.size)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out.get(), values[::-1] * np.float16(3))


@pytest.mark.parametrize("seed", range(4))
def test_threads_meet_at_barriers(cupy, seed):
    cupy.simulator.reseed(seed)
    x, out = cupy.asarray(np.arange(1000, dtype=np.float32) ** 2), cupy.zeros(1, np.float32)
    TOTAL.launch(3, x, out, x.size, threads=128)
    assert out.item() == 499_500


@pytest.mark.parametrize(
    ("source", "step", "room", "cause"),
    [
        (slice(0, 7), 1, 8, "read of 2 bytes"),
        (slice(8, 16), -1, 8, "read of 2 bytes"),
        (slice(0, 16, 2), 1, 8, "read of 2 bytes"),
        (slice(0, 8), 1, 7, "write of 8 bytes"),
        (slice(0, 0), 1, 8, "read of 2 bytes"),
    ],
)
def test_an_access_outside_the_arrays_is_a_fault(cupy, source, step, room, cause):
    MOVE.launch_over(8, cupy.ones(16, np.float16)[source], step, cupy.empty(16)[:room], 8)
    assert cause in fault_of(cupy)


def test_an_index_beyond_shared_memory_is_a_fault(cupy):
    TOTAL.launch(1, cupy.ones(8, np.float32), cupy.zeros(1, np.float32), 8, threads=160)
    assert "index 4 is out of bounds" in fault_of(cupy)


def test_arguments_must_match_the_parameters(cupy):
    x, out = cupy.ones(8, np.float16), cupy.empty(8)
    for arguments in [(x, 1, out), (x, 1.0, out, 8), (x, np.int32(1), out, 8), (out, 1, out, 8)]:
        with pytest.raises(TypeError, match="argument"):
            MOVE.launch(1, *arguments)


def test_only_pointers_to_const_are_free_of_races(cupy):
    x, out, other = cupy.ones(8, np.float16), cupy.empty(8), cupy.empty(8)
    cupy.cuda.Device().synchronize()
    for target, races in [(out, 0), (other, 0), (out, 1)]:
        with cupy.cuda.Stream(non_blocking=True):
            MOVE.launch_over(8, x, 1, target, 8)
        assert len(cupy.simulator.races) == races
