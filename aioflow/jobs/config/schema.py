"""The keys of a job config, and what each may hold."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aioflow.jobs.config import hosts, yaml_text, yaml_tree
from aioflow.jobs.config.errors import ConfigError, Place, suggest
from aioflow.jobs.config.nodes import Node
from aioflow.jobs.config.overrides import override

__all__ = ["JobConfig", "load_config"]


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    path: Path
    places: Mapping[str, Place]  # of the keys that were given
    name: str
    entry: str
    args: Mapping[str, Node] = field(default_factory=dict)
    device: str | None = None  # None keeps the library's default
    ranks: int = 1
    hosts: Mapping[str, int] = field(default_factory=dict)  # ranks on each; none for this machine
    log_dir: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None  # seconds


def load_config(
    path: Path, overrides: Iterable[str] = (), *, placed: bool = False, **options: int | str | None
) -> JobConfig:
    """Read and check a config, running none of its code. Raises `ConfigError`.

    `options` are keys that have an option of their own. A rank that is `placed` reads no hosts.
    """
    root = yaml_tree.parse(yaml_text.read_text(path), str(path))
    if not isinstance(root.value, dict | None):
        cause = f"a config is a mapping, such as 'entry: job.py:main', not {root.describe()}"
        raise ConfigError(root.place, cause)
    for assignment in overrides:
        root = override(root, assignment)
    nodes = _named_items("the config", root) if root.value else {}
    for key, value in options.items():
        if value is not None:
            nodes[key] = Node(value, Place(f"--{key.replace('_', '-')}"), str(value))

    values: dict[str, Any] = {"name": path.stem}
    for key, node in nodes.items():
        if key not in _READERS:
            args = nodes.get("args", node).value
            is_arg = isinstance(args, dict) and key in args
            hint = f"; did you mean 'args.{key}'?" if is_arg else suggest(key, _READERS)
            raise ConfigError(node.place, f"unknown key {key!r}{hint}")
        if node.value is not None:
            values[key] = _READERS[key](key, node)
    if "entry" not in values:
        cause = "'entry' is missing; name the code to run, such as 'entry: job.py:main'"
        raise ConfigError(nodes.get("entry", root).place, cause)
    places = {key: node.place for key, node in nodes.items() if node.value is not None}
    if placed:
        values = {key: values[key] for key in values.keys() - {"hosts", "hostfile"}}
    elif machines := _machines(values, places, path.parent):
        place = places.get("ranks", Place(str(path)))
        values["hosts"] = hosts.assign(machines, values.get("ranks"), place)
        values["ranks"] = sum(values["hosts"].values())
    return JobConfig(path=path, places=places, **values)


def _machines(values: dict[str, Any], places: dict[str, Place], folder: Path) -> list[hosts.Host]:
    """Takes `hosts` and `hostfile` out of `values`. One from the command line beats the file's."""
    listed, file = values.pop("hosts", []), values.pop("hostfile", None)
    in_config = {key for key in ("hosts", "hostfile") if key in places and places[key].line}
    if listed and file and len(in_config) != 1:
        raise ConfigError(places["hostfile"], "give either hosts or hostfile, not both")
    if file and not (listed and "hostfile" in in_config):
        return hosts.from_file(folder / file if "hostfile" in in_config else file)
    return list(listed)


def _wrong(key: str, expected: str, node: Node) -> ConfigError:
    return ConfigError(node.place, f"{key} must be {expected}, not {node.describe()}")


def _text(key: str, node: Node) -> str:
    if not isinstance(node.value, str) or not node.value.strip():
        raise _wrong(key, "text", node)
    return node.value.strip()


def _as_written(key: str, node: Node) -> str:
    """For values that are text by nature, where `1.10` and `true` need no quotes."""
    if node.text is None or node.value is None:
        raise _wrong(key, "text", node)
    return node.text


def _named_items(key: str, node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise _wrong(key, "a mapping of names to values", node)
    for name, item in node.value.items():
        if not isinstance(name, str):
            raise ConfigError(item.place, f"the keys of {key} must be names, not {name!r}")
    return {str(name): item for name, item in node.value.items()}


def _ranks(key: str, node: Node) -> int:
    if type(node.value) is not int or node.value < 1:
        raise _wrong(key, "a whole number, 1 or more", node)
    return node.value


def _path(key: str, node: Node) -> Path:
    text = _as_written(key, node).strip()
    if not text or not text.isprintable():
        raise _wrong(key, "a path", node)
    return Path(os.path.expanduser(text.replace("\\", "/")))


def _env(key: str, node: Node) -> dict[str, str]:
    variables = {}
    for name, item in _named_items(key, node).items():
        value = _as_written(f"env.{name}", item)
        try:
            valid = name and "=" not in name and b"\0" not in os.fsencode(name + value)
        except UnicodeError:
            valid = False
        if not valid:
            raise ConfigError(item.place, f"the environment cannot hold {name!r}: {value!r}")
        variables[name] = value
    return variables


_SECONDS_IN = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_DURATION_PART = rf"({_AMOUNT}) *({'|'.join(_SECONDS_IN)}) *"


def _duration(key: str, node: Node) -> float:
    seconds = math.nan
    if isinstance(node.value, str) and re.fullmatch(f"(?:{_DURATION_PART})+", node.value):
        parts = re.findall(_DURATION_PART, node.value)
        seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in parts)
    elif isinstance(node.value, float) or re.fullmatch(_AMOUNT, str(node.value)):
        seconds = float(str(node.value))
    if not 0 < seconds < math.inf:
        raise _wrong(key, "a positive duration, such as 90, 30s, 10m or 1h30m", node)
    return seconds


_READERS: dict[str, Callable[[str, Node], object]] = {
    "name": _as_written,
    "entry": _text,
    "args": _named_items,
    "device": _text,
    "ranks": _ranks,
    "hosts": hosts.from_node,
    "hostfile": _path,
    "log_dir": _path,
    "env": _env,
    "timeout": _duration,
}
