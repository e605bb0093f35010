"""The contract, where items have any length."""

import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax
from sklearn.base import clone
from support import TEXTS

import fewbits as fb
from fewbits.density.sequences import scoring
from fewbits.density.sequences.vocabulary import Vocabulary, learn_vocabulary
from fewbits.density.walk import walk
from fewbits.training import checkpoints, loop

SMALL = {"width": 16, "context": 8, "random_state": 0, "max_epochs": 3}
MODELS = [
    *(fb.RNN(cell, **SMALL) for cell in ("plain", "gru")),
    fb.RNN(depth=2, **SMALL),
    fb.Transformer(depth=2, **SMALL),
]
KOREAN = "나는 학교에 간다. 너는 집에 간다.\n우리는 밥을 먹는다. "
ROWS = np.array(list(itertools.product(range(3), repeat=4)))


def drifting(n, length, seed):
    return np.random.default_rng(seed).choice(3, (n, length), p=[0.1, 0.8, 0.1]).cumsum(axis=1) % 3


@pytest.fixture(scope="module", params=MODELS, ids=repr)
def model(request):
    return clone(request.param).fit(drifting(2000, 4, 0))


@pytest.fixture(scope="module")
def writer():
    return fb.Transformer(32, 1, subwords=200, context=32, max_epochs=3, random_state=0).fit("\n".join(TEXTS))


def test_probabilities_sum_to_one_and_samples_follow_them(model):
    probabilities = np.exp(model.score_samples(ROWS))
    assert probabilities.sum() == pytest.approx(1, abs=1e-5) and model.score(drifting(500, 4, 1)) > -3
    counts, expected = (model.sample(5000, 0)[:, None] == ROWS).all(axis=2).sum(axis=0), 5000 * probabilities
    assert counts.sum() == 5000 and stats.chi2.sf(np.sum((counts - expected) ** 2 / (expected + 1)), 80) > 1e-4


def test_no_value_sees_itself_or_a_later_one(model):
    assert (
        fb.causality_leaks(
            lambda x: model.network(x.roll(1, 1).index_fill(1, torch.tensor(0), 3)),
            torch.zeros(1, 20).long(),
            n_values=3,
        )
        == []
    )


def test_steps_stretches_and_one_pass_agree_far_past_the_context(model, monkeypatch):
    X = drifting(3, 70, 2).astype(np.int32)
    whole = model.surprise(X)
    monkeypatch.setattr(scoring, "SCORED_LENGTH", 13)
    np.testing.assert_allclose(model.surprise(X), whole, atol=1e-4)
    np.testing.assert_allclose(model.surprise([X[0, :50], X[1], []])[0], whole[0, :50], atol=1e-4)

    def choose(place, logits):
        np.testing.assert_allclose(-log_softmax(logits, axis=1)[range(3), X[:, place]], whole[:, place], atol=1e-4)
        return X[:, place]

    walk(model.stepper(3), choose, range(70))
    walk(model.stepper(3, X[:, :20]), choose, range(20, 70))


def test_completion_and_its_choices(model):
    assert model.complete([[1, np.nan, 0, np.nan]], temperature=0).tolist() == [[1, 2, 0, 1]]
    for choice in {"top_k": 1}, {"top_p": 0.3}:
        assert (model.complete([[1]] * 30, 0, **choice) == [1, 2, 0, 1]).all()
    assert [len(own) for own in model.complete([[1], [2, 0, 1]], length=9)] == [10, 12]


def test_p_values_hold_their_level(model):
    assert np.mean(model.p_values(drifting(3000, 4, 3)) <= 0.1) < 0.19 and model.p_values([[0, 0, 2, 2]]) < 0.05


def test_p_values_of_a_long_sequence_hold_at_any_length():
    model = clone(MODELS[1]).fit(drifting(1, 20_000, 0)[0])
    for length in 3, 10, 90:
        assert np.mean(model.p_values(drifting(500, length, 1)) <= 0.1) < 0.19
    assert model.p_values([0] * 90) < 0.05


def test_a_copy_scores_the_same(model, writer, tmp_path):
    for own, X in (model, ROWS), (writer, TEXTS[:2]):
        own.save(tmp_path / "m.safetensors")
        for copy in fb.load(tmp_path / "m.safetensors"), pickle.loads(pickle.dumps(own)):
            assert np.array_equal(copy.score_samples(X), own.score_samples(X))
            assert np.array_equal(copy.p_values(X), own.p_values(X))


@pytest.mark.parametrize(
    ("X", "message"), [([[0, 3]], "takes 0 to 2"), ([[0.5]], "whole"), ("text", "fitted on numbers"), ([], "empty")]
)
def test_bad_input_gets_no_number(model, X, message):
    with pytest.raises(fb.InputError, match=message):
        model.score_samples(X)


