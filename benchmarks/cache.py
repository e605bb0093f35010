"""What the 16-bit cache loses, and how fast the cache is checked and read."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import best_seconds, header, row

import fewbits as fb
from fewbits.lm.activations import store

MODELS = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, BATCH = 10_000, 1024


def harvest(model, books, half, cache):
    store.MOST_FLOAT32_VALUES = 0 if half else 2**62
    return fb.harvest(model, books, tokens=TOKENS, cache=Path(cache, str(half)), verbose=False)


def losses(books):
    header("model", "rounding's share of the variance", "FVU, trained in 32 bits", "in 16", "in 32, another seed")
    for model in MODELS:
        with tempfile.TemporaryDirectory() as cache:
            exact, rounded = (harvest(model, books, half, cache) for half in (False, True))
            share = np.mean((exact[:] - rounded[:]) ** 2) / exact[:].var(0).mean()
            fits = (
                fb.SparseAutoencoder(1024, 16, max_epochs=8, random_state=seed, verbose=False).fit(rows.train)
                for rows, seed in ((exact, 0), (rounded, 0), (exact, 1))
            )
            row(model.split("/")[1], f"{share:.0e}", *(f"{sae.metrics(exact.held_out)['fvu']:.5f}" for sae in fits))


def speeds():
    from fewbits.io.shards import RowFile, ShardedRows

    header("tokens of width 512", f"a random batch of {BATCH:,}, ms", "checking, GB/s")
    rng = np.random.default_rng(0)
    values, scales = rng.standard_normal((2**15, 512)).astype(np.float16), np.ones(2**15, np.float32)
    for n_shards in 8, 160:
        with tempfile.TemporaryDirectory() as folder:
            file = RowFile(Path(folder), n_shards * len(values), 512, half=True)
            bounds = [(first, first + len(values)) for first in range(0, file.n_rows, len(values))]
            with file.writing() as opened:
                for first, last in bounds:
                    file.write(opened, np.arange(first, last), values, scales)
                    file.seal(first, last)
            rows = ShardedRows(file, 0, file.n_rows, "")
            batch = best_seconds(lambda rows=rows: rows[np.sort(rng.integers(len(rows), size=BATCH))])
            check = best_seconds(lambda file=file, bounds=bounds: [file.is_whole(*shard) for shard in bounds], 1, 0)
            row(f"{len(rows):,}", f"{1000 * batch:.2f}", f"{file.path.stat().st_size / check / 1e9:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="a folder with text/books/")
    losses(parser.parse_args().data / "text/books")
    print()
    speeds()
