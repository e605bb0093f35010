"""Tiny Shakespeare by character, with the last tenth held out: the default Transformer and RNN, beside nanoGPT.

nanoGPT runs its CPU setting: 4 layers, 4 heads, width 128, context 64, batch 12, 2,000 steps.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from harness import alone, best_seconds, header, ratio, row, timed

STEPS, CONTEXT, GENERATED = 2000, 64, 200
PUBLISHED, SHARE = 1.88, 0.44  # nanoGPT's loss, and the share of its time that the short run trains for


def nanogpt(folder, train, test):
    import torch

    sys.path.insert(0, str(folder))
    from model import GPT, GPTConfig

    alphabet, ids = np.unique(list(train + test), return_inverse=True)
    train, test = torch.tensor(ids).split(len(train))
    torch.manual_seed(0)
    model = GPT(GPTConfig(CONTEXT, len(alphabet), n_layer=4, n_head=4, n_embd=128, dropout=0.0, bias=False))
    optimiser, windows = model.configure_optimizers(0.1, 1e-3, (0.9, 0.99), "cpu"), train.unfold(0, CONTEXT + 1, 1)

    def loss(batch):
        return model(batch[:, :-1], batch[:, 1:].contiguous())[1]

    def fit():
        for step in range(STEPS):
            cosine = 1e-4 + 4.5e-4 * (1 + np.cos(np.pi * (step - 100) / (STEPS - 100)))
            for group in optimiser.param_groups:
                group["lr"] = 1e-5 * (step + 1) if step < 100 else cosine
            optimiser.zero_grad()
            loss(windows[torch.randint(len(windows), (12,))]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()

    seconds, _ = timed(fit)
    with torch.no_grad():
        nats = np.mean([loss(batch) for batch in test.unfold(0, CONTEXT + 1, CONTEXT).split(26)])
    rates = [
        n * GENERATED / best_seconds(lambda n=n: model.generate(train[:n, None], GENERATED), 1, 1) for n in (1, 64)
    ]
    return seconds, nats, *rates


def ours(kind, train, test, options):
    import fewbits as fb

    model = getattr(fb, kind)(random_state=0, **options)
    seconds, _ = timed(lambda: model.fit(train))
    rates = [n * GENERATED / best_seconds(lambda n=n: model.sample(n, length=GENERATED), 1, 1) for n in (1, 64)]
    return seconds, -model.score(test) / len(test), *rates


def show(name, seconds, nats, *rates):
    row(name, f"{seconds:.0f}", f"{nats:.3f}", *(f"{rate:,.0f}" for rate in rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds text/tinyshakespeare.txt")
    parser.add_argument("--peer", type=Path, help="a checkout of nanoGPT")
    parser.add_argument("--models", nargs="*", default=["Transformer", "RNN"], help="those to train in full")
    options = parser.parse_args()
    text = (options.data / "text" / "tinyshakespeare.txt").read_text("utf-8")
    parts = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
    header("model", "seconds", "nats a character", "characters/s, one sequence", "64 sequences")
    if options.peer:
        show("nanoGPT", *(peer := alone(nanogpt, options.peer, *parts)))
        show("Transformer, cut short", *(own := alone(ours, "Transformer", *parts, {"max_seconds": SHARE * peer[0]})))
        if own[1] <= min(peer[1], PUBLISHED):
            ratio("Training a Transformer, to equal loss", "nanoGPT", peer[0] / own[0])
        for n, (mine, theirs) in zip(("one sequence", "64 sequences"), zip(own[2:], peer[2:])):
            ratio(f"Generating {n}", "nanoGPT", mine / theirs)
    for kind in options.models:
        show(kind, *alone(ours, kind, *parts, {}))
