import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TEXTS, tiny_language_model, tiny_tokenizer

import fewbits as fb
from fewbits.lm.activations.corpus import Corpus, shuffled_stretches
from fewbits.lm.models.huggingface import HuggingFaceModel

MLP_ACTIVATION = {
    "gpt2": "transformer.h.{}.mlp.c_proj",
    "neox": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
    "llama": "model.layers.{}.mlp.down_proj",
    "opt": "model.decoder.layers.{}.fc2",
}


def harvest(model, texts=TEXTS[:6], **options):
    return fb.harvest(model, texts, **{"tokenizer": tiny_tokenizer(), "context": 24, "verbose": False} | options)


def one_window_at_a_time(activations, read):
    corpus = activations.corpus
    with torch.no_grad():
        windows = (torch.tensor([[0, *corpus.ids[a:b]]]) for a, b in pairwise(corpus.starts))
        return torch.cat([read(ids).reshape(ids.numel(), -1)[1:] for ids in windows]).numpy()


@pytest.mark.parametrize("family", MLP_ACTIVATION)
def test_values_are_those_of_an_unpadded_whole_pass(family):
    model = tiny_language_model(family)
    middle = harvest(model)
    expected = one_window_at_a_time(middle, lambda ids: model(ids, output_hidden_states=True).hidden_states[2])
    np.testing.assert_allclose(middle, expected, atol=1e-5)

    hidden, seen = harvest(model, site="mlp", layer=2), []
    model.get_submodule(MLP_ACTIVATION[family].format(2)).register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    assert hidden.shape == (len(middle), 48)
    np.testing.assert_allclose(hidden, one_window_at_a_time(hidden, lambda ids: model(ids) and seen[-1]), atol=1e-5)


def test_the_last_layer_is_before_the_final_norm():
    model = tiny_language_model("neox")
    last = harvest(model, layer=2)
    normed = one_window_at_a_time(last, lambda ids: model(ids, output_hidden_states=True).hidden_states[-1])
    assert not np.allclose(last, normed, atol=0.1)
    np.testing.assert_allclose(model.gpt_neox.final_layer_norm(torch.tensor(last[:])).detach(), normed, atol=1e-4)


def test_later_blocks_do_not_run_and_the_model_is_left_alone():
    model = tiny_language_model("gpt2")
    expected = harvest(model)[:]
    model.transformer.h[2].register_forward_pre_hook(lambda *_: pytest.fail("ran past the site"))
    model.train().bfloat16()
    found = harvest(model)[:]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=0.01)
    assert all(module.training and not module._forward_hooks for module in model.modules())


def test_shards_are_reused_only_for_the_same_model_site_and_text():
    model = tiny_language_model("neox")
    first = harvest(model)
    expected, written = first[:], first.paths[1].stat().st_mtime_ns
    first.paths[0].write_bytes(first.paths[0].read_bytes()[:200])
    again = harvest(model, TEXTS[5::-1])
    assert again.paths[1].stat().st_mtime_ns == written
    np.testing.assert_array_equal(again, expected)
    others = [
        harvest(model, layer=0),
        harvest(model, site="mlp"),
        harvest(model, TEXTS[1:7]),
        harvest(model, context=25),
    ]
    model.gpt_neox.layers[0].mlp.dense_h_to_4h.weight.data[0, 0] += 1
    assert len({found.folder for found in (first, *others, harvest(model))}) == 6


@pytest.fixture(scope="module")
def view():
    return HuggingFaceModel(tiny_language_model("neox"), tiny_tokenizer())


def test_copies_of_a_text_never_straddle_the_split(view):
    corpus = Corpus.tokenise(view, shuffled_stretches([f"text {i} " * 9 for i in range(50)] * 3, 32, None, "utf-8"), 32)
    cut = corpus.ends[corpus.n_train - 1]
    assert set(corpus.text[:cut].split()) & set(corpus.text[cut:].split()) == {"text"}
    assert corpus.n_train / len(corpus.ids) == pytest.approx(0.9, abs=0.03)


@given(st.text(st.sampled_from("ab \n한글🙂é<|end>"), min_size=1, max_size=200), st.integers(0, 500))
def test_pieces_are_whole_characters_of_the_text(view, text, place):
    corpus = Corpus.tokenise(view, [text + "<|end|>"], 8)
    assert view.start_token not in corpus.ids
    assert "".join(corpus.whole_characters(0, len(corpus.ids))[0]) == text + "<|end|>"
    token = place % len(corpus.ids)
    (piece,), (first, last) = corpus.whole_characters(token, token + 1)
    assert piece == tiny_tokenizer().decode(corpus.ids[first:last])


def test_a_token_budget_is_met_exactly():
    assert len(harvest(tiny_language_model("neox"), TEXTS, tokens=777)) == 777


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 3}, "0 to 2"),
        ({"layer": -1}, "at least 0"),
        ({"context": 129}, "at most 128"),
        ({"texts": [" \n"]}, "empty"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(fb.InputError, match=message):
        harvest(tiny_language_model("neox"), **options)


def test_nan_from_the_model():
    model = tiny_language_model("neox")
    model.gpt_neox.layers[1].mlp.dense_4h_to_h.bias.data[0] = np.nan
    with pytest.raises(fb.InputError, match="NaN"):
        harvest(model)


def test_a_full_disk_is_found_before_the_work(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(fb.InputError, match="are free"):
        harvest(tiny_language_model("neox"), cache=tmp_path)
    assert not list(tmp_path.rglob("*.npy"))
