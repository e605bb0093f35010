import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TEXTS, tiny_language_model, tiny_tokenizer

import fewbits as fb
from fewbits.lm.activations import store, stream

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
    seen = tokens_seen(model)
    assert harvest(model, TEXTS[5::-1]).folder == first.folder
    assert not sum(seen)
    others = [
        harvest(model, layer=0),
        harvest(model, site="mlp"),
        harvest(model, TEXTS[1:7]),
        harvest(model, context=25),
    ]
    model.gpt_neox.layers[0].mlp.dense_h_to_4h.weight.data[0, 0] += 1
    assert len({found.folder for found in (first, *others, harvest(model))}) == 6


@pytest.mark.parametrize("damage", ["zeros", "cut short", "no checksum"])
def test_only_a_damaged_shard_is_computed_again(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(store, "SHARD_TOKENS", 500)
    model = tiny_language_model("neox")
    first = harvest(model, cache=tmp_path)
    expected, path = first[:], first.file.path
    with path.open("r+b") as file:
        file.seek(path.stat().st_size - 100)
        if damage == "zeros":
            file.write(bytes(8))
        elif damage == "cut short":
            file.truncate()
        else:
            next(first.folder.glob("0-*.xxh3")).unlink()
    seen = tokens_seen(model)
    np.testing.assert_array_equal(harvest(model, cache=tmp_path), expected)
    assert 0 < sum(seen) < 700 < len(expected) / 4


def tokens_seen(model):
    """The size of each batch from now on, but for the short rows that probe a model or fill a table."""
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].numel() * (x[0].shape[1] > 5)))
    return seen


def test_the_cache_survives_a_new_transformers(tmp_path, monkeypatch):
    model = tiny_language_model("neox")
    first, seen = harvest(model, cache=tmp_path), tokens_seen(model)
    monkeypatch.setattr("transformers.configuration_utils.__version__", "99.0.0")
    assert "99.0.0" in model.config.to_json_string()
    assert harvest(model, cache=tmp_path).folder == first.folder
    assert not sum(seen)


def test_one_pass_fills_several_layers_and_each_is_reused(tmp_path):
    model = tiny_language_model("llama")
    seen = tokens_seen(model)
    singles = [harvest(model, layer=layer, cache=tmp_path / "single") for layer in (2, 0)]
    two_passes = sum(seen)
    seen.clear()
    together = harvest(model, layer=[2, 0], cache=tmp_path / "together")
    assert 2 * sum(seen) == two_passes
    for joint, single in zip(together, singles, strict=True):
        np.testing.assert_array_equal(joint, single)
    seen.clear()
    harvest(model, layer=0, cache=tmp_path / "together")
    assert not sum(seen)
    every = harvest(model, layer="all", cache=tmp_path / "together")
    assert [activations.site.layer for activations in every] == [0, 1, 2]
    np.testing.assert_array_equal(every[1], harvest(model, layer=1, cache=tmp_path / "single"))


def test_a_transcoders_targets_are_the_mlp_of_its_inputs():
    model = tiny_language_model("llama")
    inputs = harvest(model, site="transcoder", layer=1)
    outputs = model.model.layers[1].mlp(torch.tensor(inputs.held_out[:])).detach()
    np.testing.assert_allclose(inputs.targets.held_out, outputs, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_cached_in_16_bits_exactly(dtype):
    model = tiny_language_model("llama").to(dtype)
    cached = harvest(model)
    assert cached.file.path.stat().st_size < 0.6 * cached[:].nbytes
    for tokens, values in store.run_windows(cached.model, [cached.site], cached.corpus):
        np.testing.assert_array_equal(cached[tokens], values[cached.site])


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_a_large_cache_is_in_16_bits_whatever_the_size_of_its_values(tmp_path, monkeypatch, scale):
    model = tiny_language_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data *= scale
    exact = harvest(model, site="mlp", cache=tmp_path / "a")[:]
    monkeypatch.setattr(store, "MOST_FLOAT32_VALUES", 1000)
    rounded = harvest(model, site="mlp", cache=tmp_path / "b")
    assert rounded.file.half
    assert (abs(rounded[:] - exact) <= 2**-11 * abs(exact) + 2**-38 * abs(exact).max(1, keepdims=True)).all()


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16])
def many_shards(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "SHARD_TOKENS", 16)
        return harvest(tiny_language_model("gpt2").to(request.param), TEXTS[6:15], layer=0)


@given(st.slices(500) | st.integers(-500, 499) | st.lists(st.integers(-500, 499), min_size=1))
def test_the_cache_indexes_like_an_array(many_shards, key):
    whole = many_shards[:]
    np.testing.assert_array_equal(many_shards[key], whole[key])
    np.testing.assert_array_equal(many_shards[key, 1:], whole[key, 1:])
    np.testing.assert_array_equal(many_shards.train[key], whole[: len(many_shards.train)][key])


def test_batches_open_no_files_however_many_the_shards(many_shards, monkeypatch):
    assert len(list(many_shards.folder.glob("*.xxh3"))) > 128
    expected = many_shards[:]
    monkeypatch.setattr("mmap.mmap", None)
    order = np.random.default_rng(0).permutation(len(expected))
    np.testing.assert_array_equal(many_shards[order], expected[order])


def test_streams_of_several_layers_share_one_pass(monkeypatch):
    monkeypatch.setattr(stream, "BUFFER_VALUES", 30_000)
    monkeypatch.setattr(stream, "LEAST_BUFFER_WINDOWS", 1)
    model = tiny_language_model("llama")
    stored = harvest(model, site="transcoder", layer=[0, 2])
    streams = stream.activation_streams(stored, TEXTS[:6], context=24, verbose=False)
    seen, n_rows = tokens_seen(model), len(streams[0])
    readers = [one.shuffled(0, 0) for one in streams]
    batches = [[read(start, min(start + 100, n_rows)) for read in readers] for start in range(0, n_rows, 100)]
    assert streams[0].buffer.n_fillings > 2 and n_rows < sum(seen) < 1.3 * n_rows
    for activations, pairs in zip(stored, zip(*batches)):
        inputs, targets = map(torch.cat, zip(*pairs))
        torch.testing.assert_close(targets, model.model.layers[activations.site.layer].mlp(inputs))
        np.testing.assert_allclose(inputs.sort(0).values, np.sort(activations.train[:], axis=0), atol=1e-4)


def test_a_token_budget_is_met_exactly():
    assert len(harvest(tiny_language_model("neox"), TEXTS, tokens=777)) == 777


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 3}, "0 to 2"),
        ({"layer": [0, 3]}, "0 to 2"),
        ({"layer": []}, "empty list"),
        ({"layer": "1,2"}, "whole number"),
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
