"""`af.save` and `af.load`, which run in program order with each other and with tensors' ops."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import reprlib
import stat
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any, Literal, NamedTuple, overload

import numpy as np

from aioflow import devices
from aioflow.checkpoints import nested, safetensors, shards
from aioflow.checkpoints.atomic_write import AtomicWrite
from aioflow.devices import CPU, Device
from aioflow.runtime import (
    USER,
    Instruction,
    Node,
    Resource,
    entered_stream,
    get_options,
    hold_while_forking,
    issue,
    new_queue,
    prepare,
    type_name,
)
from aioflow.tensor import Source, Tensor, adopt, from_host

Path = str | os.PathLike[str]

_queue = new_queue("files", pooled=True)  # a slow disk takes no thread from compute
# By real path, guarded by the lock. A save writes its file's record and reads its folder's. A load
# of a folder or an index writes the folder's, which orders it with the saves of every shard.
_records: weakref.WeakValueDictionary[str, Resource] = weakref.WeakValueDictionary()
_records_lock = threading.RLock()
hold_while_forking(_records_lock)


class Checkpoint(dict[Any, Any]):
    """What `af.load` gives: what was saved, by name, and the file's `metadata`."""

    metadata: dict[str, str]


class _Wanted(NamedTuple):
    device: Device
    device_was_given: bool
    widen: bool
    output: str | None


@overload
def save(
    path: Path, tensors: Mapping[Any, Any], metadata: Mapping[str, str] | None = None
) -> Instruction[None]: ...
@overload
def save(
    path: Mapping[Any, Any], tensors: Path, /, metadata: Mapping[str, str] | None = None
) -> Instruction[None]: ...
def save(path: Any, tensors: Any, metadata: Mapping[str, str] | None = None) -> Instruction[None]:
    """Write `tensors`, by name, to a safetensors file; returns at once.

    The path and the tensors may come in either order. The file gets the values that they have at
    this point of the program. It is replaced whole or, after a failure, a cancellation or a kill,
    not at all. `tensors` may be nested, as an optimizer's `state_dict` is.

    Arrays and numbers are copied at the call. Views are saved by value, so tensors that shared
    memory load separately. complex128, or metadata that is not text, raises `TypeError` at once.
    A missing folder, a lack of permission or a full disk fails it with an `OSError` for `path`.

    The old file's permissions are kept, and symbolic links are followed. On NFS a kill may leave a
    hidden `.aioflow-*.draft`, which the next process to save there removes.
    """
    if _is_path(tensors) and not _is_path(path):
        path, tensors = tensors, path
    get_options()
    shown, target = _resolve("save", path)
    notes = _checked_metadata(metadata)
    if isinstance(tensors, Mapping) and nested.is_nested(tensors):
        tensors, notes[nested.STRUCTURE] = nested.flatten(tensors)
    named = {name: each.to_device(CPU) for name, each in _checked_tensors(tensors).items()}
    sources = {name: each._view or each._buffer for name, each in named.items()}
    buffers = tuple({each._buffer: None for each in named.values()})
    file = (_record(target),)
    folders = tuple(map(_record, {os.path.dirname(target), _folder_of(shown)}))
    # In two steps, so that later writers of the tensors do not wait for the disk's flush.
    arguments = shown, target, sources, notes
    write = prepare(USER, "save", _write, arguments, buffers + folders, file, _queue)
    commit = prepare(USER, "save", _commit, (write,), folders, file, _queue, inputs=(write,))
    issue(write)
    issue(commit)
    return Instruction(commit)


