"""The ways to run a fused region: NumPy (`cpu`), compiled CPU code (`native`) and CUDA (`gpu`)."""

from aioflow.devices import CPU, Device
from aioflow.graphs.backends.cpu import NumpyBackend
from aioflow.graphs.backends.gpu import GpuBackend
from aioflow.graphs.passes.backend import Backend


def new_backend(device: Device) -> Backend:
    """The back end that a program starts with. Each compilation needs its own."""
    return NumpyBackend() if device is CPU else GpuBackend()
