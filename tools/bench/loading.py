"""`af.data.Loader` against torch's DataLoader, with one dataset: the usual ImageNet transforms."""

import contextlib
import dataclasses
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, against, medians

WORKERS = (1, 4, 8)
BATCH = 32
SIDE = 224
FILES = 64
SCALE = (1 / (255 * np.array([0.229, 0.224, 0.225], np.float32)))[:, None, None]
SHIFT = (255 * np.array([0.485, 0.456, 0.406], np.float32))[:, None, None]


class Photographs:
    """Seeded by index, so that both loaders must give the same batches."""

    def __init__(self, folder: str, batches: int) -> None:
        self.folder = folder
        self.length = batches * BATCH

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        from PIL import Image

        random = np.random.default_rng(index)
        with Image.open(f"{self.folder}/{index % FILES}.jpg") as image:
            area = image.width * image.height * random.uniform(0.08, 1)
            ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
            width = min(round(math.sqrt(area * ratio)), image.width)
            height = min(round(math.sqrt(area / ratio)), image.height)
            left, top = random.integers([image.width - width + 1, image.height - height + 1])
            box = left, top, left + width, top + height
            crop = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        planes = np.asarray(crop).transpose(2, 0, 1).astype(np.float32, "C")
        planes -= SHIFT
        planes *= SCALE
        return planes, index


@contextlib.contextmanager
def _jpegs() -> Iterator[str]:
    """Of ImageNet's usual size, cut from the two photographs that scikit-learn ships."""
    from PIL import Image

    originals = Path(util.find_spec("sklearn").origin).parent / "datasets" / "images"
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            with Image.open(originals / ("china.jpg", "flower.jpg")[number % 2]) as image:
                left, top = 2 * number, number % 50
                part = image.crop((left, top, left + 500, top + 375))
            part.save(f"{folder}/{number}.jpg", quality=90)
        yield folder


def _loader(name: str, dataset: Photographs, workers: int, *, persistent: bool = False) -> Any:
    if name == "aioflow":
        import aioflow as af

        return af.data.Loader(dataset, BATCH, workers=workers)
    from torch.utils.data import DataLoader

    return DataLoader(dataset, BATCH, num_workers=workers, persistent_workers=persistent)


def _glance(batch: Any) -> np.ndarray:
    images, labels = batch
    return np.column_stack([images[:, :, 100, 100].numpy(), labels.numpy()])


def _glances(samples: list[tuple[np.ndarray, int]]) -> np.ndarray:
    return np.array([[*planes[:, 100, 100], label] for planes, label in samples])


def _quieten_torch() -> None:
    import warnings

    warnings.filterwarnings("ignore", "This DataLoader will create")


def loader_speed() -> Iterator[Figure]:
    """Torch keeps its workers between epochs, so their start does not count.

    Threads win what it pays to pass batches through fresh shared memory, which depends on the
    kernel and the hypervisor. Its rate with nothing to pass shows how much that is.
    """
    from torch.utils.data import DataLoader

    def epoch(loader: Any) -> np.ndarray:
        return np.concatenate([_glance(batch) for batch in loader])

    _quieten_torch()
    with _jpegs() as folder:
        for workers in WORKERS:
            dataset = Photographs(folder, 8 if workers == 1 else 16)
            contenders = {
                name: partial(epoch, _loader(name, dataset, workers, persistent=True))
                for name in ("aioflow", "DataLoader")
            }
            glances = DataLoader(
                dataset, BATCH, num_workers=workers, persistent_workers=True, collate_fn=_glances
            )
            contenders["DataLoader passing no pixels"] = lambda: np.concatenate([*glances])  # noqa: B023
            rates = {name: len(dataset) / s for name, s in medians(contenders, rounds=5).items()}
            detail = ", ".join(f"{name} {rate:.0f}/s" for name, rate in rates.items())
            ratio = rates["aioflow"] / rates["DataLoader"]
            yield Figure(f"JPEGs loaded, {workers} worker(s)", detail, ratio, "x", 1.2, True)


def loader_first_batch() -> Iterator[Figure]:
    """One worker cannot beat a plain loop over the batch's samples, so that is shown too."""
    _quieten_torch()
    with _jpegs() as folder:
        dataset = Photographs(folder, 16)
        for workers in WORKERS:
            times: dict[str, list[float]] = {"aioflow": [], "DataLoader": []}
            in_turn = []
            for _ in range(8):
                seen = []
                start = time.perf_counter()
                np.stack([planes for planes, _ in map(dataset.__getitem__, range(BATCH))])
                in_turn.append(time.perf_counter() - start)
                for name, samples in times.items():
                    loader = _loader(name, dataset, workers)
                    start = time.perf_counter()
                    batches = iter(loader)
                    batch = next(batches)
                    samples.append(time.perf_counter() - start)
                    seen.append(_glance(batch))
                    del batches, batch  # ending the workers is not timed
                np.testing.assert_array_equal(*seen)
            seconds = {name: statistics.median(samples[1:]) for name, samples in times.items()}
            figure = against(f"first batch of JPEGs, {workers} worker(s)", seconds, 0.5, unit="ms")
            plain = f"a plain loop {statistics.median(in_turn[1:]) * 1e3:.1f} ms"
            yield dataclasses.replace(figure, detail=f"{figure.detail}, {plain}")


def loader_memory() -> Iterator[Figure]:
    """Each in a new interpreter. A user of aioflow needs no torch, but may have it imported."""
    contenders = {
        "aioflow": ["aioflow"],
        "aioflow with torch imported": ["aioflow", "torch"],
        "DataLoader": ["DataLoader"],
    }
    with _jpegs() as folder:
        for workers in WORKERS:
            peaks = {
                name: int(
                    subprocess.check_output([sys.executable, __file__, folder, f"{workers}", *how])
                )
                for name, how in contenders.items()
            }
            detail = ", ".join(f"{name} {peak / 1e6:.0f} MB" for name, peak in peaks.items())
            work = f"peak PSS of all processes loading JPEGs, {workers} worker(s)"
            yield Figure(work, detail, peaks["aioflow"] / peaks["DataLoader"], "x", 0.5)


def _peak_pss(folder: str, workers: str, name: str, *imports: str) -> int:
    """Batches in the queue from torch's workers are mapped nowhere, so its figure lacks them."""
    import psutil

    _quieten_torch()
    for module in imports:
        __import__(module)
    me, peak = psutil.Process(), 0
    for batch in _loader(name, Photographs(folder, 8 + int(workers)), int(workers)):
        images = batch[0]
        float(images.sum() if name != "aioflow" else sys.modules["aioflow"].sum(images))
        peak = max(peak, sum(each.memory_full_info().pss for each in (me, *me.children())))
    return peak


BENCHMARKS = [loader_speed, loader_first_batch, loader_memory]

if __name__ == "__main__":
    print(_peak_pss(*sys.argv[1:]))
