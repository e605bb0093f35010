import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.cluster import KMeans as PeerKMeans
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import planted

import fewbits as fb

SHOPS = np.array([[1.0], [2], [3], [10], [11], [20]])
LEARNERS = [
    fb.KSVD(12, 2, max_iter=4),
    fb.KSVD(12, 2, max_iter=3, escape=False),
    fb.LassoDictionary(12, 0.2, max_iter=4),
    fb.LassoDictionary(12, 0.2, max_iter=2, batch_size=2),
    fb.KMeans(3),
]
every_learner = pytest.mark.parametrize("learner", LEARNERS, ids=repr)


def directions(*degrees):
    return np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]


@pytest.fixture(scope="module")
def star():
    rng = np.random.default_rng(4)
    return directions(0, 60, 120).repeat(100, 0) * rng.uniform(-1, 1, (300, 1)) + rng.normal(0, 0.03, (300, 2))


def relative_error(model, X):
    return np.sum((X - model.inverse_transform(model.transform(X))) ** 2) / np.sum(X**2)


def test_the_star_is_found_from_every_seed(star):
    for seed in range(100):
        model = fb.KSVD(3, k=1, random_state=seed).fit(star)
        assert np.abs(directions(0, 60, 120) @ model.components_.T).max(axis=1).min() > np.cos(np.radians(1)), seed
        assert relative_error(model, star) == pytest.approx(0.0027, rel=0.15)


def test_only_escape_leaves_a_bad_start(star):
    start = directions(27, 117, 121.7)
    assert relative_error(fb.KSVD(3, k=1, init=start, escape=False).fit(star), star) == pytest.approx(0.16, abs=0.025)
    assert relative_error(fb.KSVD(3, k=1, init=start, random_state=0).fit(star), star) < 0.003


def test_too_few_atoms_too_many_and_pca(star):
    assert relative_error(fb.KSVD(2, k=1, random_state=0).fit(star), star) == pytest.approx(0.18, abs=0.025)
    assert relative_error(fb.KSVD(4, k=1, random_state=0).fit(star), star) == pytest.approx(0.0022, rel=0.15)
    assert PCA().fit(star).explained_variance_ratio_ == pytest.approx(0.5, abs=0.06)


def test_the_shops():
    model = fb.KMeans(2, init=[[2], [3]]).fit(SHOPS)
    assert [step["squared_error"] for step in model.history_] == pytest.approx([403, 84.75, 62.67], abs=0.005)
    assert model.components_.ravel() == pytest.approx([2, 13.67], abs=0.005)
    assert fb.KMeans(2, init=[1, 20], max_iter=1).fit(SHOPS).components_.ravel() == pytest.approx([4, 15.5])


def test_kmeans_without_escape_is_lloyds_algorithm():
    X = planted(600)[0].astype(float) + 1e6
    ours, peer = fb.KMeans(9, X[:9], escape=False, tol=0).fit(X), PeerKMeans(9, init=X[:9], tol=0).fit(X)
    np.testing.assert_allclose(ours.components_, peer.cluster_centers_, atol=1e-6, rtol=0)
    assert np.array_equal(ours.predict(X), peer.labels_)


def test_kmeans_escapes_two_centres_in_one_cluster():
    centres = np.array([[0.0, 0], [10, 0], [20, 0]])
    X = centres.repeat(50, 0) + np.random.default_rng(0).normal(0, 0.3, (150, 2))
    found = fb.KMeans(3, [[0, -0.2], [0, 0.2], [15, 0]], random_state=0).fit(X).components_
    np.testing.assert_allclose(np.sort(found[:, 0]), centres[:, 0], atol=0.2)


def test_the_textbook_step_takes_exact_singular_vectors():
    X, atoms = planted(300, 8, 10, 2, noise=0.3)
    X, codes = X.astype(float), fb.sparse_code(X.astype(float), atoms, k=2).toarray()
    found = fb.KSVD(10, 2, max_iter=1, init=atoms, escape=False).fit(X).components_
    for a in range(10):
        users = codes[:, a] != 0
        codes[users, a] = 0
        u, s, vt = np.linalg.svd(X[users] - codes[users] @ atoms, full_matrices=False)
        atoms[a], codes[users, a] = vt[0], s[0] * u[:, 0]
    np.testing.assert_allclose(np.abs(np.sum(found * atoms, axis=1)), 1, atol=1e-10)


