"""Scores of the graphs of 50 held-out prompts of 16 tokens, and how well influence predicts the real model."""

import argparse

import numpy as np
from harness import header, row

import fewbits as fb
from fewbits.io.texts.documents import documents
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.analysis.trace.tracing import attribution_graph
from fewbits.lm.models.tokenizers import Prompt

PROMPTS, TOKENS = 50, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sweep", required=True, help="the folder of fewbits features --site transcoder --layer all")
parser.add_argument("texts", nargs="+", help="those that the sweep was made from")
options = parser.parse_args()

sweep = fb.load(options.sweep)
model, settings = sweep.model, sweep.runs[0].settings
corpus = Corpus.split(model.tokenizer, documents(options.texts), settings["context"], settings["tokens"])
assert len(corpus.ids) - corpus.n_train == sweep.runs[0].metrics["held_out_tokens"], "these are other texts"
starts = corpus.starts[:-1][(corpus.starts[:-1] >= corpus.n_train) & (np.diff(corpus.starts) >= TOKENS)]
figures = []
for start in np.random.default_rng(0).choice(starts, PROMPTS, replace=False):
    ids = [model.start_token, *corpus.ids[start : start + TOKENS - 1].tolist()]
    prompt = Prompt(ids, model.tokenizer.spell(ids), "", False)
    graph = attribution_graph(model, [run.dictionary for run in sweep.runs], prompt)
    figures.append([graph.replacement, graph.completeness, *graph.skip_alone, graph.agreement])

header("", "replacement", "completeness", "replacement, skips alone", "completeness, skips alone", "Spearman")
for name, summary in ("mean", np.mean), ("least", np.min), ("most", np.max):
    row(name, *(f"{value:.3f}" for value in summary(figures, axis=0)))
