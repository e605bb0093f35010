import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import kstest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mutual_info_score

import fewbits as fb
from fewbits.density.arrays import TrainingData
from fewbits.density.vectors.bayes_net import mutual_information
from fewbits.density.vectors.networks import base as networks
from fewbits.density.vectors.networks.any_order import AnyOrderNetwork
from fewbits.density.vectors.networks.base import Step
from fewbits.density.vectors.networks.masked import MaskedNetwork
from fewbits.density.vectors.networks.nade import NadeNetwork
from fewbits.density.vectors.networks.torch_step import DeviceWeights
from fewbits.kernels.heads import cross_entropy, logistic_noise
from fewbits.kernels.layers import BETA1, Update, dropout
from fewbits.training import checkpoints, loop

BITS = np.random.default_rng(0).integers(2, size=(600, 10))
PARITY = np.c_[BITS[:, :3], BITS[:, :3].sum(axis=1) % 2]
NETWORKS = {
    "fvsbn": lambda sizes, reference: MaskedNetwork(sizes, reference, (), False),
    "made": lambda sizes, reference: MaskedNetwork(sizes, reference, (70, 37), True),
    "any": lambda sizes, reference: AnyOrderNetwork(sizes, reference, (70,), True),
    "nade": lambda sizes, reference: NadeNetwork(sizes, reference, 70),
}


