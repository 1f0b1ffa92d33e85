"""From logits to the text of a reply."""

import random

import numpy as np
import pytest

from tests.chat.models import byte_tokenizer, tokenizers, user

SHARES = np.array([0.1, 0.5, 0.15, 0.25], np.float32)


def choices(llm, count, **options):
    sampler = llm.sampling.Sampler(llm.protocol.ChatRequest(messages=user(""), seed=-1, **options))
    return [sampler.choose(np.log(SHARES)) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"top_p": 0.7}, SHARES * [0, 1, 0, 1]),
        ({"top_p": 0.8}, SHARES * [0, 1, 1, 1]),
        ({"top_p": 0}, SHARES * [0, 1, 0, 0]),
        ({"temperature": 1e-300}, SHARES * [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(llm, options, weights):
    counts = np.bincount(choices(llm, 2000, **options), minlength=4)
    assert counts / 2000 == pytest.approx(weights / weights.sum(), abs=0.03)
    assert not counts[weights == 0].any()


def test_penalties_count_against_the_tokens_so_far(llm):
    assert choices(llm, 5, temperature=0, presence_penalty=1) == [1, 3, 1, 1, 1]
    assert choices(llm, 5, temperature=0, frequency_penalty=1) == [1, 3, 1, 2, 0]


def sentencepiece_tokenizer():
    """Like Llama 2's: it falls back on bytes, and drops the space that begins a text."""
    words = ["▁", "a", "▁a", *[f"<0x{byte:02X}>" for byte in range(256)]]
    vocabulary = {word: index for index, word in enumerate(words)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", left=1)]
    )
    return tokenizer


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_each_piece_has_whole_characters(llm, make):
    tokenizer, text = make(), "a crêpe  a 寿司🥐 a"
    detokenizer = llm.text.Detokenizer(tokenizer)
    pieces = [detokenizer.add([token], last=False) for token in tokenizer.encode(text).ids]
    assert "".join(pieces) == text and {"ê", "寿", "司", "🥐"} <= set(pieces)
    assert detokenizer.add(tokenizer.encode("寿").ids[-3:-2], last=True) == "\ufffd"


def test_text_ends_before_a_stop_string_however_it_is_cut(llm):
    dice = random.Random(0)

    def word(least, most):
        return "".join(dice.choices("abc", k=dice.randint(least, most)))

    for _ in range(500):
        stop, pieces = word(1, 4), [word(0, 3) for _ in range(8)]
        stops, given = llm.text.StopStrings(["x", stop]), ""
        for count, piece in enumerate(pieces, 1):
            given += stops.add(piece, last=count == len(pieces))
            if stops.found:
                break
            assert len("".join(pieces[:count])) - len(given) < len(stop)
        before, found, _ = "".join(pieces).partition(stop)
        assert (given, stops.found) == (before, bool(found))
