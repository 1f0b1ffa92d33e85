"""Formats many lines of numbers at once, several times faster than a format string for each.

A column is a matrix of characters with a row for each line. Numbers are padded with spaces to one
width, which JSON allows.
"""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Column = NDArray[np.uint8]


def digits(values: Integers, decimals: int = 0) -> Column:
    """Numbers from zero up, aligned right, with a point before their last `decimals` digits."""
    width = max(len(str(values.max())), decimals + 1)
    places = []
    for place in range(width):
        if place and place == decimals:
            places.append(np.full(len(values), ord("."), np.uint8))
        rest = values // 10
        digit = (values - rest * 10).astype(np.uint8) + np.uint8(ord("0"))
        if place > decimals:
            digit[values == 0] = ord(" ")
        places.append(digit)
        values = rest
    return np.stack(places[::-1], axis=1)


def beside(*parts: str | Column) -> Column:
    """Columns side by side; a string is the same on every line."""
    lines = next(len(part) for part in parts if not isinstance(part, str))
    return np.hstack(
        [
            np.broadcast_to(np.frombuffer(part.encode(), np.uint8), (lines, len(part)))
            if isinstance(part, str)
            else part
            for part in parts
        ]
    )


def lines(column: Column) -> list[bytes]:
    found: list[bytes] = np.ascontiguousarray(column).view(f"S{column.shape[1]}").ravel().tolist()
    return found
