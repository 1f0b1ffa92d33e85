"""The recent past of the figures in successive reports, for `aioflow top`."""

from collections import deque
from collections.abc import Hashable, Iterator

from aioflow.monitor.protocol import Record

LENGTH = 20


class History:
    """A series that the latest report lacks is dropped, so memory stays bounded."""

    def __init__(self) -> None:
        self._series: dict[tuple[Hashable, ...], deque[float | None]] = {}

    def add(self, report: Record) -> None:
        earlier, self._series = self._series, {}
        for key, value in _figures(report):
            series = self._series[key] = earlier.get(key) or deque(maxlen=LENGTH)
            series.append(value)

    def of(self, *key: Hashable) -> list[float | None]:
        """Oldest first, with None where it was not known."""
        return list(self._series.get(key, ()))


def _figures(report: Record) -> Iterator[tuple[tuple[Hashable, ...], float | None]]:
    for session in report["sessions"]:
        pid = session["pid"]
        yield ("cpu", pid), session["sessions"]["cpu_percent"]
        yield ("resident", pid), session["sessions"]["resident"]
        yield ("pending", pid), session["pending"]
        for stream in session["streams"] or ():
            yield ("busy", pid, stream["id"]), stream["busy_percent"]
    for gpu in report["gpus"]:
        yield ("gpu", gpu["index"]), gpu["utilization_percent"]
