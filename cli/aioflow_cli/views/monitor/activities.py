"""Tables of batchers, loaders and the like. A field's name says how its values are shown."""

from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table

from aioflow.jobs.text import printable
from aioflow.monitor.client.reports import activities_of
from aioflow_cli.views.monitor.cells import (
    Record,
    SourceLine,
    count,
    duration,
    grid,
    literal,
    percent,
    size,
)
from aioflow_cli.views.monitor.pipelines import stage_rows

__all__ = ["ActivityTable", "activity_tables"]

Column = tuple[str, list[RenderableType]]  # a header and its cells


def activity_tables(session: Record, max_rows: int | None = None) -> list["ActivityTable"]:
    """With `max_rows`, as for `top`, rows and columns that do not fit are left out."""
    clipped, tables = max_rows is not None, []
    for kind, records in activities_of(session).items():
        rows = stage_rows(records, live=clipped) if kind == "pipelines" else records[:max_rows]
        if rows:
            tables.append(ActivityTable(kind, rows, clipped=clipped))
    return tables


class ActivityTable:
    """The records of one kind. Columns beyond the terminal's width go on in a table below."""

    def __init__(self, kind: str, records: list[Record], *, clipped: bool) -> None:
        self.records = records
        self._kind = printable(kind, one_line=True)
        self._clipped = clipped

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def width(header: str, cells: list[RenderableType]) -> int:
            widths = [console.measure(cell, options=options).minimum for cell in cells]
            texts = [cell_len(str(cell)) for cell in cells if not isinstance(cell, SourceLine)]
            return max(cell_len(header.removeprefix(">")), *widths, *texts)

        names: list[RenderableType] = [
            literal(str(record.get("name") or ""), "bold") for record in self.records
        ]
        name_width = min(width(self._kind, names), options.max_width // 2)
        shown, used = [(self._kind, names)], name_width
        for header, cells in self._columns():
            needed = width(header, cells) + 2
            if used + needed > options.max_width and len(shown) > 1:
                if self._clipped:
                    break
                yield from (self._table(shown, name_width), "")
                shown, used = [(self._kind, names)], name_width
            shown.append((header, cells))
            used += needed
        yield self._table(shown, name_width)

    def _columns(self) -> Iterator[Column]:
        for field in dict.fromkeys(field for record in self.records for field in record):
            if field != "name":
                values = [record.get(field) for record in self.records]
                yield _header(field, values), [_cell(field, value) for value in values]

    def _table(self, columns: list[Column], name_width: int) -> Table:
        table = grid(*[header for header, _ in columns])
        table.columns[0].width = name_width
        if self._clipped:  # a wrapped row would push the rest off the screen
            table.columns[0].no_wrap, table.columns[0].overflow = True, "ellipsis"
        for row in zip(*[cells for _, cells in columns], strict=True):
            table.add_row(*row)
        return table


def _header(field: str, values: list[object]) -> str:
    words = printable(field, one_line=True).removesuffix("_seconds").removesuffix("_percent")
    are_figures = not any(isinstance(value, (str, bool)) for value in values)
    return ">" * are_figures + words.replace("_", " ")


def _cell(field: str, value: str | float | None) -> RenderableType:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return SourceLine(value) if field.endswith("_at") else literal(value)
    unit = field.rpartition("_")[2]
    if unit == "seconds":
        return f"{value * 1000:.1f}ms" if 0 < value < 0.01 else duration(value)
    if unit == "bytes":
        return size(value)
    if unit == "percent":
        return percent(value)
    return count(value) if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"
