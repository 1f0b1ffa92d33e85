"""A pipeline over a folder of pictures: decode, crop, normalise, batch, compute."""

import math
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pictures import BadPicture, Image, find_files, read_rgb, sample_photograph

import aioflow as af

MEAN = np.array([0.485, 0.456, 0.406], np.float32)  # ImageNet's, which most models expect
STD = np.array([0.229, 0.224, 0.225], np.float32)
SAMPLE_CROPS = 128
LEAST_SIDE = 0.3  # of a random crop, as a share of the picture's shorter side


class Crops:
    """A dataset of square crops, each with the number of its picture."""

    def __init__(self, paths: list[Path], size: int, random_crops: int) -> None:
        self.paths = paths
        self.size = size
        self.random_crops = random_crops

    def __len__(self) -> int:
        return len(self.paths) * max(self.random_crops, 1)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        number, random = index % len(self.paths), af.data.rng()
        share, across, down, flip = 1.0, 0.5, 0.5, False
        if self.random_crops:
            share, (across, down) = random.uniform(LEAST_SIDE, 1), random.random(2)
            flip = random.random() < 0.5

        image = read_rgb(self.paths[number], at_least=math.ceil(self.size / share))
        side = min(image.size) * share
        left, top = (image.width - side) * across, (image.height - side) * down
        box = left, top, min(left + side, image.width), min(top + side, image.height)
        pixels = np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))

        planes = (pixels[:, ::-1] if flip else pixels).transpose(2, 0, 1).astype(np.float32, "C")
        planes -= 255 * MEAN[:, None, None]
        planes /= 255 * STD[:, None, None]
        return planes, number


async def main(
    folder: Path | None = None,
    size: int = 224,
    random_crops: int | None = None,
    skip_corrupt: bool = True,
    batch_size: int = 32,
    workers: int | None = None,
    processes: bool = False,
    seed: int = 0,
) -> dict[str, object]:
    if random_crops is None:
        random_crops = SAMPLE_CROPS if folder is None else 0
    if size < 2 or batch_size < 1 or min(random_crops, workers or 0, seed) < 0:
        sys.exit("size must be at least 2, batch_size at least 1, and no number negative")
    try:
        folder = (folder or sample_photograph().parent).expanduser()
        paths, strays = await af.submit(find_files, folder)
    except BadPicture as error:
        sys.exit(str(error))
    corrupt: dict[Path, None] = {}

    def name_corrupt(index: int, error: Exception) -> None:
        path = paths[index % len(paths)]
        message = f"{str(path)!r}: {str(error).removeprefix(f'{path}: ')}"
        if not skip_corrupt:
            sys.exit(message)
        if path not in corrupt:
            corrupt[path] = None
            print(f"skipping {message}", file=sys.stderr)

    loader = af.data.Loader(
        Crops(paths, size, random_crops),
        batch_size,
        seed=seed,
        on_error=name_corrupt,
        workers=workers,
        processes=processes,
        world_size=1,  # the result covers the whole folder
    )
    began, measured = time.perf_counter(), []
    async for crops, numbers in af.progress(loader, label="batches"):
        # Meanwhile the workers are loading the next batches.
        measured.append(np.column_stack([await numbers, await measure(crops)]))
    seconds = time.perf_counter() - began
    if not measured:
        sys.exit(f"{folder}: none of its {len(paths)} pictures could be read")

    table = np.concatenate(measured)
    numbers, mean, square = table[:, 0].astype(int), table[:, 1:4].mean(0), table[:, 4:7].mean(0)
    readable = np.unique(numbers)
    sharpness = np.bincount(numbers, table[:, 7])[readable]
    return {
        "images": len(readable),
        "batches": len(measured),
        "stray_files": strays,
        "corrupt": [path.relative_to(folder) for path in corrupt],
        "mean": (mean * STD + MEAN).clip(0, 1).round(4).tolist(),
        "std": (np.sqrt((square - mean**2).clip(0)) * STD).round(4).tolist(),
        "sharpest": paths[readable[sharpness.argmax()]].relative_to(folder),
        "blurriest": paths[readable[sharpness.argmin()]].relative_to(folder),
        "crops_per_second": round(len(table) / seconds, 1),
    }


def measure(crops: af.Tensor) -> af.Tensor:
    """A row for each crop: three channels' means, their mean squares, and its sharpness."""
    edges = crops[..., 1:] - crops[..., :-1]
    columns = [
        af.mean(crops, axis=(2, 3)),
        af.mean(crops * crops, axis=(2, 3)),
        af.mean(edges * edges, axis=(1, 2, 3))[:, None],
    ]
    return af.concat(columns, axis=1)
