"""`--set KEY=VALUE`: edits to a config's tree, made before it is checked."""

from aioflow.jobs.config import yaml_tree
from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.nodes import Node, plain_scalar
from aioflow.jobs.config.yaml_events import check_depth
from aioflow.jobs.text import shorten

__all__ = ["override"]


def override(root: Node, assignment: str) -> Node:
    """A copy of `root` with one dotted key set."""
    location = Location(f"--set {shorten(assignment)}")
    dotted_key, equals, text = assignment.partition("=")
    keys = [key.strip() for key in dotted_key.split(".")]
    if not equals or not all(keys):
        raise ConfigError(location, "expected KEY=VALUE, such as args.lr=0.1")
    check_depth(len(keys), location)
    return _with_value(root, keys, 0, _read_value(text.strip(), location))


def _read_value(text: str, location: Location) -> Node:
    if text.startswith(("[", "{", "'", '"')):
        return yaml_tree.parse(text, location.source, line_numbers=False)
    # Not parsed as a document, where "run #2" would lose its end and "a: b" become a mapping.
    return plain_scalar(text, location) if text else Node("", location, "")


def _with_value(node: Node, keys: list[str], level: int, value: Node) -> Node:
    if level == len(keys):
        return value
    items = {} if node.value is None else node.value
    if not isinstance(items, dict):
        parent = ".".join(keys[:level])
        raise ConfigError(value.location, f"{parent} is {node.describe()}, which has no keys")
    # "0" addresses the key 0 where the file has one.
    key = next((key for key in items if str(key) == keys[level]), keys[level])
    child = items.get(key, Node(None, value.location))
    return Node({**items, key: _with_value(child, keys, level + 1, value)}, node.location)
