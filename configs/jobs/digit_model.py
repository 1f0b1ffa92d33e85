"""The classifier that the server uses: trained at start, or kept in a file."""

import sys
from pathlib import Path

from digits import Adam, Perceptron, load_digits
from labelled_csv import BadTable

import aioflow as af

PIXELS, DARKEST, DIGITS = 64, 16, 10
_HIDDEN, _BATCH_SIZE, _LR = 128, 64, 5e-3
_NAMES = ("w1", "b1", "w2", "b2")


async def obtain(path: Path | None, epochs: int) -> Perceptron:
    """The model takes pixels divided by `DARKEST`."""
    random = af.random.Generator(0)
    model = Perceptron(PIXELS, _HIDDEN, DIGITS, random)
    try:
        if path is not None and path.exists():
            model.parameters = await _load(path, model.parameters)
            return model
        await _train(model, epochs, random)
        if path is not None:
            await af.save(path, dict(zip(_NAMES, model.parameters, strict=True)))
        return model
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except BadTable as error:
        sys.exit(str(error))


async def _load(path: Path, like: list[af.Tensor]) -> list[af.Tensor]:
    try:
        saved = await af.load(path)
    except ValueError as error:
        sys.exit(str(error))
    for name, wanted in zip(_NAMES, like, strict=True):
        found = saved.get(name)
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            sys.exit(f"{path} is no digits model: it needs {name}, {wanted.dtype} {wanted.shape}")
    return [saved[name] for name in _NAMES]


async def _train(model: Perceptron, epochs: int, random: af.random.Generator) -> None:
    table = await af.submit(load_digits)
    features = af.asarray(table.features / DARKEST, dtype=af.float32)
    targets = af.eye(DIGITS, dtype=af.float32)[af.asarray(table.labels)]
    optimizer, rows = Adam(model.parameters, _LR), len(table.labels)
    for _ in range(epochs):
        order = random.permutation(rows)
        for start in range(0, rows, _BATCH_SIZE):
            batch = order[start : min(start + _BATCH_SIZE, rows)]
            optimizer.step(model.loss_and_gradients(features[batch], targets[batch])[1])
        await af.drain()
