"""One contract for every model of arrays. A new model joins by being added to MODELS."""

import functools
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import fewbits as fb
from fewbits.density.vectors import imputation
from fewbits.density.walk import walk

ORDER = [2, 0, 3, 4, 1]  # not its own inverse
QUICK = {"order": ORDER, "max_epochs": 12}
MODELS = [
    fb.ChainRuleTable(order=ORDER),
    fb.BayesNet(order=ORDER),
    fb.BayesNet("tree", order=ORDER),
    fb.BayesNet({0: [1, 4], 2: [0], 3: [2, 4], 1: [4]}),
    fb.FVSBN(**QUICK),
    fb.NADE(70, **QUICK),
    fb.MADE((70,), **QUICK),
    fb.MADE((3,), **QUICK),
    fb.MADE((40, 33), direct=False, **QUICK),
    fb.MADE((50,), order="any", max_epochs=12),
    fb.MADE((50, 20, 30), order="any", max_epochs=12),
    fb.NADE(20, device="cpu:0", order=ORDER, max_epochs=4),
    fb.AutoDensity(max_models=5, order=ORDER),
    fb.AutoDensity(max_models=3),
]
IMAGE_MODELS = [fb.PixelCNN(8, 2, head=head, batch_size=128, max_epochs=8) for head in ("categorical", "logistic")]
LABELLED_MODELS = [
    fb.FVSBN(**QUICK),
    fb.NADE(70, **QUICK),
    fb.MADE((40, 33), **QUICK),
    fb.MADE((50,), order="any", max_epochs=12),
    fb.PixelCNN(8, 3, batch_size=128, max_epochs=10),
]
SIZES = {"bits": [2] * 5, "categories": [3, 2, 4, 2, 3]}


def source(n, sizes, seed):
    """Each column mostly follows the one before."""
    rng = np.random.default_rng(seed)
    columns = [rng.integers(sizes[0], size=n)]
    for size in sizes[1:]:
        columns.append(np.where(rng.random(n) < 0.7, (columns[-1] + 1) % size, rng.integers(size, size=n)))
    return np.stack(columns, axis=1)


def labels_of(X):
    """Three classes of unequal size, which say something of the first and the fourth column."""
    return np.array(["cat", "dog", "dog", "ant"])[X[:, 0] % 2 + 2 * (X[:, 3] % 2)]


@functools.cache
def fit_labelled(model):
    X = source(2000, SIZES["bits" if isinstance(model, fb.PixelCNN) else "categories"], 0)
    model = clone(model).set_params(random_state=0)
    if isinstance(model, fb.PixelCNN):
        return model.fit(X[:, :, None], labels=labels_of(X))
    return model.set_params(n_values=SIZES["categories"]).fit(X, labels=labels_of(X))


@pytest.fixture(params=LABELLED_MODELS, ids=repr)
def labelled(request):
    return fit_labelled(request.param)


@pytest.fixture(
    scope="module",
    params=[
        *itertools.product(MODELS, SIZES),
        *itertools.product(IMAGE_MODELS, ["bits"]),
        *itertools.product(LABELLED_MODELS, ["labelled"]),
    ],
    ids=lambda p: f"{p[1]} {p[0]!r}",
)
def model(request):
    if request.param[1] == "labelled":  # with no label given, it is a model like any other
        return fit_labelled(request.param[0])
    model, sizes = clone(request.param[0]), SIZES[request.param[1]]
    if isinstance(model, fb.PixelCNN):
        return model.set_params(random_state=0).fit(source(2000, sizes, 0)[:, :, None])
    model.set_params(n_values=sizes, random_state=0).fit(source(2000, sizes, 0))
    if isinstance(model, fb.AutoDensity):  # whatever the search kept, make it a mixture of unlike models
        orders = [ORDER] * 2 if model.order else ["natural", "reverse"]
        unlike = [fb.BayesNet(order=order, n_values=sizes).fit(source(30, sizes, s)) for s, order in enumerate(orders)]
        model.models_, model.weights_ = model.models_ + unlike, np.r_[0.6 * model.weights_, 0.3, 0.1]
        model.calibrate(source(200, sizes, 9))
    return model


