"""The program of a worker process: unpickle a generator function, then call it on request."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.machinery
import importlib.util
import mmap
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from aioflow.data import processes, samples
from aioflow.data.errors import Failed, Interrupted
from aioflow.data.ipc import ChildSide, SharedFile
from aioflow.data.processes import Reply, Setup
from aioflow.runtime import add_note

_HOLD_NO_ARRAY = (bool, int, float, complex, str, bytes, type(None))


def main() -> NoReturn:
    descriptors = [int(each) for each in sys.argv[1:4]]
    for each in descriptors:
        os.set_inheritable(each, False)
    socket: Connection[Any, Any] = Connection(descriptors[0])
    os.register_at_fork(after_in_child=socket.close)
    with contextlib.suppress(RuntimeError, OSError, ValueError):  # there may be no stderr
        faulthandler.enable()
    try:
        signal.signal(signal.SIGTERM, _unwind)
        _Worker(socket, SharedFile(descriptors[1])).serve(SharedFile(descriptors[2]))
    except (EOFError, ConnectionError):
        pass  # the parent has gone
    except Interrupted:
        _flush()
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(1)  # finalizing an interpreter with torch in it takes longer than the work


def _unwind(*_: object) -> NoReturn:
    """Lets the user's `finally` blocks run."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise Interrupted


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


class _Worker:
    def __init__(self, socket: Connection[Any, Any], shared: SharedFile) -> None:
        self._socket = socket
        self._shared = shared
        self._ipc = ChildSide()

    def serve(self, pickled: SharedFile) -> None:
        setup = self._socket.recv()
        try:
            function = self._unpickle(setup, pickled)
        except (Exception, SystemExit) as error:
            self._socket.send([self._failure(error)])
            return
        self._socket.send([Reply(None)])
        while True:
            arguments = self._ipc.unpack(self._socket.recv_bytes())
            self._shared.rewind()
            replies = [self._reply(result) for result in function(*arguments)]
            _flush()
            self._socket.send(replies)

    def _unpickle(self, setup: Setup, file: SharedFile) -> Any:
        sys.argv = setup.argv
        sys.meta_path.append(_ParentsModules(setup))
        pickled, *arrays = file.views([setup.function, *setup.arrays], mmap.ACCESS_COPY)
        processes.unpickling_function = True
        function = self._ipc.unpack(pickled, arrays)
        processes.unpickling_function = False
        return function

    def _reply(self, result: Any) -> Reply:
        if type(result) is Failed:
            if isinstance(result.error, Interrupted):
                raise result.error
            return self._failure(result.error)
        may_borrow = type(result) is samples.Flat
        for place, leaf in enumerate(result.leaves if may_borrow else ()):
            if samples.is_numeric(leaf):  # a strided one would be copied into the pickle
                result.leaves[place] = np.asarray(leaf, order="C")
            elif type(leaf) not in _HOLD_NO_ARRAY:
                may_borrow = False
        try:
            return Reply(self._ipc.pack(result, self._shared), may_borrow)
        except Exception as error:
            add_note(error, "The result could not be sent back from the worker process.")
            return self._failure(error)

    def _failure(self, error: BaseException) -> Reply:
        text = "".join(traceback.format_exception(error)).rstrip("\n")
        try:
            return Reply(self._ipc.pack(_Replica(error)), traceback=text)
        except Exception:
            return Reply(None, traceback=text)


class _Replica:
    """Pickles as the exception, even one whose `__init__` does not take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        error = self._error
        if type(error).__reduce__ is not BaseException.__reduce__:
            return error.__reduce__()
        return processes.remake_error, (type(error), error.args), vars(error)


class _ParentsModules:
    """Finds, after all other finders, what the parent loaded from a file outside `sys.path`."""

    def __init__(self, setup: Setup) -> None:
        self._files = setup.module_files

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return None
        file, path = self._files[name]
        if file is not None:
            return importlib.util.spec_from_file_location(
                name, file, submodule_search_locations=path
            )
        namespace = importlib.machinery.ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = path
        return namespace
