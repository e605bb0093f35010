"""Dictionary learning on 8 × 8 photo patches, beside SPAMS and dictlearn; and the K-SVD paper's recovery test."""

import numpy as np
from harness import alone, header, ratio, row, timed
from photos import data_folder, unit_patches

import fewbits as fb

ALPHA, ATOMS, K, ITERATIONS = 0.15, 256, 8, 10


def objective(X, atoms):
    codes = fb.sparse_code(X, atoms, "lasso", alpha=ALPHA)
    return (np.sum((X - codes @ atoms) ** 2, dtype=float) / 2 + ALPHA * abs(codes).sum()) / len(X)


def train_dl(X):
    import spams

    seconds, atoms = timed(lambda: spams.trainDL(X.T, K=ATOMS, lambda1=ALPHA, batchsize=400, iter=1000, verbose=False))
    return seconds, atoms.T


def lasso_dictionary(X, max_iter):
    fb.LassoDictionary(8, max_iter=2).fit(X[:5000])  # loads the kernels
    model = fb.LassoDictionary(ATOMS, ALPHA, max_iter=max_iter, random_state=0)
    return timed(lambda: model.fit(X))[0], model.components_


def ksvd(X, escape):
    fb.KSVD(8, 2, max_iter=2, escape=escape).fit(X[:500])
    model = fb.KSVD(ATOMS, K, max_iter=ITERATIONS, init=X[:ATOMS], escape=escape, random_state=0)
    return timed(lambda: model.fit(X))[0] / model.n_iter_, model.components_


def dictlearn_ksvd(X, algorithm):
    from dictlearn import DictionaryLearning

    options = {"fit_algorithm": algorithm, "n_nonzero_coefs": K, "max_iter": ITERATIONS, "random_state": 0}
    model = DictionaryLearning(ATOMS, dict_init=X[:ATOMS].copy(), **options)
    return timed(lambda: model.fit(X))[0] / ITERATIONS, model.components_


def atoms_found(snr, seed, escape):
    rng = np.random.default_rng(seed)
    atoms = rng.uniform(-1, 1, (50, 20))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    X = np.einsum("nk,nkd->nd", rng.uniform(-1, 1, (1500, 3)), atoms[np.argsort(rng.random((1500, 50)))[:, :3]])
    X += rng.standard_normal(X.shape) * X.std() * 10 ** (-snr / 20)
    found = fb.KSVD(50, 3, max_iter=80, escape=escape, random_state=seed).fit(X).components_
    return np.sum(1 - np.abs(atoms @ found.T).max(axis=1) < 0.01)


def compare_l1(X, held_out):
    header("L1 learning", "seconds", "held-out objective")
    runs = {"spams.trainDL": (train_dl, X), "fewbits, default": (lasso_dictionary, X, None)}
    runs |= {f"fewbits, max_iter={n}": (lasso_dictionary, X, n) for n in (1, 2)}
    results = {}
    for name, run in runs.items():
        seconds, atoms = alone(*run)
        results[name] = seconds, objective(held_out, atoms)
        row(name, f"{seconds:.2f}", f"{results[name][1]:.5f}")
    (peer_seconds, target), (seconds, reached) = results["spams.trainDL"], results["fewbits, default"]
    if reached <= target:
        times = ratio("L1 dictionary learning, to a lower objective", "SPAMS", peer_seconds / seconds)
        print(f"\nThe default is {times} times as fast.")


def compare_ksvd(X):
    header("K-SVD", "seconds an iteration", "mean squared error")
    runs = {f"dictlearn, {name}": (dictlearn_ksvd, X, name) for name in ("aksvd", "ksvd")}
    runs |= {"fewbits": (ksvd, X, True), "fewbits, escape=False": (ksvd, X, False)}
    seconds = {}
    for name, run in (runs | {"fewbits, float32": (ksvd, X.astype(np.float32), True)}).items():
        seconds[name], atoms = alone(*run)
        row(name, f"{seconds[name]:.3f}", f"{np.sum((X - fb.sparse_code(X, atoms, k=K) @ atoms) ** 2) / len(X):.4f}")
    for name in "aksvd", "ksvd":
        ratio("A K-SVD iteration", f"dictlearn's {name}", seconds[f"dictlearn, {name}"] / seconds["fewbits"])


if __name__ == "__main__":
    data = data_folder(__doc__)
    X = unit_patches(data, 100_000)
    compare_l1(X, unit_patches(data, 20_000, held_out=True))
    print()
    compare_ksvd(X[:20_000].astype(np.float64))  # dictlearn's type
    print()
    header("atoms found of 50, mean of 20 trials", "10 dB", "20 dB", "30 dB", "no noise")
    row("fewbits", *(np.mean([atoms_found(snr, seed, True) for seed in range(20)]) for snr in (10, 20, 30, np.inf)))
