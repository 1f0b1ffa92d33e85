"""Loads and initialises MPI without blocking the other threads.

`MPI_Init` waits for every rank, and mpi4py holds the GIL meanwhile. So an import hook calls it
through ctypes, which releases the GIL, as the last step of importing `mpi4py.MPI`. If the program
imports that module too, the import lock makes it wait until MPI is ready.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

from aioflow.runtime import AioflowError

_MODULE = "mpi4py.MPI"


class _InitialisingImporter:
    used = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec: ModuleSpec | None = next(
            filter(None, (f.find_spec(name, path) for f in others)), None
        )
        if spec is not None and spec.origin is not None:
            spec.loader = _InitialisingLoader(name, spec.origin)
            self.used = True
        return spec


class _InitialisingLoader(ExtensionFileLoader):
    def exec_module(self, module: Any) -> None:
        importlib.import_module("mpi4py").rc(initialize=False, finalize=False)
        super().exec_module(module)
        if not module.Is_initialized():
            provided = ctypes.byref(ctypes.c_int())
            ctypes.CDLL(self.path).MPI_Init_thread(None, None, module.THREAD_MULTIPLE, provided)
        for communicator in (module.COMM_WORLD, module.COMM_SELF):  # as mpi4py would have
            communicator.Set_errhandler(module.ERRORS_RETURN)


def load_mpi() -> tuple[Any, bool]:
    """The initialised `mpi4py.MPI`, and whether finalising it is up to us."""
    importer = _InitialisingImporter()
    sys.meta_path.insert(0, importer)
    try:
        mpi = importlib.import_module(_MODULE)
    except (ImportError, RuntimeError) as error:  # the second, if there is no MPI library
        raise AioflowError(
            f"several ranks need MPI, which did not load ({error}); "
            "install aioflow with the `mpi` extra"
        ) from error
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not importer]
    ours = importer.used or not mpi.Is_initialized()
    if not mpi.Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise AioflowError("MPI was initialised without MPI_THREAD_MULTIPLE, which af.dist needs")
    return mpi, ours
