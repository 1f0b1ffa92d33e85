from .._machine.errors import CUDADriverError

__all__ = ["CUDADriverError"]
