"""The ways to run a fused region: NumPy (`cpu`), compiled CPU code (`native`) and CUDA (`gpu`)."""

from aioflow.devices import CPU, Device
from aioflow.graphs.backends.cpu import Numpy
from aioflow.graphs.backends.gpu import Gpu
from aioflow.graphs.passes.backend import Backend


def new_backend(device: Device) -> Backend:
    """The back end that a program starts with. Each compilation needs its own."""
    return Numpy() if device is CPU else Gpu()
