"""The keys of a job config, and what each may hold.

Not a msgspec or pydantic model: those see values, but not their lines or their spelling, and
`env: {A: 1.10}` and `name: 007` must be read as written.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from aioflow.jobs.config import hosts, yaml_tree
from aioflow.jobs.config.errors import ConfigError, Location, suggest
from aioflow.jobs.config.files import read_text
from aioflow.jobs.config.nodes import Node
from aioflow.jobs.config.overrides import override

__all__ = ["JobConfig", "load_config"]

_COMMAND_LINE = Location("command line")


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    path: Path | None  # None for a script or module that the command line names
    locations: Mapping[str, Location]  # where each key that was given is written
    name: str
    entry: str
    args: Mapping[str, Node] = field(default_factory=dict)
    argv: Sequence[str] = ()
    device: str | None = None  # None keeps the library's default
    ranks: int = 1
    hosts: Mapping[str, int] = field(default_factory=dict)  # ranks on each; empty: this machine
    log_dir: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None  # seconds
    grace: float = 30.0  # seconds for a job's own SIGTERM handler, and if given for any stop
    max_restarts: int = 0
    master_port: int | None = None

    @property
    def folder(self) -> Path:
        """What `entry` is relative to."""
        return self.path.absolute().parent if self.path else Path.cwd()

    @property
    def given_grace(self) -> float | None:
        return self.grace if "grace" in self.locations else None

    @property
    def is_script(self) -> bool:
        """Whether `entry` runs as `__main__`, and names no function."""
        return self.path is None or ":" not in self.entry or self.entry.endswith(".py")


def load_config(
    path: Path | None,
    overrides: Iterable[str] = (),
    *,
    entry: str | None = None,
    argv: Sequence[str] | None = None,
    is_rank: bool = False,
    **options: int | str | None,
) -> JobConfig:
    """Read and check a config, running none of its code. Raises `ConfigError`.

    `entry` stands in for a config, `overrides` come from `--set`, and `options` from flags such as
    `--ranks`. A process that `is_rank` has been started on its host already, so it ignores `hosts`
    and `hostfile`.
    """
    if path is not None:
        root, name = yaml_tree.parse(read_text(path), str(path)), path.stem
    else:
        root = Node({"entry": Node(entry, _COMMAND_LINE, entry)}, _COMMAND_LINE)
        name = str(entry)[3:] if str(entry).startswith("-m ") else Path(str(entry)).stem
    if not isinstance(root.value, dict | None):
        cause = f"a config is a mapping, such as 'entry: job.py:main', not {root.describe()}"
        if path is not None and not path.suffix:
            cause += "; a script needs .py, or a first line of #!/usr/bin/env python"
        raise ConfigError(root.location, cause)
    for assignment in overrides:
        root = override(root, assignment)
    nodes = _mapping("the config", root) if root.value else {}
    for key, value in options.items():
        if value is not None:
            nodes[key] = Node(value, Location(f"--{key.replace('_', '-')}"), str(value))

    values: dict[str, Any] = {"name": name}
    for key, node in nodes.items():
        if key not in _READERS:
            args = nodes.get("args", node).value
            is_arg = isinstance(args, dict) and key in args
            fitting = [each for each in _READERS if each != "argv" or isinstance(node.value, list)]
            hint = f"; did you mean 'args.{key}'?" if is_arg else suggest(key, fitting)
            raise ConfigError(node.location, f"unknown key {key!r}{hint}")
        if node.value is not None:
            values[key] = _READERS[key](key, node)
    if "entry" not in values:
        cause = "'entry' is missing; name the code to run, such as 'entry: job.py:main'"
        raise ConfigError(nodes.get("entry", root).location, cause)
    locations = {key: node.location for key, node in nodes.items() if node.value is not None}
    if argv is not None:
        values["argv"], locations["argv"] = argv, _COMMAND_LINE
    if is_rank:
        values = {key: values[key] for key in values.keys() - {"hosts", "hostfile"}}
    elif listed := _pop_hosts(values, locations, path.parent if path else Path()):
        location = locations.get("ranks", Location(root.location.source))
        values["hosts"] = hosts.assign(listed, values.get("ranks"), location)
        values["ranks"] = sum(values["hosts"].values())
    return JobConfig(path=path, locations=locations, **values)


def _pop_hosts(
    values: dict[str, Any], locations: dict[str, Location], folder: Path
) -> list[hosts.Host]:
    """Takes `hosts` and `hostfile` out of `values`. A flag overrides the config."""
    listed, file = values.pop("hosts", []), values.pop("hostfile", None)
    in_config = {key for key in ("hosts", "hostfile") if key in locations and locations[key].line}
    if listed and file and len(in_config) != 1:
        raise ConfigError(locations["hostfile"], "give either hosts or hostfile, not both")
    if file and not (listed and "hostfile" in in_config):
        return hosts.from_file(folder / file if "hostfile" in in_config else file)
    return list(listed)


def _type_error(key: str, expected: str, node: Node) -> ConfigError:
    return ConfigError(node.location, f"{key} must be {expected}, not {node.describe()}")


def _text(key: str, node: Node) -> str:
    if not isinstance(node.value, str) or not node.value.strip():
        raise _type_error(key, "text", node)
    return node.value.strip()


def _as_written(key: str, node: Node) -> str:
    """For values that are text by nature, where `1.10` and `true` need no quotes."""
    if node.text is None or node.value is None:
        raise _type_error(key, "text", node)
    return node.text


def _mapping(key: str, node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise _type_error(key, "a mapping of names to values", node)
    for name, item in node.value.items():
        if not isinstance(name, str):
            raise ConfigError(item.location, f"the keys of {key} must be names, not {name!r}")
    return {str(name): item for name, item in node.value.items()}


def _whole_number(key: str, node: Node, *, least: int, most: float = math.inf) -> int:
    if type(node.value) is not int or not least <= node.value <= most:
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise _type_error(key, f"a whole number, {bounds}", node)
    return node.value


def _argv(key: str, node: Node) -> list[str]:
    if not isinstance(node.value, list):
        raise _type_error(key, "a list, such as [--lr, 0.1]", node)
    for item in node.value:
        if item.text is None:
            raise _type_error(f"each item of {key}", "text", item)
        if not _fits_c_string(item.text):
            raise ConfigError(item.location, f"a command line cannot hold {item.text!r}")
    return [str(item.text) for item in node.value]


def _fits_c_string(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def _path(key: str, node: Node) -> Path:
    text = _as_written(key, node).strip()
    if not text or not text.isprintable():
        raise _type_error(key, "a path", node)
    return Path(os.path.expanduser(text.replace("\\", "/")))


def _env(key: str, node: Node) -> dict[str, str]:
    variables = {}
    for name, item in _mapping(key, node).items():
        value = _as_written(f"env.{name}", item)
        if not name or "=" in name or not _fits_c_string(name + value):
            raise ConfigError(item.location, f"the environment cannot hold {name!r}: {value!r}")
        variables[name] = value
    return variables


_SECONDS_IN = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_DURATION_PART = rf"({_AMOUNT}) *({'|'.join(_SECONDS_IN)}) *"


def _duration(key: str, node: Node, *, allow_zero: bool = False) -> float:
    seconds = math.nan
    if isinstance(node.value, str) and re.fullmatch(f"(?:{_DURATION_PART})+", node.value):
        parts = re.findall(_DURATION_PART, node.value)
        seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in parts)
    elif isinstance(node.value, float) or re.fullmatch(_AMOUNT, str(node.value)):
        seconds = float(str(node.value))
    if not (0 < seconds < math.inf or (allow_zero and seconds == 0)):
        raise _type_error(key, "a positive duration, such as 90, 30s, 10m or 1h30m", node)
    return seconds


_READERS: dict[str, Callable[[str, Node], object]] = {
    "name": _as_written,
    "entry": _text,
    "args": _mapping,
    "argv": _argv,
    "device": _text,
    "ranks": partial(_whole_number, least=1),
    "hosts": hosts.from_node,
    "hostfile": _path,
    "log_dir": _path,
    "env": _env,
    "timeout": _duration,
    "grace": partial(_duration, allow_zero=True),
    "max_restarts": partial(_whole_number, least=0),
    "master_port": partial(_whole_number, least=0, most=65535),
}
