"""TableModel with defaults, beside scikit-learn: odd rows, swapped cells, imputation, samples and speed."""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import alone, header, row, timed
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import fewbits as fb

ANOMALY_SETS = "breastw", "cardio", "ionosphere", "satimage-2", "thyroid", "vowels"
TABLES = "penguins", "titanic", "mushrooms", "adult"


def read(data, name):
    return pd.read_csv(data / "tables" / f"{name}.csv", na_values="?")


def is_number(column):
    return column.dtype.kind in "if"


def peer_scores(train, test, seed):
    scaler = StandardScaler().fit(train)
    distances = NearestNeighbors(n_neighbors=5).fit(scaler.transform(train)).kneighbors(scaler.transform(test))[0]
    return -IsolationForest(random_state=seed).fit(train).score_samples(test), distances.mean(axis=1)


def anomalies(data, seeds):
    header("AUROC", "p_value", "log_probability", "Isolation Forest", "five neighbours")
    means = []
    for name in ANOMALY_SETS:
        X, y = (np.load(data / "anomaly" / f"{name}.npz")[key] for key in "Xy")
        found = []
        for seed in seeds:
            train = np.random.default_rng(seed).permutation(np.flatnonzero(y == 0))[: np.sum(y == 0) // 2]
            test = np.setdiff1d(np.arange(len(y)), train)
            model = fb.TableModel(random_state=seed).fit(X[train])
            ours = -model.p_values(X[test]), -model.score_samples(X[test])
            found.append([roc_auc_score(y[test], own) for own in (*ours, *peer_scores(X[train], X[test], seed))])
        means.append(np.mean(found, axis=0))
        row(name, *(f"{value:.3f}" for value in means[-1]))
    row("mean", *(f"{value:.4f}" for value in np.mean(means, axis=0)))


def miss_forest(table, seed):
    """Stekhoven and Bühlmann (2012): 100 trees, √p columns a split, until the fillings stop settling."""
    numeric, holes = np.array([is_number(own) for _, own in table.items()]), table.isna().to_numpy()
    coded = [(own.to_numpy(float), None) if is_number(own) else pd.factorize(own) for _, own in table.items()]
    X = np.column_stack([codes for codes, _ in coded]).astype(float)
    for c, known in enumerate(~holes.T):
        X[~known, c] = X[known, c].mean() if numeric[c] else np.bincount(X[known, c].astype(int)).argmax()
    changes = np.array([np.inf, np.inf])
    for _ in range(10):
        before = X.copy()
        for c in np.argsort(holes.sum(axis=0)):
            forest = RandomForestRegressor(min_samples_leaf=5) if numeric[c] else RandomForestClassifier()
            forest.set_params(max_features="sqrt", n_jobs=-1, random_state=seed)
            others, gaps = np.delete(X, c, axis=1), holes[:, c]
            X[gaps, c] = forest.fit(others[~gaps], X[~gaps, c]).predict(others[gaps])
        now = np.array([np.sum((X - before)[:, numeric] ** 2), np.sum((before != X)[:, ~numeric])])
        if np.all(now >= changes):
            X = before
            break
        changes = now
    return pd.DataFrame({n: x if v is None else v[x.astype(int)] for n, x, (_, v) in zip(table, X.T, coded)})


def our_imputation(table, seed):
    return fb.TableModel(random_state=seed).fit(table).impute(table)


def imputation_error(method, table, seed):
    hidden = (np.random.default_rng(seed).random(table.shape) < 0.2) & table.notna()
    seconds, filled = timed(lambda: method(table.mask(hidden), seed))
    errors = []
    for name, own in table.items():
        truth, guess = own[hidden[name]], filled[name][hidden[name]]
        errors.append(np.sqrt(np.mean((truth - guess) ** 2)) / own.std() if is_number(own) else np.mean(truth != guess))
    return np.mean(errors), seconds


def imputation(data, seeds):
    header("imputation error", "fewbits", "seconds", "missForest", "seconds")
    for name in TABLES:
        table, cells = read(data, name), []
        for method in our_imputation, miss_forest:
            runs = [alone(imputation_error, method, table, seed) for seed in seeds[: 1 if len(table) > 1000 else None]]
            cells += (f"{value:.{digits}f}" for value, digits in zip(np.mean(runs, axis=0), (4, 0)))
        row(name, *cells)


def with_swaps(table, generator):
    table, swapped = table.copy(), np.full(len(table), None)
    for r in generator.choice(len(table), len(table) // 20, replace=False):
        c = generator.choice(np.flatnonzero(table.iloc[r].notna()))
        others = table.iloc[:, c].dropna()
        table.iloc[r, c], swapped[r] = generator.choice(others[others != table.iloc[r, c]]), table.columns[c]
    return table, swapped


def adult(data, seeds):
    generator, table = np.random.default_rng(seed := seeds[0]), read(data, "adult")
    table = table.iloc[generator.permutation(len(table))].reset_index(drop=True)
    train, test = table[: len(table) * 4 // 5], table[len(table) * 4 // 5 :]
    header("adult", "fewbits", "beside")
    seconds, model = timed(lambda: fb.TableModel(random_state=seed).fit(train))
    row("seconds to fit", f"{seconds:.0f}", "")

    altered, swapped = with_swaps(test, generator)
    found, odd, dummies = (
        model.explain(altered),
        pd.notna(swapped),
        pd.get_dummies(pd.concat([train, altered]), dtype=float),
    )
    forest, near = (roc_auc_score(odd, own) for own in peer_scores(*np.split(dummies.to_numpy(), [len(train)]), seed))
    row(
        "AUROC for a swapped cell",
        f"{roc_auc_score(odd, -found.p_value):.3f}",
        f"{forest:.3f} forest, {near:.3f} neighbours",
    )
    row("the swapped column is named", f"{np.mean(found.odd_column[odd] == swapped[odd]):.1%}", "")
    row("ordinary rows with p ≤ 0.05", f"{np.mean(found.p_value[~odd] <= 0.05):.1%}", "")

    drawn = model.sample(len(test), seed)
    both = pd.concat([drawn, test]).apply(lambda own: own if is_number(own) else own.astype("category"))
    judge, is_real = HistGradientBoostingClassifier(random_state=seed), np.arange(len(both)) >= len(drawn)
    row("AUROC, drawn against held-out", f"{cross_val_score(judge, both, is_real, scoring='roc_auc').mean():.3f}", "")
    copies = [len(rows.merge(train.drop_duplicates())) for rows in (drawn, test)]
    row(f"copies of training rows in {len(test):,}", copies[0], f"{copies[1]} held-out")
    return model, table


def million(model, table):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model"))
        table.sample(10**6, replace=True, random_state=0).to_csv(Path(folder, "rows.csv"), index=False)
        command = [sys.executable, "-m", "fewbits", "score", "model", "rows.csv", "--no-explain", "--out", "out.csv"]
        row("seconds to score a million rows", *alone(measured, command, folder))


def measured(command, folder):
    seconds, _ = timed(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))
    return f"{seconds:.0f}", f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds tables/NAME.csv and anomaly/NAME.npz")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12], help="for splits and hidden cells")
    parser.add_argument("--parts", nargs="+", default=["anomalies", "imputation", "adult"])
    options = parser.parse_args()
    for part in options.parts:
        if fitted := globals()[part](options.data, options.seeds):
            million(*fitted)
