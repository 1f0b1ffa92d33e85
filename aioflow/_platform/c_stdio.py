"""The C library's own output buffers, which `sys.stdout.flush()` does not reach."""

import contextlib
import ctypes

_IOLBF = 1


def flush() -> None:
    ctypes.CDLL(None).fflush(None)


def line_buffer_stdout() -> None:
    """On a pipe, C's stdout would otherwise hold output back until it has 4 KiB."""
    libc = ctypes.CDLL(None)
    with contextlib.suppress(AttributeError, ValueError):  # a libc that names it differently
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _IOLBF, 0)
