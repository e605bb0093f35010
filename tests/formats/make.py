"""Writes a small file of each kind that no earlier release has left here, into a folder named for this release.

Run it when a release adds a class or changes a format. Never rewrite an earlier folder.
"""

import json
import sys
from pathlib import Path

import numpy as np

import fewbits as fb

HERE = Path(__file__).parent
GRID = np.arange(400).reshape(100, 4)
ROWS, BITS, TEXT = np.sin(GRID**2.0), GRID**2 // 7 % 2, "the cat sat on the mat. 한 " * 20
TABLE = {"id": [f"k{n}" for n in range(100)], "kind": ["a", "b"] * 50, "day": ["2020-01-02", "2021-03-04"] * 50}

LABELS = {0: "=cats, 한", 1: "mats"}


def data_for(model):
    if hasattr(model, "kinds"):
        import pandas as pd

        if model.depth == 1:  # the one with parts of dates and a curve
            day = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(300) ** 3 % 997, "D")
            weight, height = 50 + np.arange(300) ** 2 % 499 / 10, 1.5 + np.arange(300) ** 3 % 491 / 1000
            table = pd.DataFrame({"day": day, "month": day.month, "weekday": day.day_name()})
            return table.assign(weight=weight.round(1), height=height.round(3), bmi=(weight / height**2).round(2))
        if model.missing:  # the one with rules, a calendar and missing cells
            start = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(200) ** 3 % 99991, "min")
            a, b = (np.arange(400) ** 2 % 997).reshape(2, -1)
            table = pd.DataFrame({"start": start, "end": start + pd.to_timedelta(a, "s"), "a": a, "b": b, "sum": a + b})
            return table.assign(town=["x", "y", "z", "w"] * 50, land=["p", "q"] * 100, size=[-1, *range(9)] * 20)
        return pd.DataFrame(TABLE | {"size": ROWS[:, 0].round(2)})
    if hasattr(model, "subwords"):
        return TEXT
    if isinstance(model, fb.PixelCNN):
        return (GRID % 50 if model.depth == 1 else BITS * 255).reshape(-1, 2, 2)
    return BITS if hasattr(model, "score_samples") else ROWS


def answers(loaded):
    """What later releases must still compute from the file."""
    if hasattr(loaded, "runs"):
        return [answers(run) for run in loaded.runs]
    if hasattr(loaded, "examples"):
        return [loaded.metrics["fvu"], *(example.activation for example in loaded.examples(0, 2))]
    if hasattr(loaded, "score_samples"):
        p_values = loaded.p_values(data_for(loaded))[:5] if len(loaded.calibration_) else []
        return [*loaded.score_samples(data_for(loaded))[:5], *p_values]
    if isinstance(loaded, fb.Transcoder):
        return loaded.predict(ROWS[:3]).tolist()
    return loaded.inverse_transform(loaded.transform(ROWS[:3])).tolist()


def models():
    brief = {"max_epochs": 2}
    yield from {"ksvd": fb.KSVD(6, 2), "lasso": fb.LassoDictionary(6), "kmeans": fb.KMeans(3)}.items()
    yield from {"chain-rule": fb.ChainRuleTable(), "bayes-net": fb.BayesNet("tree"), "fvsbn": fb.FVSBN(**brief)}.items()
    yield from {
        "nade": fb.NADE(3, **brief),
        "made": fb.MADE((3,), **brief),
        "auto": fb.AutoDensity(max_models=2),
    }.items()
    yield from {"rnn": fb.RNN(width=2, **brief), "transformer": fb.Transformer(4, 1, heads=1, **brief)}.items()
    yield "pixelcnn", fb.PixelCNN(2, 1, **brief)
    yield from {
        "labelled-fvsbn": fb.FVSBN(**brief),
        "labelled-nade": fb.NADE(3, **brief),
        "labelled-made": fb.MADE((3,), **brief),
        "palette-pixelcnn": fb.PixelCNN(2, 2, lstm_width=2, **brief),
        "labelled-pixelcnn": fb.PixelCNN(2, 1, lstm_width=2, **brief),
    }.items()
    for kind in "topk", "relu", "batchtopk", "jumprelu", "matryoshka":
        yield kind, fb.SparseAutoencoder(6, 2, kind, **brief)
    yield "transcoder", fb.Transcoder(6, 2, "jumprelu", **brief)
    if "TableModel" in dir(fb):
        yield from {"table": fb.TableModel(width=4, **brief), "centred": fb.CentredDictionary(6, 2)}.items()
    yield "table-rules", fb.TableModel(width=4, missing=[-1], **brief)
    yield "table-curves", fb.TableModel(width=4, depth=1, **brief)


def write_runs(folder, kept):
    sys.path.insert(0, str(HERE.parent))
    from support import tiny_language_model, tiny_tokenizer

    texts = [" ".join(words) for words in np.random.default_rng(0).choice(TEXT.split()[:7], (40, 40))]
    kinds = {
        "run": {},
        "sweep": {"n_components": [2]},
        "labelled-run": {},
        "transcoders": {"site": "transcoder", "layer": [0, 1]},
    }
    shared = {"n_components": 2, "k": 1, "context": 8, "tokenizer": tiny_tokenizer()}
    for name in kinds.keys() - kept:
        result = fb.features(tiny_language_model("neox"), texts, folder / name, **shared | kinds[name])
        if name == "labelled-run":
            for feature, label in LABELS.items():
                result.label(feature, label)


if __name__ == "__main__":
    folder, kept = HERE / fb.__version__, {path.stem for path in HERE.glob("*/*")}
    for name, model in models():
        if name not in kept:
            targets = [ROWS[:, :3] ** 2] if isinstance(model, fb.Transcoder) else []
            labels = {"labels": TABLE["kind"]} if name.startswith("labelled") else {}
            model.set_params(random_state=0).fit(data_for(model), *targets, **labels)
            model.save(folder / f"{name}.safetensors")
    write_runs(folder, kept)
    results = {path.name: answers(fb.load(path)) for path in sorted(folder.iterdir())}
    record = HERE / f"{fb.__version__}.json"
    earlier = json.loads(record.read_text()) if record.exists() else {}
    record.write_text(json.dumps(results | earlier, default=float) + "\n")
