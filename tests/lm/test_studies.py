"""Steering, sweeps, streams and other dictionaries, on a run of the tiny model."""

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support import TEXTS, tiny_tokenizer
from transformers import AutoModelForCausalLM

import fewbits as fb
from fewbits.lm.activations import stream
from fewbits.lm.runs.sweep import code_bits
from fewbits.sae.step import Trainer
from fewbits.training import loop

QUICK = {"context": 32, "verbose": False}
PROMPT = "The value of the"


@pytest.mark.parametrize("remove", [False, True])
def test_steering_matches_a_plain_hook(run, tiny_model, remove):
    feature = next(iter(run.active(PROMPT)[-1].features))
    model, sae = AutoModelForCausalLM.from_pretrained(tiny_model), run.dictionary.to_torch()

    def hook(module, inputs, x):
        codes = sae.encode(x[:, 1:])
        error = x[:, 1:] - sae.decode(codes)
        codes[..., feature] = 0 if remove else codes[..., feature] + 2 * run.page(feature)["peak"]
        return torch.cat([x[:, :1], sae.decode(codes) + error], 1)

    def greedy():
        ids = [0, *tiny_tokenizer().encode(PROMPT)]
        for _ in range(8):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1, : len(tiny_tokenizer())].argmax()))
        return tiny_tokenizer().decode(ids[-8:])

    result = run.steer(PROMPT, feature, None if remove else 2, remove=remove, length=8, temperature=0)
    assert result.plain == greedy()
    with model.gpt_neox.layers[1].register_forward_hook(hook):
        assert result.steered == greedy()
    assert remove or (result.steered != result.plain and min(result.likelier.values()) > 1)


def test_strength_zero_changes_nothing(run, command):
    result = run.steer(PROMPT, 3, 0)
    assert result.steered == result.plain and not result.likelier
    status, out, _ = command("steer", run.folder, "--feature", 3, "--prompt", PROMPT, "--strength", -1.5)
    assert status == 0 and "Steered:" in out
    assert "0 to 199" in command("steer", run.folder, "--feature", 200, "--prompt", PROMPT)[2]


def test_a_sweep_relates_its_runs(tiny_model, tmp_path, command, page):
    lists = "--components", "32,96", "--seed", "0,1", "-k", 4, "--max-epochs", 6
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    assert command("features", tiny_model, tmp_path / "a.txt", "--context", 32, *lists, "--out", tmp_path / "s")[0] == 0
    sweep = fb.load(tmp_path / "s")
    small, twin, large, _ = sweep.runs
    assert [row["live"] + row["dead"] for row in sweep.table] == [32, 32, 96, 96]
    cosines = large.dictionary.components_ @ small.dictionary.components_.T
    splits = sweep.splits(small, large)
    assert splits and all(
        cosines[child].argmax() == parent for parent, children in splits.items() for child in children
    )
    cosines = small.dictionary.components_ @ twin.dictionary.components_.T
    assert sweep.recurring(small).any() and np.all(cosines.max(axis=1)[sweep.recurring(small)] >= 0.7)
    page.goto(sweep.report.as_uri())
    expect(page.locator("body")).to_contain_text("m96-seed1")
    assert page.evaluate("window.hacked") is None


def test_the_bits_of_an_index():
    assert code_bits(1, 2**25) == 25 and round(code_bits(1, int(0.35 * 2**25)), 1) == 23.5


@pytest.mark.parametrize("kind", ["ksvd", "lasso"])
def test_classical_dictionaries_get_the_same_report(kind, tiny_model, tmp_path):
    result = fb.features(tiny_model, TEXTS, tmp_path, kind=kind, n_components=64, k=6, **QUICK)
    assert result.metrics["l0"] == pytest.approx(6, rel=0.15)
    assert result.metrics["fvu"] < result.metrics["baselines"]["pca"]["fvu"]
    assert fb.load(tmp_path).examples(0) and fb.load(tmp_path).steer(PROMPT, 0, remove=True, length=3).plain


def test_a_given_dictionary_is_measured_and_steered(run, tiny_model, tmp_path):
    fb.export(run, tmp_path / "theirs", "saelens")
    result = fb.features(tiny_model, TEXTS, tmp_path / "a", dictionary=tmp_path / "theirs", pages=[3, 150], **QUICK)
    assert result.metrics["loss_recovered"] == pytest.approx(run.metrics["loss_recovered"], abs=1e-3)
    assert result.examples(150)[0].text == run.examples(150)[0].text
    assert result.steer(PROMPT, 3).steered == run.steer(PROMPT, 3).steered
    with pytest.raises(fb.InputError, match="pages"):
        result.examples(4)
    pursued = fb.features(tiny_model, TEXTS, tmp_path / "b", dictionary=run.folder, coder="omp", **QUICK).metrics
    assert pursued["fvu"] < pursued["baselines"]["encoder"]["fvu"] == pytest.approx(run.metrics["fvu"], rel=1e-4)


def test_a_stream_has_each_training_row_once(tiny_model, monkeypatch):
    monkeypatch.setattr(stream, "BUFFER_VALUES", 100_000)
    stored = fb.harvest(tiny_model, TEXTS, context=32, verbose=False)
    rows = stream.activation_streams([stored], TEXTS, context=32, verbose=False)[0]
    streamed = rows.shuffled(0, 0)(0, len(rows))[0]
    np.testing.assert_allclose(np.sort(streamed, axis=0), np.sort(stored.train[:], axis=0), atol=1e-3)
    assert np.array_equal(rows.shuffled(0, 0)(5000, 9000)[0], streamed[5000:9000])


def test_a_stream_resumes_exactly(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BUFFER_VALUES", 100_000)
    monkeypatch.setattr(stream, "STORED_TOKENS", 5000)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    options, step = QUICK | {"stream": True, "n_components": 64, "k": 4, "max_epochs": 2}, Trainer.step
    whole = fb.features(tiny_model, TEXTS, tmp_path / "a", **options)
    assert whole.settings["streamed_tokens"] > 3 * whole.settings["tokens"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self, batch, done: step(self, batch, done) if done < 0.7 else 1 / 0)
        fb.features(tiny_model, TEXTS, tmp_path / "b", **options)
    assert (tmp_path / "b/.unfinished/checkpoint.safetensors").exists()
    resumed = fb.features(tiny_model, TEXTS, tmp_path / "b", **options)
    assert np.array_equal(resumed.dictionary.components_, whole.dictionary.components_)