def every_row(model):
    return np.array(list(itertools.product(*map(range, model.n_values_))))


def steppable(model):
    return model.models_ if isinstance(model, fb.AutoDensity) and model.order is None else [model]


def assert_drawn_from(drawn, rows, log_weights):
    counts = (drawn.reshape(len(drawn), 1, -1) == rows).all(axis=2).sum(axis=0)
    expected = len(drawn) * np.exp(log_weights - logsumexp(log_weights))
    assert counts.sum() == len(drawn)
    assert stats.chi2.sf(np.sum((counts - expected) ** 2 / (expected + 1)), len(rows) - 1) > 1e-4


def test_probabilities_sum_to_one_and_beat_a_uniform_guess(model):
    rows = every_row(model)
    assert np.exp(model.score_samples(rows)).sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(model.surprise(rows).sum(axis=1), -model.score_samples(rows), rtol=1e-5)
    assert model.score(source(1000, model.n_values_, 1)) > -np.log(len(rows)) + 0.3


def test_no_value_sees_itself_or_a_later_one(model):
    for part in steppable(model):
        surprise = part.surprise(every_row(model)).reshape(*model.n_values_, -1)
        for t, column in enumerate(part.order_):
            np.testing.assert_allclose(np.exp(-surprise[..., column]).sum(axis=column), 1, atol=1e-5)
            for later in part.order_[t + 1 :]:
                assert np.ptp(surprise[..., column], axis=later).max() < 1e-6


def test_the_stepper_agrees_with_the_full_pass(model):
    rows = every_row(model).astype(np.int32)
    for part in steppable(model):
        expected = part.surprise(rows)

        def choose(column, logits, expected=expected):
            found = -log_softmax(logits, axis=1)[np.arange(len(rows)), rows[:, column]]
            np.testing.assert_allclose(found, expected[:, column], atol=1e-5)
            return rows[:, column].copy()

        walk(part.stepper(len(rows)), choose, part.order_)


def test_samples_follow_the_exact_distribution(model, monkeypatch):
    rows, drawn = every_row(model), model.sample(20_000, random_state=0)
    assert_drawn_from(drawn, rows, model.score_samples(rows))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert np.array_equal(drawn, model.sample(20_000, random_state=0))
    assert not np.array_equal(drawn[:50], model.sample(50, random_state=1))


def test_temperature_sharpens_each_conditional(model):
    rows, part = every_row(model), steppable(model)[0]
    sharpened = -2 * part.surprise(rows).reshape(*model.n_values_, -1).astype(float)
    exact = sum(log_softmax(sharpened[..., column], axis=column) for column in range(5))
    assert_drawn_from(part.sample(10_000, 0, temperature=0.5), rows, exact.ravel())
    assert not np.ptp(part.sample(20, temperature=0), axis=0).any()


def test_completion_is_given_the_earlier_values_only(model):
    rows, row = every_row(model), np.full(5, np.nan)
    given = model.order_[[0, 3]]
    row[given] = 1
    rows = rows[(rows[:, given] == 1).all(axis=1)]
    surprise = model.surprise(rows)
    if steppable(model) == [model]:
        surprise[:, given] = 0
    assert_drawn_from(model.complete(np.tile(row, (5000, 1)), 0), rows, -surprise.sum(axis=1))


@pytest.mark.parametrize("most_enumerated", [1024, 1])
def test_imputation_is_given_all_the_other_values(model, most_enumerated, monkeypatch):
    if isinstance(model, fb.PixelCNN):
        pytest.skip("images are completed, not imputed")
    monkeypatch.setattr(imputation, "MAX_ENUMERATED", most_enumerated)
    rows, X = every_row(model), source(40, model.n_values_, 2).astype(float)
    X[np.random.default_rng(0).random(X.shape) < 0.4] = np.nan
    X[0] = [np.nan, 1, np.nan, np.nan, 0]
    scores, fits = model.score_samples(rows), ((X[:, None] == rows) | np.isnan(X[:, None])).all(axis=2)
    filled = model.impute(X)
    assert np.array_equal(filled[~np.isnan(X)], X[~np.isnan(X)])
    is_best = np.isclose(model.score_samples(filled), np.where(fits, scores, -np.inf).max(axis=1))
    assert is_best.mean() >= (1 if most_enumerated > 1 else 0.95)
    assert_drawn_from(model.impute(X[:2], draws=2000, random_state=0)[:, 0], rows[fits[0]], scores[fits[0]])


