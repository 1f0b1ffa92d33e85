"""The reader and writer behind configs/kmeans.yaml."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")
pictures = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "configs/jobs/pictures.py"))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "rgb", "alpha"),
    [
        ("1", 1, "png", [255, 255, 255], None),
        ("L", 100, "png", [100, 100, 100], None),
        ("LA", (100, 7), "png", [100, 100, 100], 7),
        ("P", (1, 2, 3), "gif", [1, 2, 3], None),
        ("RGBA", (1, 2, 3, 255), "png", [1, 2, 3], None),
        ("RGBA", (1, 2, 3, 4), "png", [1, 2, 3], 4),
        ("CMYK", (255, 0, 0, 0), "tiff", [0, 255, 255], None),
        ("I;16", 25_700, "png", [100, 100, 100], None),
        ("I", 25_700, "tiff", [100, 100, 100], None),
        ("F", 0.2, "tiff", [51, 51, 51], None),
    ],
)
def test_common_modes_become_8_bit_rgb(tmp_path, mode, colour, suffix, rgb, alpha):
    Image.new(mode, (2, 1), colour).save(tmp_path / f"a.{suffix}")
    picture = pictures.read_picture(tmp_path / f"a.{suffix}")
    assert picture.pixels.tolist() == [[rgb, rgb]]
    assert picture.alpha is None if alpha is None else picture.alpha.tolist() == [[alpha, alpha]]


def test_a_portrait_from_a_phone_stands_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "a.jpg", exif=exif)
    assert pictures.read_picture(tmp_path / "a.jpg").pixels.shape == (4, 2, 3)


def test_bad_files_are_explained(tmp_path):
    path = tmp_path / "a.png"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(pictures.BadPicture, match=r"a\.png: .*truncated"):
        pictures.read_picture(path)
    path.write_text("<html>")
    with pytest.raises(pictures.BadPicture, match=r"a\.png: not a picture"):
        pictures.read_picture(path)


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "TIFF", "webp"])
def test_written_colours_are_exact(tmp_path, suffix):
    palette = np.array([[1, 2, 3], [250, 0, 99]], dtype=np.uint8)
    original = pictures.Picture(np.zeros((1, 3, 3), np.uint8), None)
    path = tmp_path / f"a.{suffix}"
    pictures.write_picture(path, palette, np.array([1, 0, 1], np.uint8), original)
    assert pictures.read_picture(path).pixels.tolist() == [palette[[1, 0, 1]].tolist()]
    with pytest.raises(pictures.BadPicture, match=r"use one of \.png"):
        pictures.output_format(Path("a.jpg"), original)
