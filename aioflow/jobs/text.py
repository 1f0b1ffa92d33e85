"""Makes users' text safe to print: a terminal would act on their control characters."""

import re

__all__ = ["printable", "shorten"]

# Control characters but tab and newline, direction overrides, and undecodable file-name bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, one_line: bool = False) -> str:
    """`text` with control characters spelled out as Python escapes."""
    text = _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)
    return text.replace("\n", "\\n") if one_line else text


def shorten(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