def test_p_values_hold_their_level(model):
    p, n = model.p_values(source(5000, model.n_values_, 3)), len(model.calibration_)
    for level in 0.01, 0.05, 0.2, 0.5:
        assert np.mean(p <= level) <= level + 3 * np.sqrt(level * (1 - level) / n)
    rows = every_row(model)
    assert model.p_values(rows).min() < 0.06
    assert len(model.shape_) > 1 or model.p_values(rows)[model.score_samples(rows).argmax()] == 1


def test_a_copy_scores_the_same(model, tmp_path):
    model.save(tmp_path / "m.safetensors")
    rows = every_row(model)
    for copy in fb.load(tmp_path / "m.safetensors"), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(copy.score_samples(rows), model.score_samples(rows))
        assert np.array_equal(copy.p_values(rows), model.p_values(rows))
        assert np.array_equal(copy.sample(9, 0), model.sample(9, 0)) and copy.n_parameters_ == model.n_parameters_
        copy.save(tmp_path / "again.safetensors")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 1, 0, 1], "has 4 features"),
        ([0, 1, 0.5, 1, 0], "0.5 in row 0, column 2"),
        ([0, -1, 0, 1, 0], "-1 in row 0, column 1"),
        ([0, 255, 0, 1, 0], "255 in row 0, column 1. The model takes 0 to 1"),
        ([0, 1, 0, np.inf, 0], "inf in row 0, column 3"),
    ],
)
def test_bad_input_gets_no_number(model, row, message):
    for method in (
        model.score_samples,
        model.surprise,
        model.p_values,
        model.complete,
        getattr(model, "impute", model.score),
    ):
        with pytest.raises(fb.InputError, match=message):
            method([row])
    with pytest.raises(fb.InputError, match="NaN in row 0"):
        model.score_samples([[np.nan] * 5])


