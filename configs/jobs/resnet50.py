"""Trains a ResNet-50 with torch on several ranks, while the job's own loop stays free."""

import json
import statistics
import sys
import time
from pathlib import Path

from classes import Generated, Labelled
from pictures import BadPicture

import aioflow as af

try:
    import torch
except ModuleNotFoundError:
    sys.exit("this job needs PyTorch: install aioflow with the `torch` extra")

from resnet import ResNet50

import aioflow.torch

_SMALLEST_SIZE = 33  # below it, the last batch norms would see one value of a lone picture


async def main(
    data: Path | None = None,
    checkpoint: Path | None = None,
    steps: int = 20,
    batch_size: int = 4,
    size: int = 224,
    lr: float = 2e-3,
    bfloat16: bool = False,
    save_every: int = 500,
    seed: int = 0,
) -> dict[str, object]:
    if min(steps, batch_size, save_every) < 1 or not lr > 0 or seed < 0 or size < _SMALLEST_SIZE:
        sys.exit(
            "steps, batch_size, save_every and lr must be positive, seed not negative, "
            f"and size at least {_SMALLEST_SIZE}"
        )
    if checkpoint is not None and not checkpoint.parent.is_dir():
        sys.exit(f"{checkpoint.parent}: no such folder")
    pictures_per_step = batch_size * af.dist.world_size()
    try:
        dataset = Generated(size) if data is None else await af.submit(Labelled, data, size)
    except BadPicture as error:
        sys.exit(str(error))
    # Each rank gets its own share of every epoch.
    loader = af.data.Loader(
        dataset, batch_size, shuffle=True, seed=seed, drop_last=True, on_error=_stop
    )
    if not len(loader):
        sys.exit(f"one step takes {pictures_per_step} pictures, but there are {len(dataset)}")
    trainer = await aioflow.torch.submit(Trainer, dataset.classes, lr, bfloat16, seed)
    if checkpoint is not None and checkpoint.exists():
        await trainer.load(checkpoint, loader)

    losses, began = [], time.perf_counter()
    with af.progress(total=max(steps - trainer.steps, 0), label="train") as bar:
        while trainer.steps < steps:
            async for pictures, labels in loader:
                own_loss = await aioflow.torch.submit(trainer.step, pictures, labels)
                losses.append(float(await af.dist.all_reduce(own_loss, "mean")))
                bar.advance(loss=losses[-1])
                due = trainer.steps % save_every == 0 or trainer.steps == steps
                if due and checkpoint is not None and af.dist.rank() == 0:
                    await trainer.save(checkpoint, loader)
                if trainer.steps == steps:
                    break
    rate = len(losses) * pictures_per_step / (time.perf_counter() - began)
    return {
        "steps": trainer.steps,
        "classes": len(dataset.classes),
        "first_loss": losses[0] if losses else None,
        "loss": statistics.fmean(losses[-5:]) if losses else None,
        "images_per_second": round(rate, 2),
    }


class Trainer:
    def __init__(self, classes: list[str], lr: float, bfloat16: bool, seed: int) -> None:
        torch.manual_seed(seed)
        self.device = torch.device(str(af.default_device()))
        self.classes = classes
        self.bfloat16 = bfloat16
        self.steps = 0
        self.module = ResNet50(len(classes)).to(self.device)
        self.model = aioflow.torch.DistributedDataParallel(self.module)
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr, 0.9, weight_decay=1e-4)
        self.state = dict(self.module.state_dict())
        for name, parameter in self.module.named_parameters():
            momentum = self.state[f"momentum.{name}"] = torch.zeros_like(parameter)
            self.optimizer.state[parameter]["momentum_buffer"] = momentum

    def step(self, pictures: torch.Tensor, labels: torch.Tensor) -> float:
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            loss = torch.nn.functional.cross_entropy(self.model(pictures), labels)
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        return loss.item()

    async def save(self, path: Path, loader: af.data.Loader) -> None:
        tensors = {name: aioflow.torch.from_torch(each) for name, each in self.state.items()}
        training = {"steps": self.steps, "classes": self.classes, "loader": loader.state_dict()}
        await af.save(path, tensors, {"training": json.dumps(training)})

    async def load(self, path: Path, loader: af.data.Loader) -> None:
        try:
            saved = await af.load(path)
            training = json.loads(saved.metadata.get("training", "{}"))
            if training.get("classes") != self.classes or saved.keys() != self.state.keys():
                raise ValueError("it is no checkpoint of this job for these classes")
            loader.load_state_dict(training["loader"])
        except (OSError, ValueError) as error:
            sys.exit(f"cannot resume from {path}: {error}")
        await aioflow.torch.submit(self._restore, dict(saved))
        self.steps = training["steps"]

    def _restore(self, saved: dict[str, torch.Tensor]) -> None:
        for name, each in self.state.items():
            each.copy_(saved[name])


def _stop(_: int, error: Exception) -> None:
    if not isinstance(error, BadPicture):
        raise error
    sys.exit(str(error))
