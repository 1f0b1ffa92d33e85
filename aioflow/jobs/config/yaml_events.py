"""The events of ruamel.yaml's parser, with its errors turned into `ConfigError`s."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from aioflow.jobs.config.errors import ConfigError, Location

__all__ = ["check_depth", "read_events"]

_MAX_DEPTH = 64
_INDENTATION_OR_TAB = re.compile(r"(^[ \t]+(?=[^\s#]))|\t", re.MULTILINE)
_BEFORE_CONTENT = re.compile(r"(?:[&!]\S*\s*|#.*\s+)*(?:[|>].*)?")  # anchor, tag, block header
_MID_LINE = re.compile(r"(?<=[^\n\t])\t+")
_BETWEEN_WORDS = re.compile(r"(?<=\S)[ \t]+(?=\S)")
_TAB_PLACEHOLDER = "\ufdd0"  # a noncharacter: Unicode reserves it for such internal use


def check_depth(depth: int, location: Location) -> None:
    if depth > _MAX_DEPTH:
        raise ConfigError(location, f"values are nested more than {_MAX_DEPTH} deep")


def read_events(text: str, locate: Callable[[int], Location]) -> Iterator[Any]:
    """`locate` turns a line's index, from 0, into a location."""
    for event in _parse(_replace_tabs(text, locate) if "\t" in text else text, locate):
        if isinstance(event, events.ScalarEvent) and not event.style:
            event.value = event.value.replace(_TAB_PLACEHOLDER, "\t")
        yield event


def _replace_tabs(text: str, locate: Callable[[int], Location]) -> str:
    """YAML allows a tab wherever it does not indent, but ruamel only in quoted and block scalars.

    So tabs between tokens become spaces, and those inside a plain scalar a placeholder. A first
    parse, with spaces for all of them, finds the scalars.
    """
    spaced = _INDENTATION_OR_TAB.sub(lambda match: match[1] or " ", text)
    characters = list(spaced)
    for event in _parse(spaced, locate):
        if isinstance(event, events.ScalarEvent):
            end = event.end_mark.index
            start = next(_BEFORE_CONTENT.finditer(text, event.start_mark.index, end)).end()
            gaps, tab = (_MID_LINE, "\t") if event.style else (_BETWEEN_WORDS, _TAB_PLACEHOLDER)
            for gap in gaps.finditer(text, start, end):
                characters[gap.start() : gap.end()] = gap[0].replace("\t", tab)
    return "".join(characters)


def _parse(text: str, locate: Callable[[int], Location]) -> Iterator[Any]:
    line = depth = 0
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            line = event.end_mark.line
            depth += isinstance(event, events.CollectionStartEvent)
            depth -= isinstance(event, events.CollectionEndEvent)
            check_depth(depth, locate(event.start_mark.line))
            yield event
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ConfigError(locate(mark.line), _explain(error, text, locate)) from None
    except ReaderError as error:
        location = locate(text.count("\n", 0, error.position))
        raise ConfigError(location, f"YAML forbids the character U+{error.character:04X}") from None
    except (AssertionError, ValueError, OverflowError) as error:
        # These come out for an unknown %YAML version and for an escape beyond Unicode.
        raise ConfigError(locate(line), f"broken YAML: {error}") from None


def _explain(error: MarkedYAMLError, text: str, locate: Callable[[int], Location]) -> str:
    mark = error.problem_mark or error.context_mark
    if text.startswith("\t", mark.index):
        return "broken YAML: a tab cannot indent; use spaces"
    if text.startswith("```", mark.index):
        return "broken YAML: remove the Markdown fence (```)"
    cause = f"broken YAML: {error.problem}"
    if error.context_mark and (start := locate(error.context_mark.line).line):
        cause += f" ({error.context} that starts on line {start})"
    if "escape" in cause:
        cause += "; put text with backslashes in single quotes"
    elif "mapping values are not allowed" in cause:
        cause += "; check the indentation, and quote text that holds ': '"
    if odd_space := re.search(r"(?::|^ *)(\u00a0)", text[: mark.index + 2], re.MULTILINE):
        line = text.count("\n", 0, odd_space.start(1)) + 1
        cause += f"; line {line} has a no-break space where an ordinary one belongs"
    return cause
