"""Rows a second of one TopK training step, beside sparsify and SAELens: k = 32, batch 4,096."""

from itertools import cycle

import numpy as np
from harness import alone, best_seconds, header, ratio, row
from sae_peers import saelens_step, sparsify_step

K, BATCH = 32, 4096


def fewbits_step(first_batch, n_features, k, rate, dead=None):
    import fewbits as fb
    from fewbits.sae import step as trainer

    sae = fb.SparseAutoencoder(n_features, k, random_state=0).partial_fit(first_batch)
    if dead is None:
        return (sae.partial_fit,)
    trainer.REVIVAL_STEPS = 1  # the worst case: the tenth dies again in every step, and each step revives all it may

    def step(batch):
        sae._trainer.state.encoder_bias[dead] = -1e6
        sae._trainer.state.silence[dead] = 1e9
        sae.partial_fit(batch)
        assert np.sum(sae.encoder_bias_[dead] > -1e5) == min(dead.sum(), BATCH // 4)

    return (step,)


def rate(make, dim, n_features, with_dead):
    batches = np.random.default_rng(0).standard_normal((4, BATCH, dim), np.float32)
    step = make(batches[0], n_features, K, 1e-3, np.arange(n_features) % 10 == 0 if with_dead else None)[0]
    source = cycle(batches)
    return BATCH / best_seconds(lambda: step(next(source)))


if __name__ == "__main__":
    header("shape", "dead", "fewbits", "sparsify", "SAELens", "× sparsify", "× SAELens")
    for with_dead in False, True:
        for dim, n_features in (512, 4096), (768, 12288):
            ours, *peers = (
                alone(rate, m, dim, n_features, with_dead) for m in (fewbits_step, sparsify_step, saelens_step)
            )
            figures = [f"{r:,.0f}" for r in (ours, *peers)] + [
                ratio("A TopK training step", name, ours / r) for name, r in zip(("sparsify", "SAELens"), peers)
            ]
            row(f"{dim} → {n_features:,}", "10 %" if with_dead else "none", *figures)
