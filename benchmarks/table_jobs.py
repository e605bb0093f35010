"""TableModel with defaults, beside scikit-learn: outliers, imputation, samples and speed."""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import alone, header, peak_gib, row, timed
from sklearn.ensemble import (
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import fewbits as fb

# Every other set by name was for choosing settings.
TUNING_SETS = "annthyroid cardio hepatitis landsat lymphography satimage-2 thyroid vowels wilt wpbc"
OTHER_SETS = "breastw fault ionosphere letter optdigits shuttle vertebral wbc wine yeast"
MAX_ANOMALY_ROWS = 12_000
TABLES = "penguins", "titanic", "mushrooms", "taxis", "adult"


def read(data, name):
    dates = ["pickup", "dropoff"] if name == "taxis" else None
    return pd.read_csv(data / "tables" / f"{name}.csv", na_values="?", parse_dates=dates)


def in_seconds(table):
    dates = table.select_dtypes("datetime")
    return table.assign(**{name: (dates[name] - pd.Timestamp("2019-03-01")).dt.total_seconds() for name in dates})


def seeds_for(n_rows, seed):
    """A small table's result varies much with the split."""
    return range(seed, seed + (3 if n_rows <= 1000 else 1))


def is_number(column):
    return column.dtype.kind in "if"


def peer_scores(train, test, seed):
    scaler = StandardScaler().fit(train)
    distances = NearestNeighbors(n_neighbors=5).fit(scaler.transform(train)).kneighbors(scaler.transform(test))[0]
    return -IsolationForest(random_state=seed).fit(train).score_samples(test), distances.mean(axis=1)


def anomaly_split(data, name, seed):
    """Half of the normal rows to fit on, and the rest with their labels."""
    X, y = (np.load(data / "anomaly" / f"{name}.npz")[key] for key in "Xy")
    generator = np.random.default_rng(seed)
    if len(y) > MAX_ANOMALY_ROWS:
        kept = generator.choice(len(y), MAX_ANOMALY_ROWS, replace=False)
        X, y = X[kept], y[kept]
    train = generator.permutation(np.flatnonzero(y == 0))[: np.sum(y == 0) // 2]
    test = np.setdiff1d(np.arange(len(y)), train)
    return X[train], X[test], y[test]


def anomalies(data, first_seed, names):
    header("AUROC", "p_value", "log_probability", "Isolation Forest", "five neighbours")
    means = []
    for name in names.split():
        results = []
        for seed in seeds_for(len(np.load(data / "anomaly" / f"{name}.npz")["y"]), first_seed):
            train, test, labels = anomaly_split(data, name, seed)
            explained = fb.TableModel(random_state=seed).fit(train).explain(test, columns=False)
            scores = -explained.p_value, -explained.log_probability, *peer_scores(train, test, seed)
            results.append([roc_auc_score(labels, score) for score in scores])
        means.append(np.mean(results, axis=0))
        row(name, *(f"{value:.3f}" for value in means[-1]))
    row("mean", *(f"{value:.4f}" for value in np.mean(means, axis=0)))


def tuning_sets(data, seed):
    anomalies(data, seed, TUNING_SETS)


def other_sets(data, seed):
    anomalies(data, seed, OTHER_SETS)


def miss_forest(table, seed):
    """Stekhoven and Bühlmann (2012): 100 trees, √p columns a split, until the fillings stop settling."""
    table = in_seconds(table)
    numeric = np.array([is_number(column) for _, column in table.items()])
    missing = table.isna().to_numpy()
    coded = [(cells.to_numpy(float), None) if is_number(cells) else pd.factorize(cells) for _, cells in table.items()]
    X = np.column_stack([codes for codes, _ in coded]).astype(float)
    for c, known in enumerate(~missing.T):
        X[~known, c] = X[known, c].mean() if numeric[c] else np.bincount(X[known, c].astype(int)).argmax()
    changes = np.array([np.inf, np.inf])
    for _ in range(10):
        before = X.copy()
        for c in np.argsort(missing.sum(axis=0)):
            forest = RandomForestRegressor(min_samples_leaf=5) if numeric[c] else RandomForestClassifier()
            forest.set_params(max_features="sqrt", n_jobs=-1, random_state=seed)
            others, gaps = np.delete(X, c, axis=1), missing[:, c]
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
    errors, filled = [], in_seconds(filled)
    for name, column in in_seconds(table).items():
        truth, guess = column[hidden[name]], filled[name][hidden[name]]
        if is_number(column):
            errors.append(np.sqrt(np.mean((truth - guess) ** 2)) / column.std())
        else:
            errors.append(np.mean(truth != guess))
    return np.mean(errors), seconds


def imputation(data, first_seed):
    header("imputation error", "fewbits", "seconds", "missForest", "seconds")
    for name in TABLES:
        table, cells = read(data, name), []
        for method in our_imputation, miss_forest:
            runs = [alone(imputation_error, method, table, seed) for seed in seeds_for(len(table), first_seed)]
            cells += (f"{value:.{digits}f}" for value, digits in zip(np.mean(runs, axis=0), (4, 0)))
        row(name, *cells)


def detection(real, sampled):
    """How well XGBoost tells them apart: the mean AUROC of three folds."""
    both = pd.get_dummies(pd.concat([real, sampled]), dtype=np.float32).to_numpy(np.float32)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    return cross_val_score(XGBClassifier(), both, np.arange(len(both)) < len(real), cv=folds, scoring="roc_auc").mean()


def closeness_rows(model):
    sampled, held_out = model.closeness_["drawn"], model.closeness_["held_out"]
    row("median distance to a training row", f"{np.median(sampled):.4f}", f"{np.median(held_out):.4f}")
    row("copies of a training row", f"{np.mean(sampled == 0):.1%}", f"{np.mean(held_out == 0):.1%}")


def taxi_figures(trips, boroughs):
    minutes = (trips.dropoff - trips.pickup).dt.total_seconds() / 60
    wrong_borough = np.zeros(len(trips), bool)
    for end in "pickup", "dropoff":
        right, written = trips[f"{end}_zone"].map(boroughs), trips[f"{end}_borough"]
        wrong_borough |= right.notna() & written.notna() & (right != written)
    return {
        "end before they start": f"{np.mean(minutes < 0):.2%}",
        "total below its parts": f"{np.mean(trips.total < trips.fare + trips.tip + trips.tolls - 0.005):.2%}",
        "zone in the wrong borough": f"{wrong_borough.mean():.2%}",
        "correlation of duration and distance": f"{minutes.corr(trips.distance):.3f}",
        "start from 2 to 6 in the morning": f"{trips.pickup.dt.hour.between(2, 5).mean():.1%}",
        "fare in steps of 0.50": f"{np.mean(trips.fare % 0.5 == 0):.1%}",
    }


def taxis(data, seed):
    table = read(data, "taxis").sample(frac=1, random_state=seed)
    train, test = table[:-1000], table[-1000:]
    boroughs = {}
    for end in "pickup", "dropoff":
        boroughs |= dict(table[[f"{end}_zone", f"{end}_borough"]].dropna().to_numpy().tolist())
    model = fb.TableModel(random_state=seed).fit(train)
    sampled = model.sample(len(train), seed)
    header("taxis", "sampled", "real")
    for (name, ours), real in zip(taxi_figures(sampled, boroughs).items(), taxi_figures(table, boroughs).values()):
        row(name, ours, real)

    def with_remainders(trips):
        trips = in_seconds(trips)
        rest = (trips.total - trips.fare - trips.tip - trips.tolls).round(2)
        return trips.assign(duration=trips.dropoff - trips.pickup, rest=rest)

    row("AUROC of XGBoost", f"{detection(with_remainders(train), with_remainders(sampled)):.3f}", "")
    closeness_rows(model)
    errors = (model.impute(test.assign(dropoff=pd.NaT)).dropoff - test.dropoff).dt.total_seconds() / 60
    row("minutes by which a filled drop-off is out", f"{errors.abs().mean():.1f}", "")


def adult(data, seed):
    table = read(data, "adult")
    header("adult", "sampled", "held-out")
    seconds, model = timed(lambda: fb.TableModel(random_state=seed).fit(table))
    row("seconds to fit", f"{seconds:.0f}", "")
    row("AUROC of XGBoost", f"{detection(table, model.sample(len(table), seed)):.3f}", "")
    closeness_rows(model)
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


def fit_wide(seed):
    table = np.random.default_rng(seed).normal(size=(100, 4000)).round(3)
    seconds, _ = timed(lambda: fb.TableModel(random_state=seed).fit(table))
    return f"{seconds:.0f}", f"{peak_gib():.2f} GiB"


def wide(data, seed):
    row("seconds to fit 100 rows of 4,000 columns", *alone(fit_wide, seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds tables/NAME.csv and anomaly/NAME.npz")
    parser.add_argument("--seed", type=int, default=10, help="for splits and hidden cells")
    parts = ["tuning_sets", "other_sets", "imputation", "taxis", "adult", "wide"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for part in options.parts:
        if fitted := globals()[part](options.data, options.seed):
            million(*fitted)
