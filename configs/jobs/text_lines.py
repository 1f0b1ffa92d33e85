"""Reads the lines of a text file, however it was saved."""

import json
import re
from pathlib import Path

WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
LINE_END = re.compile(r"\r\n?|\n")  # not `splitlines`, which also splits where no editor does


class BadText(ValueError):
    """The message names the file, the line and what to do."""


def read_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    """Blank lines are kept. A byte-order mark overrules `encoding`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadText(f"{path}: {error.strerror}") from None
    detected = json.detect_encoding(data)
    has_bom = detected in WITH_BOM
    encoding = detected if has_bom else encoding
    try:
        text = data.decode(encoding)
    except LookupError:
        raise BadText(f"{encoding!r} is not a text encoding; try utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        # A guess would give vectors of garbled text, and nobody could tell from them.
        line = line_number(error.object[: error.start].decode(encoding, "replace"))
        advice = "the file is damaged" if has_bom else "name its own: --set args.encoding=cp1252"
        raise BadText(f"{path}:{line}: not in the encoding {encoding}; {advice}") from None
    if "\0" in text:
        raise BadText(
            f"{path}:{line_number(text[: text.index(chr(0))])}: a zero byte, so not plain text; "
            "if it is UTF-16, say --set args.encoding=utf-16-le"
        )
    if not text.strip():
        raise BadText(f"{path}: there is no text in it")
    lines = LINE_END.split(text)
    return lines if lines[-1] else lines[:-1]


def line_number(text_before: str) -> int:
    return len(LINE_END.findall(text_before)) + 1
