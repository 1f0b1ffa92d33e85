"""Imports modules of `aioflow` without the package's own start-up.

That loads NumPy and asyncio, which would double the time of commands that only read a socket.
"""

import contextlib
import gc
import importlib.util
import sys
from collections.abc import Iterator

__all__ = ["without_runtime"]


@contextlib.contextmanager
def without_runtime() -> Iterator[None]:
    """For modules that keep no state: a later `import aioflow` starts afresh, and is whole."""
    if "aioflow" in sys.modules:
        yield
        return
    try:
        for package in ("aioflow", "aioflow._platform", "aioflow.devices"):
            if spec := importlib.util.find_spec(package):
                sys.modules[package] = importlib.util.module_from_spec(spec)
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "aioflow"]:
            del sys.modules[name]
        gc.freeze()  # spares the exit 30 ms of collecting modules
