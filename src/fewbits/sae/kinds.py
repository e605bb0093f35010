"""What differs between kinds of dictionary. To add one, subclass `TopK` or `Gated` here, and name it in `KINDS`.

A kind's changing numbers are fields of the `State`, which it changes in place.
"""

from typing import ClassVar, NamedTuple

from fewbits.sae.backends.protocol import Codes, Primitives
from fewbits.sae.state import Shard, State, Weights
from fewbits.training.streams import Array

STEER_GAIN, STEER_DAMPING = 0.02, 1.0
ROOM = 4  # times k for each row: the candidates of a step, on a device that must know their number beforehand
BATCH_FLOOR, BATCH_FOLLOWING = 0.85, 0.5
BANDWIDTH = 0.5  # of each threshold, centred on it
LEAST_THRESHOLD = 1e-3
PREFIXES = 1 / 16, 1 / 4


class Gradients(NamedTuple):
    """Of the loss, for each entry of the codes."""

    pre_activation: Array
    threshold: Array | None = None


class TopK:
    """Keeps each row's k largest positive pre-activations (Gao et al. 2024)."""

    has_penalty: ClassVar[bool] = False
    penalty_power: ClassVar[int] = 1  # alpha is in the data's units to this power
    has_threshold: ClassVar[bool] = False
    bias_rate: ClassVar[float] = 1  # of biases and thresholds, times the weights' rate

    def __init__(self, k: int, alpha: float | None = None) -> None:
        self.k, self.alpha = k, alpha

    def encode(self, ops: Primitives, x: Array, weights: Weights) -> Codes:
        return ops.candidates(x, weights.encoder, weights.encoder_bias, self.k)

    def activate(self, scores: Array, threshold: Array) -> Array:
        """`encode` on a dense PyTorch tensor, differentiably."""
        values, indices = scores.topk(self.k, dim=-1)
        return scores.new_zeros(scores.shape).scatter(-1, indices, values.relu())

    def _room(self, x: Array) -> int | None:
        return ROOM * self.k * len(x) if self.alpha is None else None

    def training_codes(self, ops: Primitives, x: Array, state: State) -> tuple[Codes, Array]:
        """The codes of a step, and the pre-activation of each entry that is to have a gradient, or else 0."""
        codes = self.encode(ops, x, state)
        return codes, codes.values

    def errors(
        self, ops: Primitives, codes: Codes, error: Array, decoder: Array, shard: Shard
    ) -> tuple[Codes, Array, Array]:
        """Given ŷ − y without the features: codes, the error that each of their rows answers for, and ŷ − y.

        A row of the batch may become several in a run.
        """
        ops.decode(codes, decoder, error)
        return codes, error, error

    def gradients(self, codes: Codes, scores: Array, value_gradient: Array, weights: Array, state: State) -> Gradients:
        """`value_gradient` is that of the squared error, and `weights` are those of the entries' rows in the loss."""
        return Gradients(value_gradient * (scores > 0))

    def calibrate(self, ops: Primitives, x: Array, state: State) -> None:
        """Give the codes of x the wanted sparsity."""

    def steer(self, ops: Primitives, l0: Array, state: State) -> None:
        """After a step that had `l0` active features a row."""
        if self.has_penalty and self.alpha is None:
            # The second term damps the swing: sparsity answers the penalty only some steps later.
            excess = ops.xp.log((l0 / self.k).clip(min=0.1))
            change = STEER_GAIN * excess + STEER_DAMPING * (excess - state.excess)
            state.alpha[...] = (state.alpha * ops.xp.exp(change)).clip(1e-6, 1e3)
            state.excess[...] = excess


class ReLU(TopK):
    """Keeps every positive pre-activation, and adds alpha times their sum to the loss (Bricken et al. 2023)."""

    has_penalty = True
    bias_rate = 8  # here the biases alone set the sparsity

    def encode(self, ops: Primitives, x: Array, weights: Weights) -> Codes:
        return ops.candidates(x, weights.encoder, weights.encoder_bias)

    def activate(self, scores: Array, threshold: Array) -> Array:
        return scores.relu()

    def training_codes(self, ops: Primitives, x: Array, state: State) -> tuple[Codes, Array]:
        codes = ops.candidates(x, state.encoder, state.encoder_bias, room=self._room(x))
        return codes, codes.values

    def gradients(self, codes: Codes, scores: Array, value_gradient: Array, weights: Array, state: State) -> Gradients:
        return Gradients((value_gradient + weights * state.alpha) * (scores > 0))

    def calibrate(self, ops: Primitives, x: Array, state: State) -> None:
        state.encoder_bias += _shift(ops, x, state.encoder, state.encoder_bias, self.k)


