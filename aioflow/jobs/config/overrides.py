"""`--set KEY=VALUE`: edits to a config's tree, made before it is checked."""

from aioflow.jobs.config import yaml_tree
from aioflow.jobs.config.errors import ConfigError, Place
from aioflow.jobs.config.nodes import Node, plain_scalar
from aioflow.jobs.config.yaml_events import MAX_DEPTH, TOO_DEEP
from aioflow.jobs.text import shorten

__all__ = ["override"]


def override(root: Node, assignment: str) -> Node:
    """A copy of `root` with one dotted key set."""
    place = Place(f"--set {shorten(assignment)}")
    dotted_key, equals, text = assignment.partition("=")
    keys = [key.strip() for key in dotted_key.split(".")]
    if not equals or not all(keys):
        raise ConfigError(place, "expected KEY=VALUE, such as args.lr=0.1")
    if len(keys) > MAX_DEPTH:
        raise ConfigError(place, TOO_DEEP)
    return _with_value(root, keys, 0, _read_value(text.strip(), place))


def _read_value(text: str, place: Place) -> Node:
    if text.startswith(("[", "{", "'", '"')):
        return yaml_tree.parse(text, place.source, numbered=False)
    # Not parsed as a document, where "run #2" would lose its end and "a: b" become a mapping.
    return plain_scalar(text, place) if text else Node("", place, "")


def _with_value(node: Node, keys: list[str], level: int, value: Node) -> Node:
    if level == len(keys):
        return value
    items = {} if node.value is None else node.value
    if not isinstance(items, dict):
        parent = ".".join(keys[:level])
        raise ConfigError(value.place, f"{parent} is {node.describe()}, which has no keys")
    # "0" addresses the key 0 where the file has one.
    key = next((key for key in items if str(key) == keys[level]), keys[level])
    child = items.get(key, Node(None, value.place))
    return Node({**items, key: _with_value(child, keys, level + 1, value)}, node.place)
