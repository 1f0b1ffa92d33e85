"""From YAML text to `Node`s.

The tree is built from the parser's events, because `YAML.load` loses line numbers and the text of
scalars, and reads `1_000` and `2024-01-31` as YAML 1.1 does. This also leaves no way to construct
a Python object, and refuses an oversized document before its aliases are expanded.
"""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from ruamel.yaml import events
from ruamel.yaml.error import YAMLWarning

from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.files import MAX_SIZE
from aioflow.jobs.config.nodes import Node, Scalar, plain_scalar
from aioflow.jobs.config.yaml_events import check_depth, read_events

__all__ = ["parse"]

_CORE_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {"!!int": int, "!!float": float, "!!bool": bool, "!!null": type(None)}


def parse(text: str, source: str, *, line_numbers: bool = True) -> Node:
    """The one document in `text`. `source` names it in errors."""
    with warnings.catch_warnings(action="ignore", category=YAMLWarning):
        return _Builder(text, source, line_numbers).document()


class _Anchored(NamedTuple):
    node: Node
    size: int  # in characters, with its own aliases written out
    height: int  # levels of nesting


class _Builder:
    def __init__(self, text: str, source: str, line_numbers: bool) -> None:
        self._events = read_events(text, self.location)
        self._source = source
        self._line_numbers = line_numbers
        self._anchors: dict[str, _Anchored | None] = {}  # None while it is being read
        self._size = len(text)  # grows as aliases are met
        self._last: Any = None

    def location(self, line_index: int) -> Location:
        return Location(self._source, line_index + 1 if self._line_numbers else None)

    def document(self) -> Node:
        root = Node(None, self.location(0))
        while not isinstance(event := self._next(), events.StreamEndEvent):
            if isinstance(event, events.DocumentStartEvent):
                node, _ = self._node(self._next(), depth=0)
                if node.value is None:
                    continue
                if root.value is not None:
                    location = self.location(event.start_mark.line)
                    raise ConfigError(location, "a second document starts here; a config holds one")
                root = node
        return root

    def _next(self) -> Any:
        self._last = next(self._events)
        return self._last

    def _node(self, event: Any, depth: int) -> tuple[Node, int]:
        """The value that starts with `event`, and how many levels it has."""
        location = self.location(event.start_mark.line)
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, location, depth)

        tag = event.tag and event.tag.replace(_CORE_TAG, "!!")
        size_before = self._size
        if event.anchor:
            self._anchors[event.anchor] = None
        if isinstance(event, events.ScalarEvent):
            node, height = _scalar(event, tag, location), 0
        else:
            is_list = isinstance(event, events.SequenceStartEvent)
            if tag not in (None, "!", "!!seq" if is_list else "!!map"):
                raise _unsupported(tag, location)
            children, height = [], 1
            while not isinstance(child_event := self._next(), events.CollectionEndEvent):
                child, child_height = self._node(child_event, depth + 1)
                children.append(child)
                height = max(height, child_height + 1)
            node = Node(children if is_list else _mapping(children), location)
        if event.anchor:
            written = self._last.end_mark.index - event.start_mark.index
            self._anchors[event.anchor] = _Anchored(
                node, written + self._size - size_before, height
            )
        return node, height

    def _alias(self, name: str, location: Location, depth: int) -> tuple[Node, int]:
        if name not in self._anchors:
            raise ConfigError(location, f"*{name} names no anchor; quote text that starts with *")
        if (anchored := self._anchors[name]) is None:
            raise ConfigError(location, f"the alias *{name} is inside the value that it stands for")
        check_depth(depth + anchored.height, location)
        self._size += anchored.size
        if self._size > MAX_SIZE:
            raise ConfigError(location, "aliases expand the config past 1 MiB")
        return replace(anchored.node, location=location), anchored.height


def _unsupported(tag: str, location: Location) -> ConfigError:
    return ConfigError(
        location, f"the tag {tag} is not allowed here; a config holds plain data only"
    )


def _scalar(event: Any, tag: str | None, location: Location) -> Node:
    # JSON spells a character beyond U+FFFF as two escapes, which the parser leaves apart.
    text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if tag in ("!", "!!str") or (tag is None and event.style):
        return Node(text, location, text)
    node = plain_scalar(text, location)
    if tag is None:
        return node
    if tag not in _SCALAR_TAGS:
        raise _unsupported(tag, location)
    if tag == "!!float" and type(node.value) is int:
        node = plain_scalar(f"{node.value}.0", location)
    if type(node.value) is not _SCALAR_TAGS[tag]:
        raise ConfigError(location, f"{node.describe()} is not a valid {tag}")
    return node


def _mapping(keys_and_values: list[Node]) -> dict[Scalar, Node]:
    items: dict[Scalar, Node] = {}
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if isinstance(key.value, list | dict):
            raise ConfigError(key.location, f"a key cannot be {key.describe()}")
        if key.value in items:
            first_line = items[key.value].location.line
            first = f" (first on line {first_line})" if first_line else ""
            raise ConfigError(key.location, f"duplicate key {key.text!r}{first}")
        items[key.value] = replace(value, location=key.location)

    if (merge := items.pop("<<", None)) is None:
        return items
    merged: dict[Scalar, Node] = {}
    for base in reversed(merge.value if isinstance(merge.value, list) else [merge]):
        if not isinstance(base.value, dict):
            raise ConfigError(merge.location, f"<< merges mappings, not {base.describe()}")
        merged |= base.value
    return merged | items
