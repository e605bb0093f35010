import numpy as np
import pytest
import torch

from fewbits.dictionary.codes import unit_rows
from fewbits.kernels.adam import BETA1
from fewbits.sae.initialisation import HUGE_ROW, first_snapshot
from fewbits.sae.kinds import BANDWIDTH, KINDS, PREFIXES
from fewbits.sae.state import Shard
from fewbits.sae.step import Trainer


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])  # "cpu:0" takes the PyTorch path
@pytest.mark.parametrize(("dim", "n_features"), [(10, 37), (136, 37), (70, 520)])  # the last is scored in 8 bits
@pytest.mark.parametrize(("kind", "alpha"), [(kind, {"relu": 0.3, "jumprelu": 4.0}.get(kind)) for kind in KINDS])
@pytest.mark.parametrize("target_dim", [None, 7])
def test_gradients_match_autograd(kind, alpha, dim, n_features, device, target_dim):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((150, dim), np.float32) * 3 + 5
    rows[7] *= 30
    targets = target_dim and np.tanh(rows[:, :target_dim] - 5) * 7 + 2
    if target_dim:
        targets[11] *= 50
    snapshot = first_snapshot(rows, targets, Shard.of(n_features), seed=0, skip=True)
    state, scaling = snapshot.state.arrays(), snapshot.scaling
    state["decoder"][:] = unit_rows(state["decoder"] + rng.normal(0, 0.1, state["decoder"].shape))
    state["encoder_bias"][:] = rng.normal(-1, 0.1, n_features)
    state["decoder_bias"][:] = rng.normal(0, 0.1, target_dim or dim)
    state["threshold"][:] = rng.uniform(0.3, 0.6, n_features) if kind == "jumprelu" else 1e-7
    names = "encoder", "encoder_bias", "decoder", "decoder_bias", "threshold"
    weights = [torch.tensor(state[name], dtype=torch.float64, requires_grad=True) for name in names]
    encoder, encoder_bias, decoder, decoder_bias, threshold = weights

    x = torch.tensor((rows - scaling.input_mean) / scaling.input_scale)
    y = torch.tensor((targets - scaling.target_mean) / scaling.target_scale) if target_dim else x
    skipped = x @ torch.tensor(state["skip"]).double().T if target_dim else 0
    z = (x @ encoder.T + encoder_bias).relu()
    if kind == "topk":
        z = z * (z >= z.topk(5).values[:, -1:])
    if kind in ("batchtopk", "matryoshka"):
        z = z * (z >= z.flatten().topk(5 * len(z)).values[-1])
    losses = (alpha or 0) / scaling.target_scale * z.sum(1)
    if kind == "jumprelu":
        ramp = ((z - threshold) / (BANDWIDTH * threshold.detach())).clamp(-0.5, 0.5)
        through = ramp - ramp.detach()
        z = z * (z > threshold) + threshold.detach() * through
        losses = alpha / scaling.target_scale**2 * through.sum(1)
    atoms = decoder / decoder.norm(dim=1, keepdim=True)
    for share in (*PREFIXES, 1) if kind == "matryoshka" else (1,):
        n = int(share * n_features)
        losses = losses + 0.5 * (z[:, :n] @ atoms[:n] + decoder_bias + skipped - y).square().sum(1)
    sizes = torch.maximum(x.square().mean(1), y.square().mean(1) / scaling.target_variance)
    row_weights = (HUGE_ROW**2 / sizes).clamp(max=1)
    (row_weights * losses).sum().backward()

    trainer = Trainer(KINDS[kind](5, alpha), snapshot, device)
    trainer.step((rows, targets))
    encoder.grad @= torch.tensor(state["precision"]).double()
    after = trainer.snapshot().arrays()
    for name, weight in zip(names[: 5 if kind == "jumprelu" else 4], weights):
        mean = after[f"{name}_moments"][:, 0].reshape(weight.shape)
        errors = np.abs(mean / (1 - BETA1) - weight.grad.numpy())
        if (n_features, device) == (520, "cpu"):  # a few entries at the edge of being active differ
            assert np.median(errors) <= 0.1 * float(weight.grad.abs().mean())
        else:
            assert errors.max() < 1e-4 * float(weight.grad.abs().max())
