"""Datasets of pictures that each belong to a class."""

from pathlib import Path

import numpy as np
from images import Crops
from numpy.typing import NDArray
from pictures import BadPicture, find_files

import aioflow as af


class Labelled:
    """Random crops of the pictures in a folder that holds a folder for each class."""

    def __init__(self, folder: Path, size: int) -> None:
        paths = [path for path in find_files(folder)[0] if path.parent != folder]
        names = [path.relative_to(folder).parts[0] for path in paths]
        self.classes = sorted(set(names))
        if len(self.classes) < 2:
            raise BadPicture(f"{folder}: expected two or more folders of pictures, one a class")
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._labels = [numbers[name] for name in names]
        self._crops = Crops(paths, size, random_crops=1)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        return self._crops[index][0], self._labels[index]


class Generated:
    """Noise with a tint, which is the class: enough for the loss to fall, with no download."""

    def __init__(self, size: int) -> None:
        self.classes = ["red", "green", "blue"]
        self._size = size

    def __len__(self) -> int:
        return 1 << 16

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        planes = af.data.rng().standard_normal((3, self._size, self._size), np.float32)
        planes[index % 3] += 2
        return planes, index % 3
