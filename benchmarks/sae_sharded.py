"""A wide TopK dictionary whose features are shared out across ranks of this machine: memory, traffic and time.

The ranks train for a few steps with one checkpoint. The first then saves the model, and a new process loads it and
encodes. The defaults need about 15 GiB of memory and 17 GiB of disk.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from harness import alone, header, peak_gib, row, timed

K, BATCH, STEPS = 32, 1024, 6


def rows_of(dim):
    return np.random.default_rng(0).standard_normal((STEPS * BATCH, dim), np.float32)


def one_rank(rank, n_ranks, dim, n_features, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(n_ranks), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import fewbits as fb
    from fewbits.sae.step import Trainer
    from fewbits.training.checkpoints import Checkpoint, remove_checkpoint

    step, release, process, steps, peaks = Trainer.step, Trainer.release, psutil.Process(), [], []

    def watched(trainer, batch, done):
        written = process.io_counters().write_chars  # to sockets too
        seconds, figures = timed(lambda: step(trainer, batch, done))
        steps.append((seconds, process.io_counters().write_chars - written))
        return figures

    Trainer.step = watched
    Trainer.release = lambda trainer: (peaks.append(peak_gib()), release(trainer))
    Checkpoint.is_due = lambda *_: len(steps) == STEPS - 1
    sae = fb.SparseAutoencoder(n_features, K, max_epochs=1, batch_size=BATCH, shard_features=True, random_state=0)
    with fb.joined((folder / "meeting").as_uri()):
        fit_seconds, _ = timed(lambda: sae.fit(rows_of(dim), checkpoint=folder / "checkpoint"))
    if rank == 0:
        remove_checkpoint(folder / "checkpoint")
        sae.save(folder / "model")
        np.save(folder / "codes", sae.transform(rows_of(dim)[:64]).indices)
    return peaks[0], peak_gib(), fit_seconds, *np.median(steps, axis=0)


def load_and_encode(dim, folder):
    import fewbits as fb

    load_seconds, sae = timed(lambda: fb.load(folder / "model"))
    encode_seconds, codes = timed(lambda: sae.transform(rows_of(dim)[:BATCH]))
    assert np.mean(codes[:64].indices == np.load(folder / "codes.npy")) > 0.99
    return load_seconds, encode_seconds, peak_gib()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--features", type=int, default=2**22)
    n_ranks, dim, n_features = vars(parser.parse_args()).values()
    share = 24 * n_features * dim / n_ranks / 2**30
    formula = 4 * BATCH * (n_ranks - 1) * (K + 2 * dim / n_ranks)
    with tempfile.TemporaryDirectory() as name:
        with ProcessPoolExecutor(n_ranks, multiprocessing.get_context("spawn")) as pool:
            ranks = [pool.submit(one_rank, rank, n_ranks, dim, n_features, Path(name)) for rank in range(n_ranks)]
        header("rank", "its state, GiB", "peak in training", "peak in all", "fit, s", "step, s", "sent, kB", "formula")
        for number, rank in enumerate(ranks):
            *figures, sent = rank.result()
            row(number, *(f"{value:.2f}" for value in (share, *figures)), f"{sent / 1e3:,.0f}", f"{formula / 1e3:,.0f}")
        print()
        header("load, s", "encode 1,024 rows, s", "peak, GiB")
        row(*(f"{value:.2f}" for value in alone(load_and_encode, dim, Path(name))))
