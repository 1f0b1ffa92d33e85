"""Launching our kernels on another library's stream, where they order as its own work does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import cupy

from aioflow.devices.interface import Array


@contextlib.contextmanager
def on_stream(index: int, handle: int) -> Iterator[None]:
    """Make GPU `index`, and its stream with this handle, current for CuPy in this thread."""
    holder = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cupy.cuda.Device(index), cupy.cuda.Stream.from_external(holder):
        yield


def borrow(source: Any) -> Array:
    """An array on the memory of `source`, with no wait: it is to be used on its owner's stream."""
    interface = source.__cuda_array_interface__ | {"stream": None}
    return cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=source))
