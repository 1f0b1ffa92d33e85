"""The records that batchers, loaders and so on publish in `hooks.activities`, made fit for JSON."""

import math
from collections.abc import Callable
from numbers import Integral, Real

from aioflow.monitor.protocol import MAX_LISTED, Record
from aioflow.runtime import hooks


def by_kind() -> dict[str, list[Record] | None]:
    kinds = hooks.activities.copy()
    return {kind: _records(kinds[kind]) for kind in sorted(kinds)}


def _records(describe: Callable[[], list[Record]]) -> list[Record] | None:
    """None if they cannot be read: one kind must not hide the rest of a job that is in trouble."""
    try:
        return [
            {str(field): _plain(value) for field, value in record.items()}
            for record in describe()[:MAX_LISTED]
        ]
    except Exception:
        return None


def _plain(value: object) -> object:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None  # JSON has no NaN
    return str(value)
