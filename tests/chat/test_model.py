"""The chat job's model and template, beside the transformers library's."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch

import aioflow as af
from tests.chat.models import Reference, edit_json, user, write_model

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
VARIANTS = {
    "plain": {},
    "tied, in shards": {"tie_word_embeddings": True, "num_key_value_heads": 4, "shard": "20KB"},
    "biases, one key head": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "llama 3": {"rope_parameters": LLAMA_3, "head_dim": 16},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 99.0}},
    "bfloat16": {"dtype": torch.bfloat16},
    "qwen2": {"kind": "qwen2"},
    "mistral": {"kind": "mistral"},
}
# New tokens by slot, or a slot that is released: gaps, reuse, growth, and short beside long.
SCHEDULE = [{0: 5}, {0: 1, 1: 60}, {0: 1, 1: 1, 2: 1}, {0: 3, 1: 3, 2: 511}, {0: 1, 1: 1, 2: 1}]
SCHEDULE += [1, {0: 1, 2: 1}, {2: 1, 1: 2}, {0: 1, 1: 1}, {2: 600, 0: 1}, 0, 1, 2, {3: 513}]


@pytest.mark.parametrize("variant", VARIANTS)
async def test_logits_equal_transformers_while_sequences_join_and_leave(llm, tmp_path, variant):
    reference = Reference(write_model(tmp_path, **VARIANTS[variant]))
    if variant == "llama 3":  # as its own files have it
        config = json.loads((tmp_path / "config.json").read_text())
        rope = config["rope_parameters"]
        old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "rope_parameters": None}
        edit_json(tmp_path / "config.json", **old)
    dtype = af.bfloat16 if variant == "bfloat16" else af.float32
    _, model = await llm.loading.load_model(llm.loading.find_model(str(tmp_path)), dtype)
    assert model.head.dtype == dtype
    cache, random, read = llm.kv_cache.KVCache(model.config), np.random.default_rng(0), {}
    for step in SCHEDULE:
        if isinstance(step, int):
            cache.release(step)
            del read[step]
            continue
        tokens = {slot: random.integers(258, size=count).tolist() for slot, count in step.items()}
        for slot, logits in zip(sorted(step), await model(tokens, cache), strict=True):
            read[slot] = read.get(slot, []) + tokens[slot]
            np.testing.assert_allclose(logits, reference.logits(read[slot])[-1], atol=1e-3)
    cache.release(3)
    assert sum(each.nbytes for each in cache.tensors()) == 0


async def test_it_runs_on_the_gpu_back_end(llm, tiny, aioflow_session):
    af.configure(device="cuda")
    template, model = await llm.loading.load_model(tiny, af.float32)
    assert str(model.head.device).startswith("cuda")
    generate = llm.generation.make_generate(model, max_size=2, max_queue=8, prefill=64)
    texts = await asyncio.gather(*[read_all(generate(reply_to(llm, template, x, 4))) for x in "ab"])
    assert texts == [Reference(tiny).greedy(user(x), 4)[0] for x in "ab"]


def reply_to(llm, template, text, limit):
    options = llm.protocol.ChatRequest(messages=user(text), temperature=0)
    return llm.generation.Reply(template.encode(user(text)), limit, options, template.tokenizer)


async def read_all(deltas):
    return "".join([delta.text async for delta in deltas])


async def test_a_long_prompt_is_read_in_pieces_while_a_short_one_is_answered(llm, tiny):
    template, model = await llm.loading.load_model(tiny, af.float32)
    steps = []

    def recorded(tokens, cache):
        steps.append(sorted(map(len, tokens.values())))
        return model(tokens, cache)

    recorded.config = model.config
    generate = llm.generation.make_generate(recorded, max_size=2, max_queue=8, prefill=16)
    endless = generate(reply_to(llm, template, "Hi", 10**6))
    await anext(endless)
    reading = asyncio.create_task(read_all(endless))
    long = "A long story. " * 20
    text = await read_all(generate(reply_to(llm, template, long, 8)))
    reading.cancel()
    await asyncio.wait([reading])
    assert text == Reference(tiny).greedy(user(long), 8)[0]
    assert max(map(max, steps)) == 17 and [1, 17] in steps


async def test_a_reply_that_turns_to_nan_harms_no_other(llm, tiny):
    template, model = await llm.loading.load_model(tiny, af.float32)
    model.words[template.tokenizer.token_to_id("!")] = af.nan
    other = llm.kv_cache.KVCache(model.config)
    bad, good = template.encode(user("Hello there!")), template.encode(user("Hi"))
    with np.errstate(invalid="ignore"):
        assert np.isnan(await model({0: good, 1: bad}, other)).any(axis=1).tolist() == [False, True]
    other.release(1)
    assert np.isfinite(await model({0: [1], 1: good}, other)).all()

    generate = llm.generation.make_generate(model, max_size=2, max_queue=8, prefill=64)
    replies = [read_all(generate(reply_to(llm, template, text, 8))) for text in ("Hi!", "Hi")]
    failure, text = await asyncio.gather(*replies, return_exceptions=True)
    assert isinstance(failure, FloatingPointError)
    assert text == Reference(tiny).greedy(user("Hi"), 8)[0]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "gpt2"}, "model_type: .*'llama'.*, not 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act: .* not 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_parameters.* not 'yarn'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config: not supported"),
        ({"hidden_size": None}, "hidden_size: Field required"),
        ({"num_key_value_heads": 3}, "must divide the heads"),
        ({"num_hidden_layers": 3}, "lacks 'model.layers.2"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \(48, 32\)"),
        ({"vocab_size": 100}, "the tokenizer has more words"),
    ],
)
async def test_a_config_that_it_cannot_run_is_named(llm, folder, changes, complaint):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(llm.loading.BadModel, match=complaint):
        await llm.loading.load_model(folder, af.float32)


async def test_templates_render_as_in_transformers_and_in_a_sandbox(llm, folder):
    async def encode(source):
        (folder / "chat_template.jinja").write_text(source)
        template, _ = await llm.loading.load_model(folder, af.float32)
        return template.encode(messages)

    messages = [*user("<é> {{ 1 }}"), {"role": "assistant", "content": "b"}, *user("c")]
    source = """{% for each in messages %}
        {%- generation %} {{ each | tojson }}{{ eos_token }}{% endgeneration -%}
        {% if loop.index == 2 %}{% break %}{% endif %}
    {% endfor %}{{ strftime_now("%%") }}{{ pad_token }}{{ tools }}"""
    assert await encode(source) == Reference(folder).prompt(messages)
    for source in ["{{ messages.__class__.__name__ }}", "{{ messages.pop() }}"]:
        with pytest.raises(llm.prompts.BadConversation, match="unsafe"):
            await encode(source)
    with pytest.raises(llm.loading.BadModel, match="its chat template is faulty"):
        await encode("{% if %}")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(llm.loading.BadModel, match="has no chat template"):
        await llm.loading.load_model(folder, af.float32)
