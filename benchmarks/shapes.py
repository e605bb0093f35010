"""Every public job on odd shapes, at a small size and at ten times that, from Python or the shell.

Each case gets a process of its own and seeded random data. `growth` is the large time over the small one. The last
column is the time of a peer, or of the job's one dense product, on the large input.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from harness import alone, header, peak_gib, row, timed
from PIL import Image

import fewbits as fb

MODEL = "EleutherAI/pythia-70m"


def gaussian(n, dim, dtype=np.float32):
    return np.random.default_rng([n, dim]).standard_normal((n, dim)).astype(dtype)


def unit(n, dim, dtype):
    return (rows := gaussian(n, dim, dtype)) / np.linalg.norm(rows, axis=1, keepdims=True)


def values(n, width, ones=0.5, levels=2):
    rng = np.random.default_rng(n)
    return (rng.integers(1, levels, (n, width)) * (rng.random((n, width)) < ones)).astype(np.uint8)


def photo(n):
    side = int(n**0.5)
    return 128 + 80 * np.sin(np.arange(side) / 9)[:, None] * np.cos(np.arange(side) / 14) + 15 * gaussian(side, side)


def table(n, width=10, levels=200):
    words = pd.DataFrame(values(n, width // 2, 0.95, levels)).map("v{}".format)
    return pd.concat(
        [words, pd.DataFrame(gaussian(n, width - width // 2)).round(3)], axis=1, ignore_index=True
    ).add_prefix("c")


def table_model():
    """Codes such as v123 would be taken for identifiers."""
    return fb.TableModel(kinds={f"c{c}": "category" for c in range(5)}, max_epochs=1, random_state=0)


def text(n):
    return "".join(np.random.default_rng(n).choice(list("etaoin shrdlu"), n))


def words(n):
    """n tokens, or a few more."""
    common = "the of and to a in that he was it his is with as I had for at by on not be from but she you".split()  # noqa: SIM905
    return " ".join(np.random.default_rng(n).choice(common, n))


def documents(n):
    return pd.DataFrame({"text": [words(20 + i % 20) + f" {i}" for i in range(n)], "group": np.arange(n) % 4})


def with_missing(X):
    return np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)


def with_blanks(frame):
    return frame.mask(values(*frame.shape, 0.1) > 0)


def coding(method, dim, n_atoms, dtype=np.float32, **rule):
    def make(n):
        import spams

        X, atoms = unit(n, dim, dtype), unit(n_atoms, dim, dtype)

        def peer():
            if "k" in rule:
                return spams.omp(X.T, atoms.T, L=rule["k"], eps=0.0, lambda1=0.0)
            return spams.lasso(X.T, atoms.T, lambda1=rule.get("alpha", 1e-8), mode=2 if rule else 1)

        return lambda: fb.sparse_code(X, atoms, method, **rule), peer

    return make


def fitting(model, data, peer=None):
    def make(n):
        X = data(n)
        return lambda: model.fit(X), peer and (lambda: peer(X))

    return make


def using(model, data, method, peer=None, fitted_on=300, change=lambda X: X):
    def make(n):
        model.fit(data(fitted_on))
        X = n if method == "sample" else change(data(n))
        return lambda: getattr(model, method)(X), peer and (lambda: peer(model, X))

    return make


def calling(function, data):
    return lambda n: (lambda X=data(n): function(X), None)  # noqa: B008


def command(*arguments):
    line = [sys.executable, "-m", "fewbits", *map(str, arguments)]
    return lambda: subprocess.run(line, check=True, capture_output=True)


def workbook(n):
    table(n).to_excel("data.xlsx", index=False)
    model = table_model().fit(table(3000))
    return lambda: model.score_samples("data.xlsx"), None


def predicting(n):
    model, X = table_model().fit(table(3000)), table(n)
    return lambda: model.predict_proba(X, "c0"), None


def exporting(n):
    fb.Transcoder(n, 16, max_epochs=1).fit(gaussian(300, 512), gaussian(300, 512) ** 2).save("model")
    return command("export", "model", "--to", "sparsify", "--out", f"out{n}", "--overwrite"), None


def harvesting(n):
    def work():
        with tempfile.TemporaryDirectory() as cache:
            fb.harvest(MODEL, documents(n // 30), layer="all", site="transcoder", cache=cache, verbose=False)

    return work, None


def shell(line, data, fit=None):
    """`line` has {} for the data file."""

    def make(n):
        def saved(name, X):
            if isinstance(X, str):
                Path(name := f"{name}.txt").write_text(X)
            elif isinstance(X, pd.DataFrame):
                X.to_csv(name := f"{name}.csv", index=False)
            elif data is photo:
                Image.fromarray(X.clip(0, 255).astype(np.uint8)).save(name := f"{name}.png")
            else:
                np.save(name := f"{name}.npy", X)
            return name

        if fit:
            fit.fit(data(300), **({"labels": np.arange(300) % 10} if line.startswith("predict") else {})).save("model")
        return command(*line.format(saved("data", data(n)), n=n).split(), "--overwrite"), None

    return make


def cases(run, sweep):
    from sklearn import cluster, decomposition

    def means(X):
        return cluster.KMeans(200, max_iter=10).fit(X)

    def batches(X):
        return decomposition.MiniBatchDictionaryLearning(8, alpha=0.15, max_iter=2).fit(X)

    def product(model, X):
        return X @ model.encoder_.T

    def rows(dim, dtype=np.float32):
        return lambda n: gaussian(n, dim, dtype)

    def bits(width, ones=0.5, levels=2):
        return lambda n: values(n, width, ones, levels)

    def pictures(n):
        return values(n, 256, 0.9, 256).reshape(-1, 16, 16)

    @cache
    def labelled():
        return fb.MADE(**once).fit(values(300, 100), labels=np.arange(300) % 10)

    once, sae = {"max_epochs": 1, "random_state": 0}, fb.SparseAutoencoder
    jobs = {
        "omp, 3 × 50, k = 1": (30_000, coding("omp", 3, 50, k=1)),
        "omp, 64 × 256, k = 1": (10_000, coding("omp", 64, 256, k=1)),
        "omp, 3,000 × 1,000, k = 8, float64": (200, coding("omp", 3000, 1000, np.float64, k=8)),
        "omp, 256 × 1,024, k = 128": (100, coding("omp", 256, 1024, k=128)),
        "omp, from one row": (1, coding("omp", 256, 1024, k=16)),
        "lasso, 3 × 50": (30_000, coding("lasso", 3, 50, alpha=0.1)),
        "lasso, 3,000 × 1,000": (200, coding("lasso", 3000, 1000, alpha=0.03)),
        "basis pursuit, 32 × 96, float64": (200, coding("basis_pursuit", 32, 96, np.float64)),
        "KSVD.fit, 3 values": (10_000, fitting(fb.KSVD(16, 1, max_iter=5), rows(3))),
        "KSVD.fit, 3,000 values": (300, fitting(fb.KSVD(128, 4, max_iter=3), rows(3000))),
        "LassoDictionary.fit, 3 values": (3000, fitting(fb.LassoDictionary(8, max_iter=2), rows(3), batches)),
        "KMeans.fit, 3 values": (10_000, fitting(fb.KMeans(200, max_iter=10, escape=False), rows(3, float), means)),
        "KMeans.fit, 3,000 values": (500, fitting(fb.KMeans(200, max_iter=10, escape=False), rows(3000), means)),
        "autoencoder fit, 3 values, k = 1": (10_000, fitting(sae(64, 1, **once), rows(3))),
        "autoencoder fit, 3,000 values, k = 128": (1000, fitting(sae(2048, 128, **once), rows(3000))),
        "autoencoder transform, k = 128, float64": (
            2000,
            using(sae(4096, 128, **once), rows(256, float), "transform", product),
        ),
        "autoencoder transform, from one row": (1, using(sae(**once), rows(512), "transform", product)),
        "denoise, pixels": (60_000, calling(fb.denoise, photo)),
        "inpaint, pixels": (15_000, calling(lambda X: fb.inpaint(X, np.isnan(with_missing(X))), photo)),
        "denoise, colour": (60_000, calling(fb.denoise, lambda n: photo(n)[..., None] + gaussian(1, 3))),
        "denoise, a volume": (
            20,
            calling(fb.denoise, lambda n: photo(4096) + 15 * gaussian(n, 4096).reshape(n, 64, 64)),
        ),
        "denoise, a signal": (100_000, calling(fb.denoise, lambda n: np.sin(np.arange(n) / 9) + gaussian(n, 1)[:, 0])),
        "Transcoder.fit": (5000, calling(lambda X: fb.Transcoder(1024, 16, **once).fit(X, np.abs(X)), rows(128))),
        "MADE.fit, with labels": (2000, calling(lambda X: fb.MADE(**once).fit(X, labels=X[:, :3].sum(1)), bits(100))),
        "MADE.predict": (10_000, calling(lambda X: labelled().predict(X), bits(100))),
        "estimate_sigma": (400_000, calling(fb.estimate_sigma, photo)),
        "harvest, every layer, tokens": (2000, harvesting),
        "TableModel.predict_proba": (3000, predicting),
        "TableModel.transform": (1000, using(table_model(), table, "transform", change=with_blanks)),
        "TableModel.score_samples, Excel": (2000, workbook),
        "fewbits export, features": (2048, exporting),
        "audit": (1000, calling(fb.audit, lambda n: table(n, 8, 10))),
        "ChainRuleTable.fit, 16 bits": (50_000, fitting(fb.ChainRuleTable(), bits(16))),
        "BayesNet.fit, a tree of 1,000 sparse bits": (2000, fitting(fb.BayesNet("tree"), bits(1000, 0.02))),
        "BayesNet.fit, 200 categories": (10_000, fitting(fb.BayesNet("tree"), bits(10, 0.99, 200))),
        "NADE.impute, 100 bits": (5, using(fb.NADE(**once), bits(100), "impute", change=with_missing)),
        "Transformer.score_samples, characters": (10_000, using(fb.Transformer(**once), text, "score_samples")),
        "RNN.p_values, characters": (5000, using(fb.RNN(**once), text, "p_values")),
        "PixelCNN.sample, 16 × 16": (10, using(fb.PixelCNN(**once), pictures, "sample")),
        "TableModel.fit, 200 categories": (3000, fitting(table_model(), table)),
        "TableModel.explain, 200 categories": (3000, using(table_model(), table, "explain", fitted_on=3000)),
        "TableModel.explain, from one row": (1, using(table_model(), table, "explain")),
        "TableModel.sample, 300 columns": (200, using(table_model(), lambda n: table(n, 300, 5), "sample")),
    }
    for model in fb.FVSBN, fb.NADE, fb.MADE:
        for name, data in ("3,000 sparse bits", bits(3000, 0.02)), ("200 categories", bits(10, 0.99, 200)):
            jobs[f"{model.__name__}.fit, {name}"] = 500, fitting(model(**once), data)
        jobs[f"{model.__name__}.score_samples, 3 bits"] = 30_000, using(model(**once), bits(3), "score_samples")
        jobs[f"{model.__name__}.sample, 1,000 dense bits"] = 200, using(model(**once), bits(1000, 0.9), "sample")
    for n, line, data, model in (
        (1000, "encode model {} --out out.npz", rows(64), fb.KSVD(max_iter=2)),
        (2000, "fit ksvd {} --max-iter 5 --out out", rows(64), None),
        (60_000, "denoise {} --out out.png", photo, None),
        (500, "audit {} --out out.html", lambda n: table(n, 8, 10), None),
        (10_000, "score model {} --out out.csv", bits(100), fb.MADE(**once)),
        (10_000, "predict model {} --out out.csv", bits(100), fb.MADE(**once)),
        (5000, "fit transcoder {0} {0} --components 1024 --max-epochs 1 --out out", rows(128), None),
        (10_000, "sample model -n {n} --out out.csv", bits(100), fb.NADE(**once)),
        (1000, "report model {} --out out.html", bits(100), fb.MADE(**once)),
        (10_000, "score model {} --surprise --out out.jsonl", text, fb.Transformer(**once)),
        (10, "defend model {} --out out.npz", pictures, fb.PixelCNN(**once)),
        (5000, "impute model {} --out out.tsv", lambda n: with_blanks(table(n)), table_model()),
    ):
        name = " ".join(line.split()[: 2 if line.startswith("fit") else 1])
        jobs[f"fewbits {name}, {type(model).__name__}" if model else f"fewbits {name}"] = n, shell(line, data, model)
    return jobs | (questions(run) if run else {}) | (circuits(sweep) if sweep else {})


def asking(*arguments):
    """The last argument is the prompt or the query."""
    return lambda n: (command(*arguments, words(n)), None)


def questions(folder):
    run = cache(lambda: fb.load(folder))
    page = "--out", "out.html", "--overwrite"
    return {
        "explain, tokens": (20, calling(lambda prompt: run().explain(prompt), words)),
        "search, words": (20, calling(lambda query: run().search(query), words)),
        "steer, tokens of prompt": (20, calling(lambda prompt: run().steer(prompt, 7), words)),
        "compare, documents": (
            200,
            calling(lambda X: run().compare(X, column="text", by="group", verbose=False), documents),
        ),
        "fewbits explain": (20, asking("explain", folder, *page, "--prompt")),
        "fewbits steer": (20, asking("steer", folder, "--feature", 7, "--prompt")),
        "fewbits search": (20, asking("search", folder)),
        "fewbits compare": (200, shell(f"compare {folder} {{}} --column text --by group --out out.html", documents)),
    }


def circuits(folder):
    sweep = cache(lambda: fb.load(folder))
    return {
        "trace, tokens": (8, calling(lambda prompt: sweep().trace(prompt), words)),
        "fewbits trace": (8, asking("trace", folder, "--out", "out.html", "--overwrite", "--prompt")),
    }


def measure(name, run, sweep):
    import resource

    n, make = cases(run, sweep)[name]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        work, peer = make(n)
        small = min(timed(work)[0] for _ in range(2))
        work, peer = make(10 * n)
        large = min(timed(work)[0] for _ in range(2 if peer else 1))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20 if "fewbits" in name else peak_gib()
        beside = f"{min(timed(peer)[0] for _ in range(2)):.3g}" if peer else ""
    return f"{n:,}", f"{small:.3g}", f"{large:.3g}", f"{large / small:.1f}", f"{peak:.2f}", beside


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", default=[""], help="run only the cases that have one of these in their name"
    )
    parser.add_argument("--run", type=Path, help="a folder that fewbits features wrote, for the questions")
    parser.add_argument("--sweep", type=Path, help="one with a transcoder for each layer, for trace")
    options = parser.parse_args()
    folders = [folder and folder.resolve() for folder in (options.run, options.sweep)]
    header("case", "small size", "seconds", "ten times", "growth", "peak, GiB", "beside")
    for name in cases(*folders):
        if any(word in name for word in options.words):
            row(name, *alone(measure, name, *folders))
