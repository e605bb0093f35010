import numpy as np
import pytest
import torch

from fewbits.kernels.adam import BETA1
from fewbits.sae.kinds import BANDWIDTH, KINDS, PREFIXES
from fewbits.sae.step import HUGE_ROW, Trainer, first_state


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])  # "cpu:0" takes the PyTorch path
@pytest.mark.parametrize(("dim", "n_features"), [(10, 37), (64, 520)])  # the second is shortlisted in 8 bits
@pytest.mark.parametrize(("kind", "alpha"), [(kind, {"relu": 0.3, "jumprelu": 4.0}.get(kind)) for kind in KINDS])
def test_gradients_match_autograd(kind, alpha, dim, n_features, device):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((150, dim), np.float32) * 3 + 5
    rows[7] *= 30
    state = first_state(rows, n_features, seed=0)
    state["encoder_bias"][:] = rng.normal(-1, 0.1, n_features)
    state["decoder_bias"][:] = rng.normal(0, 0.1, dim)
    state["threshold"] = np.float32(rng.uniform(0.3, 0.6, n_features) if kind == "jumprelu" else [1e-7] * n_features)
    names = "encoder", "encoder_bias", "decoder", "decoder_bias", "threshold"
    weights = [torch.tensor(state[name], dtype=torch.float64, requires_grad=True) for name in names]
    encoder, encoder_bias, decoder, decoder_bias, threshold = weights

    x = torch.tensor((rows - state["centre"]) / state["scale"])
    z = (x @ encoder.T + encoder_bias).relu()
    if kind == "topk":
        z = z * (z >= z.topk(5).values[:, -1:])
    if kind in ("batchtopk", "matryoshka"):
        z = z * (z >= z.flatten().topk(5 * len(z)).values[-1])
    losses = (alpha or 0) / float(state["scale"]) * z.sum(1)
    if kind == "jumprelu":
        ramp = ((z - threshold) / (BANDWIDTH * threshold.detach())).clamp(-0.5, 0.5)
        through = ramp - ramp.detach()
        z = z * (z > threshold) + threshold.detach() * through
        losses = alpha / float(state["scale"]) ** 2 * through.sum(1)
    atoms = decoder / decoder.norm(dim=1, keepdim=True)
    for share in (*PREFIXES, 1) if kind == "matryoshka" else (1,):
        n = int(share * n_features)
        losses = losses + 0.5 * (z[:, :n] @ atoms[:n] + decoder_bias - x).square().sum(1)
    row_weights = (HUGE_ROW**2 / x.square().mean(1)).clamp(max=1)
    (row_weights * losses).sum().backward()

    trainer = Trainer(KINDS[kind](5, alpha), state, device)
    trainer.step(rows)
    after = trainer.state()
    means = (
        after["moments"][:, 0],
        after["encoder_bias_moments"][0],
        after["moments"][:, 2],
        after["decoder_bias_moments"][0],
        *([after["threshold_moments"][0]] if kind == "jumprelu" else []),
    )
    for mean, weight in zip(means, weights):
        np.testing.assert_allclose(mean / (1 - BETA1), weight.grad, atol=1e-4 * float(weight.grad.abs().max()))
