"""Recovery of the planted features of sae_lens.synthetic, by its own measures: MCC and F1.

1,024 features lie in 128 dimensions, with Zipfian rates and a hierarchy. Each side gets the same rows once, as many
features as were planted, and the true mean number of active ones.
"""

import argparse
import tempfile

import numpy as np
from harness import alone, header, row, timed
from sae_peers import BATCH, saelens_fit

FEATURES, DIM, HELD_OUT = 1024, 128, 50_000


def planted(n_rows, seed):
    import torch
    from sae_lens import synthetic

    torch.manual_seed(seed)
    config = synthetic.SyntheticModelConfig(
        FEATURES,
        DIM,
        firing_probability=synthetic.ZipfianFiringProbabilityConfig(exponent=0.5, max_prob=0.3, min_prob=1e-3),
        hierarchy=synthetic.HierarchyConfig(32, 4, 2, mutually_exclusive_portion=1.0, compensate_probabilities=True),
        std_firing_magnitudes=0.15,
        seed=seed,
    )
    model = synthetic.SyntheticModel(config)
    with torch.no_grad():
        train = torch.cat([model.sample(10_000) for _ in range(n_rows // 10_000)])
        held_out, firings = model.sample_with_features(HELD_OUT)
    return train.numpy(), held_out.numpy(), (firings > 0).numpy(), model.feature_dict.feature_vectors.detach().numpy()


def recovery(sae, held_out, firings, directions):
    import torch
    from sae_lens.synthetic.evals import compute_classification_metrics, mean_correlation_coefficient

    codes, firings, atoms, directions = map(
        torch.tensor, (sae.transform(held_out).toarray(), firings, sae.components_, directions)
    )
    found = compute_classification_metrics(codes, firings, atoms, directions)
    return mean_correlation_coefficient(atoms, directions), found.f1_score


def ours(kind, k, train, *truth):
    import fewbits as fb

    fb.SparseAutoencoder(FEATURES, k, kind, max_epochs=1).fit(train[:2048])  # loads the kernels
    sae = fb.SparseAutoencoder(FEATURES, k, kind, max_epochs=1, batch_size=BATCH, random_state=0)
    return timed(lambda: sae.fit(train))[0], *recovery(sae, *truth)


def theirs(kind, rate, k, train, *truth):
    import fewbits as fb

    with tempfile.TemporaryDirectory() as folder:
        return saelens_fit(kind, train, FEATURES, k, rate, folder), *recovery(fb.load(folder), *truth)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", default=["topk", "relu", "batchtopk", "jumprelu", "matryoshka"])
    options = parser.parse_args()
    data = alone(planted, options.rows, options.seed)
    k = round(data[2].sum(axis=1).mean())
    header(f"kind, k = {k}", "seconds", "MCC", "F1", "SAELens, better of two rates: seconds", "MCC", "F1")
    for kind in options.kinds:
        tried = [alone(theirs, kind, rate, k, *data) for rate in (1e-2, 3e-2)]
        both = alone(ours, kind, k, *data), max(tried, key=lambda found: np.sum(found[1:]))
        row(kind, *(f"{value:.{digits}f}" for found in both for value, digits in zip(found, (1, 3, 3))))
