"""One optimiser step of any kind of autoencoder, on any device.

The loss is the sum over rows of w·(½‖x − x̂‖² + penalty), on centred and scaled rows. w is 1 unless a row is huge.
"""

from typing import Any, cast

import numpy as np

from fewbits.dictionary.codes import unit_rows
from fewbits.dictionary.metrics import ordinary_rows
from fewbits.kernels.adam import BETA1, BETA2, EPSILON
from fewbits.sae import initialisation
from fewbits.sae.backends.data_parallel import SharedPrimitives
from fewbits.sae.backends.protocol import Array, Primitives, primitives_for
from fewbits.sae.kinds import TopK
from fewbits.training import ranks
from fewbits.training.loop import State

RATE = 0.15  # over the square root of the dimension, which is the size of a unit atom's entries
WARM_UP, DECAY = 0.02, 0.8  # shares of the run
OPEN_ENDED_RATE, OPEN_ENDED_WARM_UP = 0.4, 20  # with no decay to come, a lower rate settles closer
# Silence, in usual waits between two firings, after which a feature is dead; at two shares of the run.
# Early revival puts every feature to work, and later patience lets rare ones form.
DEAD_AFTER = (0.4, 0.5), (80, 300)
LAST_REVIVAL = 0.9  # share of the run; a feature revived later has no time to learn
REVIVAL_STEPS = 4
HUGE_ROW = 4  # times the usual length; longer rows weigh as if they were this long
CALIBRATION_ROWS = 2048
ON_DEVICE = (
    *("encoder", "decoder", "moments", "steps", "silence", "precision", "alpha", "excess"),
    *("encoder_bias", "encoder_bias_moments", "decoder_bias", "decoder_bias_moments"),
    *("threshold", "threshold_moments"),
)


def centre_and_scale(sample: np.ndarray) -> tuple[np.ndarray, float]:
    """(sample - centre) / scale has mean 0 and mean square 1 over all rows but the few huge ones."""
    ordinary = sample[ordinary_rows(sample)]
    centre = ordinary.mean(axis=0, dtype=np.float64)
    return centre, float(np.sqrt(np.mean((ordinary - centre) ** 2))) or 1.0


def _weights(encoder: np.ndarray, atoms: np.ndarray) -> State:
    encoder_bias, decoder_bias = (np.zeros(size, np.float32) for size in atoms.shape)
    return {"encoder": encoder, "decoder": atoms, "encoder_bias": encoder_bias, "decoder_bias": decoder_bias}


def random_weights(sample: np.ndarray, n_features: int, seed: int) -> State:
    centre, scale = centre_and_scale(sample)
    atoms = unit_rows(np.random.default_rng(seed).standard_normal((n_features, len(centre)), np.float32))
    return _weights(atoms.copy(), atoms) | {"centre": centre, "scale": np.asarray(scale)}


def first_state(sample: np.ndarray, n_features: int, seed: int, weights: State | None = None) -> State:
    """The state before any step. `weights` replaces the seeded ones, and the centre and scale."""
    centre, scale = (weights["centre"], weights["scale"]) if weights else centre_and_scale(sample)
    x = ((sample - centre) / scale).astype(np.float32)
    dim = x.shape[1]
    precision = initialisation.precision(x)
    if weights is None:
        atoms = initialisation.spread_atoms(x, precision, n_features, np.random.default_rng(seed))
        weights = _weights(initialisation.duals(atoms, precision), atoms)
    return {
        "centre": np.asarray(centre),
        "scale": np.asarray(scale),
        "precision": precision,
        "spread": np.sqrt(np.mean(unit_rows(x) ** 2, axis=0) * dim + 0.1),
        "moments": np.zeros((n_features, 4, dim), np.float32),
        "encoder_bias_moments": np.zeros((2, n_features), np.float32),
        "decoder_bias_moments": np.zeros((2, dim), np.float32),
        "steps": np.zeros(n_features, np.float32),
        "silence": np.zeros(n_features, np.float32),
        "step": np.asarray(0),
        "seed": np.asarray(seed),
        "alpha": np.asarray(1, np.float32),
        "excess": np.asarray(0, np.float32),
        **weights,
    }


