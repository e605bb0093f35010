"""Tokens a second harvested to disk at the middle layer, beside a whole AutoModel pass that keeps nothing."""

import tempfile
from pydoc_data.topics import topics

import numpy as np
from harness import alone, best_seconds, header, ratio, row, timed

TOKENS = {
    "EleutherAI/pythia-70m": 40_000,
    "distilbert/distilgpt2": 20_000,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 10_000,
}


def ours(name):
    from fewbits.lm.activations.store import plan_harvest

    with tempfile.TemporaryDirectory() as cache:
        found = plan_harvest(name, topics.values(), None, "residual", TOKENS[name], 128, cache, "cpu", "utf-8", None)
        seconds, _ = timed(lambda: found.fill(verbose=False))
        ids, rows = next(found.corpus.batches(np.arange(len(found.corpus.starts) - 1), 2048, found.model.start_token))
        return len(found) / seconds, found.site.layer, ids, found[rows[:, 1:]]


def theirs(name, layer, ids, expected):
    import torch
    from transformers import AutoModel

    model, ids = AutoModel.from_pretrained(name, dtype=torch.float32), torch.from_numpy(ids)
    with torch.inference_mode():
        values = model(ids, output_hidden_states=True).hidden_states[layer + 1][:, 1:].numpy()
        rate = max(ids[:n].numel() / best_seconds(lambda n=n: model(ids[:n], use_cache=False)) for n in (4, 16))
    return rate, np.linalg.norm(values - expected) / np.linalg.norm(values)


if __name__ == "__main__":
    header("model", "fewbits", "AutoModel", "ratio", "relative difference")
    for name in TOKENS:
        rate, *check = alone(ours, name)
        peer, difference = alone(theirs, name, *check)
        row(
            name.split("/")[1],
            f"{rate:,.0f}",
            f"{peer:,.0f}",
            ratio("Harvesting the middle layer", "A whole AutoModel pass", rate / peer),
            f"{difference:.0e}",
        )
