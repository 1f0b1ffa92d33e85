"""Finding a model's files, as Hugging Face lays them out: one file, or shards and a JSON index."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterable, Mapping
from typing import IO

from aioflow.checkpoints.safetensors import BadFile

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_LONGEST_INDEX = 100_000_000  # bytes, as for a safetensors header


def find_in_folder(folder: str) -> str:
    """The name of the file to load: the usual one, else the only index, else the only file."""
    names = sorted(os.listdir(folder))
    for usual in ("model" + _SUFFIX, "model" + _INDEX_SUFFIX):
        if usual in names:
            return usual
    for suffix in (_INDEX_SUFFIX, _SUFFIX):
        found = [name for name in names if name.endswith(suffix) and not name.startswith(".")]
        if len(found) == 1 and not _is_shard(found[0]):
            return found[0]
        if any(map(_is_shard, found)):
            raise BadFile(f"has shards such as {found[0]!r}, but no model{_INDEX_SUFFIX}")
        if found:
            raise BadFile(f"has several checkpoints; name one of {', '.join(map(repr, found))}")
    raise OSError(errno.EISDIR, f"Is a directory with no {_SUFFIX} file")


def _is_shard(name: str) -> bool:
    """Whether it is named like model-00001-of-00002.safetensors, and so holds only a part."""
    _, found, count = name.removesuffix(_SUFFIX).rpartition("-of-")
    return bool(found) and count.isdecimal() and int(count) > 1


def is_index(name: str, file: IO[bytes]) -> bool:
    """Whether a file is JSON. A safetensors file, by any name, opens with a small 64-bit length."""
    if not name.endswith(".json"):
        return False
    opening = file.read(8)
    file.seek(0)
    return opening[4:] != bytes(4)


def read_index(file: IO[bytes]) -> dict[str, str]:
    """The shard of each tensor, as a path within the index's folder."""
    try:
        index = json.loads(file.read(_LONGEST_INDEX))
    except (ValueError, RecursionError) as error:
        raise BadFile(f"is not valid JSON ({error})") from None
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not all(type(each) is str for each in shard_of.values()):
        raise BadFile('is not a sharded index: it has no "weight_map" from names to files')
    for shard in set(shard_of.values()):
        # By the name alone: in Hugging Face's cache every file is a link that leaves the folder.
        if os.path.isabs(shard) or os.pardir in shard.split(os.sep):
            raise BadFile(f"names the shard {shard!r}, which is outside its folder")
        if not shard or not shard.isprintable():
            raise BadFile(f"names the shard {shard!r}, which is not the name of a file")
    return {name: os.path.normpath(shard) for name, shard in shard_of.items()}


def check_contents(shard_of: Mapping[str, str], names_in: Mapping[str, Iterable[str]]) -> None:
    """Raise unless each name is in just one shard, the one that the index gives."""
    found: dict[str, str] = {}
    for shard, names in names_in.items():
        for name in names:
            if found.setdefault(name, shard) != shard:
                raise BadFile(f"has {name!r} in two shards, {found[name]!r} and {shard!r}")
    for name, shard in shard_of.items():
        if found.get(name) != shard:
            raise BadFile(f"puts {name!r} in the shard {shard!r}, which does not hold it")
