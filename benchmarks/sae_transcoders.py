"""Skip transcoders on the MLPs of pythia-70m: 4,096 features, k = 16, 270,000 rows.

At one layer, sparsify makes one pass over centred and scaled rows at each of three rates, and a default fewbits fit is
timed until it does as well as the best.
"""

import argparse
from pathlib import Path

import numpy as np
from harness import alone, header, ratio, row, timed
from sae_peers import BATCH, sparsify_transcoder_fit
from sae_quality import quality, race

FEATURES, K, RATES = 4096, 16, (1e-3, 3e-3, 1e-2)


def harvest(text):
    """For each layer: the training inputs and targets, and the held-out ones."""
    import fewbits as fb

    layers = fb.harvest("EleutherAI/pythia-70m", text, layer="all", site="transcoder", tokens=300_000, verbose=False)
    return [(layer.train, layer.targets.train, layer.held_out, layer.targets.held_out) for layer in layers]


def default_fit(x, y, *held_out):
    import fewbits as fb
    from fewbits.sae.transcoder import fit_skip

    fb.Transcoder(1024, K, max_epochs=1).fit(x[:2048], y[:2048])  # loads the kernels
    seconds, model = timed(lambda: fb.Transcoder(FEATURES, K, random_state=0).fit(x, y))
    metrics = model.metrics(*held_out)
    return seconds, fit_skip(x, y).metrics(*held_out)["fvu"], metrics["fvu"], metrics["dead_fraction"]


def ours(x, y, held_out_x, held_out_y, target):
    import fewbits as fb

    model = fb.Transcoder(FEATURES, K, random_state=0)
    return race(model, (x[:], y[:]), held_out_x[:], held_out_y[:], target)


def theirs(x, y, held_out_x, held_out_y, rate):
    import torch

    def scaled(train, held_out):
        centre = train.mean(0)
        scale = (train - centre).std()
        return (train - centre) / scale, (held_out - centre) / scale

    (x, held_out_x), (y, held_out_y) = scaled(x[:], held_out_x[:]), scaled(y[:], held_out_y[:])
    seconds, model = sparsify_transcoder_fit(x, y, FEATURES, K, rate, epochs=1)
    with torch.no_grad():
        outs = [model(block) for block in torch.from_numpy(held_out_x).split(BATCH)]
    used = torch.cat([out.latent_indices[out.latent_acts > 0] for out in outs]).unique()
    return seconds, *quality(held_out_y, torch.cat([out.sae_out for out in outs]).numpy(), len(used), FEATURES)


def beside_sparsify(rows):
    header("trainer", "seconds", "held-out FVU", "silent", "ratio")
    results = {f"sparsify, {rate:g}": alone(theirs, *rows, rate) for rate in RATES}
    peer_seconds, best_fvu, _ = min(results.values(), key=lambda result: result[1])
    results |= alone(ours, *rows, (best_fvu, np.inf))
    for name, (seconds, fvu, silent) in results.items():
        times = ratio("A skip transcoder of equal FVU", "sparsify", peer_seconds / seconds) if "best" in name else ""
        row(name, f"{seconds:.1f}", f"{fvu:.4f}", f"{silent:.2%}", times)


def every_layer(layers):
    header("layer", "seconds", "FVU of the skip alone", "FVU", "silent")
    for layer, rows in enumerate(layers):
        seconds, skip_fvu, fvu, silent = alone(default_fit, *rows)
        row(layer, f"{seconds:.1f}", f"{skip_fvu:.3f}", f"{fvu:.3f}", f"{silent:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds text/books")
    parser.add_argument("--layer", type=int, default=3, help="where to run sparsify")
    parser.add_argument("--every-layer", action="store_true", help="also make a default fit for each layer")
    options = parser.parse_args()
    layers = alone(harvest, options.data / "text" / "books")
    beside_sparsify(layers[options.layer])
    if options.every_layer:
        print()
        every_layer(layers)