def _shift(ops: Primitives, x: Array, encoder: Array, bias: Array, k: int) -> float:
    """What to add to every bias for k pre-activations in a row to be positive, on average."""
    lift = float(ops.kth_largest(abs(bias), 1)) + 1  # so that there are candidates on both sides of the cut
    values = ops.candidates(x, encoder, bias + lift, 32 * k).values
    return lift - float(ops.kth_largest(values, k * len(x)))


class Gated(TopK):
    """Keeps the pre-activations that pass their feature's threshold, whole."""

    has_threshold = True

    def _above(self, ops: Primitives, x: Array, weights: Weights, share: float, room: int | None = None) -> Codes:
        floor = weights.threshold * share
        codes = ops.candidates(x, weights.encoder, weights.encoder_bias - floor, room=room)
        return codes._replace(values=(codes.values + floor[codes.indices]) * (codes.values > 0))

    def encode(self, ops: Primitives, x: Array, weights: Weights) -> Codes:
        return self._above(ops, x, weights, 1)

    def activate(self, scores: Array, threshold: Array) -> Array:
        return scores * (scores > threshold)

    def calibrate(self, ops: Primitives, x: Array, state: State) -> None:
        shift = _shift(ops, x, state.encoder, state.encoder_bias - state.threshold, self.k)
        state.threshold[...] = (state.threshold - shift).clip(min=LEAST_THRESHOLD)


class BatchTopK(Gated):
    """Keeps a batch's k × rows largest (Bussmann et al. 2024). Afterwards one threshold stands in for the batch."""

    def training_codes(self, ops: Primitives, x: Array, state: State) -> tuple[Codes, Array]:
        codes = self._above(ops, x, state, BATCH_FLOOR, self.k * len(x))
        cut = ops.kth_largest(codes.values, self.k * len(x))
        # With too few candidates the cut is 0, and the floor drops for the next step.
        state.threshold += BATCH_FOLLOWING * (cut.clip(min=state.threshold * BATCH_FLOOR**2) - state.threshold)
        codes = ops.kept(codes, codes.values >= cut)
        return codes, codes.values


class Matryoshka(BatchTopK):
    """BatchTopK whose first features must also rebuild the row on their own (Bussmann et al. 2025)."""

    def errors(
        self, ops: Primitives, codes: Codes, error: Array, decoder: Array, shard: Shard
    ) -> tuple[Codes, Array, Array]:
        xp, device = ops.xp, error.device
        (n_rows, dim), n_levels = error.shape, len(PREFIXES) + 1
        level = sum(codes.indices >= int(share * shard.total) - shard.start for share in PREFIXES)
        places = ops.per_entry(codes, xp.arange(n_rows, device=device)) * n_levels + level
        is_padding = xp.arange(len(places), device=device) >= codes.starts[-1]
        places = xp.where(is_padding, n_rows * n_levels, places)
        codes = codes._replace(starts=xp.searchsorted(places, xp.arange(n_rows * n_levels + 1, device=device)))
        errors = xp.zeros((n_rows, n_levels, dim), dtype=error.dtype, device=device)
        errors[:, 0] = error
        ops.decode(codes, decoder, errors.reshape(-1, dim))
        for n in range(1, n_levels):
            errors[:, n] += errors[:, n - 1]
        for n in reversed(range(1, n_levels)):  # a feature answers for every prefix that holds it
            errors[:, n - 1] += errors[:, n]
        return codes, errors.reshape(-1, dim), errors[:, -1]


class JumpReLU(Gated):
    """Learns each threshold, with alpha times the number of active features in the loss (Rajamanoharan et al. 2024).

    The step at the threshold is given the gradient of a ramp, which reaches the encoder too.
    """

    has_penalty, penalty_power = True, 2
    bias_rate = 3

    def training_codes(self, ops: Primitives, x: Array, state: State) -> tuple[Codes, Array]:
        state.threshold[...] = state.threshold.clip(min=LEAST_THRESHOLD)
        near = self._above(ops, x, state, 1 - BANDWIDTH / 2, self._room(x))
        return near._replace(values=self.activate(near.values, state.threshold[near.indices])), near.values

    def gradients(self, codes: Codes, scores: Array, value_gradient: Array, weights: Array, state: State) -> Gradients:
        threshold = state.threshold[codes.indices]
        on_ramp = (scores > 0) & (scores < threshold * (1 + BANDWIDTH / 2))
        through_step = on_ramp * (value_gradient * threshold + weights * state.alpha) / (BANDWIDTH * threshold)
        return Gradients(value_gradient * (codes.values > 0) + through_step, -through_step)


KINDS = {"topk": TopK, "relu": ReLU, "batchtopk": BatchTopK, "jumprelu": JumpReLU, "matryoshka": Matryoshka}
