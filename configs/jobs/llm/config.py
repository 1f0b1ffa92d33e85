"""What a Llama-family model's config.json says. A setting that would need other code is refused."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from llm.protocol import as_list


class Rope(BaseModel):
    """Rotary position embeddings. The scaling factors are those of Llama 3."""

    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10_000
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt = 8192
    partial_rotary_factor: float = Field(1, ge=1, le=1)

    def frequencies(self, head_dim: int) -> np.ndarray:
        plain = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.rope_type == "default":
            return plain
        slowed = plain / self.factor
        if self.rope_type == "linear":
            return slowed
        # Llama 3 slows the low frequencies, keeps the high ones, and blends those between.
        turns = plain * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return kept * plain + (1 - kept) * slowed


class Config(BaseModel):
    model_type: Literal["llama", "mistral", "qwen2"]
    hidden_act: Literal["silu"] = "silu"
    quantization_config: None = None
    use_sliding_window: Literal[False] = False
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = 0  # filled in below, as is the next
    head_dim: PositiveInt = 0
    max_position_embeddings: PositiveInt = 2048
    sliding_window: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    eos_token_id: Annotated[list[int], BeforeValidator(as_list)] = []

    @model_validator(mode="before")
    @classmethod
    def gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Before transformers 5 they were in `rope_scaling`, with `rope_theta` beside it."""
        given = {key: value for key, value in config.items() if value is not None}
        rope = given.get("rope_scaling", given.get("rope_parameters", {}))
        return given | {"rope_parameters": given | rope if isinstance(rope, dict) else rope}

    @model_validator(mode="after")
    def fill_in(self) -> "Config":
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("key/value heads must divide the heads, and head_dim must be even")
        if self.model_type == "mistral" and self.sliding_window:  # up to here it masks nothing
            self.max_position_embeddings = min(self.max_position_embeddings, self.sliding_window)
        return self
