"""What differs between kinds of autoencoder. A kind's changing numbers live in `state`, so that they are saved."""

from typing import Any, ClassVar

import numpy as np

from fewbits.sae.primitives import Array, Codes, Primitives

STEER_GAIN, STEER_DAMPING = 0.02, 1.0


class TopK:
    """Keeps each row's k largest positive pre-activations (Gao et al. 2024)."""

    has_penalty: ClassVar[bool] = False
    bias_rate: ClassVar[float] = 3  # times the weights' rate: a bias is of the size of a code, not of an atom's entry

    def __init__(self, k: int, alpha: float | None = None) -> None:
        self.k, self.alpha = k, alpha

    def encode(self, ops: Primitives, x: Array, encoder: Array, bias: Array) -> Codes:
        return ops.candidates(x, encoder, bias, self.k)

    def activate(self, scores: Any) -> Any:
        """`encode` on a dense PyTorch tensor, differentiably."""
        values, indices = scores.topk(self.k, dim=-1)
        return scores.new_zeros(scores.shape).scatter(-1, indices, values.relu())

    def bias_shift(self, ops: Primitives, x: Array, encoder: Array, bias: Array) -> float:
        """What to add to every bias for the codes to have the wanted sparsity."""
        return 0.0

    def penalty_gradient(self, ops: Primitives, codes: Codes, row_weights: Array, state: dict[str, Any]) -> Any:
        return 0.0

    def steer(self, l0: Any, state: dict[str, Any]) -> None:
        """Adjust the penalty after a step that had `l0` active features a row."""


class ReLU(TopK):
    """Keeps every positive pre-activation, and adds alpha times their sum to the loss (Bricken et al. 2023)."""

    has_penalty = True
    bias_rate = 8  # here the biases alone set the sparsity

    def encode(self, ops: Primitives, x: Array, encoder: Array, bias: Array) -> Codes:
        return ops.candidates(x, encoder, bias, None)

    def activate(self, scores: Any) -> Any:
        return scores.relu()

    def bias_shift(self, ops: Primitives, x: Array, encoder: Array, bias: Array) -> float:
        lift = float(np.abs(ops.get(bias)).max()) + 1  # so that there are candidates on both sides of the cut
        values = np.sort(ops.get(ops.candidates(x, encoder, bias + lift, min(16 * self.k, len(bias))).values))
        return lift - float(values[-self.k * len(x) :][0]) if len(values) else 0.0

    def penalty_gradient(self, ops: Primitives, codes: Codes, row_weights: Array, state: dict[str, Any]) -> Any:
        return ops.per_entry(codes, row_weights) * float(state["alpha"])

    def steer(self, l0: Any, state: dict[str, Any]) -> None:
        if self.alpha is None:
            # The second term damps the swing: sparsity answers the penalty only some steps later.
            excess = np.log(max(float(l0) / self.k, 0.1))
            change = STEER_GAIN * excess + STEER_DAMPING * (excess - state["excess"])
            state["alpha"] = np.clip(state["alpha"] * np.exp(change), 1e-6, 1e3)
            state["excess"] = np.float64(excess)


KINDS = {"topk": TopK, "relu": ReLU}
