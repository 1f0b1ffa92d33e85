"""The program of a worker process: load the dataset, then answer requests for samples."""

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

from aioflow.data import processes, randomness, samples
from aioflow.data.errors import Interrupted
from aioflow.data.processes import Reply, Setup
from aioflow.data.randomness import EpochKey
from aioflow.data.recipe import Failed, Recipe
from aioflow.data.wire import ChildSide, SharedFile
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
        pass  # the loader has gone
    except Interrupted:
        _flush()
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(1)  # finalizing an interpreter with torch in it takes longer than the work


def _unwind(*_: object) -> NoReturn:
    """Lets the dataset's `finally` blocks run."""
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
        self._wire = ChildSide()

    def serve(self, dataset: SharedFile) -> None:
        setup = self._socket.recv()
        try:
            recipe = self._unpack(setup, dataset)
        except (Exception, SystemExit) as error:
            self._socket.send([self._failure(error)])
            return
        self._socket.send([Reply(None)])
        while True:
            key, tasks = self._wire.unpack(self._socket.recv_bytes())
            self._shared.rewind()
            replies = [self._load(recipe, key, *task) for task in tasks]
            _flush()
            self._socket.send(replies)

    def _unpack(self, setup: Setup, dataset: SharedFile) -> Recipe:
        sys.argv = setup.argv
        sys.meta_path.append(_ParentsModules(setup))
        pickled, *arrays = dataset.views([setup.recipe, *setup.arrays], mmap.ACCESS_COPY)
        processes.unpacking_dataset = True
        recipe: Recipe = self._wire.unpack(pickled, arrays)
        processes.unpacking_dataset = False
        return recipe

    def _load(self, recipe: Recipe, key: EpochKey, index: int, item: Any) -> Reply:
        randomness.seed_globals(key, index)
        sample = recipe.load(key, index, item)
        if type(sample) is Failed:
            if isinstance(sample.error, Interrupted):
                raise sample.error
            return self._failure(sample.error)
        may_borrow = recipe.flatten
        for place, leaf in enumerate(sample.leaves if recipe.flatten else ()):
            if samples.is_numeric(leaf):  # a strided one would be copied into the pickle
                sample.leaves[place] = np.asarray(leaf, order="C")
            elif type(leaf) not in _HOLD_NO_ARRAY:
                may_borrow = False
        try:
            return Reply(self._wire.pack(sample, self._shared), may_borrow)
        except Exception as error:
            add_note(error, "The sample could not be sent back from the worker process.")
            return self._failure(error)

    def _failure(self, error: BaseException) -> Reply:
        text = "".join(traceback.format_exception(error)).rstrip("\n")
        try:
            return Reply(self._wire.pack(_Replica(error)), traceback=text)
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
