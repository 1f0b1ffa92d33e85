"""Our own CUDA C: compiled by NVRTC on first use, launched on the thread's current stream.

A source includes no header, since a machine may have none. Importing this loads no CuPy.
"""

from __future__ import annotations

import functools
from typing import Any

from aioflow.devices.interface import Array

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
struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    __device__ bfloat16(float x) {
        unsigned wide = __float_as_int(x);
        bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    __device__ operator float() const { return __int_as_float((unsigned)bits << 16); }
};
#define FLOAT_INF __int_as_float(0x7f800000)
#define FLOAT_NAN __int_as_float(0x7fc00000)
#define FOR_EACH(i, count) \
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
         i += (long long)gridDim.x * blockDim.x)
"""

C_TYPES: dict[str, str] = {  # by the name of a dtype
    "bfloat16": "bfloat16",
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float16": "float16",
    "float32": "float",
    "float64": "double",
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
