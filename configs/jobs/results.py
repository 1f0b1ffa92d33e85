"""A JSON Lines output that is also the record of what is done, so that a job can resume."""

import asyncio
import fcntl
import io
import json
from pathlib import Path
from typing import Any

ROW_START = b'{"file": '


class BadOutput(ValueError):
    """The message names the file and what to do."""


class Results:
    """Ranks append under a lock. A `.run` file beside it has the settings and each rank's lock."""

    def __init__(self, path: Path, rank: int) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._run = open(f"{path}.run", "a+")  # noqa: SIM115
        if not self._try_lock(1, rank):
            self.close()
            raise BadOutput(f"{path}: another run is writing it")

    def close(self) -> None:
        self._run.close()

    def resume(self, settings: dict[str, Any]) -> set[str]:
        """The files that are done. Those of another input could have the same names."""
        with open(self.path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            done = set(self._recover(file))
            self._run.seek(0)
            before, now = self._run.read(), json.dumps(settings)
            if done and before not in ("", now):
                raise BadOutput(
                    f"{self.path} was made with {before}. Choose another output, or delete it to "
                    f"start afresh, or delete {self._run.name} to add to it anyway"
                )
            self._run.truncate(0)
            print(now, end="", file=self._run, flush=True)
        return done

    def append(self, rows: list[dict[str, Any]]) -> int:
        with open(self.path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.tell():
                file.seek(-1, io.SEEK_END)
                if file.read() != b"\n":
                    raise OSError(f"{self.path}: another rank was killed as it wrote; run again")
            file.write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
        return len(rows)

    async def of_all_ranks(self) -> dict[str, bool]:
        """For rank 0, once the others end. A barrier would time out after an uneven split."""
        while not self._try_lock(0, 0):
            await asyncio.sleep(0.1)
        with open(self.path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return self._recover(file)

    def _recover(self, file: io.BufferedRandom) -> dict[str, bool]:
        """Whether each file failed. A line that a kill cut short is removed."""
        file.seek(0)
        failed, end = {}, 0
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and ROW_START.startswith(line[: len(ROW_START)]):
                break
            try:
                row = json.loads(line)
                failed[row["file"]] = "error" in row
            except (ValueError, LookupError, TypeError):
                raise BadOutput(f"{self.path}: line {number} is not one of this job's") from None
            end += len(line)
        file.truncate(end)
        return failed

    def _try_lock(self, length: int, start: int) -> bool:
        try:
            fcntl.lockf(self._run, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            return False
        return True
