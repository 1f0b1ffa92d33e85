"""A CuPy that does nothing, so that all the time that an op takes on it is aioflow's own."""

import sys
from types import ModuleType
from typing import Any


def _nothing(*_: Any, **__: Any) -> int:
    return 0


class _Idle:
    """A stream, an event, a pool: whatever is asked of it does nothing."""

    ptr = 0
    __enter__ = __exit__ = _nothing

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _nothing


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Idle


class _Array:
    base = None

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _Ufunc:
    calls = 0

    def __call__(self, x1: Any, x2: Any, out: Any = None, casting: str = "") -> Any:
        self.calls += 1
        return _ARRAY


_ARRAY = _Array()


def install() -> Any:
    """Make it what `import cupy` gives. `add.calls` counts the additions."""
    cupy: Any = _Module("cupy")
    cupy.cuda = sys.modules["cupy.cuda"] = _Module("cupy.cuda")
    cupy.linalg, cupy.fft = _Module("linalg"), _Module("fft")
    runtime = cupy.cuda.runtime = cupy.cuda.driver = _Module("runtime")
    runtime.CUDARuntimeError = runtime.CUDADriverError = type("CUDAError", (RuntimeError,), {})
    runtime.getDeviceCount = lambda: 1
    runtime.getDevice = runtime.eventQuery = _nothing
    nvtx = cupy.cuda.nvtx = _Module("nvtx")
    nvtx.available, nvtx.RangePush, nvtx.RangePop = True, len, int  # as cheap as calls get
    cupy.ndarray, cupy.ufunc, cupy.add = _Array, _Ufunc, _Ufunc()
    cupy.empty = lambda shape, dtype: _ARRAY
    sys.modules["cupy"] = cupy
    return cupy
