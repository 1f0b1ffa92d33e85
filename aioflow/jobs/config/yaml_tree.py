"""From YAML text to `Node`s.

The tree is built from the parser's events rather than by a loader. That keeps line numbers, leaves
no way to construct a Python object, and refuses an oversized document before expanding it.
"""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from ruamel.yaml import events
from ruamel.yaml.error import YAMLWarning

from aioflow.jobs.config.errors import ConfigError, Place
from aioflow.jobs.config.nodes import Node, Scalar, plain_scalar
from aioflow.jobs.config.yaml_events import MAX_DEPTH, TOO_DEEP, read_events
from aioflow.jobs.config.yaml_text import MAX_SIZE

__all__ = ["parse"]

_CORE_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {"!!int": int, "!!float": float, "!!bool": bool, "!!null": type(None)}


def parse(text: str, source: str, *, numbered: bool = True) -> Node:
    """The one document in `text`. Places carry line numbers if `numbered`."""
    with warnings.catch_warnings(action="ignore", category=YAMLWarning):
        return _Builder(text, source, numbered).document()


class _Anchored(NamedTuple):
    node: Node
    size: int  # in characters, with its own aliases written out
    height: int


class _Builder:
    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self._events = read_events(text, self.place)
        self._source = source
        self._numbered = numbered
        self._anchors: dict[str, _Anchored | None] = {}  # None while it is being read
        self._size = len(text)  # grows as aliases are met
        self._last: Any = None

    def place(self, line_index: int) -> Place:
        return Place(self._source, line_index + 1 if self._numbered else None)

    def document(self) -> Node:
        root = Node(None, self.place(0))
        while not isinstance(event := self._next(), events.StreamEndEvent):
            if isinstance(event, events.DocumentStartEvent):
                node, _ = self._node(self._next(), depth=0)
                if node.value is None:
                    continue
                if root.value is not None:
                    place = self.place(event.start_mark.line)
                    raise ConfigError(place, "a second document starts here; a config holds one")
                root = node
        return root

    def _next(self) -> Any:
        self._last = next(self._events)
        return self._last

    def _node(self, event: Any, depth: int) -> tuple[Node, int]:
        """The value that starts with `event`, and how many levels it has."""
        place = self.place(event.start_mark.line)
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, place, depth)

        tag = event.tag and event.tag.replace(_CORE_TAG, "!!")
        size_before = self._size
        if event.anchor:
            self._anchors[event.anchor] = None
        if isinstance(event, events.ScalarEvent):
            node, height = _scalar(event, tag, place), 0
        else:
            is_list = isinstance(event, events.SequenceStartEvent)
            if tag not in (None, "!", "!!seq" if is_list else "!!map"):
                raise _unsupported(tag, place)
            _check_depth(depth + 1, place)
            children, height = [], 1
            while not isinstance(child_event := self._next(), events.CollectionEndEvent):
                child, child_height = self._node(child_event, depth + 1)
                children.append(child)
                height = max(height, child_height + 1)
            node = Node(children if is_list else _mapping(children), place)
        if event.anchor:
            written = self._last.end_mark.index - event.start_mark.index
            self._anchors[event.anchor] = _Anchored(
                node, written + self._size - size_before, height
            )
        return node, height

    def _alias(self, name: str, place: Place, depth: int) -> tuple[Node, int]:
        if name not in self._anchors:
            raise ConfigError(place, f"*{name} names no anchor; quote text that starts with *")
        if (anchored := self._anchors[name]) is None:
            raise ConfigError(place, f"the alias *{name} is inside the value that it stands for")
        _check_depth(depth + anchored.height, place)
        self._size += anchored.size
        if self._size > MAX_SIZE:
            raise ConfigError(place, "aliases expand the config past 1 MiB")
        return replace(anchored.node, place=place), anchored.height


def _check_depth(depth: int, place: Place) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(place, TOO_DEEP)


def _unsupported(tag: str, place: Place) -> ConfigError:
    return ConfigError(place, f"the tag {tag} is not allowed here; a config holds plain data only")


def _scalar(event: Any, tag: str | None, place: Place) -> Node:
    # JSON spells a character beyond U+FFFF as two escapes, which the parser leaves apart.
    text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if tag in ("!", "!!str") or (tag is None and event.style):
        return Node(text, place, text)
    node = plain_scalar(text, place)
    if tag is None:
        return node
    if tag not in _SCALAR_TAGS:
        raise _unsupported(tag, place)
    if tag == "!!float" and type(node.value) is int:
        node = plain_scalar(f"{node.value}.0", place)
    if type(node.value) is not _SCALAR_TAGS[tag]:
        raise ConfigError(place, f"{node.describe()} is not a valid {tag}")
    return node


def _mapping(keys_and_values: list[Node]) -> dict[Scalar, Node]:
    items: dict[Scalar, Node] = {}
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if isinstance(key.value, list | dict):
            raise ConfigError(key.place, f"a key cannot be {key.describe()}")
        if key.value in items:
            first_line = items[key.value].place.line
            first = f" (first on line {first_line})" if first_line else ""
            raise ConfigError(key.place, f"duplicate key {key.text!r}{first}")
        items[key.value] = replace(value, place=key.place)

    if (merge := items.pop("<<", None)) is None:
        return items
    merged: dict[Scalar, Node] = {}
    for base in reversed(merge.value if isinstance(merge.value, list) else [merge]):
        if not isinstance(base.value, dict):
            raise ConfigError(merge.place, f"<< merges mappings, not {base.describe()}")
        merged |= base.value
    return merged | items