@given(st.text(st.characters(exclude_categories=["Cs"])) | st.just("a <0x41> 한\n\n  b"), st.sampled_from([None, 60]))
def test_tokens_spell_any_text_exactly(text, subwords):
    vocabulary = Vocabulary(**learn_vocabulary([KOREAN * 3 + "a <0x41> " * 9], subwords))
    ids, spans = vocabulary.encode(text)
    assert b"".join(bytes([i]) if i < 256 else vocabulary.pieces[i].encode() for i in ids.tolist()) == text.encode()
    assert {place for span in spans for place in range(*span)} == set(range(len(text)))


def test_korean_scores_unseen_characters_and_writes_valid_text():
    model = fb.RNN(width=32, context=32, max_epochs=6, random_state=0).fit(KOREAN * 200)
    surprise = model.surprise("나는 뷁🙂")
    assert surprise.shape == (5,) and np.isfinite(surprise).all() and surprise[3:].min() > 10
    assert surprise.sum() == pytest.approx(-model.score("나는 뷁🙂"))
    assert set("".join(model.sample(5, 0, temperature=3))) <= set(KOREAN)
    assert model.complete("우리는 밥", temperature=0, length=6) == "우리는 밥을 먹는다."


def test_many_short_texts_are_modelled_with_their_ends():
    model = fb.Transformer(16, 1, max_epochs=25, random_state=0).fit(["ab", "abab", "b"] * 100)
    assert np.exp(model.score_samples(["ab", "abab", "b"])) == pytest.approx(1 / 3, abs=0.08)
    assert np.mean([text in ("ab", "abab", "b") for text in model.sample(200, 0)]) > 0.9


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    X, model = drifting(1, 600, 0)[0], clone(MODELS[3]).set_params(dropout=0.1)
    expected, save, saves, users_state = model.fit(X).score(X), checkpoints.save_arrays, [], torch.get_rng_state()

    def save_then_stop(*arguments):
        saves.append(save(*arguments))
        if len(saves) == 25:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "save_arrays", save_then_stop)
    for name, value in {"CHECKPOINT_SECONDS": 0, "CHECKPOINT_SHARE": np.inf}.items():
        monkeypatch.setattr(loop, name, value)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, checkpoint=tmp_path / "c")
    assert model.fit(X, checkpoint=tmp_path / "c").score(X) == expected and torch.equal(
        torch.get_rng_state(), users_state
    )


def test_seeded_fits_in_two_threads_give_the_weights_of_one_alone():
    def score(seed):
        return clone(MODELS[3]).set_params(dropout=0.2, random_state=seed).fit(X).score(X)

    X = drifting(1, 600, 0)[0]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(score, [0, 1])) == [score(0), score(1)]


def test_features_of_a_saved_transformer(writer, tmp_path):
    writer.save(tmp_path / "m.safetensors")
    run = fb.features(
        tmp_path / "m.safetensors", TEXTS, tmp_path / "run", site="mlp", n_components=64, k=8, context=32, max_epochs=3
    )
    assert run.metrics["loss_recovered"] > run.metrics["baselines"]["random"]["loss_recovered"]
    assert "".join(token.token for token in fb.load(tmp_path / "run").active("the 한 list")) == "the 한 list"


def test_a_model_of_lines_scores_lines_and_names_them(command, tmp_path):
    text, model, out = tmp_path / "a.txt", tmp_path / "m.safetensors", tmp_path / "s.csv"
    lines = [f"job {n} done" for n in range(60)]
    text.write_text("\n\n".join(lines))
    assert command("fit", "rnn", text, "--lines", "--width", 16, "--max-epochs", 1, "--out", model)[0] == 0
    assert command("score", model, text, "--out", out)[0] == 0
    rows = [row.split(",") for row in out.read_text().splitlines()[1:]]
    assert [row[-1] for row in rows] == lines
    np.testing.assert_allclose([float(row[0]) for row in rows], fb.load(model).score_samples(lines), rtol=1e-5)


def test_the_commands_on_text(command, page, tmp_path):
    text, model = tmp_path / "a.txt", tmp_path / "m.safetensors"
    text.write_text("\n".join(TEXTS[-20:]), "utf-16")
    assert command("fit", "rnn", text, "--width", 16, "--max-epochs", 1, "--out", model)[0] == 0
    assert (
        f"{-fb.load(model).score(text.read_text('utf-16')):.4f} nats"
        in command("score", model, text, "--out", tmp_path / "s.csv")[1]
    )
    command("sample", model, "-n", 2, "--length", 9, "--top-k", 3, "--seed", 0, "--out", tmp_path / "o.jsonl")
    drawn = [json.loads(line)["text"] for line in (tmp_path / "o.jsonl").read_text("utf-8").splitlines()]
    assert drawn == fb.load(model).sample(2, 0, length=9, top_k=3)
    assert command("complete", model, text, "--lines", "--length", 3, "--out", tmp_path / "o.txt")[0] == 0
    command("report", model, text, "--out", tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    assert "</script><script>" in page.inner_text("#shaded") and not page.evaluate("window.hacked")
