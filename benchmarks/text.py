"""Tiny Shakespeare by character, with the last tenth held out: the default Transformer and RNN, beside nanoGPT.

nanoGPT runs its CPU setting: 4 layers, 4 heads, width 128, context 64, batch 12, 2,000 steps. The default Transformer
is timed until it first reaches nanoGPT's final loss, on the very same windows of 64 characters.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from harness import alone, best_seconds, header, ratio, row, timed

STEPS, CONTEXT, GENERATED = 2000, 64, 200
CHECK_STEPS = 20


def windows_of(ids):
    return ids.unfold(0, CONTEXT + 1, CONTEXT).split(26)


def generation_rates(generate):
    return [n * GENERATED / best_seconds(lambda n=n: generate(n), 1, 1) for n in (1, 64)]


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
        nats = np.mean([loss(batch) for batch in windows_of(test)])
    return seconds, nats, *generation_rates(lambda n: model.generate(train[:n, None], GENERATED))


class Reached(Exception):
    pass


def time_to_loss(train, test, target):
    """Watches a default fit from outside. The clock starts before tokenising, and stands still during each check."""
    import torch
    from torch.nn.functional import cross_entropy

    import fewbits as fb
    from fewbits.density.sequences.transformer import Decoder

    model, steps, paused = fb.Transformer(random_state=0), 0, 0.0

    def check(network, _):
        nonlocal steps, paused
        if not isinstance(network, Decoder) or not network.training:
            return
        steps += 1
        if steps % CHECK_STEPS:
            return
        now = time.perf_counter()
        batches = windows_of(torch.tensor(model.vocabulary.encode(test)[0]).long())
        network.eval()
        with torch.no_grad():
            nats = np.mean([cross_entropy(network(batch[:, :-1]).mT, batch[:, 1:]) for batch in batches])
        network.train()
        if nats <= target:
            raise Reached(now - began - paused, nats)
        paused += time.perf_counter() - now

    with torch.nn.modules.module.register_module_forward_pre_hook(check):
        began = time.perf_counter()
        try:
            model.fit(train)
        except Reached as reached:
            seconds, nats = reached.args
        else:
            raise SystemExit(f"The Transformer never reached a loss of {target:.3f}.")
    model = fb.Transformer(max_seconds=1).fit(train)  # how fast it generates does not depend on its weights
    return seconds, nats, *generation_rates(lambda n: model.sample(n, length=GENERATED))


def whole_run(kind, train, test):
    import fewbits as fb

    model = getattr(fb, kind)(random_state=0)
    seconds, _ = timed(lambda: model.fit(train))
    return seconds, -model.score(test) / len(test), *generation_rates(lambda n: model.sample(n, length=GENERATED))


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
        show("Transformer, until it reaches that loss", *(ours := alone(time_to_loss, *parts, peer[1])))
        ratio("Training a Transformer, to equal loss", "nanoGPT", peer[0] / ours[0])
        for n, (mine, theirs) in zip(("one sequence", "64 sequences"), zip(ours[2:], peer[2:])):
            ratio(f"Generating {n}", "nanoGPT", mine / theirs)
    for kind in options.models:
        show(kind, *alone(whole_run, kind, *parts))
