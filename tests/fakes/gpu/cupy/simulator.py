"""The controls, which real CuPy lacks. The package's docstring describes them."""

from ._core import raw
from ._machine import observations
from ._machine.errors import ILLEGAL_ADDRESS, Trap
from ._machine.guard import guard
from ._machine.machine import DEFAULT_MEMORY, launch_kernel, machine

_REFRESHED = ("counts", "races", "nvtx_ranges")


def __getattr__(name):
    if name not in _REFRESHED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with guard:  # lets destructors take effect
        return getattr(observations, name)


def reset(seed=0, gpus=2, memory=DEFAULT_MEMORY):
    with guard:
        machine.reset(seed, gpus, memory)
        for name in _REFRESHED:
            getattr(observations, name).clear()


def reseed(seed):
    with guard:
        machine.engine.reseed(seed)


def set_memory_limit(nbytes, gpu=None):
    with guard:
        for each in range(machine.gpus) if gpu is None else (gpu,):
            machine.capacity[each] = nbytes


def register_kernel(name, body, writes=()):
    raw.bodies[name] = (body, frozenset(writes))


class Hold:
    def __init__(self, work):
        self._work = work

    def release(self):
        with guard:
            self._work.held = False
            guard.wake_all()


def hold():
    return Hold(launch_kernel("hold", None, held=True))


def fault(status=ILLEGAL_ADDRESS):
    def run():
        raise Trap(status)

    with guard:
        launch_kernel("fault", run)
        guard.wake_all()  # a blocked waiter may be the only thread left to run it
