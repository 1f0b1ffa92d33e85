"""`aioflow init`: copies the files in `starter/` into a folder of the user's."""

import errno
import os
from importlib import resources
from pathlib import Path

__all__ = ["write_starter"]

_FILES = ("config.yaml", "job.py")


def write_starter(folder: Path) -> list[Path]:
    """Write a config and its job, and return their paths, the config first.

    Raises `OSError`, having written nothing, if either exists or cannot be written.
    """
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    starter = resources.files("aioflow.jobs") / "starter"
    written: list[Path] = []
    try:
        for name in _FILES:
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write((starter / name).read_bytes())
    except OSError:
        for path in written:
            path.unlink()
        raise
    return written
