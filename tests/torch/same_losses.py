"""A script for any launcher: trains three models on each back end, and prints their losses."""

import json
import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import aioflow.torch  # noqa: F401


def fit(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(3)]))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())
    for x in torch.randn(4, 8, 64):
        optimizer.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        yield loss.item()


def shard(model):
    for module in (*model, model):
        fully_shard(module)
    return model


def fine_tune(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.BertForSequenceClassification(config)
    data = [{"input_ids": torch.randint(50, (8,)), "labels": n % 2} for n in range(16)]
    settings = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, num_train_epochs=1, learning_rate=0.01, **settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    steps = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return [*steps, trainer.evaluate(data[:7])["eval_loss"]]


if __name__ == "__main__":
    backend, folder = sys.argv[1:]
    dist.init_process_group(backend)
    losses = {
        "ddp": list(fit(torch.nn.parallel.DistributedDataParallel)),
        "fsdp2": list(fit(shard)),
        "trainer": fine_tune(folder),
    }
    assert dist.get_backend() == backend
    with open(os.path.join(folder, f"{dist.get_rank()}.json"), "w") as file:
        json.dump(losses, file)
    dist.barrier()
    dist.destroy_process_group()
    if backend == "gloo":  # its threads abort the process if they free a tensor while Python ends
        os._exit(0)
