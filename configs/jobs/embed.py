"""Turns each line of a text file into a unit vector. Lines of like meaning get close vectors."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from bert import Encoder
from numpy.typing import NDArray
from pretrained import BadModel, Tokenizer, find_model, load_model
from text_lines import BadText, read_lines

import aioflow as af

SAMPLE = Path(__file__).with_name("sentences.txt")
SORTED_TOGETHER = 8192  # lines; bounds the memory that tokens take
MOST_CHARACTERS = 1 << 16  # of a line; far more than the tokens that the model reads
BATCHES_AHEAD = 3


async def main(
    text: Path | None = None,
    output: Path = Path("out/embeddings.npy"),
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    batch_size: int = 32,
    encoding: str = "utf-8",
) -> dict[str, object]:
    text = text or SAMPLE
    if batch_size < 1:
        sys.exit(f"batch_size must be positive, not {batch_size}")
    if output.suffix != ".npy" or output.is_dir():
        sys.exit(f"{output}: the output must be a .npy file")
    try:
        lines = read_lines(text, encoding)
        if output.exists() and output.samefile(text):
            sys.exit(f"{output}: this is the input; choose another args.output")
        tokenizer, encoder = await load_model(find_model(model))
    except (BadText, BadModel) as error:
        sys.exit(str(error))

    with (
        npy_file(output, (len(lines), encoder.dimensions)) as vectors,
        af.progress(total=len(lines), label="embed") as bar,
    ):
        truncated = await embed(lines, tokenizer, encoder, batch_size, vectors, bar.advance)
    return {
        "output": output,
        "lines": len(lines),
        "dimensions": encoder.dimensions,
        "blank_lines": sum(not line.strip() for line in lines),
        "truncated_lines": truncated,
    }


async def embed(
    lines: Sequence[str],
    tokenizer: Tokenizer,
    encoder: Encoder,
    batch_size: int,
    vectors: NDArray[np.float32],
    advance: Callable[[int], object],
) -> int:
    """Fills `vectors`, and returns how many lines were too long for the model."""
    issued: deque[tuple[list[int], af.Tensor]] = deque()

    async def collect_oldest() -> None:
        rows, batch = issued.popleft()
        vectors[rows] = await batch
        advance(len(rows))

    truncated = 0
    for start in range(0, len(lines), SORTED_TOGETHER):
        window = lines[start : start + SORTED_TOGETHER]
        texts = [line[:MOST_CHARACTERS] for line in window]
        encoded = await af.submit(tokenizer.encode_batch_fast, texts)
        for line, each in zip(window, encoded, strict=True):
            truncated += bool(each.overflowing) or len(line) > MOST_CHARACTERS
        # Lines of like length share a batch, so that little of it is padding.
        order = sorted(range(len(window)), key=lambda row: -len(encoded[row]))
        for first in range(0, len(order), batch_size):
            rows = order[first : first + batch_size]
            batch = encoder(*padded([encoded[row].ids for row in rows]))
            issued.append(([start + row for row in rows], batch))
            if len(issued) > BATCHES_AHEAD:
                await collect_oldest()
    while issued:
        await collect_oldest()
    return truncated


def padded(rows: list[list[int]]) -> tuple[af.Tensor, af.Tensor]:
    lengths = np.array([len(row) for row in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(present.shape, np.int64)
    tokens[present] = np.concatenate(rows)
    return af.asarray(tokens), af.asarray(present)


@contextlib.contextmanager
def npy_file(path: Path, shape: tuple[int, int]) -> Iterator[NDArray[np.float32]]:
    """An array on the disk, which takes the place of `path` only once it is complete."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if not path.parent.exists():  # if it is a file, writing gives the better message
            path.parent.mkdir(parents=True, exist_ok=True)
        array = np.lib.format.open_memmap(temporary, "w+", np.float32, shape)
        with temporary.open("r+b") as file:  # a full disk is then an error now, not a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, temporary.stat().st_size)
        yield array
        array.flush()
        temporary.replace(path)
    except OSError as error:
        sys.exit(f"{path}: cannot write it: {error.strerror or error}")
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
