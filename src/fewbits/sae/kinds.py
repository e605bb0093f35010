"""What differs between kinds of autoencoder. A kind's changing numbers live in `held`, so that they are saved."""

from typing import Any, ClassVar

import numpy as np

from fewbits.sae.backends.protocol import Array, Codes, Primitives

STEER_GAIN, STEER_DAMPING = 0.02, 1.0
ROOM = 4  # times k for each row: the candidates of a step, on a device that must know their number beforehand
BATCH_FLOOR, BATCH_FOLLOWING = 0.85, 0.5
BANDWIDTH = 0.5  # of each threshold, centred on it
LEAST_THRESHOLD = 1e-3
PREFIXES = 1 / 16, 1 / 4
Held = dict[str, Any]


class TopK:
    """Keeps each row's k largest positive pre-activations (Gao et al. 2024)."""

    has_penalty: ClassVar[bool] = False
    penalty_power: ClassVar[int] = 1  # alpha is in the data's units to this power
    has_threshold: ClassVar[bool] = False
    bias_rate: ClassVar[float] = 3  # times the weights' rate: a bias is of the size of a code, not of an atom's entry

    def __init__(self, k: int, alpha: float | None = None) -> None:
        self.k, self.alpha = k, alpha

    def encode(self, ops: Primitives, x: Array, held: Held) -> Codes:
        return ops.candidates(x, held["encoder"], held["encoder_bias"], self.k)

    def activate(self, scores: Any, threshold: Any) -> Any:
        """`encode` on a dense PyTorch tensor, differentiably."""
        values, indices = scores.topk(self.k, dim=-1)
        return scores.new_zeros(scores.shape).scatter(-1, indices, values.relu())

    def _room(self, x: Array) -> int | None:
        return ROOM * self.k * len(x) if self.alpha is None else None

    def training_codes(self, ops: Primitives, x: Array, held: Held) -> tuple[Codes, Array]:
        """The codes of a step, and the pre-activation of each entry that is to have a gradient, or else 0."""
        codes = self.encode(ops, x, held)
        return codes, codes.values

    def errors(self, ops: Primitives, codes: Codes, x: Array, held: Held) -> tuple[Codes, Array, Array]:
        """Codes, the error that each of their rows answers for, and x̂ − x. A row of x may become several in a run."""
        error = held["decoder_bias"] - x
        ops.decode(codes, held["decoder"], error)
        return codes, error, error

    def gradients(self, codes: Codes, scores: Array, pull: Array, weights: Array, held: Held) -> dict[str, Array]:
        """Each entry's gradient for its feature's numbers, given `pull`, that of the squared error for its value."""
        return {"encoder_bias": pull * (scores > 0)}

    def calibrate(self, ops: Primitives, x: Array, held: Held) -> None:
        """Give the codes of x the wanted sparsity."""

    def steer(self, ops: Primitives, l0: Array, held: Held) -> None:
        """After a step that had `l0` active features a row."""
        if self.has_penalty and self.alpha is None:
            # The second term damps the swing: sparsity answers the penalty only some steps later.
            excess = ops.xp.log((l0 / self.k).clip(min=0.1))
            change = STEER_GAIN * excess + STEER_DAMPING * (excess - held["excess"])
            held["alpha"], held["excess"] = (held["alpha"] * ops.xp.exp(change)).clip(1e-6, 1e3), excess


class ReLU(TopK):
    """Keeps every positive pre-activation, and adds alpha times their sum to the loss (Bricken et al. 2023)."""

    has_penalty = True
    bias_rate = 8  # here the biases alone set the sparsity

    def encode(self, ops: Primitives, x: Array, held: Held) -> Codes:
        return ops.candidates(x, held["encoder"], held["encoder_bias"])

    def activate(self, scores: Any, threshold: Any) -> Any:
        return scores.relu()

    def training_codes(self, ops: Primitives, x: Array, held: Held) -> tuple[Codes, Array]:
        codes = ops.candidates(x, held["encoder"], held["encoder_bias"], room=self._room(x))
        return codes, codes.values

    def gradients(self, codes: Codes, scores: Array, pull: Array, weights: Array, held: Held) -> dict[str, Array]:
        return {"encoder_bias": (pull + weights * held["alpha"]) * (scores > 0)}

    def calibrate(self, ops: Primitives, x: Array, held: Held) -> None:
        held["encoder_bias"] += _shift(ops, x, held["encoder"], held["encoder_bias"], self.k)


