"""Loaded kernels. CuPy keeps them until its exit hook, which unloads them all."""

import atexit
import os

from .._machine import errors
from .._machine.machine import machine

_loaded = {}


class _Resource:
    """Something whose destructor calls into its context, and complains if that is unusable."""

    def __init__(self):
        self._gpu, self._generation, self._pid = machine.thread.gpu, machine.generation, os.getpid()

    def __del__(self, machine=machine, getpid=os.getpid, error=errors.CUDADriverError):
        if self._pid != getpid():
            raise error(3)
        if self._generation == machine.generation and (status := machine.fault_status(self._gpu)):
            raise error(status)


class Module(_Resource):
    pass


def _load(name):
    key = machine.thread.gpu, name
    if key not in _loaded:
        _loaded[key] = Module()


atexit.register(_loaded.clear)
