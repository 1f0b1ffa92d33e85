"""Worker processes, from their parent's side; `child.py` is theirs.

Each is a new interpreter, since a fork would inherit the locks of running threads and an unusable
CUDA. Unlike with `multiprocessing`, the user's script does not run again there.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from aioflow.data.engine.worker import Stop
from aioflow.data.errors import Failed, Interrupted, WorkerError
from aioflow.data.ipc import Message, ParentSide, SharedFile, Span
from aioflow.runtime import add_note

_POLL_PERIOD_MS = 50
_GRACE = 0.25  # seconds between SIGTERM and SIGKILL
_PROGRAM = "import sys; sys.path[:] = sys.argv[4:]; from aioflow.data.child import main; main()"
# The workers are the parallelism: a pool of threads in each would only fight for the cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

unpickling_function = False  # true in a worker process, while it imports the function's modules


class Setup(NamedTuple):
    """A worker's first message."""

    argv: list[str]
    module_files: dict[str, tuple[str | None, list[str] | None]]  # file and package path, by name
    function: Span
    arrays: list[Span]


class Reply(NamedTuple):
    """For one result, or for the set-up."""

    message: Message | None  # None for an exception that cannot be pickled
    may_borrow: bool = False  # whether its arrays are copied into the batch anyway
    traceback: str | None = None


class ProcessFactory:
    """Pickles the function once for all workers, which share the pages of its NumPy arrays."""

    def __init__(self, owner: str, name: str, function: Callable[..., Iterable[Any]]) -> None:
        self.owner, self.name = owner, name
        self.ipc = ParentSide()
        self._function = function
        self._pickling = threading.Lock()
        self._pickled: tuple[SharedFile, Setup] | None = None

    def new_process(self) -> WorkerProcess:
        if unpickling_function:
            raise WorkerError(
                f"{self.owner}: importing the module of {self.name} starts worker processes, "
                "which would do so again; move the loop into a function"
            )
        return WorkerProcess(self)

    def pickled(self) -> tuple[SharedFile, Setup]:
        with self._pickling:
            pickled = self._pickled = self._pickled or self._pickle()
        return pickled

    def drop_pickle(self) -> None:
        self._pickled = None

    def _pickle(self) -> tuple[SharedFile, Setup]:
        file = SharedFile()
        try:
            pickled, arrays = self.ipc.pack(self._function, file)
        except Exception as error:
            file.close()
            raise WorkerError(
                f"{self.owner}: {self.name} or what it uses cannot be sent to worker processes "
                f"({error}); open files and make locks on first use, or use threads"
            ) from error
        return file, Setup(sys.argv, _module_files(), file.append(pickled), arrays)


