"""Fits small models into the folder argv[1], alone or as one rank of several."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from support import TEXTS, planted

import fewbits as fb
from fewbits.cli import main
from fewbits.sae.step import Trainer
from fewbits.training import loop, ranks

ROWS = planted(1500)[0]
VALUES = (ROWS[:200, :6] > 0).astype(int)
BRIEF = {"max_epochs": 2, "random_state": 0}


def autoencoder(kind="topk"):
    return fb.SparseAutoencoder(64, 3, kind, max_epochs=6, random_state=0)


def cases():
    for kind in "topk", "relu", "batchtopk", "jumprelu", "matryoshka":
        yield kind, autoencoder(kind), ROWS
    for model in fb.FVSBN(**BRIEF), fb.NADE(8, **BRIEF), fb.MADE((8,), dropout=0, **BRIEF):
        yield type(model).__name__, model, VALUES
    yield "RNN", fb.RNN(width=8, **BRIEF), TEXTS[0]
    yield "Transformer", fb.Transformer(8, 1, heads=1, **BRIEF), TEXTS[0]
    yield "PixelCNN", fb.PixelCNN(4, 1, **BRIEF), VALUES.reshape(-1, 2, 3)
    yield "TableModel", fb.TableModel(width=8, dropout=0, **BRIEF), pd.DataFrame(np.c_[VALUES, ROWS[:200, 7]])


def fit_all(folder, language_model):
    for name, model, data in cases():
        model.fit(data)
        if ranks.is_leader():
            model.save(folder / name)
    options = {"n_components": 32, "k": 3, "context": 32, "max_epochs": 1, "tokens": 5000, "verbose": False}
    for name in "run", "stream":
        fb.features(language_model, TEXTS, folder / name, cache=folder / "cache", stream=name == "stream", **options)


if __name__ == "__main__":
    folder, job = Path(sys.argv[1]), sys.argv[2]
    if job == "die":
        loop.CHECKPOINT_SECONDS, loop.CHECKPOINT_SHARE, step = 0, np.inf, Trainer.step
        Trainer.step = lambda self, batch, done: os._exit(9) if ranks.rank and done > 0.5 else step(self, batch, done)
        main(sys.argv[3:])
    else:
        with fb.joined(os.environ["FEWBITS_RENDEZVOUS"]):
            fit_all(folder, job)
