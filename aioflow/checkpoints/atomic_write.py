"""Replacing a file atomically: write a temporary file beside it, flush that, then rename it.

Where the file system allows (O_TMPFILE), the temporary file has no name until it is complete, so a
kill leaves nothing. Elsewhere (NFS) it is a hidden file that its writer keeps locked, and the next
process to save in that folder removes those that nobody has locked.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import re
import stat
from typing import IO

_TEMPORARY_NAME = re.compile(r"\.aioflow-[0-9a-f]{16}\.draft")


class AtomicWrite:
    """A `file` that takes the place of `target` on `commit`. Closing or dropping it discards it."""

    def __init__(self, target: str) -> None:
        self._target, self._folder = target, os.path.dirname(target)
        mode = _mode_to_keep(target)
        _remove_abandoned(self._folder, os.getpid())
        self._path = os.path.join(self._folder, f".aioflow-{os.urandom(8).hex()}.draft")
        unnamed = _open_unnamed(self._folder)
        self._named = unnamed is None
        descriptor = _open_named(self._path) if unnamed is None else unnamed
        self.file: IO[bytes] = os.fdopen(descriptor, "wb")
        self._writer = os.getpid()
        if mode is not None:
            with contextlib.suppress(OSError):  # not every file system has modes
                os.fchmod(descriptor, mode)

    def commit(self) -> None:
        descriptor = self.file.fileno()
        os.fsync(descriptor)
        if not self._named:
            # Any src_dir_fd makes Python call linkat, which alone can follow that link.
            os.link(f"/proc/self/fd/{descriptor}", self._path, src_dir_fd=descriptor)
        os.replace(self._path, self._target)
        with contextlib.suppress(OSError):  # not every folder can be opened or flushed
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def close(self) -> None:
        if not hasattr(self, "_writer") or self.file.closed:
            return
        if os.getpid() == self._writer:  # and not a forked child
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        with contextlib.suppress(OSError):  # on a full disk, the flush in close fails too
            self.file.close()

    __del__ = close


def _mode_to_keep(target: str) -> int | None:
    """The target's permissions. A rename would replace even a device or a read-only file."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return stat.S_IMODE(mode)


def _open_unnamed(folder: str) -> int | None:
    if not os.path.isdir("/proc/self/fd"):
        return None
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):  # if the folder is at fault, _open_named will say so
        return None
    _lock(descriptor)
    return descriptor


def _open_named(path: str) -> int:
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        _lock(descriptor)
        if os.path.exists(path):  # else another process removed it before we had locked it
            return descriptor
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # with no locks here, nobody removes the file either
        fcntl.flock(descriptor, fcntl.LOCK_EX)


@functools.lru_cache(maxsize=256)  # once for each process: a folder may hold very many files
def _remove_abandoned(folder: str, process: int) -> None:
    with contextlib.suppress(OSError):
        for name in filter(_TEMPORARY_NAME.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
