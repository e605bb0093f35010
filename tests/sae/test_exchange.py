import json
import os
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import planted, random_transcoders

import fewbits as fb
from fewbits.sae.formats.hooks import at_hook, between_hooks, hooks_of
from fewbits.sae.formats.names import same_model
from fewbits.sae.kinds import KINDS

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
import sae_lens
import sparsify
from sae_lens.loading import pretrained_sae_loaders as loaders

ROWS = planted(1000)[0] * 3 + 2
X = torch.tensor(ROWS[:200] * 1.01)  # a training row may lie exactly on a calibrated threshold


def assert_alike(ours, codes, rebuilt):
    our_codes, our_rebuilt = ours.reconstruct(X.numpy())
    assert our_codes.nnz > len(X)
    np.testing.assert_allclose(our_codes.toarray(), codes.detach(), atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(our_rebuilt, rebuilt.detach(), atol=2e-4, rtol=1e-4)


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


@pytest.mark.parametrize("change", [{"architecture": "gated"}, {"normalize_activations": "layer_norm"}, {"r_mag": 1}])
def test_what_cannot_be_represented_is_refused_by_name(change, tmp_path):
    sae_lens.StandardSAE(sae_lens.StandardSAEConfig(24, 40)).save_model(tmp_path)
    config, weights = tmp_path / "cfg.json", tmp_path / "sae_weights.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    if "r_mag" in change:
        save_file(load_file(weights) | {"r_mag": torch.ones(40)}, weights)
    with pytest.raises(fb.InputError, match=next(iter(change))):
        fb.load(tmp_path)


def place(dictionary):
    return {key: dictionary.trained_on_[key] for key in ("layer", "site", "hook") if key in dictionary.trained_on_}


def random_arrays(**shapes):
    torch.manual_seed(0)
    return {name: torch.rand(shape) if "thresh" in name else torch.randn(shape) / 3 for name, shape in shapes.items()}


def gemma_arrays(w="W", **more):
    return random_arrays(**{f"{w}_enc": (24, 40), f"{w}_dec": (40, 24)}, b_enc=40, b_dec=24, threshold=(40,), **more)


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Makes the folder of a release as the Hub's cache has it, and gives SAELens's own loader of it."""

    def folder_of(repo, folder):
        root = tmp_path / f"models--{repo.replace('/', '--')}" / "snapshots" / "abc"
        (root / folder).mkdir(parents=True)

        def local(repo_id, filename, subfolder="", **_):
            if not (root / subfolder / filename).exists():
                raise loaders.EntryNotFoundError(filename)
            return root / subfolder / filename

        def shapes(_, filename):
            return {name: list(array.shape) for name, array in load_file(root / filename).items()}

        def theirs(loader, **overrides):
            config, weights, _ = loader(repo, folder, "cpu", False, overrides)
            sae = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config | {"d_in": 24, "d_sae": 40}))
            sae.load_state_dict(weights)
            return sae

        monkeypatch.setattr(loaders, "hf_hub_download", local)
        monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", shapes)
        return root / folder, theirs

    return folder_of


def assert_like_loaded(ours, theirs):
    assert_alike(ours, theirs.encode(X), theirs(X))
    metadata = theirs.cfg.metadata
    assert hooks_of(ours.trained_on_) == (metadata.hook_name, metadata.hook_name_out)
    assert same_model(ours.trained_on_["model"], metadata.model_name)


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("2b-pt-res", {"site": "residual"}),
        ("9b-it-res", {"site": "residual"}),
        ("2b-pt-mlp", {"site": "mlp_out"}),
        ("2b-pt-att", {"hook": "blocks.3.attn.hook_z"}),
        ("2b-pt-transcoders", {"site": "transcoder"}),
    ],
)
def test_gemma_scope_through_the_hubs_links(release, expected, download, tmp_path):
    folder, theirs = download(f"google/gemma-scope-{release}", "layer_3/width_16k/average_l0_71")
    with (tmp_path / "blob").open("wb") as file:
        np.savez(file, **gemma_arrays())
    (folder / "params.npz").symlink_to(tmp_path / "blob")
    if "transcoders" in release:
        loaded = theirs(loaders.gemma_2_transcoder_huggingface_loader, d_out=24)
    else:
        loaded = theirs(loaders.gemma_2_sae_huggingface_loader, reshape_activations="none")
    for path in folder, folder / "params.npz":
        assert_like_loaded(ours := fb.load(path), loaded)
        assert place(ours) == {"layer": 3} | expected


def test_gemma_scope_in_a_plain_folder_has_no_site(tmp_path):
    (folder := tmp_path / "layer_3" / "width_16k").mkdir(parents=True)
    np.savez(folder / "params.npz", **gemma_arrays())
    assert place(fb.load(folder)) == {"layer": 3}
    assert isinstance(fb.load(folder, "transcoder"), fb.Transcoder)
    assert place(fb.load(folder, "mlp_out")) == {"layer": 3, "site": "mlp_out"}


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("resid_post_all/layer_3_width_16k_l0_big", "residual"),
        ("mlp_out/layer_3_width_16k_l0_big", "mlp_out"),
        ("attn_out/layer_3_width_16k_l0_big", None),
        ("transcoder/layer_3_width_16k_l0_big", "transcoder"),
        ("transcoder_all/layer_3_width_16k_l0_big_affine", "transcoder"),
    ],
)
def test_gemma_scope_2(name, site, has_config, download, tmp_path):
    repo = "google/gemma-scope-2-270m-pt"
    folder, theirs = download(repo, name)
    skip = {"affine_skip_connection": (24, 24)} if "affine" in name else {}
    save_file(gemma_arrays("w", **skip), folder / "params.safetensors")
    if has_config:
        config = loaders._infer_gemma_3_raw_cfg_dict(repo, name)
        config.setdefault("hf_hook_point_out", config["hf_hook_point_in"])
        (folder / "config.json").write_text(json.dumps(config))
    loaded = theirs(loaders.gemma_3_sae_huggingface_loader)
    if has_config:  # then the path does not matter
        folder = folder.rename(tmp_path / "plain")
    assert_like_loaded(ours := fb.load(folder / "params.safetensors"), loaded)
    assert ours.trained_on_.get("site") == site


LINEAR = {"encoder.weight": (40, 24), "encoder.bias": 40, "decoder.weight": (24, 40)}
MATRICES = {"W_enc": (24, 40), "b_enc": 40, "W_dec": (40, 24), "b_dec": 24}
DICTIONARY_LEARNING = {
    "AutoEncoder": LINEAR | {"bias": 24},
    "AutoEncoderTopK": LINEAR | {"b_dec": 24, "threshold": ()},
    "BatchTopKSAE": LINEAR | {"b_dec": 24, "threshold": ()},
    "MatryoshkaBatchTopKSAE": MATRICES | {"threshold": (), "group_sizes": 2},
    "JumpReluAutoEncoder": MATRICES | {"threshold": (40,)},
}


def write_dictionary_learning(folder, dict_class="AutoEncoder", **changes):
    torch.save(random_arrays(**DICTIONARY_LEARNING.get(dict_class, LINEAR)), folder / "ae.pt")
    trainer = {"dict_class": dict_class, "activation_dim": 24, "dict_size": 40, "k": 4, "layer": 3}
    trainer |= {"lm_name": "EleutherAI/pythia-70m-deduped", "submodule_name": "resid_post_layer_3"} | changes
    (folder / "config.json").write_text(json.dumps({"trainer": trainer, "buffer": {"ctx_len": 128, "io": "out"}}))


@pytest.mark.parametrize("dict_class", DICTIONARY_LEARNING)
def test_dictionary_learning(dict_class, download):
    folder, theirs = download("canrager/lm_sae", "sweep/trainer_0")
    write_dictionary_learning(folder, dict_class)
    assert_like_loaded(fb.load(folder), theirs(loaders.dictionary_learning_sae_huggingface_loader_1))


def test_dictionary_learning_sites_and_refusals(tmp_path):
    write_dictionary_learning(tmp_path, submodule_name="mlp_out_layer_3")
    assert place(fb.load(tmp_path / "ae.pt")) == {"layer": 3, "site": "mlp_out"}
    write_dictionary_learning(tmp_path, submodule_name="mlp_out_layer_3", lm_name="google/gemma-2-2b")
    assert "site" not in place(fb.load(tmp_path))  # the module's output is normed afterwards
    write_dictionary_learning(tmp_path, submodule_name=None)
    assert place(fb.load(tmp_path)) == {"layer": 3}
    torch.save({"bias": SimpleNamespace()}, tmp_path / "ae.pt")
    with pytest.raises(fb.InputError, match="Python objects"):
        fb.load(tmp_path)
    write_dictionary_learning(tmp_path, "GatedAutoEncoder")
    with pytest.raises(fb.InputError, match="GatedAutoEncoder"):
        fb.load(tmp_path)


@pytest.mark.parametrize(
    ("config", "centred"),
    [
        ({"model_name": "gpt2-small"}, True),
        ({"model_name": "gpt2-small", "model_from_pretrained_kwargs": {"center_writing_weights": False}}, False),
        ({"model_name": "pythia-70m", "model_from_pretrained_kwargs": {"center_writing_weights": True}}, True),
        ({"model_name": "gemma-2b", "model_from_pretrained_kwargs": {"center_writing_weights": True}}, False),
        ({"model_name": "pythia-70m"}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_centred_stream_is_folded_in(config, centred, tmp_path):
    config = config | {"hook_point": "blocks.8.hook_resid_pre", "d_in": 24, "d_sae": 40, "dtype": "torch.float32"}
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    save_file(random_arrays(**MATRICES), tmp_path / "sae_weights.safetensors")
    theirs, seen = sae_lens.SAE.load_from_disk(tmp_path), X - centred * X.mean(1, keepdim=True)
    assert_alike(ours := fb.load(tmp_path), theirs.encode(seen), theirs(seen))
    assert place(ours) == {"layer": 7, "site": "residual"}
    assert ours.trained_on_.get("centred", False) == centred


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("blocks.2.hook_out", "residual"),
        ("blocks.3.hook_in", "residual"),
        ("blocks.2.hook_attn_out", "attention"),
        ("blocks.2.attn.hook_out", "attention"),
        ("blocks.2.hook_mlp_out", "mlp_out"),
        ("model.layers.2.mlp", "mlp_out"),
        ("blocks.2.hook_resid_mid", None),
        ("blocks.2.attn.hook_z", None),
    ],
)
def test_saelens_hooks(hook, site, tmp_path):
    config = sae_lens.StandardSAEConfig(24, 40, metadata=sae_lens.saes.sae.SAEMetadata(hook_name=hook))
    sae_lens.StandardSAE(config).save_model(tmp_path)
    assert place(fb.load(tmp_path)) == {"layer": 2} | ({"site": site} if site else {"hook": hook})


@given(st.integers(0, 99), st.sampled_from(["residual", "mlp", "attention", "mlp_out", "transcoder"]), st.text())
def test_every_site_survives_its_hook(layer, site, model):
    reads, writes = hooks_of(origin := {"layer": layer, "site": site})
    assert (between_hooks(reads, writes, model) if writes else at_hook(reads, model)) == origin


def test_names_agree_with_transformer_lens():
    from transformer_lens.supported_models import MODEL_ALIASES

    common = re.compile(r"(distil)?gpt2|EleutherAI/pythia|google/gemma|meta-llama/.*-3|Qwen/Qwen[23]")
    for name in filter(common.match, MODEL_ALIASES):
        assert all(same_model(name, alias) for alias in MODEL_ALIASES[name] if "-v0" not in alias), name
        assert sum(same_model(name, other) for other in MODEL_ALIASES) == 1, name
    assert same_model("/cache/models--openai-community--gpt2/snapshots/abc", "gpt2-small")


def test_an_export_fills_saelens_store_of_activations(run, tiny_model, tmp_path):
    from datasets import Dataset

    fb.export(run, tmp_path, "saelens")
    sae = sae_lens.SAE.load_from_disk(tmp_path)
    texts = Dataset.from_dict({"tokens": [list(range(32))] * 8})
    store = sae_lens.ActivationsStore.from_sae(SimpleNamespace(tokenizer=None), sae, texts, streaming=False)
    assert (store.context_size, store.hook_name) == (32, f"blocks.{run.settings['layer']}.hook_resid_post")
    assert sae.cfg.metadata.model_name == tiny_model.name


def transcoders(kind, skip=True, n_layers=3, model="EleutherAI/pythia-70m"):
    layers = random_transcoders(kind, skip, 24, n_layers)
    for layer, transcoder in enumerate(layers):
        transcoder.trained_on_ |= {"layer": layer, "site": "transcoder", "model": model}
    return layers


def assert_same_layers(first, second):
    assert [place(dictionary) for dictionary in first] == [place(dictionary) for dictionary in second]
    for one, other in zip(first, second):
        np.testing.assert_allclose(one.predict(ROWS), other.predict(ROWS), atol=1e-3)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", ["topk", "relu", "batchtopk"])
def test_transcoders_in_saelens_and_back(kind, skip, tmp_path):
    fb.export(ours := transcoders(kind, skip), tmp_path, "saelens")
    assert_like_saelens(ours[1], tmp_path / "blocks.1.mlp.hook_in")
    assert_same_layers(fb.load(tmp_path), ours)


@pytest.mark.parametrize("skip", [True, False])
def test_transcoders_in_sparsify_and_back(skip, tmp_path):
    ours = transcoders("topk", skip, n_layers=11)
    fb.export(ours[::-1], tmp_path / "ours", "sparsify")
    assert_like_sparsify(ours[1], tmp_path / "ours" / "layers.1.mlp")
    for name, theirs in sparsify.SparseCoder.load_many(tmp_path / "ours", local=True).items():
        theirs.save_to_disk(tmp_path / "theirs" / name)
    assert_same_layers(fb.load(tmp_path / "theirs"), ours)
    with pytest.raises(fb.InputError, match="norm"):
        fb.export(transcoders("topk", model="google/gemma-2-2b"), tmp_path / "gemma", "sparsify")


@pytest.mark.parametrize("kind", ["relu", "jumprelu"])
def test_transcoders_in_circuit_tracers_layout(kind, tmp_path, command):
    fb.export(ours := transcoders(kind), tmp_path / "saelens", "saelens")
    out = tmp_path / "out"
    assert command("export", tmp_path / "saelens", "--to", "circuit-tracer", "--out", out)[0] == 0
    arrays = load_file(out / "layer_2.safetensors")
    scores = X @ arrays["W_enc"].T + arrays["b_enc"]
    codes = scores * (scores > arrays.get("activation_function.threshold", 0))
    assert_alike(ours[2], codes, codes @ arrays["W_dec"] + arrays["b_dec"] + X @ arrays["W_skip"].T)
    assert_same_layers(fb.load(out), ours)

    config = yaml.safe_load((out / "config.yaml").read_text())
    (out / "config.yaml").write_text(yaml.safe_dump(config | {"feature_input_hook": "hook_resid_mid"}))
    assert "site" not in place(fb.load(out)[0])
    if kind == "relu":
        (out / "config.yaml").write_text(yaml.safe_dump(config | {"activation": "topk", "k": 2}))
        assert np.diff(fb.load(out)[0].transform(X).indptr).max() == 2


def test_what_circuit_tracer_would_misread_is_refused(tmp_path):
    for layers, cause in (transcoders("topk"), "batchtopk"), (transcoders("relu")[1:], "every layer"):
        with pytest.raises(fb.InputError, match=cause):
            fb.export(layers, tmp_path / "out", "circuit-tracer")
    assert not (tmp_path / "out").exists()
    fb.export(transcoders("relu"), tmp_path / "out", "circuit-tracer")
    with pytest.raises(fb.InputError, match="layer_2"):
        fb.export(transcoders("relu", n_layers=2), tmp_path / "out", "circuit-tracer", overwrite=True)


def test_a_folder_with_two_for_one_layer_is_refused(tmp_path):
    for width in "16k", "65k":
        (folder := tmp_path / "layer_3" / f"width_{width}").mkdir(parents=True)
        np.savez(folder / "params.npz", **gemma_arrays())
    with pytest.raises(fb.InputError, match="several dictionaries for layer 3"):
        fb.load(tmp_path)


def test_an_export_inside_its_run_can_be_repeated(run, tmp_path, command):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    for _ in range(2):
        assert command("export", folder, "--to", "saelens", "--out", folder / "exported", "--overwrite")[0] == 0
    np.testing.assert_allclose(fb.load(folder / "exported").components_, run.dictionary.components_, atol=1e-5)