def _shift(ops: Primitives, x: Array, encoder: Array, bias: Array, k: int) -> float:
    """What to add to every bias for k pre-activations in a row to be positive, on average."""
    lift = float(np.abs(ops.get(bias)).max()) + 1  # so that there are candidates on both sides of the cut
    values = np.sort(ops.get(ops.candidates(x, encoder, bias + lift, min(32 * k, len(bias))).values))
    return lift - float(values[-k * len(x) :][0]) if len(values) else 0.0


class Gated(TopK):
    """Keeps the pre-activations that pass their feature's threshold, whole."""

    has_threshold = True

    def _above(self, ops: Primitives, x: Array, held: Held, share: float, room: int | None = None) -> Codes:
        floor = held["threshold"] * share
        codes = ops.candidates(x, held["encoder"], held["encoder_bias"] - floor, room=room)
        return codes._replace(values=(codes.values + floor[codes.indices]) * (codes.values > 0))

    def encode(self, ops: Primitives, x: Array, held: Held) -> Codes:
        return self._above(ops, x, held, 1)

    def activate(self, scores: Any, threshold: Any) -> Any:
        return scores * (scores > threshold)

    def calibrate(self, ops: Primitives, x: Array, held: Held) -> None:
        shift = _shift(ops, x, held["encoder"], held["encoder_bias"] - held["threshold"], self.k)
        held["threshold"] = (held["threshold"] - shift).clip(min=LEAST_THRESHOLD)


class BatchTopK(Gated):
    """Keeps a batch's k × rows largest (Bussmann et al. 2024). Afterwards one threshold stands in for the batch."""

    def training_codes(self, ops: Primitives, x: Array, held: Held) -> tuple[Codes, Array]:
        codes = self._above(ops, x, held, BATCH_FLOOR, self.k * len(x))
        cut = ops.kth_largest(codes.values, self.k * len(x))
        # With too few candidates the cut is 0, and the floor drops for the next step.
        held["threshold"] += BATCH_FOLLOWING * (cut.clip(min=held["threshold"] * BATCH_FLOOR**2) - held["threshold"])
        codes = ops.kept(codes, codes.values >= cut)
        return codes, codes.values


class Matryoshka(BatchTopK):
    """BatchTopK whose first features must also rebuild the row on their own (Bussmann et al. 2025)."""

    def errors(self, ops: Primitives, codes: Codes, x: Array, held: Held) -> tuple[Codes, Array, Array]:
        levels, xp = len(PREFIXES) + 1, ops.xp
        level = sum(codes.indices >= int(share * len(held["decoder"])) for share in PREFIXES)
        places = ops.per_entry(codes, xp.arange(len(x), device=x.device)) * levels + level
        codes = codes._replace(starts=xp.searchsorted(places, xp.arange(len(x) * levels + 1, device=x.device)))
        errors = xp.zeros((len(x), levels, x.shape[1]), dtype=x.dtype, device=x.device)
        errors[:, 0] = held["decoder_bias"] - x
        ops.decode(codes, held["decoder"], errors.reshape(-1, x.shape[1]))
        for n in range(1, levels):
            errors[:, n] += errors[:, n - 1]
        for n in reversed(range(1, levels)):  # a feature answers for every prefix that holds it
            errors[:, n - 1] += errors[:, n]
        return codes, errors.reshape(-1, x.shape[1]), errors[:, -1]


class JumpReLU(Gated):
    """Learns each threshold, with alpha times the number of active features in the loss (Rajamanoharan et al. 2024).

    The step at the threshold is given the gradient of a ramp, which reaches the encoder too.
    """

    has_penalty, penalty_power = True, 2

    def training_codes(self, ops: Primitives, x: Array, held: Held) -> tuple[Codes, Array]:
        held["threshold"] = held["threshold"].clip(min=LEAST_THRESHOLD)
        near = self._above(ops, x, held, 1 - BANDWIDTH / 2, self._room(x))
        return near._replace(values=self.activate(near.values, held["threshold"][near.indices])), near.values

    def gradients(self, codes: Codes, scores: Array, pull: Array, weights: Array, held: Held) -> dict[str, Array]:
        threshold = held["threshold"][codes.indices]
        on_ramp = (scores > 0) & (scores < threshold * (1 + BANDWIDTH / 2))
        through_step = on_ramp * (pull * threshold + weights * held["alpha"]) / (BANDWIDTH * threshold)
        return {"encoder_bias": pull * (codes.values > 0) + through_step, "threshold": -through_step}


KINDS = {"topk": TopK, "relu": ReLU, "batchtopk": BatchTopK, "jumprelu": JumpReLU, "matryoshka": Matryoshka}
