"""Sweeps of layers, transcoders, and dictionaries that do not suit the model."""

import shutil
from copy import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import TEXTS, tiny_language_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

import fewbits as fb

QUICK = {"context": 32, "verbose": False}
SMALL = QUICK | {"n_components": 32, "k": 4, "max_epochs": 2}


def test_the_loss_with_every_mlp_replaced_matches_plain_hooks(layers, tiny_model):
    network, corpus = AutoModelForCausalLM.from_pretrained(tiny_model), fb.harvest(tiny_model, TEXTS, **QUICK).corpus
    for block, run in zip(network.gpt_neox.layers, layers.runs, strict=True):
        replace = run.dictionary.to_torch()
        block.mlp.register_forward_hook(lambda _, x, y, f=replace: torch.cat([y[:, :1], f(x[0][:, 1:])], 1))
        assert run.metrics["fvu"] < run.metrics["baselines"]["skip"]["fvu"]
    losses = []
    for first, last in pairwise(corpus.starts[corpus.starts >= corpus.n_train]):
        ids = torch.tensor([0, *corpus.ids[first:last]])
        losses += torch.nn.functional.cross_entropy(
            network(ids[None]).logits[0, 1:-1], ids[2:], reduction="none"
        ).tolist()
    metrics = fb.load(layers.folder).metrics
    assert metrics["cross_entropy"] + metrics["delta_cross_entropy"] == pytest.approx(np.mean(losses), abs=1e-3)
    assert metrics["loss_recovered"] > metrics["baselines"]["skip"]["loss_recovered"]


def test_a_transcoders_feature_is_removed_from_the_mlps_output(layers, tiny_model):
    run, network, prompt = layers.runs[0], AutoModelForCausalLM.from_pretrained(tiny_model), "The value of the"
    features, module = list(run.active(prompt)[-1].features)[:2], run.dictionary.to_torch()
    amounts = torch.tensor([-1 * run.page(features[0])["peak"], 2 * run.page(features[1])["peak"]])

    def hook(_, inputs, output):
        change = (amounts - module.encode(inputs[0])[..., features]) @ torch.tensor(
            run.dictionary.components_[features]
        )
        return torch.cat([output[:, :1], (output + change)[:, 1:]], 1)

    network.gpt_neox.layers[0].mlp.register_forward_hook(hook)
    ids = [0, *tiny_tokenizer().encode(prompt)]
    for _ in range(6):
        ids.append(1 + int(network(torch.tensor([ids])).logits[0, -1, 1 : len(tiny_tokenizer())].argmax()))
    result = run.steer(prompt, features, [-1, 2], remove=True, length=6, temperature=0)
    assert result.steered == tiny_tokenizer().decode(ids[-6:])
    assert min(result.likelier.values()) > 1 > max(result.less_likely.values())


@pytest.mark.parametrize("stream", [False, True])
def test_a_list_of_layers_gives_the_runs_of_single_layers(stream, tiny_model, tmp_path):
    options = SMALL | {"site": "attention", "stream": stream}
    sweep = fb.features(tiny_model, TEXTS, tmp_path / "both", layer=[2, 0], **options)
    assert [run.settings["layer"] for run in sweep.runs] == [0, 2]
    alone = fb.features(tiny_model, TEXTS, tmp_path / "one", layer=2, **options)
    np.testing.assert_allclose(sweep.runs[1].dictionary.components_, alone.dictionary.components_, atol=1e-5)


def test_a_sweep_of_layers_can_be_given(layers, tiny_model, tmp_path):
    again = fb.features(tiny_model, TEXTS, tmp_path, dictionary=layers.folder, layer=[0, 2], pages=[1], **QUICK)
    assert [run.metrics["fvu"] for run in again.runs] == pytest.approx([layers.runs[n].metrics["fvu"] for n in (0, 2)])