def load(
    path: Path,
    device: Device | str | None = None,
    *,
    widen: bool = True,
    output: Literal["aioflow", "torch"] | None = None,
) -> Instruction[Checkpoint]:
    """Read a checkpoint, after the saves of it issued so far; returns at once.

    `path` is a safetensors file, a sharded index (`model.safetensors.index.json`), or a model's
    folder with one of those in it. The result is a dict of new tensors on `device`, with the files'
    `metadata` as an attribute. bfloat16 arrives as float32, which holds it exactly, unless
    `widen=False`.

    `output="torch"` gives torch's tensors, never widened, and on the CPU unless `device` is given.
    By default those that were torch's in a nested checkpoint come back so, if torch is installed.

    It fails with `ValueError` for a truncated or damaged file, another format, floats of 8 bits or
    fewer, a name in two shards or a shard outside the index's folder, and with an `OSError` for a
    file, shard or folder that is missing or unreadable.
    """
    if output not in (None, "aioflow", "torch"):
        raise ValueError(f"load: output must be 'aioflow' or 'torch', not {output!r}")
    shown, target = _resolve("load", path)
    is_folder = os.path.isdir(target)
    folder = target if is_folder else _folder_of(shown)
    writes = (_record(folder),) if is_folder or shown.endswith(".json") else ()
    reads = () if is_folder else (_record(target),)
    arguments = (
        shown,
        target,
        folder,
        _Wanted(devices.find(device), device is not None, widen, output),
    )
    new = prepare(USER, "load", _read, arguments, reads, writes, _queue)
    issue(new)
    return Instruction(new)


def _write(
    shown: str, target: str, sources: dict[str, Source], metadata: dict[str, str]
) -> tuple[str, AtomicWrite]:
    with _explaining("save", shown):
        new = AtomicWrite(target)
        try:
            safetensors.write(new.file, {n: each.array for n, each in sources.items()}, metadata)
            new.file.flush()
        except BaseException:
            new.close()
            raise
    return shown, new


def _commit(written: Node) -> None:
    shown, new = written.value
    with _explaining("save", shown), contextlib.closing(new):
        new.commit()


def _read(shown: str, target: str, folder: str, wanted: _Wanted) -> Checkpoint:
    entered_stream.set(None)  # the issuer's may have been closed since
    if target == folder:
        with _explaining("load", shown):
            name = shards.find_in_folder(folder)
        shown, target = os.path.join(shown, name), os.path.join(folder, name)
    loaded = Checkpoint()
    loaded.metadata = {}
    with _opened(shown, target) as file:
        if not shards.is_index(shown, file):
            _read_into(loaded, file, wanted)
            return loaded
        shard_of = shards.read_index(file)
    paths = {
        shard: (os.path.join(os.path.dirname(shown), shard), os.path.join(folder, shard))
        for shard in sorted(set(shard_of.values()))
    }
    # Every header first, so that a bad last shard is reported before gigabytes have been read.
    names_in = {}
    for shard, path in paths.items():
        with _opened(*path, f"load: a shard of {shown!r}") as file:
            names_in[shard] = [entry.name for entry in safetensors.read_header(file)[0]]
    with _explaining("load", shown):
        shards.check_contents(shard_of, names_in)
    for path in paths.values():
        with _opened(*path) as file:
            _read_into(loaded, file, wanted)
    return loaded


def _read_into(loaded: Checkpoint, file: IO[bytes], wanted: _Wanted) -> None:
    entries, metadata = safetensors.read_header(file)
    structure, by_name = metadata.pop(nested.STRUCTURE, None), {each.name: each for each in entries}
    loaded.metadata |= metadata
    keeps_torch = structure and wanted.output is None and importlib.util.find_spec("torch")

    def read(name: str, was_torch: bool = False) -> Any:
        if wanted.output == "torch" or (was_torch and keeps_torch):
            return _read_for_torch(file, by_name[name], wanted)
        array = safetensors.read_array(file, by_name[name], CPU._empty, widen=wanted.widen)
        return adopt(array).to_device(wanted.device)

    if structure is None:
        loaded.update({name: read(name) for name in by_name})
    else:
        loaded.update(nested.unflatten(structure, read))