@pytest.mark.parametrize("name", NETWORKS)
@given(st.integers(0, 999), st.integers(1, 80), st.sampled_from([2, 5]), st.integers(1, 70), st.booleans())
def test_the_compiled_step_matches_autograd(name, seed, width, most, n_rows, shared):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, most + 1, width)
    network, values = NETWORKS[name](sizes, rng.integers(sizes)), rng.integers(sizes, size=(n_rows, width), dtype="i4")
    states = {k: m.allocate(rng.normal(0, 0.2, m.shape), 4) for k, m in network.matrices.items()}
    device = DeviceWeights(network, states, "cpu")
    step = Step(values, 0.0, seed, Update(1e-3, 1e-3, 1e-6, 0.5), Update(2e-3, 0.0, 1e-6, 0.5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(networks, "PART_WORK", 1 if shared else 2**60)
        loss = network.train_step(states, step)
    assert loss == pytest.approx(float(device.train_step(step)), rel=1e-4)
    for key, matrix in network.matrices.items():
        ours, theirs = states[key][:, :, : matrix.n_columns] * matrix.mask(), device.states[key].numpy() * matrix.mask()
        np.testing.assert_allclose(ours[2] / (1 - BETA1), theirs[2] / (1 - BETA1), rtol=1e-3, atol=1e-3 * width)
        clear = np.abs(theirs[2]) > 1e-3
        np.testing.assert_allclose(ours[:2, clear], theirs[:2, clear], atol=1e-4)
        assert np.count_nonzero(states[key][:2]) == np.count_nonzero(ours[:2])


@given(st.integers(0, 999), st.sampled_from([1, 3]), st.sampled_from([0.1, 5, 200]))
def test_the_head_is_a_softmax_even_when_sure(seed, n_units, scale):
    rng = np.random.default_rng(seed)
    logits, values = rng.normal(0, scale, (9, 20, n_units + 1)).astype("f4"), rng.integers(n_units + 1, size=(9, 20, 1))
    logits[:, :, 0] = 0
    expected = logsumexp(logits.astype(float), axis=2) - np.take_along_axis(logits, values, 2)[:, :, 0]
    units = (values == np.arange(1, n_units + 1)).astype("f4").reshape(9, -1)
    found = cross_entropy(logits[:, :, 1:].reshape(9, -1).copy(), units, np.arange(21) * n_units)
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=1e-6)


def test_logistic_noise_is_logistic_and_independent():
    first, second = np.empty((2, 100_000), np.float32)
    logistic_noise(first, np.uint64(1), 2.0)
    logistic_noise(second, np.uint64(2), 2.0)
    assert kstest(first, "logistic", (0, 2)).pvalue > 0.001 and np.abs(first).max() > 20
    assert np.abs(np.corrcoef([first[:-1], first[1:], second[1:]]) - np.eye(3)).max() < 0.015


@given(st.integers(0, 999), st.integers(1, 150), st.integers(1, 40), st.sampled_from([0, 0.3]))
def test_nades_sampler_follows_the_full_pass(seed, width, n_rows, given_share):
    """At a temperature of 0, each bit that is not given must be the likelier one."""
    rng = np.random.default_rng(seed)
    network = NadeNetwork(np.full(width, 2), rng.integers(2, size=width), 70)
    weights = {name: matrix.allocate(rng.normal(0, 0.3, matrix.shape))[0] for name, matrix in network.matrices.items()}
    weights["outgoing"][::3] = -np.abs(weights["outgoing"][::3]) / 20  # these bits may be passed over
    is_given = rng.random((n_rows, width)) < given_share
    start = np.where(is_given, rng.integers(2, size=is_given.shape), -1).astype(np.int32)
    values = start.copy()
    evidence = network.fill_bits(weights, values, rng, 0.0)
    surprises = network.surprise(weights, values)
    assert np.array_equal(values[is_given], start[is_given]) and np.all(surprises[~is_given] < np.log(2) + 1e-4)
    np.testing.assert_allclose(evidence, -np.sum(surprises * is_given, axis=1), rtol=1e-4, atol=1e-4)


def test_dropout_drops_its_share_afresh():
    first, second = np.ones((2, 300, 300), np.float32)
    dropout(first, 0.25, 1, 0.0, 2.0)
    dropout(second, 0.25, 2654435762, 0.0, 2.0)
    assert first.mean() == pytest.approx(1.5, abs=0.02) and abs(np.corrcoef(first.flat, second.flat)[0, 1]) < 0.02


def test_numbers_of_parameters():
    models = fb.ChainRuleTable(), fb.BayesNet(), fb.BayesNet("tree"), fb.FVSBN(max_epochs=1), fb.NADE(7, max_epochs=1)
    assert [model.fit(BITS).n_parameters_ for model in models] == [2**10 - 1, 19, 19, 55, 2 * 10 * 7 + 10]


def test_tables_are_smoothed_counts():
    X = [[0, 0], [0, 1], [0, 1], [1, 2]]
    model = fb.BayesNet(smoothing=1).fit(X, X_valid=X)
    np.testing.assert_allclose(model.table(1), [[2 / 6, 3 / 6, 1 / 6], [1 / 4, 1 / 4, 2 / 4], [1 / 3] * 3])
    assert model.score([[0, 1]]) == pytest.approx(np.log(4 / 7 * 3 / 6))


def test_chow_liu_finds_a_planted_tree():
    rng, parents = np.random.default_rng(0), [[], [0], [0], [2], [2], [1]]
    X = rng.integers(3, size=(3000, 6))
    for child, (parent,) in enumerate(parents[1:], 1):
        X[:, child] = np.where(rng.random(3000) < 0.6, X[:, parent], X[:, child])
    assert fb.BayesNet("tree").fit(X).parents_ == parents


def test_fvsbn_is_logistic_regression():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(4000, 5))
    X[:, 4] = rng.logistic(size=4000) < X[:, :4] @ [2, -1, 0, 1] - 1
    ours = np.exp(-fb.FVSBN(l1=0, random_state=0).fit(X, X_valid=X).surprise(X)[:, 4])
    peer = LogisticRegression(alpha=1e-6).fit(X[:, :4], X[:, 4]).predict_proba(X[:, :4])[np.arange(4000), X[:, 4]]
    np.testing.assert_allclose(ours, peer, atol=0.02)


@pytest.mark.parametrize(
    "model", [fb.NADE(), fb.MADE(), fb.MADE(device="cpu:0"), fb.AutoDensity(max_models=6)], ids=repr
)
def test_hidden_units_learn_parity_and_training_stops_by_itself(model):
    assert model.set_params(random_state=0).fit(PARITY).score(PARITY) > -3.15 * np.log(2)


def test_an_any_order_made_gives_any_conditional():
    model = fb.MADE(order="any", random_state=0).fit(PARITY)
    found = model.conditionals([[np.nan, 1, 0, 0], [1, 1, np.nan, 0], [np.nan, np.nan, 0, 0]])[:, :, 1]
    np.testing.assert_allclose(found, [[1, 1, 0, 0], [1, 1, 0, 0], [0.5, 0.5, 0, 0]], atol=0.15)