def test_a_second_list_adds_to_a_sweep(tiny_model, tmp_path):
    options = SMALL | {"tokens": 3000}
    fb.features(tiny_model, TEXTS, tmp_path, **options | {"n_components": [16, 32]})
    fb.features(tiny_model, TEXTS, tmp_path, **options | {"n_components": [48, 64]})
    sweep = fb.load(tmp_path)
    assert [row["name"] for row in sweep.table] == ["m16", "m32", "m48", "m64"] and "m16" in sweep.report.read_text()
    shutil.rmtree(tmp_path / "m32")
    again = fb.features(tiny_model, TEXTS, tmp_path, **options | {"n_components": [48, 64]})
    assert len(again.runs) == 3 and "m32" not in (tmp_path / "sweep.json").read_text()
    with pytest.raises(fb.InputError, match="one of its runs"):
        sweep.explain("a word")
    with pytest.raises(fb.InputError, match="another model"):
        fb.features(tiny_language_model("gpt2"), TEXTS, tmp_path, tokenizer=tiny_tokenizer(), **options | {"k": [2, 3]})


def test_a_thousands_mark_does_not_make_a_sweep(tiny_model, tmp_path, command):
    assert "thousands mark" in command("features", tiny_model, "a.txt", "--components", "65,536", "--out", tmp_path)[2]


def test_a_dictionary_for_another_model_or_site_stops_the_run(run, tiny_model, tmp_path):
    other, out = {"model": tiny_language_model("llama"), "tokenizer": tiny_tokenizer()}, tmp_path / "out"
    with pytest.raises(fb.InputError, match=r"made for .* is not that model"):
        fb.features(texts=TEXTS, out=out, dictionary=run, **other, **QUICK)
    with pytest.raises(fb.InputError, match=r"FVU .*another model"):
        fb.features(texts=TEXTS, out=out, dictionary=run, other_model=True, **other, **QUICK)
    shifted = copy(run.dictionary)
    shifted.decoder_bias_ = shifted.decoder_bias_ + 10
    with pytest.raises(fb.InputError, match=r"FVU .*made for the residual stream after block 1"):
        fb.features(tiny_model, TEXTS, out, dictionary=shifted, site="mlp_out", layer=0, **QUICK)
    names = "encoder_", "encoder_bias_", "components_", "decoder_bias_"
    arrays = dict(zip(("W_enc", "b_enc", "W_dec", "b_dec"), (getattr(run.dictionary, name) for name in names)))
    np.savez(tmp_path / "params.npz", **arrays | {"W_enc": arrays["W_enc"].T, "threshold": np.ones(200)})
    with pytest.raises(fb.InputError, match="Give --site"):
        fb.features(tiny_model, TEXTS, out, dictionary=tmp_path / "params.npz", layer=1, **QUICK)
    assert not out.exists()


def test_a_centred_dictionary_is_measured_on_the_centred_stream(tmp_path):
    network = tiny_language_model("gpt2")
    network.transformer.wpe.weight.data += torch.randn(128, 1)  # large row means, which no block reads
    options = QUICK | {"tokenizer": tiny_tokenizer()}
    rows = fb.harvest(network, TEXTS, **options)
    train, held_out = (part[:] - part[:].mean(1, keepdims=True) for part in (rows.train, rows.held_out))
    sae = fb.SparseAutoencoder(64, 8, max_epochs=4, random_state=0).fit(train)
    expected = sae.metrics(held_out)["fvu"]
    sae.encoder_ -= sae.encoder_.mean(1, keepdims=True)
    sae.trained_on_ |= {"centred": True, "layer": 1, "site": "residual"}
    run = fb.features(network, TEXTS, tmp_path, dictionary=sae, **options)
    assert run.metrics["fvu"] == pytest.approx(expected, rel=0.01)


def test_removing_a_silent_feature_says_so(run, command):
    active = {feature for token in run.active("a") for feature in token.features}
    arguments = "--feature", min(set(range(200)) - active), "--prompt", "a", "--remove", "--length", 1
    assert "nothing to remove" in command("steer", run.folder, *arguments)[1]


def test_mamba_is_steered(tmp_path):
    network = tiny_language_model("mamba")
    run = fb.features(network, TEXTS, tmp_path, tokenizer=tiny_tokenizer(), **SMALL | {"tokens": 2000})
    ids = torch.tensor([[0, *tiny_tokenizer().encode("The value")]])
    banned = [0, *range(len(tiny_tokenizer()), 512)]
    expected = network.generate(ids, max_new_tokens=5, do_sample=False, suppress_tokens=banned)[0, -5:]
    assert run.steer("The value", 0, length=5, temperature=0).plain == tiny_tokenizer().decode(expected)