def _schedule(step: int, done: float | None) -> float:
    if done is None:
        return OPEN_ENDED_RATE * min(1, step / OPEN_ENDED_WARM_UP)
    return min(1, max(done / WARM_UP, 0.1), (1 - done) / DECAY)


def _corrected(steps: Any) -> Any:
    """Adam's correction for moments that started at zero."""
    return (1 - BETA2**steps) ** 0.5 / (1 - BETA1**steps)


def _adam(weight: Array, gradient: Array, moments: Array, rate: Any, moving: Any = 1.0) -> None:
    moments[0] += (gradient - moments[0]) * (moving * (1 - BETA1))
    moments[1] += (gradient * gradient - moments[1]) * (moving * (1 - BETA2))
    weight -= rate * moments[0] / (moments[1] ** 0.5 + EPSILON)


class Trainer:
    def __init__(
        self, kind: TopK, state: State, device: str, learning_rate: float | None = None, shared: bool = False
    ) -> None:
        self.kind = kind
        self.n_features, self.dim = state["encoder"].shape
        worth_a_shortlist = self.dim >= 64 and self.n_features >= max(512, 16 * kind.k)
        self.ops = primitives_for(device, state["spread"] if worth_a_shortlist else None)
        if shared and ranks.size > 1:
            self.ops = cast(Primitives, SharedPrimitives(self.ops))
        if kind.has_threshold:
            zeros = np.zeros((3, self.n_features), np.float32)
            state = {"threshold": zeros[0], "threshold_moments": zeros[1:]} | state
        if kind.alpha is not None:
            state = state | {"alpha": np.asarray(kind.alpha / state["scale"] ** kind.penalty_power, np.float32)}
        self.held: dict[str, Any] = {k: self.ops.put(v) if k in ON_DEVICE else v for k, v in state.items()}
        self.rate = learning_rate or RATE / max(self.dim, 64) ** 0.5

    def state(self, names: tuple[str, ...] | None = None) -> State:
        chosen = {name: self.held[name] for name in names or self.held if name in self.held}
        return {k: np.asarray(self.ops.get(v) if k in ON_DEVICE else v) for k, v in chosen.items()}

    def normalised(self, batch: np.ndarray) -> Array:
        precision = np.result_type(batch.dtype, np.float32)
        x = np.subtract(batch, self.held["centre"].astype(precision), dtype=precision, order="C")
        x *= 1 / float(self.held["scale"])
        return self.ops.put(x.astype(np.float32, copy=False))

    def calibrate_sparsity(self, sample: np.ndarray) -> None:
        self.kind.calibrate(self.ops, self.normalised(sample), self.held)

    def calibrate(self, sample: np.ndarray) -> None:
        """Set a new encoder's sparsity, and its gain by least squares: overlapping atoms would overshoot many times."""
        self.calibrate_sparsity(sample)
        x = self.normalised(sample)
        rebuilt = x * 0
        self.ops.decode(self.kind.encode(self.ops, x, self.held), self.held["decoder"], rebuilt)
        weights = self._row_weights(_squares(x))[:, None]
        gain = float((weights * rebuilt * x).sum()) / (float((weights * rebuilt * rebuilt).sum()) + 1e-30)
        if gain > 0:
            for name in self.held.keys() & {"encoder", "encoder_bias", "threshold"}:
                self.held[name] *= gain

    def _row_weights(self, squares: Array) -> Array:
        return 1 / (squares / (HUGE_ROW**2 * self.dim)).clip(min=1)

    def step(self, batch: np.ndarray, done: float | None = None) -> dict[str, Any]:
        """`done` is None when the run has no known end."""
        held, ops = self.held, self.ops
        held["step"] = held["step"] + 1
        step = int(held["step"])
        x = self.normalised(batch)
        squares = _squares(x)
        weights = self._row_weights(squares)
        codes, scores = self.kind.training_codes(ops, x, held)
        codes, errors, error = self.kind.errors(ops, codes, x, held)
        losses, copies = _squares(error) * weights, len(errors) // len(x)
        errors *= _repeated(weights, copies)[:, None]
        pull = ops.value_gradient(codes, held["decoder"], errors)
        gradients = self.kind.gradients(codes, scores, pull, ops.per_entry(codes, _repeated(weights, copies)), held)

        counts = ops.per_feature(codes, codes.values > 0, self.n_features)
        moving = (counts if scores is codes.values else ops.per_feature(codes, scores > 0, self.n_features)).clip(max=1)
        held["steps"] += moving
        held["silence"] = (held["silence"] + len(x)) * (counts == 0)
        rate = self.rate * _schedule(step, done)
        rates = rate * _corrected(held["steps"].clip(min=1)) * moving
        weighed = held["encoder"], held["decoder"], held["moments"], rates
        ops.update(codes, gradients["encoder_bias"], _repeated(x, copies), errors, *weighed)
        for name, per_entry in gradients.items():
            gradient = ops.per_feature(codes, per_entry, self.n_features)
            _adam(held[name], gradient, held[f"{name}_moments"], rates * self.kind.bias_rate, moving)
        _adam(held["decoder_bias"], errors[::copies].sum(0), held["decoder_bias_moments"], rate * _corrected(step))
        l0 = counts.sum() / len(x)
        self.kind.steer(ops, l0, held)

        wait = self.n_features / self.kind.k
        window = wait * np.interp(done or 0, *DEAD_AFTER)
        if done:  # a short run cannot wait long
            window = np.clip(step * len(x) / done / 8, 20 * wait, window)
        dead = held["silence"] > float(window)
        if step % REVIVAL_STEPS == 0 and (done or 0) < LAST_REVIVAL and ops.may_have_any(dead):
            self.revive(dead, error, losses)
        return {
            "fvu": losses.sum() / ((squares * weights).sum() + 1e-30),
            "l0": l0,
            "dead_fraction": dead.sum() / self.n_features,
        }

    def review(self) -> tuple[dict[str, float], bool]:
        return {}, False

    def revive(self, dead: Array, error: Array, losses: Array) -> None:
        """Point dead features at what badly rebuilt rows lack. Shapes are fixed, so the host never waits."""
        held, ops, xp = self.held, self.ops, self.ops.xp
        generator = np.random.default_rng([int(held["seed"]), int(held["step"])])
        most = min(self.n_features, -(-len(losses) // 4))
        draws = ops.put(np.asarray(generator.exponential(size=len(losses)), np.float32))
        rows = xp.argsort(draws / (losses + 1e-30))[:most]  # in proportion to the loss
        features = xp.argsort(ops.put(generator.random((self.n_features,)).astype(np.float32)) + ~dead)[:most]
        wanted = dead[features] & (losses[rows] > 1e-6 * self.dim)
        atoms = _unit(-error[rows])
        others = ops.put(generator.integers(self.n_features, size=255))
        fresh = {
            "decoder": atoms,
            "encoder": _unit(atoms @ held["precision"])
            * ops.kth_largest(_squares(held["encoder"][others]), 128) ** 0.5,
            **{name: ops.kth_largest(held[name][others], 128) for name in held.keys() & {"encoder_bias", "threshold"}},
            **dict.fromkeys(("moments", "steps", "silence"), 0),
        }
        for name, values in fresh.items():
            before = held[name][features]
            held[name][features] = xp.where(wanted.reshape(-1, *[1] * (before.ndim - 1)), values, before)
        for name in held.keys() & {"encoder_bias_moments", "threshold_moments"}:
            held[name][:, features] *= ~wanted


def _unit(rows: Array) -> Array:
    return rows / (_squares(rows)[:, None] ** 0.5).clip(min=1e-30)


def _repeated(rows: Array, copies: int) -> Array:
    if copies == 1:
        return rows
    return rows.repeat(copies, 0) if isinstance(rows, np.ndarray) else rows.repeat_interleave(copies, 0)


def _squares(rows: Array) -> Array:
    return (rows[:, None, :] @ rows[:, :, None])[:, 0, 0]
