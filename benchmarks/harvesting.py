"""Harvesting to disk: beside a whole AutoModel pass that keeps nothing, and all layers beside the last alone."""

import argparse
import tempfile
from pydoc_data.topics import topics

import numpy as np
from harness import alone, best_seconds, header, ratio, row, timed

TOKENS = {
    "EleutherAI/pythia-70m": 40_000,
    "distilbert/distilgpt2": 20_000,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 10_000,
}


def harvested(name, layer, cache):
    """Always in 16 bits, as a large harvest is."""
    from fewbits.lm.activations import store

    store.MOST_FLOAT32_VALUES = 0
    harvests = store.plan_harvest(name, topics.values(), layer=layer, tokens=TOKENS[name], cache=cache, verbose=False)
    return timed(lambda: store.fill(harvests, verbose=False))[0], harvests


def ours(name):
    with tempfile.TemporaryDirectory() as cache:
        seconds, (activations,) = harvested(name, None, cache)
        ids, rows = next(activations.corpus.batches(np.arange(len(activations.corpus.openings)), 2048))
        return len(activations) / seconds, activations.site.layer, ids, activations[rows[:, 1:]]


def theirs(name, layer, ids, expected):
    import torch
    from transformers import AutoModel

    model, ids = AutoModel.from_pretrained(name, dtype=torch.float32), torch.from_numpy(ids)
    with torch.inference_mode():
        values = model(ids, output_hidden_states=True).hidden_states[layer + 1][:, 1:].numpy()
        rate = max(ids[:n].numel() / best_seconds(lambda n=n: model(ids[:n], use_cache=False)) for n in (4, 16))
    return rate, np.linalg.norm(values - expected) / np.linalg.norm(values)


def layers(name, layer):
    """Seconds, and the digests of the first and last layers' values."""
    from fewbits.io.model_files import digest

    with tempfile.TemporaryDirectory() as cache:
        seconds, harvests = harvested(name, layer, cache)
        return seconds, [digest(None, {"rows": harvests[n][:]}) for n in (0, -1)]


def beside_automodel():
    header("model", "fewbits, tokens a second", "AutoModel", "ratio", "relative difference")
    for name in TOKENS:
        rate, *check = alone(ours, name)
        peer, difference = alone(theirs, name, *check)
        cell = ratio("Harvesting the middle layer", "A whole AutoModel pass", rate / peer)
        row(name.split("/")[1], f"{rate:,.0f}", f"{peer:,.0f}", cell, f"{difference:.0e}")


def all_layers():
    header("model", "the last layer, s", "all six, s", "ratio", "the values of single harvests")
    for name in ["EleutherAI/pythia-70m"]:
        (_, first), (last_seconds, last), (seconds, every) = (alone(layers, name, layer) for layer in (0, 5, "all"))
        same = every == [first[0], last[0]]
        row(name.split("/")[1], f"{last_seconds:.1f}", f"{seconds:.1f}", f"{seconds / last_seconds:.2f}", same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-layers", action="store_true", help="skip the comparison with AutoModel")
    if not parser.parse_args().only_layers:
        beside_automodel()
        print()
    all_layers()
