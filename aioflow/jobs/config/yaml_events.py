"""ruamel.yaml's parser, with two adjustments, and its errors as `ConfigError`s."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import Reader, ReaderError
from ruamel.yaml.scanner import Scanner

from aioflow.jobs.config.errors import ConfigError, Place

__all__ = ["MAX_DEPTH", "TOO_DEEP", "read_events"]

MAX_DEPTH = 64
TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"

_INDENTATION_OR_TAB = re.compile(r"(^[ \t]+(?=[^\s#]))|\t", re.MULTILINE)


class _Reader(Reader):
    """YAML 1.2 allows tabs wherever they do not indent, but the scanner knows only spaces.

    It decides by `peek` and copies by `prefix`, so tabs inside values are kept.
    """

    spaced_text = ""

    def peek(self, index: int = 0) -> str:
        return self.spaced_text[self.pointer + index]


class _Scanner(Scanner):
    """Looking ahead through a long run of brackets takes a second, so the limit applies here."""

    def fetch_flow_collection_start(self, *args: Any, **kwargs: Any) -> None:
        if self.flow_level >= MAX_DEPTH:
            raise MarkedYAMLError(problem=TOO_DEEP, problem_mark=self.reader.get_mark())
        super().fetch_flow_collection_start(*args, **kwargs)


def read_events(text: str, place_of: Callable[[int], Place]) -> Iterator[Any]:
    """`place_of` turns a line's index, from 0, into a place."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Reader, yaml.Scanner = _Reader, _Scanner
    yaml.reader.spaced_text = _INDENTATION_OR_TAB.sub(lambda match: match[1] or " ", text) + "\0"
    line = 0
    try:
        for event in yaml.parse(text):
            line = event.end_mark.line
            yield event
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ConfigError(place_of(mark.line), _explain(error, text, place_of)) from None
    except ReaderError as error:
        place = place_of(text.count("\n", 0, error.position))
        raise ConfigError(place, f"YAML forbids the character U+{error.character:04X}") from None
    except (AssertionError, ValueError, OverflowError) as error:
        # These come out for an unknown %YAML version and for an escape beyond Unicode.
        raise ConfigError(place_of(line), f"broken YAML: {error}") from None


def _explain(error: MarkedYAMLError, text: str, place_of: Callable[[int], Place]) -> str:
    mark = error.problem_mark or error.context_mark
    if error.problem == TOO_DEEP:
        return TOO_DEEP
    if text.startswith("\t", mark.index):
        return "broken YAML: a tab cannot indent; use spaces"
    if text.startswith("```", mark.index):
        return "broken YAML: remove the Markdown fence (```)"
    cause = f"broken YAML: {error.problem}"
    if error.context_mark and (start := place_of(error.context_mark.line).line):
        cause += f" ({error.context} that starts on line {start})"
    if "escape" in cause:
        cause += "; put text with backslashes in single quotes"
    elif "mapping values are not allowed" in cause:
        cause += "; check the indentation, and quote text that holds ': '"
    if odd_space := re.search(r"(?::|^ *)(\u00a0)", text[: mark.index + 2], re.MULTILINE):
        line = text.count("\n", 0, odd_space.start(1)) + 1
        cause += f"; line {line} has a no-break space where an ordinary one belongs"
    return cause
