from .._machine import observations
from .._machine.machine import machine

available = True


def RangePush(message, id_color=-1):
    message.encode()  # as CuPy does, which refuses anything but text
    machine.thread.ranges.append(message)


def RangePop():
    if machine.thread.ranges:
        observations.nvtx_ranges.append(machine.thread.ranges.pop())
