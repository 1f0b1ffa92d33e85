"""The model of configs/embed.yaml beside the transformers library, from text to vectors."""

import asyncio
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import JOBS, Figure, medians
from installs import for_each_install, with_each_install

_BATCH_SIZE = 32


def embedding() -> Iterator[Figure]:
    sys.path.insert(0, str(JOBS))
    import embed
    import pretrained
    import torch
    import transformers

    folder = pretrained.find_model("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer, encoder = asyncio.run(pretrained.load_model(folder))
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(folder).eval()
    model.pooler = None
    sentences, random = embed.read_lines(embed.SAMPLE), np.random.default_rng(0)

    def aioflow(lines: list[str]) -> Any:
        vectors = np.empty((len(lines), encoder.dimensions), np.float32)
        asyncio.run(embed.embed(lines, tokenizer, encoder, _BATCH_SIZE, vectors, int))
        return vectors

    @torch.inference_mode()
    def pytorch(lines: list[str]) -> Any:
        """The same tokenizer and the same batches, sorted by length."""
        vectors = np.empty((len(lines), encoder.dimensions), np.float32)
        encoded = [each.ids for each in tokenizer.encode_batch_fast(lines)]
        order = np.argsort([-len(each) for each in encoded], kind="stable")
        for rows in order.reshape(-1, _BATCH_SIZE):
            tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(encoded[i]) for i in rows], True)
            present = tokens != 0
            states = model(input_ids=tokens, attention_mask=present).last_hidden_state
            pooled = (present[:, None].float() @ states)[:, 0]
            vectors[rows] = torch.nn.functional.normalize(pooled).numpy()
        return vectors

    for kind, count, joined in [("short lines", 192, (1, 3)), ("paragraphs", 64, (4, 8))]:
        lines = [" ".join(random.choice(sentences, n)) for n in random.integers(*joined, count)]
        contenders = with_each_install(partial(aioflow, lines))
        contenders["PyTorch"] = partial(pytorch, lines)
        seconds = medians(contenders, rounds=7, tolerance=1e-4, settle=0.05)
        yield from for_each_install(f"all-MiniLM-L6-v2, {count} {kind}", seconds, 1.0, unit="ms")


BENCHMARKS = [embedding]
