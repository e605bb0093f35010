"""Fits dictionaries with shared-out features into the folder argv[1], as one rank of several."""

import os
import sys
from pathlib import Path

import numpy as np
from support import TEXTS, planted

import fewbits as fb
from fewbits.cli import main
from fewbits.sae.kinds import KINDS
from fewbits.sae.step import Trainer
from fewbits.training import checkpoints, loop, ranks

ROWS, WIDE_ROWS = planted(1500)[0], planted(1500, 64, 128)[0]
OPTIONS = {"max_epochs": 3, "random_state": 0, "shard_features": True}
FEATURES = {"n_components": 32, "k": 3, "context": 32, "tokens": 5000, "verbose": False, **OPTIONS}


def cases():
    for kind in KINDS:
        yield kind, fb.SparseAutoencoder(70, 3, kind, **OPTIONS), [ROWS]
    yield "transcoder", fb.Transcoder(70, 3, **OPTIONS), [ROWS, ROWS[:, :5] ** 2]
    yield "torch", fb.SparseAutoencoder(70, 3, device="cpu:0", **OPTIONS), [ROWS]
    yield "k above a shard", fb.SparseAutoencoder(7, 5, **OPTIONS), [ROWS]
    yield "shortlisted", fb.SparseAutoencoder(600, 3, **OPTIONS), [WIDE_ROWS]


def fit_all(folder, language_model):
    def killing(self, batch, done):
        if self.n_steps == 2:  # so that every shard has features to revive
            doomed = np.flatnonzero(np.arange(self.shard.start, self.shard.stop) % 5 == 0)
            self.state.silence[doomed], self.state.encoder_bias[doomed] = 1e9, -1e3
        return step(self, batch, done)

    step = Trainer.step
    for name, model, data in cases():
        Trainer.step = step if model.k == 5 else killing
        try:
            model.fit(*data)
        finally:
            Trainer.step = step
        if ranks.is_leader():
            model.save(folder / name)
        else:
            assert not model.__sklearn_is_fitted__()
    fb.features(language_model, TEXTS, folder / "run", cache=folder / "cache", **FEATURES)


if __name__ == "__main__":
    folder, job = Path(sys.argv[1]), sys.argv[2]
    if job == "die":
        loop.CHECKPOINT_SECONDS, loop.CHECKPOINT_SHARE, checkpoints.PIECE_BYTES = 0, np.inf, 2000
        (first, last), step = map(float, sys.argv[3:5]), Trainer.step

        def dying(self, batch, done):
            assert done >= first
            return os._exit(9) if ranks.rank == 1 and done > last else step(self, batch, done)

        Trainer.step = dying
        main(sys.argv[5:])
    else:
        with fb.joined(os.environ["FEWBITS_RENDEZVOUS"]):
            fit_all(folder, job)
