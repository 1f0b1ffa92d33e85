"""A refusal says whose type it got, and which entry it means."""

import numpy as np
import pytest

import aioflow as af

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: af.dist.all_reduce(x, out=x),
        lambda x: af.dist.recv(0, out=x),
        lambda x: af.exp(af.ones(2), out=x),
        lambda x: af.nansum(af.ones(2), out=x),
        lambda x: af.random.shuffle(x),
        lambda x: af.submit(print, writes=[x]),
        lambda x: af.submit(print, stream=x),
        lambda x: af.ones(2)[x],
        lambda x: af.ones(2, device=x),
        lambda x: af.save("unwritten", x),
    ],
)
def test_a_foreign_type_is_qualified(call):
    with pytest.raises((TypeError, IndexError), match=r"not torch\.Tensor"):
        call(torch.ones(2))


def test_our_own_type_is_qualified_where_torchs_is_wanted():
    from aioflow.torch import from_torch

    with pytest.raises(TypeError, match=r"not aioflow\.Tensor$"):
        from_torch(af.ones(2))


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (torch.ones(2, requires_grad=True), TypeError),
        ([[1], [2, 3]], ValueError),
        (object(), TypeError),
        (None, TypeError),
        (np.array(["text"]), TypeError),
    ],
)
def test_save_names_the_entry_that_it_refuses(tmp_path, value, error):
    with pytest.raises(error, match=r"^save: 'bad'") as caught:
        af.save(tmp_path / "file", {"good": af.ones(2), "bad": value})
    assert str(caught.value).count("'bad'") == 1


def test_save_shows_a_name_that_is_not_a_string(tmp_path):
    with pytest.raises(TypeError, match=r"not tuple: \('layer', 3\)"):
        af.save(tmp_path / "file", {("layer", 3): af.ones(2)})
