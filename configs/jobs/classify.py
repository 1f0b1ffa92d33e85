"""Batch inference as a pipeline: list, decode, batch, classify, write."""

import fcntl
import io
import json
import sys
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from model_folder import BadModel, cause, find_folder, read_json
from pictures import (
    SUFFIXES,
    BadPicture,
    Image,
    find_files,
    is_picture,
    read_rgb,
    sample_photograph,
)

import aioflow as af

SHARDS = {".tar", ".tgz"}


class Results:
    """The output, which is also the record of what is done. Ranks append to it under a lock."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def recover(self) -> set[str]:
        """The files that have a line. A line that a kill cut short is removed."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            done, end = set(), 0
            for line in file:
                if line.endswith(b"\n") or line[:9] != b'{"file": '[: len(line)]:
                    done.add(json.loads(line)["file"])
                    end += len(line)
            file.truncate(end)
        return done

    def append(self, rows: list[dict[str, Any]]) -> int:
        with open(self.path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.tell():
                file.seek(-1, io.SEEK_END)
                if file.read() != b"\n":
                    raise OSError(f"{self.path}: another rank was killed as it wrote; run again")
            file.write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
        return len(rows)


class Classifier:
    """A model of transformers, with the resizing and normalising that its folder prescribes."""

    def __init__(self, name: str, top: int, device: str) -> None:
        folder = find_folder(name, ["config.json", "*.safetensors"], ["preprocessor_config.json"])
        try:
            import transformers

            model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        except (ImportError, OSError, ValueError) as error:
            raise BadModel(f"cannot load {name}: {cause(error)}") from None
        self.model = model.to(device).eval().requires_grad_(False)
        self.top = min(top, model.config.num_labels)
        config = read_json(folder / "preprocessor_config.json")
        size = config.get("size", 224)
        self.side = size if isinstance(size, int) else min(filter(None, size.values()))
        self.crop = config.get("crop_pct")  # with none, the whole picture is squeezed
        self.resample = config.get("resample", Image.Resampling.BILINEAR)
        self.mean = 255 * np.array(config.get("image_mean", [0.5] * 3), np.float32)[:, None, None]
        self.std = 255 * np.array(config.get("image_std", [0.5] * 3), np.float32)[:, None, None]

    def decode(self, item: tuple[str, Any]) -> dict[str, Any]:
        name, source = item
        if isinstance(source, Exception):
            raise source
        image, box = read_rgb(source, at_least=2 * self.side), None
        if self.crop:
            half, (width, height) = min(image.size) * min(self.crop, 1) / 2, image.size
            box = width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half
        pixels = np.asarray(image.resize((self.side, self.side), self.resample, box))
        return {"file": name, "pixels": (pixels.transpose(2, 0, 1) - self.mean) / self.std}

    def classify(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        logits = self.model(batch["pixels"].to(self.model.dtype)).logits
        scores, classes = logits.float().softmax(-1).topk(self.top)
        names = self.model.config.id2label
        return [
            {
                "file": file,
                "labels": [names[c] for c in best],
                "scores": [round(x, 5) for x in odds],
            }
            for file, best, odds in zip(
                batch["file"], classes.tolist(), scores.tolist(), strict=True
            )
        ]


def contents(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    """A picture, or those of a shard, each with its name. A broken shard ends with its error."""
    if path.suffix.lower() not in SHARDS:
        yield name, path
        return
    try:
        with tarfile.open(path) as shard:
            for member in shard:
                wanted = member.isfile() and is_picture(Path(member.name))
                if wanted and (file := shard.extractfile(member)):
                    yield f"{name}/{member.name}", io.BytesIO(file.read())
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        yield name, error


async def main(
    input: Path | None = None,
    output: Path = Path("out/classify.jsonl"),
    model: str = "microsoft/resnet-50",
    top: int = 5,
    batch_size: int = 16,
) -> dict[str, object]:
    if min(top, batch_size) < 1:
        sys.exit("top and batch_size must be at least 1")
    results, device = Results(output), af.zeros(()).device
    try:
        root = (input or sample_photograph().parent).expanduser()
        paths = [root] if root.is_file() else find_files(root, SUFFIXES | SHARDS)[0]
        classifier = Classifier(model, top, str(device))
    except (BadPicture, BadModel) as error:
        sys.exit(str(error))
    try:
        done = results.recover()
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"{output}: not an output that this job can continue: {cause(error)}")
    base, corrupt = root.parent if root.is_file() else root, []
    mine = paths[af.dist.rank() :: af.dist.world_size()]
    names = {path: str(path.relative_to(base)) for path in mine}

    def remaining(path: Path) -> Iterator[tuple[str, Any]]:
        for name, source in contents(path, names[path]):
            if name not in done:
                done.add(name)  # a shard may hold a name twice
                yield name, source

    def skip(error: Any) -> None:
        if error.stage != "decode":
            raise error
        name, source = error.item
        reason = cause(error).removeprefix(f"{source}: ")
        print(f"skipping {name!r}: {reason}", file=sys.stderr)
        corrupt.append(name)
        bar.advance(results.append([{"file": name, "error": reason}]))

    pipeline = (
        af.data.Pipeline(mine, max_failures=None, on_error=skip, name="classify")
        .flat_map(remaining, name="read")
        .map(classifier.decode, concurrency=4)
        .batch(batch_size, output="torch", device=device)
        .map(classifier.classify)
        .map(results.append, name="write")
    )
    has_shards = any(path.suffix.lower() in SHARDS for path in mine)
    total = None if has_shards else len(set(names.values()) - done)
    classified = 0
    with af.progress(total=total, label="pictures") as bar:
        async for count in pipeline:
            classified += count
            bar.advance(count)
    bottleneck = pipeline.stats().bottleneck
    return {
        "output": output,
        "classified": classified,
        "corrupt": corrupt,
        "bottleneck": bottleneck,
    }
