"""A figure's recent past in one line."""

from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions
from rich.measure import Measurement
from rich.text import Text

from aioflow.monitor.client.history import LENGTH

__all__ = ["Sparkline"]

_BARS = "▁▂▃▄▅▆▇"  # the full block would merge with the row above
_ASCII_BARS = "_.-=+*#"


class Sparkline:
    """The newest value is on the right. In a narrow column the oldest are left out."""

    def __init__(self, values: Sequence[float | None], min_scale: float = 1) -> None:
        scale = max([min_scale, *filter(None, values)])
        self._shares = [None if value is None else value / scale for value in values]

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, LENGTH)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        bars = _ASCII_BARS if options.ascii_only else _BARS
        line = "".join(
            " " if share is None else bars[round(share * (len(bars) - 1))] for share in self._shares
        )
        yield Text(line.rjust(LENGTH)[-options.max_width :], "green", no_wrap=True)
