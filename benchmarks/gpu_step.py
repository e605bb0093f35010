"""TopK training on a GPU beside sparsify with its Triton kernels: the time of a step, and the held-out FVU.

Both sides make one pass over the same rows, which are already on the GPU, with k = 32 and batches of 4,096. sparsify is
tried with both of its usual optimisers at several rates, and the ratio is to the faster one.
The rows are planted sparse mixtures, or with --model and --data a language model's activations.
"""

import argparse
import os
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from harness import alone, header, ratio, row

K, BATCH, STEPS, HELD_OUT = 32, 4096, 380, 8
UNTIMED_STEPS = 16  # in which kernels are compiled and graphs are recorded
SHAPES = (768, 24_576), (2304, 65_536)
KINDS = "topk", "batchtopk", "matryoshka", "jumprelu", "relu"
LIBRARIES = "torch", "triton", "eai-sparsify"
SPARSIFY_RATES = {"adam": (5e-4, 1e-3, 2e-3, 4e-3), "signum": (1e-3, 3e-3, 9e-3)}


def planted(n_rows, width):
    """Each row mixes 32 of 8 × width atoms, whose frequencies follow a power law, and a little noise."""
    atoms = torch.randn(8 * width, width, device="cuda")
    chances = torch.arange(10, 10 + len(atoms), device="cuda") ** -0.8
    for _ in range(0, n_rows, BATCH):
        indices = chances.multinomial(BATCH * K, replacement=True).view(BATCH, K)
        weights = torch.empty(BATCH, K, device="cuda").exponential_()
        rows = torch.nn.functional.embedding_bag(indices, atoms, per_sample_weights=weights, mode="sum")
        yield rows + torch.randn_like(rows)


