"""Config values that remember where they were written, so that a mistake can name its line."""

import re
from dataclasses import dataclass
from typing import TypeAlias

from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.text import shorten

__all__ = ["Node", "Scalar", "plain_scalar"]

Scalar: TypeAlias = str | int | float | bool | None


@dataclass(frozen=True)
class Node:
    """One value. Aliases share containers, so these are never changed once built."""

    value: "Scalar | list[Node] | dict[Scalar, Node]"
    location: Location  # inside a mapping, the line of the key
    text: str | None = None  # a scalar as it was written: "1.10", where the value is 1.1

    def unwrap(self) -> object:
        """The value as fresh lists, dicts and scalars."""
        if isinstance(self.value, list):
            return [item.unwrap() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.unwrap() for key, item in self.value.items()}
        return self.value

    def describe(self) -> str:
        match self.value:
            case None:
                return "an empty value"
            case list():
                return "a list"
            case dict():
                return "a mapping"
            case str(text):
                return f"the text {shorten(text)!r}"
        return shorten(str(self.text))


# The core schema of YAML 1.2. ruamel.yaml's own resolver adds dates and more from YAML 1.1.
_NULL = re.compile(r"|~|null|Null|NULL")
_BOOL = re.compile(r"true|True|TRUE|false|False|FALSE")
_DECIMAL = re.compile(r"[-+]?[0-9]+")
_OCTAL_OR_HEX = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_MAX_DIGITS = 1000


def plain_scalar(text: str, location: Location) -> Node:
    """What `text` means when it is written without quotes."""
    value: Scalar = text
    if _NULL.fullmatch(text):
        value = None
    elif _BOOL.fullmatch(text):
        value = text.lower() == "true"
    elif (decimal := _DECIMAL.fullmatch(text)) or _OCTAL_OR_HEX.fullmatch(text):
        if len(text) > _MAX_DIGITS:
            raise ConfigError(location, f"a number has over {_MAX_DIGITS} digits; quote it as text")
        value = int(text, 10 if decimal else 0)
    elif _FLOAT.fullmatch(text):
        value = float(text)
    elif _NOT_FINITE.fullmatch(text):
        value = float(text.replace(".", ""))
    return Node(value, location, text)
