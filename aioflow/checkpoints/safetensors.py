"""The safetensors format: the length of a JSON header, that header, then the arrays' bytes.

The `safetensors` library (0.8) is not used, for these measured reasons:
- Loading holds the GIL for a whole tensor, which stops the caller's loop: 0.5 to 0.9 s for 400 MB,
  against under 10 ms here. By default it also peaks at twice the file's size in memory.
- It loses the order of the names, which our files keep.
- It saves only to a path, never to the open, unnamed file of an atomic write. It replaces a
  symbolic link in place of its target, and resets the permissions to 0600.
The tests check that each reads what the other writes.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from aioflow.devices.dtypes import is_bfloat16, load_bfloat16
from aioflow.devices.interface import Array, DType, Shape

METADATA = "__metadata__"

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES: dict[str, DType] = {
    "BOOL": np.dtype("?"),
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_STORED = _DTYPES | {"BF16": np.dtype("<u2")}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "compressed with gzip",
    b"version ": "a Git LFS pointer; fetch the file with `git lfs pull`",
    **{bytes([0x80, protocol]): "a pickle" for protocol in (2, 3, 4, 5)},
}


class BadFile(Exception):
    """The message follows the file's name."""


class Entry(NamedTuple):
    name: str
    code: str
    shape: Shape
    start: int  # in the file
    end: int


def code_of(name: str, dtype: DType) -> str:
    if is_bfloat16(dtype):
        return "BF16"
    if (code := _CODES.get(dtype.newbyteorder("<"))) is None:
        raise TypeError(
            f"save: {name!r} is {dtype}, which safetensors cannot hold; "
            "save its real and imaginary parts, or convert it to complex64"
        )
    return code


def write(file: IO[bytes], arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    header: dict[str, Any] = {METADATA: metadata} if metadata else {}
    header |= dict.fromkeys(arrays)
    # Widest first, which leaves every array aligned for readers that map the file.
    order = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    offset = 0
    for name, array in order:
        code, span = code_of(name, array.dtype), (offset, offset + array.nbytes)
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
        offset += array.nbytes
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"save: names and metadata take {len(text):,} bytes; the limit is 100 MB")
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for _, array in order:
        if is_bfloat16(array.dtype):
            array = array.view(np.uint16)
        file.write(_bytes_of(np.ascontiguousarray(array, array.dtype.newbyteorder("<"))))


def read_header(file: IO[bytes]) -> tuple[list[Entry], dict[str, str]]:
    """The entries, checked against the file's size, and the metadata."""
    size = os.fstat(file.fileno()).st_size
    header = _header(file, size)
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(type(each) is str for each in metadata.values()):
        raise BadFile("is damaged: its metadata is not a mapping of strings")
    reached = file.tell()
    entries = [_entry(name, fields, reached) for name, fields in header.items()]
    for entry in sorted(entries, key=lambda entry: (entry.start, entry.end)):
        if entry.start != reached:
            raise BadFile(f"is damaged: {entry.name!r} does not start where the one before it ends")
        reached = entry.end
    if reached > size:
        raise _truncated(size, reached)
    if reached < size:
        raise BadFile(f"is damaged: {size - reached:,} bytes follow its last tensor")
    return entries, metadata


def read_array(
    file: Any, entry: Entry, allocate: Callable[[Shape, DType], Array], *, widen: bool
) -> Array:
    stored = _STORED[entry.code]
    try:
        array = allocate(entry.shape, stored.newbyteorder("="))
    except (ValueError, OverflowError):
        raise BadFile(f"holds {entry.name!r} in a shape that no array can have") from None
    file.seek(entry.start)
    if file.readinto(_bytes_of(array)) != array.nbytes:
        raise BadFile("was cut short while it was being read")
    if not stored.isnative:
        array.byteswap(inplace=True)
    if entry.code != "BF16":
        return array
    if not widen:
        return array.view(load_bfloat16())
    widened = allocate(entry.shape, np.dtype(np.float32))
    np.left_shift(array, 16, out=widened.view(np.uint32), dtype=np.uint32)
    return widened


def _header(file: IO[bytes], size: int) -> dict[str, Any]:
    if not size:
        raise BadFile("is empty")
    opening = file.read(_LENGTH_BYTES + 1)
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > _LONGEST_HEADER or opening[_LENGTH_BYTES:].strip() not in (b"{", b""):
        guesses = [kind for magic, kind in _OTHER_FORMATS.items() if opening.startswith(magic)]
        raise BadFile("is not a safetensors file" + (f": it is {guesses[0]}" if guesses else ""))
    if _LENGTH_BYTES + length > size:
        raise _truncated(size, _LENGTH_BYTES + length)
    file.seek(_LENGTH_BYTES)
    try:
        header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise BadFile(f"is damaged: its header is not valid JSON ({error})") from None
    if not isinstance(header, dict):
        raise BadFile("is not a safetensors file")
    return header


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise BadFile(f"is damaged: its header has {key!r} twice")
        mapping[key] = value
    return mapping


def _entry(name: str, fields: Any, data_start: int) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if all(
            type(each) is int and each >= 0 for each in (*shape, start, end)
        ):
            pass
        case _:
            raise BadFile(f"is damaged: {name!r} lacks a valid dtype, shape or data_offsets")
    if code not in _STORED:
        raise BadFile(f"holds {name!r} as {code!r}, a type that tensors do not have")
    if math.prod(shape) * _STORED[code].itemsize != end - start:
        raise BadFile(f"is damaged: {name!r} has {end - start:,} bytes for {code} of shape {shape}")
    return Entry(name, code, tuple(shape), data_start + start, data_start + end)


def _truncated(size: int, needed: int) -> BadFile:
    return BadFile(f"is truncated: it has {size:,} bytes, and needs at least {needed:,}")


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)
