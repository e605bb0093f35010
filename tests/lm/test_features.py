import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TEXTS, tiny_language_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

import fewbits as fb
from fewbits.reports.features import read_feature

OPTIONS = {"n_components": 200, "k": 6, "context": 32, "verbose": False}


@pytest.fixture(scope="module")
def activations(tiny_model):
    return fb.harvest(tiny_model, TEXTS, context=32)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_metrics_match_a_plain_computation(run, activations, tiny_model):
    model, sae, corpus = AutoModelForCausalLM.from_pretrained(tiny_model), run.dictionary.to_torch(), activations.corpus
    mean = torch.tensor(activations.train[:].mean(0))

    @torch.no_grad()
    def loss(replace):
        losses = []
        with model.gpt_neox.layers[1].register_forward_hook(
            lambda m, i, x: torch.cat([x[:, :1], replace(x[:, 1:])], 1)
        ):
            for a, b in pairwise(corpus.starts[corpus.starts >= corpus.n_train]):
                ids = torch.tensor([0, *corpus.ids[a:b]])
                losses += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 1:-1], ids[2:], reduction="none")
        return np.mean(losses)

    clean, spliced, ablated = loss(lambda x: x), loss(sae), loss(mean.expand_as)
    assert run.metrics["delta_cross_entropy"] == pytest.approx(spliced - clean, abs=1e-3)
    assert run.metrics["loss_recovered"] == pytest.approx((ablated - spliced) / (ablated - clean), abs=1e-3)
    x = torch.tensor(activations.held_out[:])
    with torch.no_grad():
        assert run.metrics["fvu"] == pytest.approx(
            float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()), rel=1e-3
        )
        assert run.metrics["dead_fraction"] == pytest.approx(float((sae.encode(x).sum(0) == 0).float().mean()))
    for baseline in run.metrics["baselines"].values():
        assert baseline["l0"] == pytest.approx(6)
        assert baseline["fvu"] > run.metrics["fvu"]
        assert baseline["loss_recovered"] < run.metrics["loss_recovered"]


def test_pages_match_the_codes(run, activations):
    codes = run.dictionary.transform(activations).toarray()
    cosines = run.dictionary.components_ @ run.dictionary.components_.T
    for feature in range(0, 200, 7):
        by_window = np.sort(np.maximum.reduceat(codes[:, feature], activations.corpus.starts[:-1]))[::-1]
        examples, page = run.examples(feature), read_feature(run.folder, feature)
        assert [e.activation for e in examples] == pytest.approx(by_window[by_window > 0][:16], rel=1e-3)
        assert all(e.text in activations.corpus.text for e in examples)
        assert sum(page["histogram"]) == np.count_nonzero(codes[:, feature])
        assert page["nearest"][0][0] == np.argsort(cosines[feature])[-2]


def test_a_loaded_run_finds_the_active_features(run, activations):
    corpus, loaded = activations.corpus, fb.load(run.folder)
    found = loaded.active(corpus.text[: corpus.ends[20]])
    code = run.dictionary.transform(activations[:1])
    assert found[0].features == pytest.approx(dict(zip(code.indices.tolist(), code.data.tolist())), rel=1e-3)
    assert "".join(token.token for token in loaded.active("한국어 " * 40)) == "한국어 " * 40
    with pytest.raises(fb.InputError, match="0 to 199"):
        loaded.examples(200)


def test_another_run_is_kept_until_its_replacement_is_whole(run, tiny_model, tmp_path, monkeypatch):
    out = Path(shutil.copytree(run.folder, tmp_path / "run"))
    (out / "notes.txt").write_text("mine")
    before, other = contents(out), OPTIONS | {"k": 4, "kind": "relu"}
    assert fb.features(tiny_model, TEXTS, out, **OPTIONS).metrics == run.metrics
    with pytest.raises(fb.InputError, match=r"another run \(k 6"):
        fb.features(tiny_model, TEXTS, out, **other)
    with pytest.raises(fb.InputError, match="another run"):
        fb.features(tiny_model, [*TEXTS, "one more text"], out, **OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fewbits.lm.runs.pipeline.write_report", lambda *_: 1 / 0)
        fb.features(tiny_model, TEXTS, out, overwrite=True, **other)
    assert contents(out).items() >= before.items()
    monkeypatch.setattr(fb.SparseAutoencoder, "fit", lambda *_, **__: pytest.fail("trained again"))
    assert fb.features(tiny_model, TEXTS, out, overwrite=True, **other).metrics["l0"] == pytest.approx(4, rel=0.15)
    assert contents(out).keys() == before.keys()
    assert (out / "notes.txt").read_text() == "mine"


def test_a_users_own_files_are_not_replaced(tiny_model, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(fb.InputError, match="in the way"):
        fb.features(tiny_model, TEXTS, tmp_path, **OPTIONS)


def test_a_model_without_a_name_at_the_mlp(tmp_path):
    model, options = tiny_language_model("llama"), OPTIONS | {"site": "mlp", "tokens": 4000, "max_epochs": 2}
    made = fb.features(model, TEXTS, tmp_path, tokenizer=tiny_tokenizer(), **options)
    loaded = fb.load(tmp_path)
    with pytest.raises(fb.InputError, match="attach"):
        loaded.active("word")
    loaded.attach(model, tiny_tokenizer())
    assert loaded.active("word") == made.active("word")
    assert made.dictionary.components_.shape == (200, 48)
