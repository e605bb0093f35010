"""One optimiser step of any kind of autoencoder or transcoder, on any device.

The loss is the sum over rows of w·(½‖y − ŷ‖² + penalty), on centred and scaled rows. w is 1 unless a row is huge.
The host writes the step's rate into the state. All the rest is on the device, reads nothing back, and can be replayed.
"""

from typing import NamedTuple, cast

import numpy as np
from scipy import sparse

from fewbits.dictionary.codes import unit_rows
from fewbits.kernels.adam import BETA1, BETA2
from fewbits.runtime.threads import blocks
from fewbits.sae import revival
from fewbits.sae.backends.choose import primitives_for, worth_a_shortlist
from fewbits.sae.backends.parallel import DataParallel, Sharded
from fewbits.sae.backends.protocol import Normaliser, Primitives, squared_lengths
from fewbits.sae.initialisation import BLOCK_FEATURES, row_weights
from fewbits.sae.kinds import TopK
from fewbits.sae.state import Snapshot, Weights
from fewbits.training import ranks
from fewbits.training.streams import Array, Batch

WARM_UP = 5  # steps
OPEN_ENDED_RATE, OPEN_ENDED_WARM_UP = 0.5, 20  # with no decay to come, a lower rate settles closer
YOUNG_STEPS, YOUNG_SHARE = 400, 0.45  # a feature is young for the lesser: steps of its clock, or a share of the run
LEAST_FIRINGS = 6  # see _atom_rates
REVIVAL_STEPS = 4
SKIP_STEPS, SKIP_RATE = 8, 0.15


class Tuning(NamedTuple):
    rate: float  # over the square root of the dimension, which is the size of a unit atom's entries
    decay: float  # the last share of the run, in which the rate falls evenly to 0
    # The rest multiply the rate. A young feature's bias has far to go, and its weights should wait for it.
    young_encoder: float
    atom: float
    young_atom: float
    most_atom: float
    young_bias: float  # is added to the kind's


AUTOENCODER = Tuning(rate=0.11, decay=0.55, young_encoder=0.65, atom=1.6, young_atom=0.7, most_atom=2.7, young_bias=5)
TRANSCODER = Tuning(rate=0.2, decay=1, young_encoder=1, atom=0.7, young_atom=0.7, most_atom=3, young_bias=0)


class Outcome(NamedTuple):
    error: Array  # ŷ − y, times the row's weight
    weights: Array
    losses: Array
    fvu: Array
    l0: Array
    dead_fraction: Array


def _schedule(step: int, done: float | None, decay: float) -> float:
    """The share of the peak rate."""
    if done is None:
        return OPEN_ENDED_RATE * min(1, step / OPEN_ENDED_WARM_UP)
    return min(1, step / WARM_UP) * min(1, (1 - done) / decay)


def _bias_correction(steps: Array) -> Array:
    """Adam's, for moments that started at zero."""
    return (1 - BETA2**steps) ** 0.5 / (1 - BETA1**steps)


def _repeated(rows: Array, copies: int) -> Array:
    if copies == 1:
        return rows
    return rows.repeat(copies, 0) if isinstance(rows, np.ndarray) else rows.repeat_interleave(copies, 0)


