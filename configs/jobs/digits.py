"""Trains a two-layer perceptron with Adam and scores it on rows that it has never seen.

On several ranks, each takes its share of every batch, so the result is that of one rank.
"""

import sys
from pathlib import Path
from typing import Literal

from labelled_csv import BadTable, Table, read_table

import aioflow as af


async def main(
    data: Path | None = None,
    label: str | int | None = None,
    ignore: list[str | int] | None = None,
    decimal: Literal[".", ","] | None = None,
    hidden: int = 128,
    epochs: int = 20,
    batch_size: int = 64,
    lr: float = 5e-3,
    test_fraction: float = 0.2,
    seed: int = 0,
) -> dict[str, float]:
    if min(hidden, epochs, batch_size) < 1 or not lr > 0 or seed < 0:
        sys.exit("hidden, epochs, batch_size and lr must be positive, and seed not negative")
    if not 0 < test_fraction < 1:
        sys.exit(f"test_fraction must be between 0 and 1, not {test_fraction}")
    try:
        # Blocking work goes to a stream, which leaves this loop free.
        if data is None:
            table = await af.submit(load_digits)
        else:
            table = await af.submit(read_table, data, label, ignore or [], decimal)
    except BadTable as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        sys.exit(f"reading a table needs {error.name}: install the `examples` extra")
    for note in table.notes:
        print(f"note: {note}", file=sys.stderr)

    random = af.random.Generator(seed)
    rows, columns = table.features.shape
    test_rows = min(max(round(rows * test_fraction), 1), rows - 1)
    order = random.permutation(rows)
    train, test = order[test_rows:], order[:test_rows]
    features = standardise(af.asarray(table.features), train)
    labels = af.asarray(table.labels)
    targets = af.eye(len(table.classes), dtype=af.float32)[labels]

    model = Perceptron(columns, hidden, len(table.classes), random)
    optimizer = Adam(model.parameters, lr)
    train_rows = rows - test_rows
    rank, ranks = af.dist.rank(), af.dist.world_size()

    @af.graph
    def step(batch: af.Tensor) -> af.Tensor:
        own = batch[rank::ranks]
        loss, gradients = model.loss_and_gradients(features[own], targets[own], len(batch) / ranks)
        optimizer.step(af.dist.average_gradients(gradients))
        return loss

    with af.progress(total=epochs, label="train") as bar:
        for _ in range(epochs):
            # Nothing in an epoch waits: its calls are queued, and one `await` ends it.
            shuffled = train[random.permutation(train_rows)]
            total_loss = af.zeros((), dtype=af.float32)
            for start in range(0, train_rows, batch_size):
                total_loss += step(shuffled[start : start + batch_size])
                await af.throttle()
            loss = float(await af.dist.all_reduce(total_loss)) / train_rows
            bar.advance(loss=loss)

    predicted = af.argmax(model.forward(features[test])[1], axis=1)
    correct = await af.sum(af.astype(predicted == labels[test], af.int64))
    return {
        "accuracy": int(correct) / test_rows,
        "loss": loss,
        "train_rows": train_rows,
        "test_rows": test_rows,
        "features": columns,
        "classes": len(table.classes),
    }


def load_digits() -> Table:
    try:
        from sklearn import datasets
    except ImportError:
        raise BadTable("the digits come with scikit-learn: install the `examples` extra") from None
    digits = datasets.load_digits()
    return Table(digits.data, digits.target, [str(name) for name in digits.target_names])


def standardise(features: af.Tensor, train: af.Tensor) -> af.Tensor:
    """Scaled by the training rows alone, so that nothing leaks from the test rows."""
    centred = features - af.mean(features[train], axis=0)
    seen = centred[train]
    spread = af.sqrt(af.mean(seen * seen, axis=0))
    scaled = centred / af.where(spread > 0, spread, af.ones(spread.shape, dtype=spread.dtype))
    return af.astype(af.clip(scaled, -5.0, 5.0), af.float32)


class Perceptron:
    def __init__(self, inputs: int, hidden: int, classes: int, random: af.random.Generator) -> None:
        self.parameters = [
            random.normal((inputs, hidden), std=inputs**-0.5, dtype=af.float32),
            af.zeros((hidden,), dtype=af.float32),
            random.normal((hidden, classes), std=hidden**-0.5, dtype=af.float32),
            af.zeros((classes,), dtype=af.float32),
        ]

    def forward(self, x: af.Tensor) -> tuple[af.Tensor, af.Tensor]:
        """The hidden layer, and the log-probability of each class."""
        w1, b1, w2, b2 = self.parameters
        hidden = af.maximum(x @ w1 + b1, 0.0)
        logits = hidden @ w2 + b2
        logits -= af.max(logits, axis=1, keepdims=True)
        return hidden, logits - af.log(af.sum(af.exp(logits), axis=1, keepdims=True))

    def loss_and_gradients(
        self, x: af.Tensor, targets: af.Tensor, rows: float | None = None
    ) -> tuple[af.Tensor, list[af.Tensor]]:
        """The summed cross-entropy, and the gradients of that over `rows`, by default `len(x)`."""
        _, _, w2, _ = self.parameters
        hidden, log_probabilities = self.forward(x)
        d_logits = (af.exp(log_probabilities) - targets) / (rows or len(x))
        d_hidden = (d_logits @ w2.T) * af.astype(hidden > 0, af.float32)
        return -af.sum(targets * log_probabilities), [
            x.T @ d_hidden,
            af.sum(d_hidden, axis=0),
            hidden.T @ d_logits,
            af.sum(d_logits, axis=0),
        ]


class Adam:
    def __init__(self, parameters: list[af.Tensor], lr: float) -> None:
        self.parameters = parameters
        self.lr = lr
        self.steps = af.asarray(0)  # a tensor, which a graph reads at each call
        self.means = [af.zeros(p.shape, dtype=p.dtype) for p in parameters]
        self.squares = [af.zeros(p.shape, dtype=p.dtype) for p in parameters]

    def step(self, gradients: list[af.Tensor]) -> None:
        """In-place updates are safe: each waits for the earlier calls that read its tensor."""
        self.steps += 1
        state = self.means, self.squares
        af.fused.adamw_step(
            self.parameters, gradients, *state, step=self.steps, lr=self.lr, weight_decay=0
        )
