"""Each kind of autoencoder beside SAELens's same kind: one pass over real activations, 4,096 features, k = 32.

SAELens is shown at the better of two rates. fewbits' seconds count its seeding and calibration.
"""

import argparse
import tempfile
from pathlib import Path

from harness import alone, header, ratio, row, timed
from sae_peers import BATCH, saelens_fit
from sae_quality import CASES, K, harvest

FEATURES, RATES = 4096, (1e-3, 3e-3)
KINDS = "topk", "relu", "batchtopk", "jumprelu", "matryoshka"


def figures(sae, held_out):
    result = sae.metrics(held_out)
    return result["fvu"], result["l0"], result["dead_fraction"]


def ours(kind, train, held_out, epochs):
    import fewbits as fb

    train = train[:]
    fb.SparseAutoencoder(1024, K, kind, max_epochs=1).fit(train[:2048])  # loads the kernels
    sae = fb.SparseAutoencoder(FEATURES, K, kind, max_epochs=epochs, batch_size=BATCH, random_state=0)
    return timed(lambda: sae.fit(train))[0], *figures(sae, held_out)


def theirs(kind, train, held_out, rate):
    import fewbits as fb

    with tempfile.TemporaryDirectory() as folder:
        return saelens_fit(kind, train[:], FEATURES, K, rate, folder), *figures(fb.load(folder), held_out)


def cells(seconds, fvu, l0, dead):
    return f"{seconds:.1f}", f"{fvu:.4f}", f"{l0:.1f}", f"{dead:.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds text/books and text/wikitext2_valid.txt")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--defaults", action="store_true", help="fewbits alone, at its default length, on two models")
    options = parser.parse_args()
    if options.defaults:
        header("model", "kind", "seconds", "FVU", "l0", "dead")
        for model, text in CASES.items():
            rows = alone(harvest, model, options.data / "text" / text)
            for kind in options.kinds:
                row(model.split("/")[1], kind, *cells(*alone(ours, kind, *rows, None)))
    else:
        header("kind", "seconds", "FVU", "l0", "dead", "SAELens: seconds", "FVU", "l0", "dead", "ratio")
        rows = alone(harvest, "EleutherAI/pythia-70m", options.data / "text" / "books")
        for kind in options.kinds:
            fit = alone(ours, kind, *rows, 1)
            peer = min((alone(theirs, kind, *rows, rate) for rate in RATES), key=lambda result: result[1])
            row(
                kind,
                *cells(*fit),
                *cells(*peer),
                ratio("A whole run of each kind of autoencoder", "SAELens", peer[0] / fit[0]),
            )