def _read_for_torch(file: IO[bytes], entry: safetensors.Entry, wanted: _Wanted) -> Any:
    torch = importlib.import_module("torch")
    array = safetensors.read_array(file, entry, np.empty, widen=False)
    if entry.code == "BF16":  # torch cannot take NumPy's
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    return tensor.to(str(wanted.device)) if wanted.device_was_given else tensor


@contextlib.contextmanager
def _opened(shown: str, target: str, caller: str = "load") -> Iterator[IO[bytes]]:
    with _explaining(caller, shown), open(target, "rb", opener=_open_at_once) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise safetensors.BadFile("is not a regular file")
        yield file


def _open_at_once(path: str, flags: int) -> int:
    """Without O_NONBLOCK, opening a named pipe would wait for its writer."""
    return os.open(path, flags | os.O_NONBLOCK)


@contextlib.contextmanager
def _explaining(caller: str, shown: str) -> Iterator[None]:
    """Have the system's errors name the user's path, and not a temporary file's or none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"{caller}: {error.strerror or error}", shown) from None
    except safetensors.BadFile as problem:
        raise ValueError(f"{caller}: {shown!r} {problem}") from None


def _record(target: str) -> Resource:
    with _records_lock:
        return _records.setdefault(target, Resource(target))


def _folder_of(shown: str) -> str:
    """The folder that a file was named in, though the file may be a link into another."""
    return os.path.realpath(os.path.dirname(shown))


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _resolve(caller: str, path: Any) -> tuple[str, str]:
    """The path as given, and the one name of the file that it means now."""
    if not _is_path(path):
        raise TypeError(f"{caller}: expected a file's path, not {type_name(path)}")
    shown = os.fsdecode(path)
    if not (shown if caller == "load" else os.path.basename(shown)) or "\0" in shown:
        raise ValueError(f"{caller}: {shown!r} is not the name of a file")
    return shown, os.path.realpath(shown)


def _checked_tensors(tensors: Any) -> dict[str, Tensor]:
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f'save: expected tensors by name, as in {{"weights": w}}, not {type_name(tensors)}'
        )
    checked = {}
    for name, value in tensors.items():
        _check_text("a tensor's name", name)
        if name == safetensors.METADATA:
            raise ValueError(f"save: the format reserves the name {name!r}; use metadata=")
        if isinstance(value, (str, bytes)):
            raise TypeError(f"save: {name!r} is text, not a tensor; put it in metadata=")
        if not isinstance(value, Tensor):
            value = _converted(name, value)
        if value._spec.dtype is not None:
            safetensors.code_of(name, value._spec.dtype)
        checked[name] = value
    return checked


def _converted(name: str, value: Any) -> Tensor:
    entry = f"save: {name!r}"
    try:
        return from_host(entry, _readable(entry, value), CPU)
    except (TypeError, ValueError, RuntimeError) as error:
        if str(error).startswith(entry):
            raise
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{entry}: cannot read this {type_name(value)} as an array: {error}") from error


def _readable(entry: str, value: Any) -> Any:
    """NumPy cannot read a torch tensor that is on a GPU, or is a lazy conjugate."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "full_tensor"):
        raise TypeError(
            f"{entry} is sharded over the ranks; gather it first, with `full_state_dict=True` in "
            "the options of torch.distributed.checkpoint.state_dict.get_state_dict"
        )
    return value.cpu().resolve_conj().resolve_neg()


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"save: metadata must be a dict of strings, not {type_name(metadata)}")
    for key, value in metadata.items():
        _check_text("a key of the metadata", key)
        if key == nested.STRUCTURE:
            raise ValueError(f"save: the metadata's key {key!r} is reserved")
        _check_text(f"metadata[{key!r}]", value)
    return dict(metadata)


def _check_text(what: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(
            f"save: {what} must be a string, not {type_name(value)}: {reprlib.repr(value)}"
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"save: {what} is not valid Unicode: {value!r}") from None
