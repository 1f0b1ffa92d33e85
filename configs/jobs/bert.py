"""A BERT sentence encoder, such as all-MiniLM-L6-v2, in aioflow ops."""

from collections.abc import Mapping
from typing import Any

import aioflow as af

Pair = tuple[af.Tensor, af.Tensor]  # a weight and a bias
Layer = dict[str, Pair]

# Far below any score, yet finite, so that a row's maximum can be subtracted from it.
MASKED = -1e30


class Encoder:
    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, af.Tensor], *, mean_pooling: bool
    ) -> None:
        """`weights` has the names that the transformers library gives them."""

        def weight(name: str) -> af.Tensor:
            return af.astype(weights[name], af.float32, copy=False)

        def pair(name: str) -> Pair:
            return weight(f"{name}.weight"), weight(f"{name}.bias")

        def layer(name: str) -> Layer:
            query, query_bias = pair(f"{name}.attention.self.query")
            key = weight(f"{name}.attention.self.key.weight")
            value, value_bias = pair(f"{name}.attention.self.value")
            out, out_bias = pair(f"{name}.attention.output.dense")
            scale = (self.dimensions // self.heads) ** -0.5
            # Query, key and value share one matmul, and only the query needs its bias: softmax
            # cancels the key's, and the value's is folded into the output projection.
            query_bias = af.reshape(query_bias * scale, (self.heads, 1, -1))
            return {
                "qkv": (af.concat([query * scale, key, value]), query_bias),
                "out": (out, out_bias + out @ value_bias),
                "attention_norm": pair(f"{name}.attention.output.LayerNorm"),
                "up": pair(f"{name}.intermediate.dense"),
                "down": pair(f"{name}.output.dense"),
                "mlp_norm": pair(f"{name}.output.LayerNorm"),
            }

        self.heads = config["num_attention_heads"]
        self.eps = config["layer_norm_eps"]
        self.mean_pooling = mean_pooling
        self.words = weight("embeddings.word_embeddings.weight")
        self.dimensions = self.words.shape[1]
        first_sentence = weight("embeddings.token_type_embeddings.weight")[0]
        self.positions = weight("embeddings.position_embeddings.weight") + first_sentence
        self.first_norm = pair("embeddings.LayerNorm")
        self.layers = [layer(f"encoder.layer.{i}") for i in range(config["num_hidden_layers"])]

    def __call__(self, tokens: af.Tensor, present: af.Tensor) -> af.Tensor:
        """Unit vectors for a batch of padded rows of tokens. `present` is false at the padding."""
        x = self.words[tokens] + self.positions[: tokens.shape[1]]
        x = af.layer_norm(x, *self.first_norm, eps=self.eps)
        counted = af.astype(present, af.float32)
        mask = (1 - counted[:, None, None, :]) * MASKED
        for layer in self.layers:
            x = self.transform(x, mask, layer)
        pooled = (counted[:, None, :] @ x)[:, 0] if self.mean_pooling else x[:, 0]
        return pooled / af.sqrt(af.sum(pooled * pooled, axis=1, keepdims=True))

    # The weights are arguments, so a new shape of batch traces one layer and not all of them.
    @af.graph
    def transform(self, x: af.Tensor, mask: af.Tensor, layer: Layer) -> af.Tensor:
        rows, length, _ = x.shape
        qkv, query_bias = layer["qkv"]
        projected = af.reshape(x @ qkv.T, (rows, length, 3, self.heads, -1))
        query, key, value = af.permute_dims(projected, (2, 0, 3, 1, 4))
        by_head = af.softmax((query + query_bias) @ key.mT + mask) @ value
        attended = af.reshape(af.permute_dims(by_head, (0, 2, 1, 3)), x.shape)
        x = af.layer_norm(
            x + linear(attended, layer["out"]), *layer["attention_norm"], eps=self.eps
        )
        wide = af.gelu(linear(x, layer["up"]))
        return af.layer_norm(x + linear(wide, layer["down"]), *layer["mlp_norm"], eps=self.eps)


def linear(x: af.Tensor, pair: Pair) -> af.Tensor:
    weight, bias = pair
    return x @ weight.T + bias
