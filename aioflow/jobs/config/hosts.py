"""The machines of a job, from `hosts` or a hostfile, and how many ranks each gets."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.files import read_text
from aioflow.jobs.config.nodes import Node
from aioflow.jobs.text import shorten

__all__ = ["Host", "assign", "from_file", "from_node"]

# MPICH's `name:4`, Open MPI's and DeepSpeed's `name slots=4`, and a batch system's `name 4`.
_ENTRY = re.compile(
    r"(?P<name>\w[\w.-]*)"
    r"(?:(?:\s*:\s*|\s+(?:slots\s*=\s*)?)(?P<slots>[0-9]{1,9}))?"
    r"(?:\s+max[-_]slots\s*=\s*[0-9]+)?",
    re.ASCII | re.IGNORECASE,
)
_HINTS = {
    "@": "set the user in ~/.ssh/config",
    "[": "list each host, as `scontrol show hostnames` does",
    "/": "a file of hosts goes under 'hostfile'",
}


class Host(NamedTuple):
    name: str
    slots: int | None  # the most ranks that it takes


def from_node(key: str, node: Node) -> list[Host]:
    if isinstance(node.value, dict):
        entries = [_from_pair(key, name, slots) for name, slots in node.value.items()]
    elif isinstance(node.value, list):
        entries = [each for item in node.value for each in from_node(key, item)]
    elif node.value is None or node.text is None:
        raise ConfigError(node.location, f"{key} has an empty entry")
    else:
        entries = _from_line(node.text, node.location)
    return entries


def from_file(path: Path) -> list[Host]:
    lines = read_text(path, "hostfile").split("\n")
    hosts = [
        host
        for number, line in enumerate(lines, 1)
        for host in _from_line(line.partition("#")[0], Location(str(path), number))
    ]
    if not hosts:
        raise ConfigError(Location(str(path)), "the hostfile names no host")
    return hosts


def assign(hosts: Iterable[Host], ranks: int | None, location: Location) -> dict[str, int]:
    """The number of ranks on each host that gets any. By default, one for each slot."""
    slots: dict[str, int] = {}
    limited = False
    for name, count in hosts:  # a name that is repeated, as in a PBS node file, adds up
        limited |= count is not None or name.lower() in slots
        slots[name.lower()] = slots.get(name.lower(), 0) + (count or 1)
    total = sum(slots.values())
    if ranks is None:
        return slots
    if limited and ranks > total:
        raise ConfigError(location, f"ranks is {ranks}, but the hosts have slots for {total}")
    counts, left = {}, ranks
    for index, name in enumerate(slots):
        counts[name] = min(slots[name], left) if limited else -(-left // (len(slots) - index))
        left -= counts[name]
    return {name: count for name, count in counts.items() if count}


def _from_pair(key: str, name: object, slots: Node) -> Host:
    if slots.value is not None and type(slots.value) is not int:
        cause = f"{key}.{name} must be a number of ranks, not {slots.describe()}"
        raise ConfigError(slots.location, cause)
    return _from_entry(
        str(name) if slots.value is None else f"{name}:{slots.value}", slots.location
    )


def _from_line(line: str, location: Location) -> list[Host]:
    entries = (" ".join(entry.split()) for entry in line.split(","))
    return [_from_entry(entry, location) for entry in entries if entry]


def _from_entry(entry: str, location: Location) -> Host:
    match = _ENTRY.fullmatch(entry)
    # A bare number is the count of `name,4`, or a row number, and never a machine.
    if match is None or match["name"].isdecimal():
        hints = [hint for sign, hint in _HINTS.items() if sign in entry]
        hint = (
            hints[0] if hints else "write NAME, NAME:4 or NAME slots=4, with commas between hosts"
        )
        raise ConfigError(location, f"{shorten(entry)!r} is not a host; {hint}")
    if match["slots"] and not int(match["slots"]):
        raise ConfigError(location, f"{match['name']} has 0 slots; leave it out instead")
    return Host(match["name"], int(match["slots"]) if match["slots"] else None)
