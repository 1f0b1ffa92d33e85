"""The private directory in which each session has a socket, named after its process."""

import contextlib
import os
import re
import socket
import stat
from typing import Self

_SOCKET_NAME = re.compile(r"([1-9][0-9]{0,8})\.sock")
_OUR_NAME = re.compile(r"[0-9]+\.(sock|new)")
_BACKLOG = 64


def socket_dir_path() -> str:
    # Not TMPDIR or XDG_RUNTIME_DIR: a batch job and a login shell disagree about those.
    return os.path.abspath(os.environ.get("AIOFLOW_RUNTIME_DIR") or f"/tmp/aioflow-{os.geteuid()}")


class SocketDir:
    """Kept open once checked, so that nobody can swap it for another. Raises `OSError`."""

    def __init__(self, path: str, *, create: bool = False) -> None:
        self.path = path
        if create:
            with contextlib.suppress(FileExistsError):
                os.makedirs(path, 0o700)
        if os.path.islink(path):
            raise PermissionError("it is a symbolic link")
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            self._check(may_chmod=create)
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def pids(self) -> list[int]:
        matches = map(_SOCKET_NAME.fullmatch, os.listdir(self._descriptor))
        return sorted(int(match[1]) for match in matches if match)

    def status(self, pid: int) -> os.stat_result:
        return os.lstat(self._address(pid))

    def listen(self, listener: socket.socket) -> None:
        """Binds under a temporary name, since clients delete a socket that does not listen."""
        address, temporary = self._address(os.getpid()), self._address(os.getpid(), "new")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        listener.bind(temporary)
        try:
            os.chmod(temporary, 0o600)
            listener.listen(_BACKLOG)
            os.rename(temporary, address)
        except BaseException:
            os.unlink(temporary)
            raise

    def connect(self, pid: int) -> socket.socket | None:
        """A non-blocking connection; None if the session has ended, whose socket is removed.

        Raises `BlockingIOError` if the process has stopped accepting and its backlog is full.
        """
        try:
            found = self.status(pid)
        except FileNotFoundError:
            return None
        if not stat.S_ISSOCK(found.st_mode):
            return None
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.connect(self._address(pid))
        except OSError as error:
            connection.close()
            if not isinstance(error, ConnectionRefusedError | FileNotFoundError):
                raise
            self.remove(pid, found.st_ino)
            return None
        return connection

    def remove(self, pid: int, inode: int) -> None:
        """Unlink the socket, unless another has taken its name."""
        with contextlib.suppress(OSError):
            if self.status(pid).st_ino == inode:
                os.unlink(self._address(pid))

    def remove_dead(self) -> None:
        for pid in self.pids():
            if not os.path.exists(f"/proc/{pid}") and (alive := self.connect(pid)):
                alive.close()  # it is in another container

    def _address(self, pid: int, suffix: str = "sock") -> str:
        # A socket address holds only 107 bytes. This one is short wherever the directory is.
        return f"/proc/self/fd/{self._descriptor}/{pid}.{suffix}"

    def _check(self, *, may_chmod: bool) -> None:
        found = os.fstat(self._descriptor)
        if found.st_uid != os.geteuid():
            raise PermissionError(f"it belongs to another user (uid {found.st_uid})")
        if not found.st_mode & 0o077:
            return
        names = os.listdir(self._descriptor)
        # Never change the mode of a directory that holds anything but our sockets.
        if may_chmod and not found.st_mode & stat.S_ISVTX and all(map(_OUR_NAME.fullmatch, names)):
            os.fchmod(self._descriptor, 0o700)
        elif may_chmod or names:
            raise PermissionError(f"it is not private (mode {found.st_mode & 0o777:04o}, not 0700)")
