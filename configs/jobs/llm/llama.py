"""A Llama-family language model in aioflow ops. It computes in float32, whatever it stores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import aioflow as af
from llm.attention import attend
from llm.config import Config
from llm.kv_cache import Group, KVCache

Linear = tuple[af.Tensor, af.Tensor | None]  # a weight, and its bias if it has one
Layer = tuple[af.Tensor, Linear, Linear, af.Tensor, Linear, Linear]


class Rows(NamedTuple):
    """The position of each token of a step, and the rotation that encodes it."""

    positions: af.Tensor
    cos: af.Tensor
    sin: af.Tensor


class Llama:
    def __init__(self, config: Config, weights: dict[str, af.Tensor], dtype: Any) -> None:
        """`weights` has the names that the transformers library gives them, and is emptied."""
        hidden, wide, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim

        def take(name: str, *shape: int, dtype: Any = af.float32) -> af.Tensor:
            if (weight := weights.pop(name)).shape != shape:
                raise ValueError(f"{name} has shape {weight.shape}, but the config says {shape}")
            return af.astype(weight, dtype, copy=False)

        def stacked(prefix: str, columns: int, **parts: int) -> Linear:
            """Projections of one input as one, since a wide product beats several narrow ones."""
            named = {f"{prefix}.{name}_proj": rows for name, rows in parts.items()}
            blocks = [take(f"{n}.weight", rows, columns, dtype=dtype) for n, rows in named.items()]
            weight = af.concat(blocks) if len(blocks) > 1 else blocks[0]
            if not any(f"{name}.bias" in weights for name in named):
                return weight, None
            return weight, af.concat([take(f"{name}.bias", rows) for name, rows in named.items()])

        self.config = config
        self.words = take("model.embed_tokens.weight", vocabulary, hidden, dtype=dtype)
        self.layers = [
            (
                take(f"{layer}.input_layernorm.weight", hidden),
                stacked(f"{layer}.self_attn", hidden, q=queries, k=keys, v=keys),
                stacked(f"{layer}.self_attn", queries, o=hidden),
                take(f"{layer}.post_attention_layernorm.weight", hidden),
                stacked(f"{layer}.mlp", hidden, gate=wide, up=wide),
                stacked(f"{layer}.mlp", wide, down=hidden),
            )
            for layer in [f"model.layers.{i}" for i in range(config.num_hidden_layers)]
        ]
        self.last_norm = take("model.norm.weight", hidden)
        self.head = self.words
        if not config.tie_word_embeddings:
            self.head = take("lm_head.weight", vocabulary, hidden, dtype=dtype)
        self.frequencies = config.rope_parameters.frequencies(config.head_dim)

    def __call__(self, tokens: dict[int, Sequence[int]], cache: KVCache) -> af.Tensor:
        """Read more tokens in each slot, and give the logits of the next, in the order of slots.

        All the tokens are rows of one matrix, with no padding, so the weights are read only once.
        """
        counts = {slot: len(tokens[slot]) for slot in sorted(tokens)}
        positions = np.concatenate([cache.lengths[s] + np.arange(n) for s, n in counts.items()])
        angles = positions[:, None, None, None] * self.frequencies
        rows = Rows(
            af.asarray(positions),
            af.asarray(np.cos(angles), af.float32),
            af.asarray(np.sin(angles) * [[-1], [1]], af.float32),
        )
        cache.extend(counts)
        groups = cache.groups(counts)
        x = af.astype(self.words[np.concatenate([tokens[slot] for slot in counts])], af.float32)
        for layer, *cached in zip(self.layers, *cache.tensors(), strict=True):
            x = self.transform(x, rows, groups, cached, layer)
        last = x[np.cumsum(list(counts.values())) - 1]
        return self.rms_norm(last, self.last_norm) @ self.head.T

    # The weights are arguments, so a new shape of batch traces one layer and not all of them.
    @af.graph
    def transform(
        self,
        x: af.Tensor,
        rows: Rows,
        groups: Sequence[Group],
        cached: list[af.Tensor],
        layer: Layer,
    ) -> af.Tensor:
        first_norm, qkv, mix, second_norm, gate_up, down = layer
        key_heads, size = self.config.num_key_value_heads, self.config.head_dim
        heads = af.reshape(linear(self.rms_norm(x, first_norm), qkv), (len(x), -1, size))
        rotated = rotate(heads[:, :-key_heads], rows)
        queries = rotated[:, :-key_heads] * size**-0.5
        projections = queries, rotated[:, -key_heads:], heads[:, -key_heads:]
        attended = [attend(g, cached[g.tensor], rows.positions, *projections) for g in groups]
        x = x + linear(af.concat(attended), mix)
        gate, up = af.split(linear(self.rms_norm(x, second_norm), gate_up), 2, axis=1)
        return x + linear(gate * af.sigmoid(gate) * up, down)

    def rms_norm(self, x: af.Tensor, weight: af.Tensor) -> af.Tensor:
        mean_square = af.mean(x * x, axis=1, keepdims=True)
        return x / af.sqrt(mean_square + self.config.rms_norm_eps) * weight


def rotate(heads: af.Tensor, rows: Rows) -> af.Tensor:
    """Each element of a head's first half turns together with its like in the second half."""
    halves = af.reshape(heads, (*heads.shape[:2], 2, -1))
    return af.reshape(halves * rows.cos + af.flip(halves, axis=2) * rows.sin, heads.shape)


def linear(x: af.Tensor, layer: Linear) -> af.Tensor:
    weight, bias = layer
    return x @ weight.T if bias is None else x @ weight.T + bias
