"""Reads a picture of any common mode as 8-bit sRGB, and writes one made from a palette."""

import contextlib
import io
import os
from importlib import util
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    from PIL import Image, ImageCms, ImageOps
except ModuleNotFoundError:
    raise SystemExit("reading pictures needs Pillow: install the `examples` extra") from None

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm", ".png"}
SUFFIXES |= {".ppm", ".tif", ".tiff", ".webp"}
LOSSLESS_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP"}
OPAQUE_FORMATS = {".bmp": "BMP", ".gif": "GIF"}


class BadPicture(ValueError):
    """The message names the file and the cause."""


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]  # height by width by 3
    alpha: NDArray[np.uint8] | None  # None if it is opaque


def sample_photograph() -> Path:
    # Found without importing scikit-learn, which takes a second.
    package = util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise BadPicture("the photograph comes with scikit-learn: install the `examples` extra")
    return Path(package.origin).parent / "datasets" / "images" / "china.jpg"


def is_picture(path: Path, suffixes: set[str] = SUFFIXES) -> bool:
    """A hidden `._a.jpg` is what macOS leaves beside `a.jpg`."""
    return path.name.lower().endswith(tuple(suffixes)) and not path.name.startswith(".")


def find_files(folder: Path, suffixes: set[str] = SUFFIXES) -> tuple[list[Path], int]:
    """The pictures in and below `folder`, in order, and the number of other files."""

    def refuse(error: OSError) -> None:
        raise BadPicture(f"{error.filename}: {error.strerror}")

    paths, strays = [], 0
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names):
            # A dead link counts as corrupt.
            if is_picture(path, suffixes) and (path.is_file() or not path.exists()):
                paths.append(path)
            else:
                strays += 1
    if not paths:
        raise BadPicture(f"{folder}: no pictures in it ({', '.join(sorted(suffixes))})")
    return sorted(paths), strays


def read_rgb(path: Path | io.BytesIO, at_least: int) -> Image.Image:
    """On white, where it is transparent."""
    picture = read_picture(path, at_least)
    image = Image.fromarray(picture.pixels)
    if picture.alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    return Image.composite(image, white, Image.fromarray(picture.alpha))


def read_picture(path: Path | io.BytesIO, at_least: int | None = None) -> Picture:
    """A JPEG is decoded at a smaller scale, which is faster, if its sides stay `at_least` long."""
    try:
        with Image.open(path) as file:
            if at_least is not None:
                file.draft(None, (at_least, at_least))
            image = ImageOps.exif_transpose(file)  # phones store portraits on their side
    except Image.UnidentifiedImageError:
        raise BadPicture(f"{path}: not a picture in a format that Pillow reads") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadPicture(f"{path}: {getattr(error, 'strerror', None) or error}") from None

    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = np.asarray(image.getchannel("A"))
    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError):  # a profile that does not fit is ignored
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    is_opaque = alpha is None or alpha.min() == 255
    return Picture(np.asarray(image.convert("RGB")), None if is_opaque else alpha)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0).clip(min=0)
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((limit for limit in ranges if values.max() <= limit), values.max())
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def output_format(path: Path, picture: Picture) -> str:
    """Only formats that keep the colours exact, and the transparency if there is any."""
    formats = LOSSLESS_FORMATS | (OPAQUE_FORMATS if picture.alpha is None else {})
    if path.suffix.lower() not in formats:
        raise BadPicture(f"{path}: to keep the picture exact, use one of {', '.join(formats)}")
    return formats[path.suffix.lower()]


def write_picture(
    path: Path, palette: NDArray[np.uint8], indices: NDArray[np.uint8], original: Picture
) -> None:
    image = Image.fromarray(indices.reshape(original.pixels.shape[:2]))
    image.putpalette(palette.tobytes())
    if original.alpha is not None:
        image = image.convert("RGB")
        image.putalpha(Image.fromarray(original.alpha))
    try:
        if not path.parent.exists():  # if it is a file, writing gives the better message
            path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, output_format(path, original), lossless=True)
    except OSError as error:
        raise BadPicture(f"{path}: cannot write it: {error.strerror or error}") from None
