import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog, nnls
from sklearn.linear_model import Lasso, orthogonal_mp

import fewbits as fb
from fewbits.dictionary import coders

GREEDY = "mp", "omp", "ols"
SETTINGS = {m: {"k": 5} for m in GREEDY} | {"lasso": {"alpha": 0.3}, "ista": {"alpha": 0.3}, "basis_pursuit": {}}
every_method = pytest.mark.parametrize("method", SETTINGS)


def problem(n=30, dim=16, n_atoms=40, seed=0):
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal((n_atoms, dim))
    return rng.standard_normal((n, dim)), atoms / np.linalg.norm(atoms, axis=1, keepdims=True)


def code(X, atoms, method, **options):
    return fb.sparse_code(X, atoms, method, **SETTINGS[method] | options).toarray()


def errors(X, codes, atoms):
    return np.sum((X - codes @ atoms) ** 2, axis=1)


def test_omp_agrees_with_scikit_learn():
    X, atoms = problem()
    codes = fb.sparse_code(X, atoms, k=6)
    assert isinstance(codes, sparse.csr_array) and codes.has_canonical_format
    np.testing.assert_allclose(codes.toarray(), orthogonal_mp(atoms.T, X.T, n_nonzero_coefs=6).T, atol=1e-9)
    bounded = fb.sparse_code(X / np.linalg.norm(X, axis=1, keepdims=True), atoms, max_error=0.1).toarray()
    np.testing.assert_allclose(bounded, orthogonal_mp(atoms.T, X.T / np.linalg.norm(X, axis=1), tol=0.1).T, atol=1e-9)


def test_ols_adds_the_atom_that_leaves_least():
    X, atoms = problem(n=6)
    for x, found in zip(X, code(X, atoms, "ols")):
        chosen = []
        for _ in range(5):
            left = {a: np.linalg.lstsq(atoms[[*chosen, a]].T, x)[1][0] for a in range(40) if a not in chosen}
            chosen.append(min(left, key=left.get))
        assert sorted(chosen) == found.nonzero()[0].tolist()
        np.testing.assert_allclose(found[chosen], np.linalg.lstsq(atoms[chosen].T, x)[0])


def test_matching_pursuit_follows_its_definition():
    X, atoms = problem()
    for x, found in zip(X, code(X, atoms, "mp", k=9)):
        z = np.zeros(40)
        while np.count_nonzero(z) < 9:
            correlations = atoms @ (x - z @ atoms)
            z[np.abs(correlations).argmax()] += correlations[np.abs(correlations).argmax()]
        np.testing.assert_allclose(found, z, atol=1e-9)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(("method", "options"), [("lasso", {}), ("ista", {}), ("ista", {"momentum": False})])
def test_lasso_agrees_with_scikit_learn(method, options, positive):
    X, atoms = problem()
    atoms *= np.linspace(0.5, 2, 40)[:, None]
    peer = Lasso(0.3 / 16, fit_intercept=False, positive=positive, tol=1e-13, max_iter=10**6).fit(atoms.T, X.T)
    found = code(X, atoms, method, positive=positive, max_iter=50_000, **options)
    np.testing.assert_allclose(found, peer.coef_, atol=1e-8 if method == "lasso" else 1e-4)


@pytest.mark.parametrize("positive", [False, True])
def test_basis_pursuit_agrees_with_a_linear_program(positive):
    X, atoms = problem(n=10, n_atoms=70)
    signed = atoms if positive else np.vstack([atoms, -atoms])
    for x, z in zip(X, code(X, atoms, "basis_pursuit", positive=positive)):
        np.testing.assert_allclose(z @ atoms, x, atol=1e-8)
        assert np.abs(z).sum() == pytest.approx(linprog(np.ones(len(signed)), A_eq=signed.T, b_eq=x).fun)


def test_noisy_basis_pursuit_is_the_lasso_that_meets_the_bound():
    X, atoms = problem(n=8)
    for x, z in zip(X, code(X, atoms, "lasso")):
        np.testing.assert_allclose(
            code(x, atoms, "basis_pursuit", max_error=np.sum((x - z @ atoms) ** 2))[0], z, atol=1e-6
        )


def test_positive_omp_is_non_negative_least_squares_on_its_atoms():
    X, atoms = problem()
    for x, z in zip(X, code(X, atoms, "omp", positive=True)):
        assert np.count_nonzero(z) == 5
        np.testing.assert_allclose(z[z != 0], nnls(atoms[z != 0].T, x)[0])
    assert code(X, atoms, "mp", positive=True).min() == 0


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 90), st.floats(1e-3, 2), st.sampled_from(["f4", "f8"]))
def test_lasso_codes_meet_the_optimality_condition(seed, dim, n_atoms, alpha, dtype):
    X, atoms = problem(8, dim, n_atoms, seed)
    codes = code(X.astype(dtype), atoms, "lasso", alpha=alpha)
    correlations, slack = (X - codes @ atoms) @ atoms.T, 2e-3 if dtype == "f4" else 1e-8
    assert np.abs(correlations).max() <= alpha + slack
    np.testing.assert_allclose(correlations[codes != 0], alpha * np.sign(codes[codes != 0]), atol=slack)


@given(
    st.integers(0, 999), st.integers(1, 20), st.integers(1, 150), st.integers(1, 30), st.sampled_from(["omp", "ols"])
)
def test_residuals_are_orthogonal_to_the_chosen_atoms(seed, dim, n_atoms, k, method):
    X, atoms = problem(8, dim, n_atoms, seed)
    codes = code(X, atoms, method, k=k)
    assert (np.count_nonzero(codes, axis=1) == min(k, dim, n_atoms)).all()
    np.testing.assert_allclose(((X - codes @ atoms) @ atoms.T)[codes != 0], 0, atol=1e-7)