class Trainer:
    """With `parallel`, the ranks of a job share each batch, unless they already share out the features."""

    def __init__(
        self, kind: TopK, snapshot: Snapshot, device: str, learning_rate: float | None = None, parallel: bool = False
    ) -> None:
        self.kind, self.device, self.learning_rate = kind, device, learning_rate
        self.scaling, self.shard = snapshot.scaling, snapshot.shard
        self.seed, self.n_steps = snapshot.seed, snapshot.n_steps
        dim = len(self.scaling.input_mean)
        self.tuning = AUTOENCODER if self.scaling.is_shared else TRANSCODER
        self.peak_rate = learning_rate or self.tuning.rate / max(dim, 64) ** 0.5

        spread = snapshot.state.spread if worth_a_shortlist(self.shard.total, dim, kind.k) else None
        self.ops = primitives_for(device, kind.k, spread, training=True)
        if not self.shard.is_whole:
            self.ops = cast(Primitives, Sharded(self.ops))
        elif parallel and ranks.size > 1:
            self.ops = cast(Primitives, DataParallel(self.ops))
        self.state = snapshot.state.moved(self.ops.put)
        if kind.alpha is not None:
            self.state.alpha[...] = kind.alpha / self.scaling.target_scale**kind.penalty_power

        self._inputs = Normaliser(self.ops, self.scaling.input_mean, self.scaling.input_scale)
        self._targets = Normaliser(self.ops, self.scaling.target_mean, self.scaling.target_scale)
        # Under a fixed penalty, nothing bounds the number of entries, so the step has no fixed shape.
        self._update = self.ops.replayed(self.update) if kind.alpha is None else self.update
        self._revive = self.ops.replayed(self.revive)
        self._refit_skip = self.ops.replayed(self.refit_skip)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.state.moved(self.ops.get), self.scaling, self.shard, self.seed, self.n_steps)

    def weights(self) -> Weights:
        """On the host."""
        state = self.state
        return Weights(
            encoder=state.encoder,
            encoder_bias=state.encoder_bias,
            threshold=state.threshold,
            decoder=state.decoder,
            decoder_bias=state.decoder_bias,
            skip=state.skip,
        ).moved(self.ops.get)

    def release(self) -> None:
        """Free the device's memory now: the replayed methods refer back to this trainer, so it would linger."""
        del self.state, self.ops, self._inputs, self._targets, self._update, self._revive, self._refit_skip

    def __reduce__(self) -> tuple:
        return Trainer, (self.kind, self.snapshot(), self.device, self.learning_rate)

    def normalised(self, batch: Batch) -> tuple[Array, ...]:
        """(x,) for an autoencoder, and (x, y) for a transcoder."""
        inputs, targets = batch
        if targets is None:
            return (self._inputs(inputs),)
        return self._inputs(inputs), self._targets(targets)

    def step(self, batch: Batch, done: float | None = None) -> dict[str, Array]:
        """`done` is the share of the run that is spent, if its end is known. The figures last until the next step."""
        state, ops = self.state, self.ops
        self.n_steps += 1
        x, *y = self.normalised(batch)
        ops.fill(state.rate, self.peak_rate * _schedule(self.n_steps, done, self.tuning.decay))
        ops.fill(state.dead_after, revival.dead_after(self.shard.total / self.kind.k, self.n_steps * len(x), done))
        ops.fill(state.young_for, min(YOUNG_STEPS, YOUNG_SHARE * self.n_steps / done) if done else YOUNG_STEPS)
        outcome = self._update(x, *y)

        if state.skip is not None and self.n_steps % SKIP_STEPS == 0:
            self._refit_skip(x, outcome.error, outcome.weights)
        may_revive = self.n_steps % REVIVAL_STEPS == 0 and (done or 0) < revival.LAST_REVIVAL
        if may_revive and ops.may_be_positive(outcome.dead_fraction):
            draws = revival.random_draws(self.seed, self.n_steps, len(x), self.shard)
            self._revive(x if y else -outcome.error, outcome.error, outcome.losses, *map(ops.put, draws))
        return {"fvu": outcome.fvu, "l0": outcome.l0, "dead_fraction": outcome.dead_fraction}

    def _error_without_features(self, x: Array, y: Array | None) -> Array:
        error = self.ops.normalised(x if y is None else y, self.state.decoder_bias, -1)  # bias − y
        if self.state.skip is not None:
            error += self.ops.matmul(x, self.state.skip.T)
        return error

    def update(self, x: Array, y: Array | None = None) -> Outcome:
        """The gradients of one normalised batch, and Adam's step."""
        state, ops, kind = self.state, self.ops, self.kind
        n_features = len(state.encoder)
        weights = row_weights(x, y, self.scaling.target_variance)
        codes, scores = kind.training_codes(ops, x, state)
        codes, errors, error = kind.errors(ops, codes, self._error_without_features(x, y), state.decoder, self.shard)
        losses = squared_lengths(error) * weights
        copies = len(errors) // len(x)
        error_weights = _repeated(weights, copies)
        errors *= error_weights[:, None]
        value_gradient = ops.value_gradient(codes, state.decoder, errors)
        entry_weights = ops.per_entry(codes, error_weights)
        gradients = kind.gradients(codes, scores, value_gradient, entry_weights, state)

        # Each feature keeps its own clock, which runs only when it has a gradient.
        firings = ops.per_feature(codes, codes.values > 0, n_features)
        n_gradients = firings if scores is codes.values else ops.per_feature(codes, scores > 0, n_features)
        moving = n_gradients.clip(max=1)
        state.step += 1
        state.steps += moving
        state.silence += len(x)
        state.silence *= firings == 0
        rates = state.rate * _bias_correction(state.steps.clip(min=1)) * moving

        # Whitened inputs give a Newton step, so the few large directions no longer limit the encoder's rate.
        inputs = _repeated(ops.whitened(x, state.precision), copies)
        youth = 1 / (1 + (state.steps / state.young_for) ** 4)
        encoder_rates = rates * (1 + (self.tuning.young_encoder - 1) * youth)
        curvature = ops.per_feature(codes, codes.values**2 * entry_weights, n_features)
        atom_rates = rates * self._atom_rates(curvature, youth, len(x))
        ops.update_rows(
            codes, gradients.pre_activation, inputs, state.encoder, state.encoder_moments, encoder_rates, unit=False
        )
        ops.update_rows(codes, codes.values, errors, state.decoder, state.decoder_moments, atom_rates, unit=True)
        bias_rates = rates * (kind.bias_rate + self.tuning.young_bias * youth)
        for weight, moments, per_entry in (
            (state.encoder_bias, state.encoder_bias_moments, gradients.pre_activation),
            (state.threshold, state.threshold_moments, gradients.threshold),
        ):
            if per_entry is not None:
                gradient = ops.per_feature(codes, per_entry, n_features)
                ops.adam(weight[:, None], gradient[:, None], moments, bias_rates)
        rate = state.rate[None] * _bias_correction(state.step[None])
        ops.adam(state.decoder_bias[None], errors[::copies].sum(0)[None], state.decoder_bias_moments, rate)

        counts = ops.xp.stack([firings.sum(), (state.silence > state.dead_after).sum(dtype=firings.dtype)])
        n_firings, n_dead = self.shard.all_reduce(counts)
        l0 = n_firings / len(x)
        kind.steer(ops, l0, state)
        variance = (squared_lengths(x if y is None else y) * weights).sum()
        return Outcome(error, weights, losses, losses.sum() / (variance + 1e-30), l0, n_dead / self.shard.total)

    def _atom_rates(self, curvature: Array, youth: Array, n_rows: int) -> Array:
        """Each atom's share of the rate, given the sum of its squared codes.

        Adam divides a gradient by about the root of that curvature, and this by the other root. So strong features,
        whose jitter would cost most, move little, and rare ones move far.
        """
        usual_firings = max(n_rows * self.kind.k / self.shard.total, LEAST_FIRINGS)
        usual_square = self.state.decoder.shape[1] / (2 * self.kind.k)
        usual_rate = self.tuning.atom + (self.tuning.young_atom - self.tuning.atom) * youth
        return (usual_rate * (usual_firings * usual_square / (curvature + 1e-20)) ** 0.5).clip(
            max=self.tuning.most_atom
        )

    def revive(self, causes: Array, error: Array, losses: Array, *draws: Array) -> None:
        revival.revive(self.ops, self.state, self.shard, causes, error, losses, revival.Draws(*draws))

    def refit_skip(self, x: Array, error: Array, weights: Array) -> None:
        """Part of a Newton step towards the least-squares skip for what the features leave."""
        state, ops = self.state, self.ops
        assert state.skip is not None
        gradient = ops.matmul(error.T, x) / len(x)
        direction = ops.matmul(gradient, state.skip_precision)
        # The precision comes from a sample, so a step must not go past the best one for this batch.
        curvature = (squared_lengths(ops.matmul(x, direction.T)) * weights).mean()
        best = (gradient * direction).sum() / (curvature + 1e-30)
        state.skip -= direction * best.clip(max=state.rate * (SKIP_RATE / self.peak_rate))

    def calibrate_sparsity(self, inputs: Array) -> None:
        self.kind.calibrate(self.ops, self._inputs(inputs), self.state)

    def seed_decoder(self, sample: Batch) -> None:
        """Point each of a transcoder's atoms at the mean of what is left to explain where its feature fires."""
        state, ops = self.state, self.ops
        x, y = self.normalised(sample)
        weights = row_weights(x, y, self.scaling.target_variance)
        residual = -ops.get(self._error_without_features(x, y) * weights[:, None])
        starts, indices, values = map(ops.get, TopK(self.kind.k).encode(ops, x, state))
        by_feature = sparse.csr_array((values, indices, starts), (len(x), len(state.encoder))).T.tocsr()
        # A feature that has not fired, or has nothing to explain, takes one of these directions.
        spare = np.random.default_rng(self.seed).standard_normal((BLOCK_FEATURES, residual.shape[1]), np.float32)
        for block in blocks(len(state.encoder), BLOCK_FEATURES):
            noise = 1e-6 * spare[(np.arange(block.start, block.stop) + self.shard.start) % BLOCK_FEATURES]
            state.decoder[block] = ops.put(unit_rows(by_feature[block] @ residual + noise))

    def calibrate(self, sample: Batch) -> None:
        """Set a new encoder's sparsity, and its gain by least squares: overlapping atoms would overshoot many times."""
        state, ops = self.state, self.ops
        x, *targets = self.normalised(sample)
        y = targets[0] if targets else None
        self.kind.calibrate(ops, x, state)
        wanted = -self._error_without_features(x, y)
        decoded = ops.xp.zeros_like(wanted)
        ops.decode(self.kind.encode(ops, x, state), state.decoder, decoded)
        weighted = decoded * row_weights(x, y, self.scaling.target_variance)[:, None]
        gain = float((weighted * wanted).sum()) / (float((weighted * decoded).sum()) + 1e-30)
        if gain > 0:
            for array in state.encoder, state.encoder_bias, state.threshold:
                array *= gain