def test_each_class_is_a_distribution_and_bayes_rule_joins_them(labelled):
    rows, X = every_row(labelled), source(2000, labelled.n_values_, 0)
    names, counts = np.unique(labels_of(X), return_counts=True)
    likelihoods = np.exp([labelled.score_samples(rows, labels=name) for name in names]).T
    np.testing.assert_allclose(likelihoods.sum(axis=0), 1, atol=1e-5)
    joint = likelihoods * counts / len(X)
    np.testing.assert_allclose(np.exp(labelled.score_samples(rows)), joint.sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(labelled.predict_proba(rows), joint / joint.sum(axis=1, keepdims=True), atol=1e-5)
    fresh = source(500, labelled.n_values_, 1)
    assert np.mean(labelled.predict(fresh) == labels_of(fresh)) > 0.95


def test_the_walk_follows_each_rows_own_label(labelled):
    rows = every_row(labelled).astype(np.int32)
    labels = np.random.default_rng(0).choice(labelled.classes_, len(rows))
    expected = labelled.surprise(rows, labels=labels)
    np.testing.assert_allclose(expected.sum(axis=1), -labelled.score_samples(rows, labels=labels), rtol=1e-5)

    def choose(column, logits):
        surprise = -log_softmax(logits, axis=1)[np.arange(len(rows)), rows[:, column]]
        np.testing.assert_allclose(surprise, expected[:, column], atol=1e-4)
        return rows[:, column].copy()

    walk(labelled.stepper(len(rows), labels), choose, labelled.order_)
    labels = np.repeat(["cat", "ant"], 5000)
    samples = labelled.sample(10_000, 0, labels=labels)
    completions = labelled.complete(np.full((10_000, 5), np.nan), 1, labels=labels)
    for name, drawn in itertools.product(["cat", "ant"], [samples, completions]):
        assert_drawn_from(drawn[labels == name], rows, labelled.score_samples(rows, labels=name))


def test_labels_are_saved_and_an_unknown_one_is_refused(labelled, tmp_path):
    labelled.save(tmp_path / "m.safetensors")
    copy, rows = fb.load(tmp_path / "m.safetensors"), every_row(labelled)
    assert np.array_equal(copy.predict(rows), labelled.predict(rows))
    with pytest.raises(fb.InputError, match="'cow', which is not among the model's labels: 'ant', 'cat', 'dog'"):
        copy.sample(2, labels="cow")


def test_saved_models_score_the_same_in_a_new_process_without_pytorch(tmp_path):
    X, expected = source(200, SIZES["categories"], 0), []
    for number, model in enumerate(MODELS):
        model = clone(model).fit(X)
        model.save(tmp_path / f"{number}.safetensors")
        expected.append(model.score(X[:3]))
    program = f"""import sys, fewbits
print([fewbits.load(f"{{n}}.safetensors").score({X[:3].tolist()}) for n in range({len(MODELS)})])
print("torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == f"{expected}\nFalse\n"


KINDS = [fb.ChainRuleTable(), fb.BayesNet("tree"), fb.FVSBN(), fb.NADE(8), fb.MADE(8), fb.MADE(8, order="any")]
every_kind = pytest.mark.parametrize("kind", [*KINDS, fb.AutoDensity(max_models=5)], ids=repr)


@every_kind
@pytest.mark.parametrize("X", [[[1]], [[0], [1], [1]] * 9, np.zeros((20, 3)), np.eye(2, dtype=bool)], ids="abcd")
def test_tiny_and_constant_data(kind, X):
    model = clone(kind).fit(X)
    assert np.exp(model.score_samples(every_row(model))).sum() == pytest.approx(1, abs=1e-5)
    assert model.sample(3).shape == (3, len(X[0])) and np.isfinite(model.score_samples(every_row(model))).all()


@every_kind
def test_a_value_never_seen_in_its_column_scores_low(kind):
    model = clone(kind).set_params(random_state=0).fit(source(400, [4, 2, 2], 0))
    assert -30 < model.score([[0, 3, 0]]) < -5


@every_kind
def test_a_gap_follows_its_later_copy(kind):
    model = clone(kind).set_params(random_state=0).fit(np.random.default_rng(0).integers(2, size=(600, 1)).repeat(2, 1))
    assert model.impute([[np.nan, 0], [np.nan, 1]]).tolist() == [[0, 0], [1, 1]]
    assert model.impute([[np.nan, 1]], draws=300, random_state=0).mean() > 0.95


@every_kind
def test_a_column_of_one_value(kind):
    model = clone(kind).set_params(n_values=[2, 1, 3, 1]).fit(source(60, [2, 1, 3, 1], 0))
    assert np.exp(model.score_samples(every_row(model))).sum() == pytest.approx(1, abs=1e-5)
    assert not model.sample(20)[:, [1, 3]].any()


def test_a_blank_image_is_flagged_and_a_commonest_row_is_not():
    images = np.random.default_rng(0).random((3000, 8, 8)) < 0.2
    model = fb.BayesNet(random_state=0).fit(images)
    assert model.p_values(np.zeros((1, 8, 8))) < 0.01 and model.score(np.zeros((1, 8, 8))) > model.score(images)
    assert model.sample(2).shape == model.surprise(images[:2]).shape == (2, 8, 8)
    assert model.fit(images.reshape(3000, 64)).p_values(np.zeros((1, 64))) == 1


def test_p_values_hold_though_the_model_memorises_its_rows():
    rng = np.random.default_rng(0)
    model = fb.ChainRuleTable(smoothing=1e-3, random_state=0).fit(rng.integers(2, size=(3000, 16)))
    assert np.mean(model.p_values(rng.integers(2, size=(3000, 16))) <= 0.1) < 0.15


def test_grid_search():
    search = GridSearchCV(fb.BayesNet(), {"parents": [{}, "chain"]}).fit(source(500, [2] * 4, 0))
    assert search.best_params_ == {"parents": "chain"}
