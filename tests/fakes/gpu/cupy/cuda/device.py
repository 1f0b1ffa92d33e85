import threading

from . import runtime
from .function import _Resource


def get_device_id():
    return runtime.getDevice()


class Device:
    __slots__ = ("_previous", "id")

    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)
        self._previous = []  # on the object, as in CuPy: threads cannot share one safely

    def __enter__(self):
        previous = runtime.getDevice()
        runtime.setDevice(self.id)
        self._previous.append(previous)
        return self

    def __exit__(self, *exception):
        runtime.setDevice(self._previous.pop())

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def use(self):
        runtime.setDevice(self.id)
        return self

    def synchronize(self):
        with Device(self.id):
            runtime.deviceSynchronize()

    @property
    def mem_info(self):
        with Device(self.id):
            return runtime.memGetInfo()

    @property
    def compute_capability(self):
        return "{major}{minor}".format(**runtime.getDeviceProperties(self.id))

    @property
    def pci_bus_id(self):
        return runtime.deviceGetPCIBusId(self.id)


class Handle(_Resource):
    """Of cuBLAS. Each thread has its own, which ends with the thread, or at a fork."""


_handles = threading.local()


def get_cublas_handle():
    if not hasattr(_handles, "cublas"):
        _handles.cublas = Handle()
    return id(_handles.cublas)