class WorkerProcess:
    """Used by one thread, except that any may `dismiss` it."""

    def __init__(self, factory: ProcessFactory) -> None:
        self.dismissed = False
        self._factory = factory
        self._owner = factory.owner
        self._process: subprocess.Popen[bytes] | None = None
        self._owned: list[Connection[Any, Any] | SharedFile] = []
        self._listening = False

    @property
    def pid(self) -> int | None:
        process = self._process
        return None if process is None or process.returncode is not None else process.pid

    def start(self, stop: Stop) -> None:
        """Returns once it has the function."""
        if self._listening:
            return
        function, setup = self._factory.pickled()
        try:
            if stop() or self.dismissed:
                self._factory.drop_pickle()
                raise Interrupted
            self._spawn(function)
        finally:
            del function  # or a traceback would keep that memory
        (reply,) = self._ask(setup, stop, lambda: "as it started")
        if reply.traceback is not None:
            self.end()
            raise WorkerError(
                f"{self._owner}: a worker process could not load {self._factory.name}:\n"
                f"{reply.traceback}"
            )
        self._listening = True

    def call(self, arguments: tuple[Any, ...], stop: Stop, doing: Callable[[], str]) -> list[Any]:
        """All that the function yields. Arrays in a `Flat` are valid only until the next call.

        `doing` is called only if the process dies, since describing an item can be slow.
        """
        try:
            request = self._factory.ipc.pack(arguments).pickled
        except Exception as error:
            raise WorkerError(
                f"{self._owner}: an item of {self._factory.name} cannot be sent to a worker "
                f"process ({error}); use threads"
            ) from error
        return [self._outcome(reply) for reply in self._ask(request, stop, doing)]

    def dismiss(self) -> None:
        self.dismissed = True
        if (pid := self.pid) is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def end(self) -> None:
        self.dismiss()
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE)
        self._close()  # the lifeline, which kills it and whatever it has started
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def disown(self) -> None:
        """In a forked child, whose copy of the lifeline would keep the worker alive."""
        self.dismissed = True
        if self._process is not None:
            self._process.returncode = 0
        self._close()

    def _close(self) -> None:
        while self._owned:
            self._owned.pop().close()

    def _spawn(self, function: SharedFile) -> None:
        try:
            self._socket, socket = Pipe()
            lifeline, held_end = Pipe(duplex=False)
            self._results = SharedFile()
            self._owned += [self._socket, held_end, self._results]
            with socket, lifeline:
                passed = [socket.fileno(), self._results.descriptor, function.descriptor]
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, *map(str, passed), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[*passed, lifeline.fileno()],
                    env=_ONE_THREAD | os.environ | {"AIOFLOW_INSPECT": "0"},
                    start_new_session=True,  # Ctrl-C is for the parent, which then ends it
                )
                _kill_when_cut(lifeline.fileno(), self._process.pid)
        except OSError as error:
            message = f"{self._owner}: a worker process could not start: {error}"
            raise WorkerError(message) from error

    def _ask(self, message: Setup | bytes, stop: Stop, doing: Callable[[], str]) -> list[Reply]:
        assert self._process is not None
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        with contextlib.suppress(EOFError, OSError):
            self._socket.send_bytes(message if type(message) is bytes else pickle.dumps(message))
            # Another process may hold its end of the socket, so silence proves nothing.
            while not (stop() or self.dismissed) and self._process.poll() is None:
                if poll.poll(_POLL_PERIOD_MS):
                    replies: list[Reply] = self._socket.recv()
                    return replies
        told_to = stop() or self.dismissed
        if not told_to:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE)  # for its own status
        self.end()
        if told_to:
            raise Interrupted
        fate = self._fate(doing())
        raise WorkerError(f"{self._owner}: worker process {self._process.pid} {fate}")

    def _fate(self, doing: str) -> str:
        assert self._process is not None
        status = self._process.returncode
        if status >= 0:
            return f"exited with status {status} {doing}"
        name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
        hint = "; the system may have run out of memory" if -status == signal.SIGKILL else ""
        return f"was killed by {name} {doing}{hint}"

    def _outcome(self, reply: Reply) -> Any:
        value: Any = None
        if reply.message is not None:
            buffers: list[Any] = self._results.views(reply.message.spans)
            if not reply.may_borrow:
                buffers = [bytearray(each) for each in buffers]
            try:
                value = self._factory.ipc.unpack(reply.message.pickled, buffers)
            except Exception as error:
                if reply.traceback is None:
                    return Failed(error)
        if reply.traceback is None:
            return value
        if not isinstance(value, BaseException):
            value = WorkerError(f"{self._owner}: a worker's exception cannot be pickled")
        add_note(value, f"In worker process {self.pid}:\n{reply.traceback}")
        return Failed(value)


def remake_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    with contextlib.suppress(Exception):
        if (error := kind(*args)).args == args:
            return error
    return kind.__new__(kind, *args)


def _kill_when_cut(lifeline: int, group: int) -> None:
    """Have the kernel kill the group when our end of the pipe closes, even if we are killed.

    A thread in the worker would need the GIL, and PR_SET_PDEATHSIG watches only one of our threads.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def _module_files() -> dict[str, tuple[str | None, list[str] | None]]:
    """Where our modules came from, for those that were loaded by path, such as job files."""
    files: dict[str, tuple[str | None, list[str] | None]] = {}
    for name, module in sys.modules.copy().items():
        with contextlib.suppress(Exception):
            attributes = object.__getattribute__(module, "__dict__")  # a lazy one stays unloaded
            file, path = attributes.get("__file__"), attributes.get("__path__")
            if (file.endswith(".py") if file else path is not None) and name != "__mp_main__":
                files[name] = file and str(file), None if path is None else [*map(str, path)]
    return files