@pytest.mark.parametrize(
    "model",
    [
        fb.KSVD(48, 3, max_iter=40),
        fb.KSVD(48, 3, "ols", max_iter=40),
        fb.KSVD(48, 3, positive=True, max_iter=40),
        fb.KSVD(48, coder="lasso", alpha=0.4, max_iter=40),
        fb.KSVD(48, coder=lambda X, atoms: fb.sparse_code(X, atoms, k=3).toarray(), max_iter=40),
        fb.LassoDictionary(48, 0.2, batch_size=None),
        fb.LassoDictionary(48, 0.2, batch_size=128),
        fb.LassoDictionary(48, 0.2, "ista", batch_size=128, max_iter=20),
    ],
    ids=lambda model: repr(model).partition("<")[0],
)
def test_planted_atoms_are_recovered(model):
    X, atoms = planted(2000)
    found = clone(model).set_params(random_state=0).fit(X).components_
    assert found.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
    assert np.sum(np.abs(atoms @ found.T).max(axis=1) > 0.98) >= 46


def test_the_full_batch_lasso_objective_never_rises():
    history = fb.LassoDictionary(30, 0.2, batch_size=None, random_state=0).fit(planted(500)[0].astype(float)).history_
    assert np.diff([step["objective"] for step in history]).max() <= 1e-9


@pytest.mark.parametrize("coder", ["lasso", "ista"])
def test_alpha_has_one_meaning(coder):
    X = planted(200)[0].astype(float)
    model = fb.LassoDictionary(20, 0.3, coder, max_iter=2, random_state=0).fit(X)
    codes = fb.sparse_code(X, model.components_, "lasso", alpha=0.3)
    np.testing.assert_allclose(model.transform(X).toarray(), codes.toarray(), atol=1e-4)
    objective = np.sum((X - codes @ model.components_) ** 2) / 2 + 0.3 * abs(codes).sum()
    again = fb.LassoDictionary(20, 0.3, coder, max_iter=1, init=model.components_).fit(X)
    assert again.history_[0]["objective"] == pytest.approx(objective)


@every_learner
@pytest.mark.parametrize(
    "X", [planted(1)[0], planted(2)[0], np.ones((30, 5)), np.zeros((30, 5))], ids=["1", "2", "=", "0"]
)
def test_degenerate_rows(learner, X):
    model = clone(learner).fit(X)
    assert np.isfinite(model.components_).all() and np.isfinite(model.transform(X).data).all()
    if not isinstance(model, fb.KMeans):
        np.testing.assert_allclose(np.linalg.norm(model.components_, axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    "learner", [fb.KSVD(80, 3, max_iter=8), fb.LassoDictionary(80, max_iter=3), fb.KMeans(80)], ids=repr
)
def test_threads_and_earlier_fits_change_nothing(learner, monkeypatch):
    X, model, found = planted(9000)[0], clone(learner).set_params(random_state=1), []
    for threads in "1", "2":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        found.append(model.fit(X).components_)
    assert np.array_equal(*found)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
@pytest.mark.parametrize("learner", [fb.KSVD(48, 3, max_iter=8), fb.KMeans(20)], ids=repr)
def test_any_scale_is_learned_as_well(learner, factor):
    X, model = planted(1000)[0], clone(learner).set_params(random_state=0)
    scaled = X * np.float32(factor)
    assert model.fit(scaled).score(scaled) == pytest.approx(model.fit(X).score(X), abs=0.02)


@every_learner
def test_saved_and_pickled_models_code_alike(learner, tmp_path):
    X = planted(100)[0]
    model = clone(learner).fit(X)
    model.save(tmp_path / "m.safetensors")
    for copy in fb.load(tmp_path / "m.safetensors"), pickle.loads(pickle.dumps(model)):
        assert (copy.transform(X) != model.transform(X)).nnz == 0
        assert copy.history_ == model.history_ and copy.get_params() == model.get_params()


def test_partial_fit_learns_and_continues_after_loading(tmp_path):
    X, atoms = planted(6400)
    model = fb.LassoDictionary(48, 0.2, random_state=0)
    for batch in np.split(np.tile(X, (5, 1)), 250):
        model.partial_fit(batch)
    assert np.sum(np.abs(atoms @ model.components_.T).max(axis=1) > 0.98) >= 42
    model.save(tmp_path / "m.safetensors")
    loaded = fb.load(tmp_path / "m.safetensors").partial_fit(X[:64])
    assert len(loaded.history_) == 251 and 0 < np.abs(loaded.components_ - model.components_).max() < 0.05


def test_cosines():
    complete = fb.dct_dictionary((4, 6), 24)
    np.testing.assert_allclose(complete @ complete.T, np.eye(24), atol=1e-12)
    overcomplete = fb.dct_dictionary((8, 8), 256)
    assert (
        np.linalg.matrix_rank(overcomplete) == 64 and np.abs(overcomplete @ overcomplete.T - np.eye(256)).max() < 0.999
    )


@parametrize_with_checks([fb.KSVD(5, 2, max_iter=3), fb.LassoDictionary(5, max_iter=3), fb.KMeans(3)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
