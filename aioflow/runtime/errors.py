"""The errors that the runtime itself raises. A user's own exception keeps its type."""


class AioflowError(Exception):
    """The base of every error that aioflow defines."""


class InstructionCancelled(AioflowError):
    """The awaited work, or work that it needed, was cancelled."""


class InstructionError(AioflowError, RuntimeError):
    """Wraps an exception that cannot cross an `await`; the original is its `__cause__`."""


class DeadlockError(AioflowError, RuntimeError):
    """A wait could never end."""


class Overloaded(AioflowError, RuntimeError):
    """Work was refused: the session's queue is stuck at its cap, or a `max_queue` was reached."""


class ThreadLimitError(AioflowError, RuntimeError):
    """No further thread can be started."""


class ClosedError(AioflowError, RuntimeError):
    """Work was issued to a closed stream, or after the session closed at exit."""


class ForkError(AioflowError, RuntimeError):
    """A child process asked for something that stayed with its parent."""


class DeviceUnavailable(AioflowError, RuntimeError):
    """The named device cannot be used on this machine."""


class DeviceError(AioflowError, RuntimeError):
    """A GPU has faulted, and is lost to this process. The driver's error is the `__cause__`."""


class OutOfMemoryError(AioflowError, MemoryError):
    """An allocation failed even after caches were released and pending frees awaited."""


class CollectiveError(AioflowError, RuntimeError):
    """A collective failed because of another rank. `ranks` holds those at fault."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class CollectiveMismatch(CollectiveError):
    """Ranks issued different collectives at the same place in the order."""


class BackPressureWarning(RuntimeWarning):
    """An event loop was blocked because it issued far more work than the streams can take."""


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, but once only, and frozen exception classes take it too."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and note not in notes:
        notes.append(note)


def type_name(value: object, *, qualify_ours: bool = False) -> str:
    """The type of `value` for a message. Other libraries have a `Tensor` and a `Stream` too."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package == "builtins" or (package == "aioflow" and not qualify_ours):
        return kind.__name__
    return f"{package if package == 'aioflow' else kind.__module__}.{kind.__name__}"
