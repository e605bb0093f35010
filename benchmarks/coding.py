"""Signals a second of the coders, beside SPAMS, with the mean residual or objective that each reaches."""

import numpy as np
from harness import alone, best_seconds, header, ratio, row
from photos import data_folder, unit_patches

SHAPES = (64, 256, 8, 100_000), (256, 1024, 16, 20_000), (576, 4096, 32, 4000)


def gaussian(dim, n_atoms, n):
    rng = np.random.default_rng(0)
    X, atoms = (rng.standard_normal((count, dim), np.float32) for count in (n, n_atoms))
    return tuple(a / np.linalg.norm(a, axis=1, keepdims=True) for a in (X, atoms))


def learned(data, size, n_atoms, n):
    import fewbits as fb

    model = fb.LassoDictionary(n_atoms, max_iter=2, random_state=0).fit(unit_patches(data, 50_000, size))
    return unit_patches(data, n, size, held_out=True), model.components_


def cost(X, codes, atoms, alpha=None, k=None):
    error = np.sum((X - codes @ atoms) ** 2, dtype=float) / len(X)
    return error if alpha is None else error / 2 + alpha * abs(codes).sum() / len(X)


def ours(X, atoms, method, options):
    import fewbits as fb

    def code():
        return fb.sparse_code(X, atoms, method, **options)

    return len(X) / best_seconds(code), cost(X, code(), atoms, **options)


def theirs(X, atoms, options):
    import spams

    def code():
        if "k" in options:
            return spams.omp(X.T, atoms.T, L=options["k"], eps=0.0, lambda1=0.0)
        return spams.lasso(X.T, atoms.T, lambda1=options["alpha"])

    return len(X) / best_seconds(code), cost(X, code().T, atoms, **options)


def compare(name, X, atoms, methods, **options):
    X, atoms = np.ascontiguousarray(X), np.ascontiguousarray(atoms)
    peer_rate, peer_cost = alone(theirs, X, atoms, options)
    case = f"{name}, {X.shape[1]} × {len(atoms):,}, " + ", ".join(f"{key} = {value}" for key, value in options.items())
    for method in methods:
        rate, reached = alone(ours, X, atoms, method, options)
        row(
            method,
            case,
            f"{rate:,.0f}",
            f"{peer_rate:,.0f}",
            ratio("The lasso" if method == "lasso" else "OMP and OLS", "SPAMS", rate / peer_rate),
            f"{reached / peer_cost:.4f}",
        )


if __name__ == "__main__":
    data = data_folder(__doc__)
    header("method", "signals", "fewbits", "SPAMS", "ratio", "residual or objective, over SPAMS's")
    for dim, n_atoms, k, n in SHAPES:
        compare("Gaussian", *gaussian(dim, n_atoms, n), ["omp", "ols"], k=k)
    compare("patches", *alone(learned, data, 10, 600, 40_000), ["omp", "ols"], k=10)
    X, atoms = alone(learned, data, 8, 256, 40_000)
    compare("patches, float64", X.astype(float), atoms.astype(float), ["omp", "ols"], k=8)
    compare("patches", X, atoms, ["lasso"], alpha=0.15)
    compare("patches", X[:10_000], atoms, ["lasso"], alpha=0.03)
    compare("Gaussian", *gaussian(256, 1024, 5000), ["lasso"], alpha=0.12)
