"""Batch inference as a pipeline: read, decode, batch, classify, write."""

import contextlib
import io
import os
import sys
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from model_folder import BadModel, cause, find_folder, read_json
from pictures import (
    SUFFIXES,
    BadPicture,
    ImageOps,
    find_files,
    is_picture,
    read_rgb,
    sample_photograph,
)
from results import BadOutput, Results

import aioflow as af

SHARDS = {".tar", ".tar.gz", ".tgz"}
MOST_OBLONG = 16  # scaling up the short side of a thinner strip could take gigabytes


class Classifier:
    """A model of transformers, with its own resizing and normalising."""

    def __init__(self, name: str, top: int, device: str) -> None:
        folder = find_folder(name, ["config.json", "*.safetensors", "preprocessor_config.json"], [])
        try:
            import transformers

            self.prepare = transformers.AutoImageProcessor.from_pretrained(folder)
            load = transformers.AutoModelForImageClassification.from_pretrained
            model, loaded = load(folder, output_loading_info=True)
        except Exception as error:  # those of safetensors and torch too
            raise BadModel(f"cannot load {name}: {cause(error)}") from None
        if missing := loaded["missing_keys"]:  # they would be random
            raise BadModel(f"{name}: not a trained classifier, as it lacks {min(missing)}")
        self.model = model.to(device).eval().requires_grad_(False)
        self.top = min(top, model.config.num_labels)
        size = read_json(folder / "preprocessor_config.json").get("size") or 512
        self.side = size if isinstance(size, int) else max(filter(None, size.values()))

    def decode(self, item: tuple[str, Any]) -> dict[str, Any]:
        name, source = item
        if isinstance(source, Exception):
            raise source
        image = read_rgb(source, at_least=2 * self.side)
        if max(image.size) > (longest := MOST_OBLONG * min(image.size)):
            image = ImageOps.fit(image, [min(each, longest) for each in image.size])
        return {"file": name, "pixels": self.prepare(image, return_tensors="pt").pixel_values[0]}

    def classify(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        logits = self.model(batch["pixels"].to(self.model.dtype)).logits
        scores, classes = logits.double().softmax(-1).topk(self.top)
        names = self.model.config.id2label
        rows = zip(batch["file"], classes.tolist(), scores.round(decimals=5).tolist(), strict=True)
        return [
            {"file": file, "labels": [names[each] for each in best], "scores": odds}
            for file, best, odds in rows
        ]


def members(path: Path, name: str, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """The wanted pictures of a shard, each with its name. A broken shard ends with its error."""
    seen: Counter[str] = Counter()
    try:
        with tarfile.open(path) as shard:
            for member in shard:
                if member.isdir() or not is_picture(Path(member.name)):
                    continue
                seen[full := f"{name}/{member.name.removeprefix('./')}"] += 1
                if wanted(full := full if seen[full] == 1 else f"{full}#{seen[full]}"):
                    try:
                        yield full, io.BytesIO(shard.extractfile(member).read())
                    except (KeyError, AttributeError, RecursionError):
                        yield full, BadPicture("neither a file nor a link to one in the shard")
            shard.fileobj.seek(shard.offset)  # tarfile takes a bad or missing header for the end
            if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"damaged or cut short at byte {shard.offset}")
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        if wanted(name):
            yield name, error


async def label(
    files: dict[str, Path], done: set[str], model: Classifier, results: Results, batch_size: int
) -> str | None:
    """Write this rank's rows, and return the slowest stage."""
    rank, ranks, names = af.dist.rank(), af.dist.world_size(), list(files)
    # Ranks take files in turn, and divide the pictures in those left over, which may be one shard.
    dealt = len(names) - len(names) % ranks
    shared, mine = set(names[dealt:]), names[rank:dealt:ranks] + names[dealt:]

    def is_due(file: str, picture: str) -> bool:
        owner = zlib.crc32(os.fsencode(picture)) % ranks if file in shared else rank
        return owner == rank and picture not in done

    def read(file: str) -> Iterator[tuple[str, Any]]:
        if not is_picture(files[file]):
            yield from members(files[file], file, lambda picture: is_due(file, picture))
        elif is_due(file, file):
            yield file, files[file]

    def skip(error: Any) -> None:
        if error.stage != "decode" or isinstance(error, MemoryError):
            raise error
        name, source = error.item
        reason = cause(error).removeprefix(f"{source}: ").rstrip(":")
        print(f"skipping {name!r}: {reason}", file=sys.stderr)
        bar.advance(results.append([{"file": name, "error": reason}]))

    pipeline = (
        af.data.Pipeline(mine, max_failures=None, on_error=skip, name="classify")
        .flat_map(read)
        .map(model.decode, concurrency=af.session().options.cores)
        .batch(batch_size, output="torch", device=af.zeros(()).device)
        .map(model.classify)
        .map(results.append, name="write")
    )
    has_shards = not all(is_picture(files[file]) for file in mine)
    total = None if has_shards else sum(is_due(file, file) for file in mine)
    with af.progress(total=total, label="pictures") as bar:
        async for count in pipeline:
            bar.advance(count)
    return pipeline.stats().bottleneck


async def main(
    input: Path | None = None,
    output: Path = Path("out/classify.jsonl"),
    model: str = "microsoft/resnet-50",
    top: int = 5,
    batch_size: int = 16,
) -> dict[str, object] | None:
    if min(top, batch_size) < 1:
        sys.exit("top and batch_size must be at least 1")
    root, output = (input or sample_photograph().parent).expanduser(), output.expanduser()
    try:
        paths, strays = ([root], 0) if root.is_file() else find_files(root, SUFFIXES | SHARDS)
        base = root.parent if root.is_file() else root
        files = {str(path.relative_to(base)): path for path in paths}
        with contextlib.closing(Results(output, af.dist.rank())) as results:
            done = results.resume({"input": str(root.resolve()), "model": model, "top": top})
            classifier = Classifier(model, top, str(af.zeros(()).device))
            bottleneck = await label(files, done, classifier, results, batch_size)
            if af.dist.rank():
                return None
            failed = await results.of_all_ranks()
    except (BadPicture, BadModel, BadOutput) as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or output}: {error.strerror or error}")
    return {
        "output": output,
        "classified": len(failed) - sum(failed.values()),
        "corrupt": sorted(name for name in failed if failed[name]),
        "stray_files": strays,
        "bottleneck": bottleneck,
    }
