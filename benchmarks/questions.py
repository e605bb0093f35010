"""How right and how quick explain, promotes and search are, on a finished run at the residual stream."""

import argparse
from statistics import median

import numpy as np
import torch
from harness import header, row, timed
from transformers import AutoModelForCausalLM

import fewbits as fb
from fewbits.lm.analysis.firings import Firings
from fewbits.lm.analysis.promotion import EXAMPLE_RANKS, final_effects

# Written before any search was run. The weights of the evidence were chosen on other topics.
TOPICS = [
    "seafaring vessels",
    "matrimony",
    "sorrow and mourning",
    "felines and canines",
    "kinship and relatives",
    "wealth and currency",
    "ailments and maladies",
    "garments and apparel",
    "hues and tints",
    "dwellings and residences",
    "meals and cuisine",
    "homicide and felony",
    "fright and panic",
    "botany and vegetation",
    "correspondence by mail",
    "anatomy of the limbs",
    "rainfall and tempests",
    "nighttime gloom",
    "geological strata",
    "mirth and hilarity",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("texts", nargs="+", help="those that the run studied")
parser.add_argument("--cache")
parser.add_argument("--only", nargs="+", default=["explain", "promotes", "search"])
options = parser.parse_args()
run = fb.load(options.run)
activations = fb.harvest(run.settings["model"], options.texts, layer=run.settings["layer"], cache=options.cache)
corpus, generator = activations.corpus, np.random.default_rng(0)
network = AutoModelForCausalLM.from_pretrained(run.settings["model"], dtype=torch.float32).requires_grad_(False)
block = next(m for m in network.base_model.children() if isinstance(m, torch.nn.ModuleList))[run.settings["layer"]]


def last_logits(ids, position, removed):
    """With and without `removed` at that position, by a plain hook."""

    def hook(module, inputs, output):
        output[1, position] -= removed

    with block.register_forward_hook(hook):
        return network(torch.tensor([ids, ids]), logits_to_keep=1).logits[:, -1].double()


def explaining():
    held_out = corpus.starts[:-1][(corpus.starts[:-1] >= corpus.n_train) & (np.diff(corpus.starts) > 20)]
    seconds, hits, errors = [], 0, []
    for start in generator.permutation(held_out)[:50]:
        prompt = run.model.tokenizer.decode(corpus.ids[start : start + 20].tolist())
        elapsed, why = timed(lambda prompt=prompt: run.explain(prompt))
        best, first = run.explain(prompt, n=100_000).table.iloc[0], why.table.iloc[0]
        hits += (best.feature, best.position) == (first.feature, first.position)
        removed = first.activation * torch.tensor(run.dictionary.scaled_atoms(first.feature))
        before, after = last_logits(run.model.tokenizer.prompt(prompt).ids, first.position, removed).log_softmax(-1)
        errors.append(abs(float((before - after)[before.argmax()]) - first.measured))
        seconds.append(elapsed)
    row("explain on 20 tokens: median and slowest seconds", f"{median(seconds):.2f}, {max(seconds):.2f}")
    row("prompts of 50 whose first row is the best of all", hits)
    row("largest difference from a plain hook", f"{max(errors):.1g}")


def promoting():
    pages = np.sort(generator.choice(len(run.dictionary.components_), 40, replace=False))
    firings = Firings(run.dictionary.prepared().transform, activations, pages, False)
    unembedding = run.model.unembedding[firings.vocabulary.tolist()]
    estimates = final_effects(run.placed, activations, firings, slice(0, 40), pages) @ unembedding.T
    correlations, direct, overlaps = [], [], []
    for place, feature in enumerate(pages):
        values = firings.activations(np.array([place]), np.array([[0, len(corpus.ids)]]))[0]
        peaks = np.maximum.reduceat(values, corpus.starts[:-1])
        peaks[corpus.starts.searchsorted(firings.strongest[place, EXAMPLE_RANKS], "right") - 1] = 0  # played a part
        atom, effect = torch.tensor(run.dictionary.scaled_atoms(feature)), 0
        for window in np.argsort(-peaks)[: min(20, np.count_nonzero(peaks))]:
            first = corpus.starts[window]
            token = first + values[first : corpus.starts[window + 1]].argmax()
            before, after = last_logits(
                [corpus.openings[window], *corpus.ids[first : token + 1]], -1, values[token] * atom
            )
            effect += (before - after)[firings.vocabulary.tolist()]
        correlations.append(np.corrcoef(effect, estimates[place])[0, 1])
        direct.append(np.corrcoef(effect, unembedding @ (atom - atom.mean()))[0, 1])
        strongest = {firings.token_texts[token] for token in effect.topk(30).indices}
        overlaps.append(np.mean([token in strongest for token, _ in run.page(feature)["promotes"]]))
    row(
        "promotes: mean correlation with ablation; the direct effect's",
        f"{np.mean(correlations):.2f}; {np.mean(direct):.2f}",
    )
    row("a page's ten promoted tokens that are among the true first 30", f"{np.mean(overlaps):.0%}")


def searching():
    for topic in TOPICS:
        row(topic, " ¦ ".join(run.search(topic, n=5)["label"]))


header("What", run.settings["model"])
for name in options.only:
    {"explain": explaining, "promotes": promoting, "search": searching}[name]()