@pytest.mark.parametrize("kind", [fb.NADE, fb.MADE])
def test_a_stopped_run_resumes_to_the_same_weights_on_any_threads(kind, tmp_path, monkeypatch):
    X = np.random.default_rng(0).integers(2, size=(700, 150))
    model, save, saves = kind(max_epochs=3, batch_size=128, random_state=0), checkpoints.save_arrays, []
    expected = model.fit(X).score_samples(X)

    def save_then_stop(*arguments):
        saves.append(save(*arguments))
        if len(saves) == 7:
            raise KeyboardInterrupt

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(checkpoints, "save_arrays", save_then_stop)
    for name, value in {"CHECKPOINT_SECONDS": 0, "CHECKPOINT_SHARE": np.inf}.items():
        monkeypatch.setattr(loop, name, value)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, checkpoint=tmp_path / "c")
    assert np.array_equal(model.fit(X, checkpoint=tmp_path / "c").score_samples(X), expected) and len(saves) == 15


def test_the_search_repeats_on_any_threads_and_ends_when_its_time_is_up(monkeypatch):
    def search(n_threads):
        monkeypatch.setenv("OMP_NUM_THREADS", str(n_threads))
        return fb.AutoDensity(600, max_models=12, random_state=0).fit(BITS[:200])

    first, second = search(2), search(8)
    assert len(first.history_) == 12 and np.array_equal(first.score_samples(BITS), second.score_samples(BITS))
    clock = iter(range(10**9))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    assert len(fb.AutoDensity(50).fit(BITS).history_) < 10


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (fb.ChainRuleTable(), np.zeros((2, 784)), r"1.02e\+236 parameters"),
        (fb.ChainRuleTable(), np.zeros((2, 40)), "1,099,511,627,775 parameters"),
        (fb.BayesNet({0: [1], 1: [0]}), BITS, "cycle"),
        (fb.BayesNet({0: [10]}), BITS, "column 10"),
        (fb.FVSBN(order=[0, 0, 1]), BITS[:, :3], "once each"),
        (fb.FVSBN(), [[0, 10**9]], "at most 65,536 values"),
        (fb.FVSBN(), np.full((2, 90), 60_000), "GiB of memory"),
        (fb.NADE(n_values=2), [[0, 2]], "takes 0 to 1"),
        (fb.NADE(0), BITS, "hidden"),
        (fb.MADE(dropout=1), BITS, "below 1"),
        (fb.MADE(), BITS / 2, "whole numbers"),
        (fb.MADE(), [[0, 1], [1]], "not a table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(model, X, message):
    with pytest.raises(fb.InputError, match=message):
        model.fit(X)


def test_the_causality_check():
    weights = np.triu(np.ones((6, 6)), 1)
    assert fb.causality_leaks(lambda x: x @ weights, np.zeros((1, 6))) == []
    assert fb.causality_leaks(lambda x: x @ weights.T, np.zeros((1, 6)), order="reverse") == []
    weights[4, 2] = weights[3, 3] = 1e-3
    assert fb.causality_leaks(lambda x: x @ weights, np.zeros((1, 6))) == [(2, 4), (3, 3)]
    unshifted = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.RNN(4, 9, batch_first=True))
    assert fb.causality_leaks(lambda x: unshifted(x)[0], torch.zeros(1, 3).long(), n_values=9) == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]
    with pytest.raises(fb.InputError, match="dropout"):
        fb.causality_leaks(torch.nn.Dropout(), torch.zeros(1, 6))


@pytest.mark.parametrize("levels", [3, 40])  # dense and sparse counts
def test_mutual_information_matches_scikit_learn(levels):
    X = np.random.default_rng(0).integers(levels, size=(500, 3))
    found = mutual_information(TrainingData(X, np.arange(500), X[:0], 0), np.full(3, levels))
    np.testing.assert_allclose(found, [[mutual_info_score(a, b) for a in X.T] for b in X.T], atol=1e-9)
