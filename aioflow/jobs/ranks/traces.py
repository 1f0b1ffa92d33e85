"""One timeline for a job: each rank writes a trace, and the supervisor joins those that it sees."""

import contextlib
import os
import re
from pathlib import Path

from aioflow.monitor.protocol import TRACE_END

__all__ = ["clear", "join", "part"]

_BATCH_BYTES = 1 << 20
_FLOW_ID = re.compile(rb'("name":"needs","id":) *(\d+)')
_HEADER = b'{"displayTimeUnit":"ms","otherData":{"ranks":%s,"truncated":%s},"traceEvents":[\n'


def part(trace: Path, rank: int) -> Path:
    """The file to which a rank writes its own trace."""
    return trace if rank == 0 else trace.with_name(f"{trace.stem}.rank{rank}{trace.suffix}")


def clear(trace: Path, ranks: int) -> None:
    """Empty the parts, so that one from an earlier run is not joined with this run's."""
    for rank in range(ranks):
        with contextlib.suppress(OSError):  # the rank will say what is wrong with the path
            os.truncate(part(trace, rank), 0)


def join(trace: Path, ranks: int) -> None:
    """Replace the parts by `trace`. One that a kill has left empty or unfinished is left out."""
    parts = {rank: part(trace, rank) for rank in range(ranks)}
    whole = {rank: path for rank, path in parts.items() if _is_whole(path)}
    if not whole:
        return
    truncated = False
    for path in whole.values():
        with path.open("rb") as file:
            truncated |= b'"truncated": true' in file.readline()
    joined = trace.with_name(f"{trace.name}.joining")
    try:
        with joined.open("wb") as out:
            out.write(_HEADER % (str(list(whole)).encode(), b"true" if truncated else b"false"))
            for rank, path in whole.items():
                with path.open("rb") as file:
                    file.readline()
                    out.write(b"" if rank == min(whole) else b",")
                    while lines := file.readlines(_BATCH_BYTES):
                        out.write(_for_rank(b"".join(lines).removesuffix(b"]}\n"), rank))
            out.write(b"]}\n")
        joined.replace(os.path.realpath(trace))
    finally:
        joined.unlink(missing_ok=True)
    for rank in range(1, ranks):
        parts[rank].unlink(missing_ok=True)


def _is_whole(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(-len(TRACE_END), os.SEEK_END)
        return file.read() == TRACE_END
    return False


def _for_rank(events: bytes, rank: int) -> bytes:
    """Make the ids of flow events and of processes unique to the rank, and name it."""
    events = re.sub(rb'"pid":\d+', b'"pid":%d' % (rank + 1), events)
    events = _FLOW_ID.sub(lambda found: b"%s%d" % (found[1], rank << 32 | int(found[2])), events)
    return re.sub(rb'("process_name".*?"args":\{"name":")', rb"\1rank %d: " % rank, events)