@every_method
def test_missing_entries_are_as_if_absent(method):
    X, atoms = problem(n=6)
    missing = np.random.default_rng(1).random(X.shape) < 0.25
    found = code(np.where(missing, np.nan, X), atoms, method, missing=missing)
    for x, gone, z in zip(X, missing, found):
        np.testing.assert_allclose(z, code(x[~gone], atoms[:, ~gone], method)[0], atol=1e-4)


@every_method
def test_no_gram_matrix_gives_the_same_codes(method, monkeypatch):
    X, atoms = problem()
    expected = code(X, atoms, method)
    np.testing.assert_allclose(code(X[3], atoms, method)[0], expected[3], atol=1e-7)
    monkeypatch.setattr(coders, "LARGEST_GRAM", 0)
    np.testing.assert_allclose(code(X, atoms, method), expected, atol=1e-7)


@pytest.mark.parametrize("method", GREEDY)
def test_greedy_coders_ignore_the_atoms_lengths(method):
    X, atoms = problem()
    lengths = np.resize([0.1, 1, 10], 40)
    np.testing.assert_allclose(code(X, atoms * lengths[:, None], method) * lengths, code(X, atoms, method))


@every_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_close_and_zero_atoms(method, dtype):
    X, atoms = problem(dim=8, n_atoms=5)
    atoms = np.vstack([atoms, atoms[:2], np.zeros(8), atoms[2:] + 1e-4 * problem(3, 8, seed=5)[0]]).astype(dtype)
    codes = code(X.astype(dtype), atoms, method, **({"k": 8} if method in GREEDY else {}))
    assert np.isfinite(codes).all()
    assert (errors(X, codes, atoms) <= np.sum(X**2, axis=1)).all()


@every_method
def test_nothing_to_explain_gives_an_empty_code(method):
    X, atoms = problem()
    assert not code(np.zeros((2, 16)), atoms, method).any()
    if method not in ("lasso", "ista"):
        assert not code(X, atoms, method, max_error=100).any()


@pytest.mark.parametrize("method", GREEDY)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_greedy_coders_stop_when_done(method, dtype):
    atoms = np.linalg.qr(problem(16)[0])[0].astype(dtype)
    assert fb.sparse_code(3 * atoms[2] - atoms[7], atoms, method, k=8).indices.tolist() == [2, 7]
    flat = problem(dim=3)[1] @ atoms[:3]
    if method != "mp":
        assert np.count_nonzero(code(problem()[0].astype(dtype), flat, method, k=99), axis=1).max() == 3


@every_method
@pytest.mark.parametrize("factor", [1e-20, 1e-4, 1e20])
def test_scale_changes_only_the_values(method, factor):
    X, atoms = (a.astype(np.float32) for a in problem())
    scaled = code(
        X * np.float32(factor), atoms, method, **({"alpha": 0.3 * factor} if "alpha" in SETTINGS[method] else {})
    )
    np.testing.assert_allclose(scaled / factor, code(X, atoms, method), atol=1e-2 if method == "ista" else 1e-3)


@every_method
def test_any_layout_and_type(method, tmp_path):
    X, atoms = np.random.default_rng(0).integers(0, 9, (20, 16)), problem()[1]
    np.save(tmp_path / "x.npy", X.astype(float))
    expected = code(X.astype(float), atoms, method)
    forms = X.astype("u1"), X, np.asfortranarray(X, float), X.repeat(2, 1)[:, ::2], np.load(tmp_path / "x.npy", "r")
    for form in (*forms, X.astype(">f8"), X.tolist()):
        found = code(form, atoms, method)
        assert found.dtype == np.float64 and np.array_equal(form, X)
        np.testing.assert_allclose(found, expected, atol=1e-9)
    half, single = code(X.astype("f2"), atoms, method), code(X.astype("f4"), atoms, method)
    assert single.dtype == np.float32 and np.array_equal(half, single)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.where(np.eye(30, 16, -17), np.nan, 1)}, "NaN in row 17"),
        ({"X": np.full((2, 16), np.inf)}, "infinity in row 0"),
        ({"X": np.ones((2, 16), complex)}, "Complex"),
        ({"X": np.ones((2, 40))}, "Atoms are rows"),
        ({"k": None}, "needs k or max_error"),
        ({"alpha": 1.0}, "not alpha"),
        ({"method": "lars"}, "one of mp"),
        ({"method": "ols", "positive": True}, "non-negative"),
        ({"missing": np.ones(3, bool)}, "missing must be"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(fb.InputError, match=message):
        fb.sparse_code(**dict(zip(("X", "atoms"), problem()), k=3) | change)


def test_a_relu_encoder_is_one_non_negative_ista_step():
    X, atoms = problem(n=200)
    step, alpha = 1 / np.linalg.norm(atoms, 2) ** 2, 0.5
    sae = fb.SparseAutoencoder(40, 4, "relu", random_state=0).partial_fit(X)
    sae.mean_, sae.encoder_ = np.zeros(16), (step * atoms).astype(np.float32)
    sae.encoder_bias_ = np.full(40, -step * alpha, np.float32)
    one_step = code(X, atoms, "ista", alpha=alpha, positive=True, max_iter=1)
    assert one_step.any()
    np.testing.assert_allclose(sae.transform(X).toarray(), one_step, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("missing", [None, np.arange(16) % 5 == 0])
def test_ista_reaches_the_optimum_under_a_small_penalty(dtype, missing):
    X, atoms = (array.astype(dtype) for array in problem(n=6))
    for alpha in 1e-2, 1e-3, 1e-5:
        exact = code(X, atoms, "lasso", alpha=alpha, missing=missing)
        np.testing.assert_allclose(code(X, atoms, "ista", alpha=alpha, missing=missing), exact, atol=0.02)
