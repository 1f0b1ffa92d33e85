"""Reads the lines of a text file, however it was saved."""

import codecs
import re
from pathlib import Path

# UTF-32 first: its little-endian mark starts with that of UTF-16.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
LINE_END = re.compile(r"\r\n?|\n")  # not `splitlines`, which also splits where no editor does


class BadText(ValueError):
    """The message names the file, the line and what to do."""


def read_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    """Blank lines are kept. A byte-order mark overrules `encoding`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadText(f"{path}: {error.strerror}") from None
    if mark := next(filter(data.startswith, MARKS), None):
        data, encoding = data[len(mark) :], MARKS[mark]
    try:
        text = data.decode(encoding)
    except LookupError:
        raise BadText(f"{encoding!r} is not a text encoding; try utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        # A guess would give vectors of garbled text, and nobody could tell from them.
        line = line_number(data[: error.start].decode(encoding, "replace"))
        advice = "the file is damaged" if mark else "name its own, as in --set args.encoding=cp1252"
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
