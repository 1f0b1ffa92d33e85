"""Reduces a picture to a few colours, chosen by k-means."""

import sys
from pathlib import Path

from pictures import BadPicture, output_format, read_picture, sample_photograph, write_picture

import aioflow as af

SAMPLE_PIXELS = 50_000  # enough to place the colours, however large the picture
CHUNK_DISTANCES = 1 << 20  # bounds the memory of one pixels-by-colours table


async def main(
    image: Path | None = None,
    output: Path = Path("out/kmeans.png"),
    colours: int = 16,
    iterations: int = 30,
    seed: int = 0,
) -> dict[str, object]:
    if not 1 <= colours <= 256:
        sys.exit(f"colours must be from 1 to 256, not {colours}")
    if iterations < 1 or seed < 0:
        sys.exit("iterations must be positive, and seed not negative")
    try:
        return await reduce_colours(image or sample_photograph(), output, colours, iterations, seed)
    except BadPicture as error:
        sys.exit(str(error))


async def reduce_colours(
    image: Path, output: Path, colours: int, iterations: int, seed: int
) -> dict[str, object]:
    picture = await af.submit(read_picture, image)
    output_format(output, picture)
    if output.exists() and output.samefile(image):
        raise BadPicture(f"{output}: this is the input; choose another args.output")

    pixels = af.asarray(picture.pixels.reshape(-1, 3))
    visible = pixels
    if picture.alpha is not None and picture.alpha.any():
        visible = af.asarray(picture.pixels[picture.alpha > 0])
    random = af.random.Generator(seed)
    sample = visible
    if visible.shape[0] > SAMPLE_PIXELS:
        sample = visible[random.integers(0, visible.shape[0], (SAMPLE_PIXELS,))]
    sample = af.astype(sample, af.float32)

    centres = initial_centres(sample, colours, random)
    for _ in af.progress(range(iterations), label="cluster"):
        previous, centres = centres, improve(sample, centres)
        await previous.ready()  # so the bar counts finished steps, while one more is queued
    palette = af.astype(centres + 0.5, af.uint8)
    centres = af.astype(palette, af.float32)

    # The chunks do not depend on each other, so the runtime spreads them over the cores.
    chunks = []
    chunk_size = CHUNK_DISTANCES // colours
    for start in range(0, pixels.shape[0], chunk_size):
        chunk = af.astype(pixels[start : min(start + chunk_size, pixels.shape[0])], af.float32)
        chunks.append(af.astype(nearest(chunk, centres), af.uint8))
        await af.throttle()
    # Tensors passed to `submit` arrive as arrays, once they are ready.
    indices = af.concat(chunks).to_device("cpu")
    written = af.submit(write_picture, output, palette.to_device("cpu"), indices, picture)

    difference = sample - centres[nearest(sample, centres)]
    rms_error = af.sqrt(af.mean(difference * difference))
    await written
    height, width, _ = picture.pixels.shape
    used = sorted({f"#{colour.tobytes().hex()}" for colour in await palette})
    return {
        "output": output,
        "width": width,
        "height": height,
        "colours": len(used),
        "rms_error": round(float(await rms_error), 2),
        "palette": used,
    }


def initial_centres(points: af.Tensor, count: int, random: af.random.Generator) -> af.Tensor:
    """k-means++: each new centre is drawn in proportion to its squared distance from the rest."""
    centres = []
    weights = af.full((points.shape[0],), 3 * 256.0**2, dtype=af.float32)
    for _ in range(count):
        # The largest of weight / exponential noise is a weighted draw, with no wait for a value.
        noise = -af.log(random.uniform(weights.shape, low=1e-6, high=1 - 1e-6, dtype=af.float32))
        centre = points[af.argmax(weights / noise, keepdims=True)]
        offset = points - centre
        weights = af.minimum(weights, af.sum(offset * offset, axis=1))
        centres.append(centre)
    return af.concat(centres)


def nearest(points: af.Tensor, centres: af.Tensor) -> af.Tensor:
    """|p - c|^2 is |p|^2 - 2 p.c + |c|^2, and the first term is the same for every centre."""
    return af.argmin(af.sum(centres * centres, axis=1) - points @ (2 * centres).T, axis=1)


@af.graph
def improve(points: af.Tensor, centres: af.Tensor) -> af.Tensor:
    """Moves each centre to the mean of its points. One that has none stays."""
    membership = af.eye(centres.shape[0], dtype=af.float32)[nearest(points, centres)]
    counts = af.sum(membership, axis=0, keepdims=True).T
    return af.where(counts > 0, (membership.T @ points) / af.maximum(counts, 1.0), centres)