@torch.no_grad()
def activations(n_rows, width, model, data):
    """The residual stream after block 3; for more width, joined with that after blocks 2 and 1."""
    from transformers import AutoModel, AutoTokenizer

    network = AutoModel.from_pretrained(model, dtype=torch.float32, num_hidden_layers=4).cuda()
    texts = [path.read_text() for path in sorted(Path(data).rglob("*.txt"))]
    ids = torch.tensor(np.concatenate(AutoTokenizer.from_pretrained(model)(texts, verbose=False).input_ids))
    for contexts in ids[: len(ids) // 129 * 129].view(-1, 129).split(128):
        streams = network(contexts.cuda(), output_hidden_states=True).hidden_states
        yield torch.cat(streams[3:0:-1], dim=2)[:, 1:, :width].flatten(0, 1)  # a first token's stream is huge


def batches(width, model=None, data=None):
    """Training and held-out batches, centred and scaled. The held-out rows are whole stretches of the source."""
    torch.manual_seed(0)
    n_rows = (STEPS + HELD_OUT) * BATCH
    rows = torch.cat(list(activations(n_rows, width, model, data) if model else planted(n_rows, width)))
    if len(rows) < n_rows:
        raise SystemExit(f"{data} has {len(rows):,} tokens, and {n_rows:,} are needed.")
    rows -= rows.mean(0)
    rows /= rows.std()
    stretches = torch.randperm(len(rows) // 128)[: n_rows // 128]
    places = (stretches[:, None] * 128 + torch.arange(128)).flatten()
    training, held_out = places[: STEPS * BATCH], places[STEPS * BATCH :]
    return rows[training[torch.randperm(len(training))]].split(BATCH), rows[held_out].split(BATCH)


def milliseconds_a_step(step, training):
    for number, batch in enumerate(training):
        if number == UNTIMED_STEPS:
            torch.cuda.synchronize()
            began = time.perf_counter()
        step(batch, number / len(training))
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began) / (len(training) - UNTIMED_STEPS)


@torch.no_grad()
def fvu(reconstruct, held_out):
    errors = sum((reconstruct(batch) - batch).square().sum() for batch in held_out)
    rows = torch.cat(held_out)
    return float(errors / (rows - rows.mean(0)).square().sum())


def sparsify_run(training, held_out, n_features, optimiser_name, rate):
    """The step of sparsify's trainer, without its logging and its count of dead features, and with a fused Adam."""
    import sparsify
    from schedulefree import ScheduleFreeWrapper
    from sparsify.sign_sgd import SignSGD

    assert sparsify.utils.decoder_impl is sparsify.utils.triton_decode
    torch.manual_seed(0)
    sae = sparsify.SparseCoder(training[0].shape[1], sparsify.SparseCoderConfig(num_latents=n_features, k=K), "cuda")
    if optimiser_name == "adam":
        optimiser = torch.optim.Adam(sae.parameters(), rate, fused=True)
    else:
        optimiser = ScheduleFreeWrapper(SignSGD(sae.parameters(), rate), momentum=0.95)
        optimiser.train()

    def step(batch, done):
        if optimiser_name == "adam":  # a warm-up and a linear decay, as in its trainer
            optimiser.param_groups[0]["lr"] = rate * min((done + 1 / STEPS) / 0.05, (1 - done) / 0.95)
        sae.set_decoder_norm_to_unit_norm()
        sae(batch).fvu.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()

    milliseconds = milliseconds_a_step(step, training)
    if optimiser_name == "signum":
        optimiser.eval()
    return milliseconds, fvu(lambda batch: sae(batch).sae_out, held_out)


def theirs(width, n_features, source):
    os.environ["SPARSIFY_DISABLE_TRITON"] = "0"
    run = partial(sparsify_run, *batches(width, *source), n_features)
    torch.set_float32_matmul_precision("high")  # as its trainer does
    return {(name, rate): run(name, rate) for name, rates in SPARSIFY_RATES.items() for rate in rates}


def fewbits_run(training, held_out, n_features, kind):
    """A plain fit with the default rate. The clock is read as it asks for batches."""
    import fewbits as fb
    from fewbits.training.streams import Stream

    times = {}

    class OnDevice(Stream):
        shape, key = (STEPS * BATCH, training[0].shape[1]), ""
        sample = torch.cat(training[:16]).cpu().numpy()

        def shuffled(self, seed, epoch):
            def batch(start, stop):
                if (number := start // BATCH) in (UNTIMED_STEPS, STEPS - 1):
                    torch.cuda.synchronize()
                    times[number] = time.perf_counter()
                return training[number], None

            return batch

    sae = fb.SparseAutoencoder(n_features, K, kind, max_epochs=1, batch_size=BATCH, device="cuda", random_state=0)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    sae.fit(OnDevice())
    milliseconds = 1000 * (times[STEPS - 1] - times[UNTIMED_STEPS]) / (STEPS - 1 - UNTIMED_STEPS)
    gib = (torch.cuda.max_memory_allocated() - before) / 2**30
    coder = sae.prepared()
    l0 = float(coder.encode(held_out[0]).values.count_nonzero()) / BATCH
    return milliseconds, fvu(coder.predict, held_out), l0, gib


def ours(width, n_features, kinds, source):
    run = partial(fewbits_run, *batches(width, *source), n_features)
    results = {kind: run(kind) for kind in kinds}
    os.environ["FEWBITS_TRITON"] = "0"
    return results | {"topk, PyTorch back end": run("topk")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a language model of width 768, such as gpt2")
    parser.add_argument("--data", help="a folder of .txt files, with 1.6 million tokens")
    options = parser.parse_args()
    source = options.model, options.data
    print(", ".join([torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in LIBRARIES)]), end="\n\n")
    header("shape", "trainer", "step, ms", "× sparsify", "FVU", "L0", "peak, GiB")
    for width, n_features in SHAPES:
        shape = f"{width:,} → {n_features:,}"
        peer = alone(theirs, width, n_features, source)
        fastest = min(milliseconds for milliseconds, _ in peer.values())
        for name, rates in SPARSIFY_RATES.items():
            rate = min(rates, key=lambda rate: peer[name, rate][1])
            milliseconds, error = peer[name, rate]
            if rate in (rates[0], rates[-1]):
                print(f"{name} is best at an end of its rates, so widen SPARSIFY_RATES: {peer}", file=sys.stderr)
            row(shape, f"sparsify, {name} at {rate:g}", f"{milliseconds:.2f}", "", f"{error:.4f}", K, "")
        kinds = KINDS if width == SHAPES[0][0] else KINDS[:1]
        for kind, (milliseconds, error, l0, gib) in alone(ours, width, n_features, kinds, source).items():
            speed = ratio("A TopK step on a GPU", "sparsify", fastest / milliseconds) if kind == "topk" else ""
            row(shape, kind, f"{milliseconds:.2f}", speed, f"{error:.4f}", f"{l0:.1f}", f"{gib:.1f}")
