import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import TEXTS, tiny_language_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

import fewbits as fb
from fewbits.reports.catalogue import folded, title_tokens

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
        examples, page = run.examples(feature), run.page(feature)
        strengths = [e.activation for e in examples]
        assert strengths[:1] == pytest.approx(by_window[by_window > 0][:1], rel=1e-3)
        assert strengths == sorted(strengths, reverse=True)
        assert all(np.isclose(codes[:, feature], strength, rtol=1e-3).any() for strength in strengths)
        passages = [tuple(e["tokens"]) for group in [page["strongest"], *page["weaker"]] for e in group]
        assert len(set(passages)) == len(passages)  # though the text repeats AWKWARD sixty times
        assert all(e.text in activations.corpus.text for e in examples)
        assert sum(page["histogram"]) == np.count_nonzero(codes[:, feature])
        assert page["nearest"][0][0] == np.argsort(cosines[feature])[-2]


def test_titles_and_their_share_match_the_codes(run, activations):
    corpus, codes = activations.corpus, run.dictionary.transform(activations).toarray()
    words = np.array([folded(text) for text in run.model.tokenizer.spell(corpus.ids.tolist())])
    is_last, train = np.isin(np.arange(len(words)) + 1, corpus.starts), slice(corpus.n_train)
    checked = 0
    for feature in range(0, 200, 7):
        if (page := run.page(feature))["explained"] is None:
            continue
        fires, promotes = ([folded(token) for token in side] for side in title_tokens(page))
        assert fires[0] == pd.Series(codes[train, feature] ** 2).groupby(words[train]).sum().idxmax()
        on_title = np.isin(words, fires) | (np.isin(np.roll(words, -1), promotes) & ~is_last)
        share = np.average(on_title[corpus.n_train :], weights=codes[corpus.n_train :, feature])
        assert page["explained"] == pytest.approx(share, abs=2e-3)
        checked += 1
    assert checked > 15


@pytest.mark.parametrize(("family", "site"), [("neox", "residual"), ("gemma", "mlp")])
def test_promoted_tokens_are_those_that_ablation_moves(family, site, run, tiny_model, tmp_path):
    if family == "neox":
        model, module = AutoModelForCausalLM.from_pretrained(tiny_model), "gpt_neox.layers.1"
    else:
        model, module = tiny_language_model(family), "model.layers.1.mlp.down_proj"
        model.config.final_logit_softcapping = None
        gain = model.model.layers[1].post_feedforward_layernorm.weight  # an estimate that skipped this norm would fail
        gain.data = -1 + 2 * torch.randn(32, generator=torch.Generator().manual_seed(0))
        run = fb.features(model, TEXTS, tmp_path, site=site, tokenizer=tiny_tokenizer(), max_epochs=3, **OPTIONS)
    agreeing = []
    for feature in range(0, 200, 5):
        example, page = run.examples(feature)[1], run.page(feature)
        ids = torch.tensor([[0, *tiny_tokenizer().encode("".join(example.tokens[: example.peak + 1]))]])
        removed = torch.zeros(ids.shape[1], len(atom := torch.tensor(run.dictionary.components_[feature])))
        removed[-1] = example.activation * atom
        hooked = model.get_submodule(module)
        with torch.no_grad():
            before = model(ids).logits[0, -1]
            with (
                hooked.register_forward_pre_hook(lambda _, x, removed=removed: x[0] - removed)
                if site == "mlp"
                else hooked.register_forward_hook(lambda _, x, y, removed=removed: y - removed)
            ):
                effects = before - model(ids).logits[0, -1]
        up, down = (
            [tiny_tokenizer().encode(token)[0] for token, _ in page[name]] for name in ("promotes", "suppresses")
        )
        agreeing.append(float((effects[up].mean() - effects[down].mean()) / effects.std()))
    assert np.median(agreeing) > 3  # a perfect choice of ten from each end would give about 4.5


def test_examples_give_their_file_and_line(tiny_model, tmp_path):
    (tmp_path / "manual.txt").write_text("\n".join(TEXTS[:20]), "utf-8")
    run = fb.features(tiny_model, tmp_path / "manual.txt", tmp_path / "run", max_epochs=2, **OPTIONS)
    lines = (tmp_path / "manual.txt").read_text("utf-8").split("\n")
    examples = [
        example for feature in range(40) for example in run.examples(feature) if example.token.strip().isalpha()
    ]
    assert len(examples) > 100
    assert all(example.token.strip() in lines[example.source.number - 1] for example in examples)
    assert str(examples[0].source).startswith("manual.txt:")


def test_a_run_on_a_bfloat16_model_reopens(tmp_path):
    tiny_language_model("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    made = fb.features(model, TEXTS, tmp_path / "run", tokens=4000, max_epochs=2, **OPTIONS)
    assert fb.load(tmp_path / "run").active("a word") == made.active("a word")
    other = tiny_language_model("llama")
    other.model.embed_tokens.weight.data *= -1
    other.save_pretrained(tmp_path / "model")
    with pytest.raises(fb.InputError, match="not the model that this run studied"):
        fb.load(tmp_path / "run").active("a word")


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
        patch.setattr("fewbits.lm.runs.pipeline.write_report", lambda *_, **__: 1 / 0)
        fb.features(tiny_model, TEXTS, out, overwrite=True, **other)
    assert contents(out).items() >= before.items()
    monkeypatch.setattr("fewbits.lm.runs.pipeline.fit_together", lambda *_, **__: pytest.fail("trained again"))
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
