"""Compiles CUDA C with the real NVRTC, which needs no GPU."""

import ctypes
import functools
import importlib.util
from pathlib import Path

import pytest


@functools.cache
def _library():
    """Loaded directly, since the name `cupy` belongs to the simulator in this process."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = nvidia.submodule_search_locations if nvidia else ()
    for path in (path for each in folders for path in Path(each).glob("*/lib/libnvrtc.so.*")):
        return ctypes.CDLL(str(path))
    pytest.skip("NVRTC is not installed")


def nvrtc_errors(source, options=()):
    """What NVRTC says against `source`; empty if it builds machine code for an A100."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k", 0, None, None)
    words = [each.encode() for each in ("-arch=sm_80", "-ftz=true", *options)]
    failed = nvrtc.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return f"status {failed}: {log.value.decode()}" if failed else ""


def assert_compiles(kernel):
    """For a `Kernel` of `aioflow.devices.cuda.kernels`."""
    errors = nvrtc_errors(kernel.source, kernel.options)
    assert not errors, f"{errors}\n{kernel.source}"
