"""Towards Monosemanticity (Bricken et al. 2023) in small: the features of a one-layer Transformer's 512 neurons.

It writes a sweep of three sizes, a report on the raw neurons, one on an untrained Transformer, and a picture.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import fewbits as fb
from fewbits.cli import main as fewbits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the picture to write; the reports go in a folder beside it")
parser.add_argument("--text", type=Path, required=True, help="a folder of a few megabytes of .txt files")
parser.add_argument("--seconds", type=float, default=180, help="to train the Transformer for")
parser.add_argument("--neurons", type=int, default=512)
parser.add_argument("--tokens", type=int, default=500_000)
options = parser.parse_args()
folder, neurons = options.out.with_suffix(""), options.neurons
texts = [path.read_text("utf-8") for path in sorted(options.text.glob("*.txt"))]
shape = {"width": neurons // 4, "depth": 1, "mlp_width": neurons, "subwords": 4 * neurons, "random_state": 0}
for name, length in (
    ("trained", {"max_seconds": options.seconds}),
    ("untrained", {"max_seconds": 1e-9, "learning_rate": 1e-30}),
):
    if not (folder / f"{name}.safetensors").exists():
        fb.Transformer(**shape, **length, verbose=True).fit(texts).save(folder / f"{name}.safetensors")


def study(model, out, *more):
    where = [folder / f"{model}.safetensors", options.text, "--site", "mlp", "--layer", 0, "--tokens", options.tokens]
    fewbits(map(str, ["features", *where, "--out", folder / out, *more]))
    return fb.load(folder / out)


learned = "--kind", "relu", "-k", max(2, neurons // 32), "--components"
sweep = study("trained", "features", *learned, f"{neurons},{4 * neurons},{16 * neurons}")
identity, zeros = np.eye(neurons), np.zeros(neurons)
fb.SparseAutoencoder.from_weights(identity, zeros, identity, zeros, kind="relu").save(folder / "neurons.safetensors")
runs = {"neurons": study("trained", "neurons", "--dictionary", folder / "neurons.safetensors")}
runs |= {f"{run.settings['n_components']:,} features": run for run in sweep.runs}
runs[f"untrained model, {4 * neurons:,}"] = study("untrained", "control", *learned, 4 * neurons)


def purity(page):
    """The share of a unit's examples, down to a quarter of its peak, that are on its commonest token."""
    tokens = [own["tokens"][own["peak"]] for own in page["strongest"] + page["weaker"][1] + page["weaker"][2]]
    return max(map(tokens.count, tokens)) / len(tokens) if tokens else np.nan


figure = Figure(figsize=(12, 6.4), layout="constrained")
(measures, beside), (effects, splitting) = figure.subplots(2, 2, width_ratios=[2, 3])
print("| units | l0 | FVU | loss recovered | purity | strongest logit effect |\n" + "|---" * 6 + "|")
for name, run in runs.items():
    pages = [run.page(n) for n in range(0, run.settings["n_components"], max(1, run.settings["n_components"] // 512))]
    purities, effect = list(map(purity, pages)), [page["promotes"][0][1] for page in pages if page["count"]]
    found, lost = run.metrics, run.metrics["cross_entropy_mean_ablated"] - run.metrics["cross_entropy"]
    recovered = f"{(found['loss_recovered'] or 0) * lost:.2f} of {lost:.2f} nats"
    cells = (
        f"{found['l0']:.0f}",
        f"{found['fvu']:.2f}",
        recovered,
        f"{np.nanmean(purities):.2f}",
        f"{np.median(effect):.2f}",
    )
    print("|", " | ".join([name, *cells]), "|")
    measures.barh(name, np.nanmean(purities))
    effects.barh(name, (found["loss_recovered"] or 0) * lost)
measures.set(xlabel="purity: examples on a unit's commonest token")
effects.set(xlabel="nats of prediction that the units carry")
measures.yaxis.set_inverted(True)
effects.yaxis.set_inverted(True)


def line(name, run, unit, n=7):
    tokens = dict.fromkeys(example.token for example in run.examples(unit))
    return f"{name} {unit:<5}" + " ".join(map(repr, list(tokens)[:n]))[:66]


small, middle, _ = sweep.runs
splits = sorted(sweep.splits(small, middle).items(), key=lambda pair: -len(pair[1]))
words = [own for own in splits if all(e.token.strip().isalpha() and len(e.token) > 3 for e in small.examples(own[0]))]
pairs = []
for feature in [children[0] for _, children in (words or splits)[1:6]]:
    neuron = int(middle.dictionary.components_[feature].argmax())
    pairs += line("feature", middle, feature), line(" neuron", runs["neurons"], neuron), ""
parent, children = (words or splits)[0]
family = [line("small", small, parent), "", *(line("  →  ", middle, child) for child in children[:10])]
for axes, title, lines in (
    (beside, "Tokens of some features, and of the neuron that each leans on most", pairs),
    (splitting, f"One of {neurons:,} features, and those of {4 * neurons:,} that it splits into", family),
):
    axes.text(0, 0.97, "\n".join(lines), va="top", family="monospace", size=9, parse_math=False)
    axes.set_title(title, loc="left", size=11)
    axes.set_axis_off()
figure.savefig(options.out, dpi=85)
