"""Our own CUDA C: compiled by NVRTC on first use, launched on the thread's current stream.

A source includes no header, since a machine may have none. Importing this loads no CuPy.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from aioflow.devices.interface import Array, DType

THREADS = 256
_MOST_BLOCKS = 4096  # enough to fill any GPU; FOR_EACH strides over the rest

PRELUDE = r"""
// Storage only: it converts to float for arithmetic, and rounds to nearest on the way back.
struct float16 {
    unsigned short bits;
    float16() = default;
    __device__ float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    __device__ float16(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
    template <class Integer> __device__ float16(Integer x) : float16((float)x) {}
    __device__ operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};
#define FLOAT_INF __int_as_float(0x7f800000)
#define FLOAT_NAN __int_as_float(0x7fc00000)
#define FOR_EACH(i, count) \
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
         i += (long long)gridDim.x * blockDim.x)
"""

C_TYPES: dict[DType, str] = {
    np.dtype(np.bool_): "bool",
    np.dtype(np.int8): "signed char",
    np.dtype(np.int16): "short",
    np.dtype(np.int32): "int",
    np.dtype(np.int64): "long long",
    np.dtype(np.uint8): "unsigned char",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.uint32): "unsigned int",
    np.dtype(np.uint64): "unsigned long long",
    np.dtype(np.float16): "float16",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}


class Kernel:
    """The `extern "C" __global__` function `name` of `body`, which may use the prelude.

    An array arrives as a pointer to its first element, a Python int as `long long`, a float as
    `double` and a NumPy scalar as its own type. A launch allocates nothing and waits for nothing,
    so a stream may capture it.
    """

    def __init__(self, body: str, name: str, options: tuple[str, ...] = ()) -> None:
        self.source, self.name, self.options = PRELUDE + body, name, options

    @functools.cached_property
    def _raw(self) -> Any:
        import cupy

        return cupy.RawKernel(self.source, self.name, self.options)

    def compile(self) -> None:
        """For the current GPU, ahead of the first launch."""
        self._raw.compile()

    def launch(self, blocks: int, *arguments: Any, threads: int = THREADS) -> None:
        if blocks:
            self._raw((blocks,), (threads,), arguments)

    def launch_over(self, count: int, *arguments: Any) -> None:
        """Launch a kernel that loops with `FOR_EACH(i, count)`."""
        self.launch(min(-(-count // THREADS), _MOST_BLOCKS), *arguments)


@functools.lru_cache(maxsize=512)
def kernel(body: str, name: str, options: tuple[str, ...] = ()) -> Kernel:
    return Kernel(body, name, options)


def steps(array: Array) -> tuple[int, ...]:
    """Its strides in elements, as a kernel needs them."""
    return tuple(stride // array.itemsize for stride in array.strides)
