import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import planted

import fewbits as fb
from fewbits.sae.kinds import KINDS

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
import sae_lens
import sparsify

ROWS = planted(1000)[0] * 3 + 2
X = torch.tensor(ROWS[:200])


def assert_alike(ours, codes, rebuilt):
    found = ours.transform(X)
    assert found.nnz > len(X)
    np.testing.assert_allclose(found.toarray(), codes.detach(), atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(ours.inverse_transform(found), rebuilt.detach(), atol=1e-4, rtol=1e-4)


def assert_like_saelens(ours, folder):
    theirs = sae_lens.SAE.load_from_disk(folder)
    assert_alike(ours, theirs.encode(X), theirs(X))


def assert_like_sparsify(ours, folder):
    out = sparsify.SparseCoder.load_from_disk(folder)(X)
    assert_alike(ours, torch.zeros(len(X), 40).scatter(1, out.latent_indices, out.latent_acts), out.sae_out)


def shaken(module):
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        weight.data += 0.2 * (torch.rand_like(weight) if "threshold" in name else torch.randn_like(weight))
    return module


@pytest.mark.parametrize("kind", KINDS)
def test_ours_in_their_tools(kind, tmp_path, command):
    ours = fb.SparseAutoencoder(40, 3, kind, max_epochs=10, random_state=0).fit(ROWS)
    ours.save(tmp_path / "model")
    assert command("export", tmp_path / "model", "--to", "saelens", "--out", tmp_path / "a")[0] == 0
    assert_like_saelens(ours, tmp_path / "a")
    assert "exists" in command("export", tmp_path / "model", "--to", "saelens", "--out", tmp_path / "a")[2]
    if kind == "topk":
        fb.export(ours, tmp_path / "b", "sparsify")
        assert_like_sparsify(ours, tmp_path / "b")
    else:
        with pytest.raises(fb.InputError, match=kind):
            fb.export(ours, tmp_path / "b", "sparsify")


@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Standard", {}),
        ("TopK", {"k": 4}),
        ("TopK", {"k": 4, "rescale_acts_by_decoder_norm": False}),
        ("JumpReLU", {}),
        ("BatchTopK", {"k": 4}),
        ("MatryoshkaBatchTopK", {"k": 4, "matryoshka_widths": [10, 40]}),
    ],
)
def test_saelens_in_ours_and_back(name, options, subtract, tmp_path):
    config = getattr(sae_lens, f"{name}TrainingSAEConfig")(24, 40, apply_b_dec_to_input=subtract, **options)
    theirs = shaken(getattr(sae_lens, f"{name}TrainingSAE")(config))
    getattr(theirs, "topk_threshold", torch.zeros(())).fill_(0.5)
    theirs.save_inference_model(tmp_path / "a")
    assert_like_saelens(ours := fb.load(tmp_path / "a"), tmp_path / "a")
    ours.save(tmp_path / "model")
    fb.export(fb.load(tmp_path / "model"), tmp_path / "b", "saelens")
    assert_like_saelens(ours, tmp_path / "b")


def test_sparsify_in_ours(tmp_path):
    shaken(sparsify.SparseCoder(24, sparsify.SparseCoderConfig(num_latents=40, k=4))).save_to_disk(
        tmp_path / "layers.1"
    )
    assert_like_sparsify(ours := fb.load(tmp_path / "layers.1"), tmp_path / "layers.1")
    assert ours.trained_on_["layer"] == 1


def test_gemma_scope_in_ours(tmp_path):
    torch.manual_seed(0)
    own = {
        "W_enc": torch.randn(24, 40),
        "W_dec": torch.randn(40, 24),
        "b_enc": torch.randn(40),
        "b_dec": torch.randn(24),
    }
    np.savez(tmp_path / "params.npz", threshold=(threshold := torch.rand(40) * 9), **own)
    codes = (scores := X @ own["W_enc"] + own["b_enc"]) * (scores > threshold)
    assert_alike(fb.load(tmp_path / "params.npz"), codes, codes @ own["W_dec"] + own["b_dec"])


@pytest.mark.parametrize("change", [{"architecture": "gated"}, {"normalize_activations": "layer_norm"}, {"r_mag": 1}])
def test_what_cannot_be_represented_is_refused_by_name(change, tmp_path):
    sae_lens.StandardSAE(sae_lens.StandardSAEConfig(24, 40)).save_model(tmp_path)
    config, weights = tmp_path / "cfg.json", tmp_path / "sae_weights.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    if "r_mag" in change:
        save_file(load_file(weights) | {"r_mag": torch.ones(40)}, weights)
    with pytest.raises(fb.InputError, match=next(iter(change))):
        fb.load(tmp_path)
