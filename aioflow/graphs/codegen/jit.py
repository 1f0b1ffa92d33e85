"""Compiles LLVM's language for this processor, with llvmlite, which is imported on first use."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import itertools
import threading
import weakref
from typing import Any

from aioflow.runtime import forking
from aioflow.runtime.ledger import hooks

# llvmlite has a lock of its own, which a forked child must not inherit while it is held.
lock = threading.RLock()
forking.hold_while_forking(lock)
_library_names = map(str, itertools.count())
# Unloading takes that lock too, which a finalizer must not wait for.
_unused_libraries: list[Any] = []


class Unavailable(Exception):
    """llvmlite is too old or broken, or this process may not make executable memory."""


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


@functools.lru_cache(maxsize=256)
def function(text: str, numbers: int, arrays: int, *, keeps_gil: bool) -> Any:
    """The function `region`, whose code stays in memory for as long as the result does."""
    with lock:
        _unused_libraries.clear()
        try:
            llvm, engine, machine = _engine()
            with llvm.parse_assembly(text, llvm.create_context()) as module:
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                module.verify()
                code = machine.emit_object(module)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            library = builder.export_symbol("region").link(engine, next(_library_names))
        except (AttributeError, ImportError, OSError, RuntimeError) as error:
            raise Unavailable(str(error)) from error
    kind = ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE
    parameters: list[Any] = [*[ctypes.c_int64] * numbers, *[ctypes.py_object] * arrays]
    compiled: Any = kind(None, *parameters)(library["region"])
    weakref.finalize(compiled, _unused_libraries.append, library).atexit = False
    return compiled


def _unload_unused() -> None:
    function.cache_clear()
    if lock.acquire(blocking=False):
        try:
            _unused_libraries.clear()
        finally:
            lock.release()


@functools.cache
def _engine() -> tuple[Any, Any, Any]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()

    def machine() -> Any:
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), reloc="pic"
        )

    engine = llvm.create_lljit_compiler(machine())
    # For good: libraries are unloaded through it, also while the interpreter ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return llvm, engine, machine()


hooks.release_memory.append(_unload_unused)
