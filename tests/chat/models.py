"""Small random chat models, and what the transformers library makes of a model's folder."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

tokenizers = pytest.importorskip("tokenizers")
transformers.logging.disable_progress_bar()

CHAT = Path(__file__).parents[2] / "configs/chat.yaml"
CONTEXT = 1 << 20  # with no end token, a reply that has no limit outlasts any test
TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if message.role == "system" and not loop.first %}
    {{ raise_exception("the system speaks first") }}
  {% endif %}
{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""


def byte_tokenizer():
    """Each byte is a token, so every character beyond ASCII is split."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def write_model(folder, kind="llama", dtype=torch.float32, shard="1GB", **settings):
    sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
    sizes |= {"max_position_embeddings": CONTEXT}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    random = np.random.default_rng(0)  # torch's numbers depend on the processor
    for name, weight in model.named_parameters():  # biases and norms too, which start out idle
        weight.data[:] = torch.tensor(random.normal("norm" in name, 0.3, weight.shape))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Reference:
    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def prompt(self, messages):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )["input_ids"]

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].numpy()

    def greedy(self, messages, max_tokens):
        """The text, and the counts of tokens in the prompt and the reply."""
        prompt = torch.tensor([self.prompt(messages)])
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best, second = torch.cat(output.logits).topk(2).values.T
        assert (best - second).min() > 1e-3, "rounding could decide this reply; use another prompt"
        reply = output.sequences[0, prompt.shape[1] :]
        return self.tokenizer.decode(reply, skip_special_tokens=True), prompt.shape[1], len(reply)


def user(text):
    return [{"role": "user", "content": text}]
