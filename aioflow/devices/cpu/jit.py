"""Compiles LLVM's language for this processor, with llvmlite, which is imported on first use."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from aioflow._platform import never_free
from aioflow.runtime import hold_while_forking, hooks

_DATA_FIELD = object.__basicsize__  # where NumPy's ABI keeps an array's address
_FAILURES = AttributeError, ImportError, OSError, RuntimeError
_FAST_CALL = 0x80  # METH_FASTCALL
_PYTHON_API = {
    "PyEval_RestoreThread": "void @{}(ptr)",
    "PyEval_SaveThread": "ptr @{}()",
    "PyLong_AsLongLong": "i64 @{}(ptr)",
    "Py_IncRef": "void @{}(ptr)",
}
_new_built_in = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))

# llvmlite has a lock of its own, which a forked child must not inherit while it is held.
lock = threading.RLock()
hold_while_forking(lock)
_library_names = map(str, itertools.count())
# Unloading takes that lock too, which a finalizer must not wait for.
_unused_libraries: list[Any] = []


class Unavailable(Exception):
    """llvmlite is too old or broken, or this process may not make executable memory."""


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


class _Method(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.lru_cache(maxsize=256)
def function(text: str, numbers: int, arrays: int, *, keeps_gil: bool) -> Callable[..., Any]:
    """The function `region` as a built-in, whose call takes a tenth of the time of ctypes's.

    It checks none of its arguments. Its code stays in memory for as long as it does.
    """
    text += _entry(numbers, arrays, keeps_gil=keeps_gil)
    with lock:
        _unused_libraries.clear()
        try:
            llvm, engine, machine = _engine()
            with llvm.parse_assembly(text, llvm.create_context()) as module:
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                module.verify()
                code = machine.emit_object(module)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            _import_python_api(builder)
            library = builder.export_symbol("entry").link(engine, next(_library_names))
        except _FAILURES as error:
            raise Unavailable(str(error)) from error
    method = _Method(b"region", library["entry"], _FAST_CALL)
    weakref.finalize(method, _unused_libraries.append, library).atexit = False
    built_in: Callable[..., Any] = _new_built_in(ctypes.addressof(method), method, None)
    return built_in


def vector_bytes() -> int:
    """The width to write vectors in. Where registers are narrower, LLVM uses two for each."""
    with lock:
        try:
            features = _engine()[0].get_host_cpu_features()
        except _FAILURES as error:
            raise Unavailable(str(error)) from error
    return 64 if features.get("avx512f") else 32


def _import_python_api(builder: Any) -> None:
    for name in _PYTHON_API:
        builder.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)


def _entry(numbers: int, arrays: int, *, keeps_gil: bool) -> str:
    """Calls `region` with the Python objects' numbers and addresses, and returns its own self."""
    lines, given = ["define ptr @entry(ptr %self, ptr %arguments, i64 %count) nounwind {"], []
    for n in range(numbers + arrays):
        lines.append(f"%at{n} = getelementptr ptr, ptr %arguments, i64 {n}")
        lines.append(f"%object{n} = load ptr, ptr %at{n}")
        if n < numbers:
            lines.append(f"%given{n} = call i64 @PyLong_AsLongLong(ptr %object{n})")
        else:
            lines.append(f"%field{n} = getelementptr i8, ptr %object{n}, i64 {_DATA_FIELD}")
            lines.append(f"%given{n} = load ptr, ptr %field{n}")
        given.append(f"{'i64' if n < numbers else 'ptr'} %given{n}")
    call = [f"call void @region({', '.join(given)})"]
    if not keeps_gil:
        call.insert(0, "%thread = call ptr @PyEval_SaveThread()")
        call.append("call void @PyEval_RestoreThread(ptr %thread)")
    lines += [*call, "call void @Py_IncRef(ptr %self)", "ret ptr %self", "}"]
    return "\n".join(
        ["", *lines, *[f"declare {each.format(name)}" for name, each in _PYTHON_API.items()]]
    )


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
    never_free(engine)
    return llvm, engine, machine()


hooks.release_memory.append(_unload_unused)
