"""Turns what ranks print into whole lines tagged with the rank, and writes their log files.

A line's bytes and its stream stay as they are, but one of over 16 MiB is split. A log holds both of
a rank's streams and its traceback, untagged.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

__all__ = ["LineBuffer", "Logs", "tag", "tagged"]

_LONGEST_LINE = 16 << 20
# A lone carriage return, as other libraries' progress bars print, ends a line too.
_AFTER_LINE = re.compile(rb"(?<=\n)|(?<=\r)(?=[^\n])")


def tag(rank: int) -> str:
    return f"[rank {rank}] "


def tagged(text: str, rank: int) -> str:
    return "".join(f"{tag(rank)}{line}\n" for line in text.removesuffix("\n").split("\n") if text)


class LineBuffer:
    """Holds one stream's unfinished line back, so that no other stream's can cut into it."""

    def __init__(self, prefix: str, write: Callable[[bytes], None]) -> None:
        self._prefix = prefix.encode()
        self._write = write
        self._held = bytearray()

    def feed(self, data: bytes) -> None:
        if self._held.endswith(b"\r"):
            data = bytes([self._held.pop()]) + data
        *ended, rest = _AFTER_LINE.split(data)
        if ended:
            self._write(self._prefix + self._held + self._prefix.join(ended))
            self._held.clear()
        self._held += rest
        if len(self._held) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self.feed(b"\n")


class Logs:
    """Each rank's bytes as they came. Raises `OSError` if a file cannot be made."""

    def __init__(self, folder: Path | None, ranks: Iterable[int], restarts: int = 0) -> None:
        self.problem: str | None = None
        suffix = f".restart-{restarts}.log" if restarts else ".log"
        self._paths = {rank: folder / f"rank-{rank}{suffix}" for rank in ranks} if folder else {}
        for path in self._paths.values():
            with contextlib.suppress(FileExistsError):  # the next line has the better message
                path.parent.mkdir(parents=True)
            path.write_bytes(b"")
            for stale in path.parent.glob(f"{path.stem}.restart-*.log"):  # an earlier run's
                stale.unlink(missing_ok=True)

    def write(self, rank: int, data: bytes) -> None:
        """Opened for each write, as there may be more ranks than a process may have open files."""
        if path := self._paths.get(rank):
            try:
                with path.open("ab") as file:
                    file.write(data)
            except OSError as error:  # a full disk must not end the job
                self.problem = f"the log {path} is incomplete: {error.strerror}"
