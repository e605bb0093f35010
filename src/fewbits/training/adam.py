"""Adam for PyTorch tensors. `kernels.layers.adam_step` is the compiled back end's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam


@torch.no_grad()
def adam_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    moments: Sequence[Tensor],
    step: float,
    rate: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Step contiguous weights in place. Each one's moments are (2, *its shape), and `step` counts from 1.

    This is `torch.optim.Adam`'s own fused step. Making that class would load TorchDynamo, which takes over a second.
    """
    adam(
        list(weights),
        [gradient.contiguous() for gradient in gradients],
        [pair[0] for pair in moments],
        [pair[1] for pair in moments],
        [],
        [weight.new_full((), step - 1) for weight in weights],
        fused=True,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=rate,
        weight_decay=0.0,
        eps=epsilon,
        maximize=False,
    )
