"""Tables of batchers, loaders and the like. A field's name says how its values are shown."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from aioflow.jobs.text import printable
from aioflow.monitor.reports import activities_of
from aioflow_cli.views.cells import Place, Record, count, duration, grid, literal, percent, size

__all__ = ["lines", "tables"]


def tables(session: Record, most_rows: int | None = None) -> Iterator[Table]:
    for kind, records in activities_of(session).items():
        if records:
            yield _table(kind, records[:most_rows])


def lines(session: Record, most_rows: int) -> int:
    """The height of `tables`, each with a blank line above it."""
    return sum(table.row_count + 2 for table in tables(session, most_rows))


def _table(kind: str, records: list[Record]) -> Table:
    fields = list(dict.fromkeys(field for record in records for field in record if field != "name"))
    headers = [_header(field, [record.get(field) for record in records]) for field in fields]
    table = grid(printable(kind, one_line=True), *headers)
    for record in records:
        name = literal(str(record.get("name") or ""), "bold")
        table.add_row(name, *[_cell(field, record.get(field)) for field in fields])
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
        return Place(value) if field.endswith("_at") else literal(value)
    unit = field.rpartition("_")[2]
    if unit == "seconds":
        return f"{value * 1000:.1f}ms" if 0 < value < 0.01 else duration(value)
    if unit == "bytes":
        return size(value)
    if unit == "percent":
        return percent(value)
    return count(value) if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"
